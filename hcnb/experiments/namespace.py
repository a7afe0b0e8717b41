"""Read the parameters of a notebook that is running, from its globals and its history of cells."""

import ast
import os
import sys
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

from hcnb.experiments.describe import describe
from hcnb.experiments.readers import Parameters, is_own, read, readers
from hcnb.experiments.spelling import check_names
from hcnb.plumbing import files
from hcnb.plumbing.checks import brief

HEADING = "# Parameters\n"  # starts both the notebook's own cell and the one papermill injects
NOT_A_LITERAL = object()  # stands for a default that only running its cell would give


class _Reading(NamedTuple):
    namespace: Mapping[str, Any]
    newest_cell: int  # of those that declare parameters, by its place in the history
    params: Parameters


_readings: dict[str, _Reading] = {}  # the latest call of `parameters`, by notebook


def parameters(notebook: str, namespace: Mapping[str, Any]) -> Parameters:
    """A running notebook's parameters, converted and checked.

    papermill passes `1e-4` and `false` as text, which this converts. It only warns of a misspelt
    name, which this refuses.

    Parameters
    ----------
    notebook : str
        "theory", "mnist", "cifar100", "ablations", or the name of an experiment of your own.
        Yours may declare any of the MNIST notebook's parameters, apart from `dataset`, `epochs`
        and `sweep_only`.
    namespace : mapping
        The notebook's `globals()`. Any global with a parameter's name is that parameter.

    Returns
    -------
    A frozen dataclass with a field for each parameter.

    Examples
    --------
    >>> parameters("theory", {"delta": "1e-2", "trials": 9, "seed": 0, "output_dir": ""}).delta
    0.01
    """
    cells = _parameter_cells(namespace)
    newest = max(cells, default=0)
    last = declared_in(cells.get(newest, ""))
    # papermill puts its cell right after the notebook's, which may lack the heading.
    previous = declared_in(cells.get(newest - 1, ""))
    is_run_again = previous.keys() <= last.keys() or running_cell().id is not None

    known = list(readers(notebook))
    if not is_own(notebook):
        check_names("parameter", last, dict.fromkeys(known + _own_names(notebook, namespace)))
    elif not is_run_again:
        check_names("parameter", last, dict.fromkeys([*previous, *known]))
    if not is_run_again:
        check_derived(cells[newest - 1], last)
    unset = {name: previous[name] for name in previous if _is_none(namespace.get(name, ""))}
    params = read(notebook, {**namespace, **unset})
    _readings[notebook] = _Reading(namespace, newest, params)

    if not namespace.get("output_dir") and _would_overwrite_ours(params):
        return replace(params, output_dir=params.output_dir / "own" / notebook)
    return params


def _is_none(value: object) -> bool:
    """`papermill -f` passes the word None as text."""
    return value is None or (isinstance(value, str) and value == "None")


def _would_overwrite_ours(params: Parameters) -> bool:
    """In a clone, the default folder holds the project's figures, under names like "figure1"."""
    if files.RUN_FOLDER in os.environ:  # `hcnb run` has given it a folder already
        return False
    return is_own(params.NOTEBOOK) and params.output_dir == files.RECORDS.parent


def _parameter_cells(namespace: Mapping[str, Any]) -> dict[int, str]:
    cells = {}
    for place, source in enumerate(namespace.get("In", ())):
        with suppress(SyntaxError):  # the reader has since corrected it
            if source.startswith(HEADING) and ast.parse(source):
                cells[place] = source
    return cells


def _own_names(notebook: str, namespace: Mapping[str, Any]) -> list[str]:
    """Names come from the history, so that a reader's other variables do not count."""
    cells = [declared_in(source) for source in _parameter_cells(namespace).values()]
    if not is_own(notebook):  # an edited copy may add names, in the cell that declares all of ours
        cells = [cell for cell in cells if set(readers(notebook)) <= set(cell)][-1:]
    return [name for cell in cells for name in cell if name not in readers(notebook)]


def own_values(params: Parameters) -> dict[str, Any]:
    """The parameters that the running notebook declares beyond hcnb's, as they are now."""
    if params.NOTEBOOK not in _readings:
        return {}
    namespace = _readings[params.NOTEBOOK].namespace
    names = _own_names(params.NOTEBOOK, namespace)
    return {name: describe(namespace[name]) for name in names if name in namespace}


def check_current(params: Parameters) -> None:
    """Refuse parameters that were read before the reader edited them and ran their cell again."""
    if params.NOTEBOOK not in _readings:
        return
    namespace, newest_cell, then = _readings[params.NOTEBOOK]
    if max(_parameter_cells(namespace), default=0) == newest_cell:
        return
    for name, now in vars(read(params.NOTEBOOK, namespace)).items():
        if now != getattr(then, name):
            raise ValueError(
                f"{name} has changed since `params` was made: call experiments.parameters again"
            )


def declared_in(source: str) -> dict[str, Any]:
    """The names that a cell assigns, each with its value or with NOT_A_LITERAL."""
    values: dict[str, Any] = {}
    for statement in ast.parse(source).body:
        if not isinstance(statement, ast.Assign | ast.AnnAssign) or not statement.value:
            continue
        names = _names(statement, ast.Store)
        values |= dict.fromkeys(names, NOT_A_LITERAL)
        targets = statement.targets if isinstance(statement, ast.Assign) else [statement.target]
        plain = ast.Assign([*targets], statement.value, lineno=0)
        has_calls = any(isinstance(node, ast.Call | ast.Lambda) for node in ast.walk(plain))
        if has_calls or _names(plain, ast.Load):
            continue
        # It has only constants, as in `a, b = 1, 10**3`, so running it touches nothing else.
        with suppress(Exception):  # the kernel will report it
            exec(ast.unparse(plain), {}, values)
        is_float = ast.unparse(getattr(statement, "annotation", ast.Pass())).startswith("float")
        if is_float and names and type(values[names[0]]) is int:  # as in `decay: float = 0`
            values[names[0]] = float(values[names[0]])
    return values


def _names(node: ast.AST, use: type) -> list[str]:
    """The globals that running this code reads or sets at once. A function's body runs later."""
    if isinstance(node, ast.Name):
        return [node.id] if isinstance(node.ctx, use) else []
    if isinstance(node, ast.FunctionDef | ast.Lambda):
        return _names(node.args, use)
    found = [name for child in ast.iter_child_nodes(node) for name in _names(child, use)]
    local = [name for loop in getattr(node, "generators", ()) for name in _names(loop, ast.Store)]
    return [name for name in found if name not in local]


def check_derived(source: str, given: Collection[str]) -> None:
    """papermill sets its values after this cell, too late for anything that the cell derives."""
    for statement in ast.parse(source).body:
        used = [name for name in _names(statement, ast.Load) if name in given]
        made = _names(statement, ast.Store)
        line = ast.unparse(statement).splitlines()[0]
        is_harmless = line.startswith(("assert ", "print(")) or (made and set(made) <= set(given))
        if used and not is_harmless:
            derived = next((name for name in made if name not in given), brief(repr(line)))
            raise ValueError(
                f"the parameters cell computes {derived} from {used[0]}, before {used[0]} gets "
                "its new value: move that line to a later cell"
            )


class Cell(NamedTuple):
    source: str
    execution: int  # counts the cells that have run
    id: str | None  # only Jupyter sends one, and it stays the same when the cell is run again


def running_cell() -> Cell:
    """A script counts as one cell."""
    ipython = sys.modules.get("IPython")
    shell = ipython and ipython.get_ipython()
    if not shell:
        return Cell("", 0, None)
    history = shell.user_ns["In"]
    metadata = getattr(shell, "parent_header", {}).get("metadata", {})
    return Cell(history[-1], len(history), metadata.get("cellId"))
