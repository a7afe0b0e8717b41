"""Read the parameters of a notebook that is running, from its globals and its history of cells."""

import ast
import math
import os
import sys
from collections.abc import Collection, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from hcnb import _files
from hcnb._checks import as_array
from hcnb.experiments._parameters import Parameters, is_own, read, readers, required_names
from hcnb.experiments._spelling import check_names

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
    is_injected = not previous.keys() <= last.keys()  # or else the user ran their cell again

    known = list(readers(notebook))
    if not is_own(notebook):
        check_names("parameter", last, dict.fromkeys(known + _own_names(notebook, namespace)))
    elif is_injected:
        check_names("parameter", last, dict.fromkeys([*previous, *known]))
    if is_injected:
        check_derived(cells[newest - 1], last)
    unset = {name: previous[name] for name in previous if namespace.get(name, "") is None}
    params = read(notebook, {**namespace, **unset})
    _readings[notebook] = _Reading(namespace, newest, params)

    if not namespace.get("output_dir") and _would_overwrite_ours(params):
        return replace(params, output_dir=params.output_dir / "own" / notebook)
    return params


def _would_overwrite_ours(params: Parameters) -> bool:
    """In a clone, the default folder holds the project's figures, under names like "figure1"."""
    if _files.RUN_FOLDER in os.environ:  # `hcnb run` has given it a folder already
        return False
    return is_own(params.NOTEBOOK) and params.output_dir == _files.RECORDS.parent


def _parameter_cells(namespace: Mapping[str, Any]) -> dict[int, str]:
    history = enumerate(namespace.get("In", ()))
    return {place: source for place, source in history if source.startswith(HEADING)}


def _own_names(notebook: str, namespace: Mapping[str, Any]) -> list[str]:
    """Names come from the history, so that a reader's other variables do not count."""
    cells = [declared_in(source) for source in _parameter_cells(namespace).values()]
    if not is_own(notebook):  # an edited copy may add names, in the cell that declares all of ours
        cells = [cell for cell in cells if set(required_names(notebook)) <= set(cell)][-1:]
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
    values = {}
    for statement in ast.parse(source).body:
        if isinstance(statement, ast.Assign):
            values[ast.unparse(statement.targets[0])] = _literal(statement.value)
        elif isinstance(statement, ast.AnnAssign) and statement.value:
            value = _literal(statement.value)
            if type(value) is int and ast.unparse(statement.annotation).startswith("float"):
                value = float(value)  # as in `decay: float = 0`
            values[ast.unparse(statement.target)] = value
    return values


def _literal(expression: ast.expr) -> Any:
    try:
        return ast.literal_eval(expression)
    except (ValueError, TypeError):
        return NOT_A_LITERAL


def check_derived(source: str, given: Collection[str]) -> None:
    """papermill sets its values after this cell, too late for anything that the cell derives."""
    for statement in ast.parse(source).body:
        names = [node for node in ast.walk(statement) if isinstance(node, ast.Name)]
        used = [name.id for name in names if isinstance(name.ctx, ast.Load) and name.id in given]
        made = [name.id for name in names if isinstance(name.ctx, ast.Store)]
        if used and made and made[0] not in given and not isinstance(statement, ast.FunctionDef):
            raise ValueError(
                f"the parameters cell computes {made[0]} from {used[0]}, before {used[0]} gets "
                f"its new value: move the line that sets {made[0]} to a later cell"
            )


def describe(value: Any) -> Any:
    """The value in a form that JSON can hold. A function is described by its name."""
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, bool | int | str | None):
        return value
    if isinstance(value, float):
        return value if math.isfinite(value) else str(value)
    if isinstance(value, dict):
        return {str(name): describe(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [describe(item) for item in value]
    if isinstance(value, set | frozenset):
        return sorted(map(describe, value), key=repr)
    if isinstance(value, Parameters):  # a part and its whole notebook have different ones
        return "params"
    if callable(value):
        return _function_name(value)
    if hasattr(value, "shape"):  # the text of an array leaves out its middle
        return f"array {_files.array_digest(as_array('a parameter', value))[:16]}"
    return str(value)


def _function_name(function: Any) -> str:
    if isinstance(function, partial):
        arguments = describe(function.args), describe(function.keywords)
        return f"{_function_name(function.func)}{arguments}"
    name = getattr(function, "__qualname__", type(function).__qualname__)
    if name.endswith("<lambda>"):  # it has no name, so its expression stands in for one
        code = function.__code__
        constants = [each for each in code.co_consts if not isinstance(each, type(code))]
        return f"lambda{code.co_code, code.co_names, constants, describe(function.__defaults__)}"
    return name


class Cell(NamedTuple):
    source: str
    execution: int  # counts the cells that have run
    identity: str | int  # in Jupyter, it stays the same when the cell is run again


def running_cell() -> Cell:
    """A script counts as one cell."""
    ipython = sys.modules.get("IPython")
    shell = ipython and ipython.get_ipython()
    if not shell:
        return Cell("", 0, 0)
    history = shell.user_ns["In"]
    metadata = getattr(shell, "parent_header", {}).get("metadata", {})
    return Cell(history[-1], len(history), metadata.get("cellId", len(history)))
