"""Read a notebook, shipped or a user's own: its parameters, and the cells that its parts run."""

import ast
import hashlib
import json
import os
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple, Self

import nbformat

from hcnb import _files
from hcnb._checks import brief, one_line
from hcnb._run.conversion import like_default
from hcnb._run.seeds import reads_seed
from hcnb.experiments import _parameters
from hcnb.experiments._namespace import assignments
from hcnb.experiments._parameters import Parameters, literals
from hcnb.experiments._spelling import items
from hcnb.experiments._studies.table import RECORDED_NOTEBOOKS

_MAX_BYTES = 100 * 10**6
FOLDERS = ("data_dir", "output_dir")
_PLAIN_NAMES = ("checkpoints", "seed", *FOLDERS)  # these mean something in any notebook
_NOT_A_LITERAL = object()
_UNNAMED = "own"  # stands for the name of a notebook that gives none to `experiments.parameters`
_SWEEP_CALL = re.compile(r"(?<!def )\bsweep\(")
_PARAMETERS_CALL = re.compile(
    r"""
    \bparameters\( \s* (notebook \s* = \s*)?
    ( ["'] (?P<name> [^"']+ ) ["'] \s* ,  # a name in quotes,
    | [^)\s] .* , .* globals\(            # or any expression, before globals()
    )
    """,
    re.VERBOSE,
)


def read_notebook(source: str | Path) -> nbformat.NotebookNode:
    """`source` is a shipped name, or a path."""
    file = source if isinstance(source, Path) else _shipped_file(source)
    if file.stat().st_size > _MAX_BYTES:
        raise ValueError(f"{file} is too large: the limit is {_MAX_BYTES:,} bytes")
    text = file.read_bytes()
    try:
        notebook = nbformat.reads(text.decode("utf-8-sig"), as_version=4)
        notebook.cells = [
            cell
            for cell in notebook.cells
            if "injected-parameters" not in _tags(cell) and cell.source is not None
        ]
    except Exception as error:  # nbformat raises several kinds
        raise ValueError(f"{file} is not a notebook ({brief(one_line(error))})") from None
    return notebook


def _shipped_file(name: str) -> Path:
    return _files.NOTEBOOKS / f"{name}.ipynb"


def _tags(cell: nbformat.NotebookNode) -> list[str]:
    return cell.metadata.get("tags", [])


def _code(cell: nbformat.NotebookNode) -> str:
    """Its source without the comment lines; nothing if it is not a code cell."""
    return re.sub(r"(?m)^\s*#.*", "", cell.source) if cell.cell_type == "code" else ""


def defaults(source: str | Path) -> dict[str, Any]:
    """The values in its cell tagged `parameters`."""
    cells = read_notebook(source).cells
    tagged = [cell.source for cell in cells if "parameters" in _tags(cell)]
    if len(tagged) > 1:
        raise ValueError(
            f"{source} has {len(tagged)} cells tagged `parameters`, and the later ones would undo "
            "the values that are given: merge them into one"
        )
    code = tagged[0] if tagged else ""
    try:
        declared = assignments(code)
    except SyntaxError as error:
        raise ValueError(f"the parameters cell of {source} is not plain Python: {error}") from None
    values = {}
    for name, expression in declared.items():
        try:
            value = ast.literal_eval(expression)
        except (ValueError, TypeError):
            value = _NOT_A_LITERAL
        if type(value) is int and re.search(rf"(?m)^{re.escape(name)}\s*:\s*float\b", code):
            value = float(value)  # as in `decay: float = 0`
        values[name] = value
    return values


def part_cells(notebook: nbformat.NotebookNode) -> list[nbformat.NotebookNode]:
    """Those tagged `sweep`, or else all up to the first call of `sweep`. There may be none."""
    cells = notebook.cells
    if any("sweep" in _tags(cell) for cell in cells):
        return [cell for cell in cells if "parameters" in _tags(cell) or "sweep" in _tags(cell)]
    if _name_in_call(notebook):
        for place, cell in enumerate(cells):
            if _SWEEP_CALL.search(_code(cell)):
                return cells[: place + 1]
    return []


def _name_in_call(notebook: nbformat.NotebookNode) -> str | None:
    """The name that it gives to `experiments.parameters`; None if it does not call that."""
    call = _PARAMETERS_CALL.search("\n".join(map(_code, notebook.cells)))
    if call is None:
        return None
    return call["name"] or _UNNAMED


@dataclass(frozen=True)
class UserNotebook:
    """One that a parameter file names by its path."""

    file: Path
    name: str  # of its jobs
    # Each of hcnb's parameters that it declares, and whether its default is a list.
    is_list: tuple[tuple[str, bool], ...]
    # These two are JSON, so that the notebook can be a key of a dict.
    own_given: str  # the values that the parameter file gives to its own parameters
    own_defaults: str  # the defaults of its own parameters, where they are plain values
    has_parts: bool
    reads_seed: bool  # in the cells of its parts
    results_folder: Path  # the run's output folder, which holds the notebook's own

    def __str__(self) -> str:
        return self.name

    def values(self, params: Parameters) -> dict[str, Any]:
        """What papermill is given."""
        ours = literals(params)
        declared = {}
        for name, is_list in self.is_list:
            declared[name] = items(ours[name]) if is_list else ours[name]
        return declared | json.loads(self.own_given)


class NotebookFacts(NamedTuple):
    """What a user's notebook says of itself. A grid reads it once, for all its combinations."""

    file: Path
    defaults: dict[str, Any]
    called: str | None  # the name that it gives to `experiments.parameters`
    has_parts: bool
    reads_seed: bool

    @classmethod
    def read(cls, file: Path, default_of: dict[str, Any]) -> Self:
        notebook = read_notebook(file)
        cells = part_cells(notebook)
        code = [_code(cell) for cell in cells if "parameters" not in _tags(cell)]
        return cls(file, default_of, _name_in_call(notebook), bool(cells), reads_seed(code))


def check_user_notebook(
    facts: NotebookFacts, given: Mapping[str, Any]
) -> tuple[UserNotebook, Parameters]:
    """Check the values that are `given`. The notebook's outputs get a folder of their own."""
    ours = _values_for_hcnb(facts, given)
    params = _parameters.read(facts.called or _UNNAMED, ours)
    results_folder = params.output_dir
    name = facts.file.stem
    if not _makes_committed_records(facts.file):
        # The path is relative, so that a project which is moved as a whole keeps its outputs.
        place = os.fsencode(os.path.relpath(facts.file, results_folder.resolve()))
        name = f"{name}-{hashlib.sha256(place).hexdigest()[:6]}"
        params = replace(params, output_dir=results_folder / name)

    declared = dict(facts.defaults)
    if _parameters.is_own(params.NOTEBOOK) and "data_dir" not in given:
        declared.pop("data_dir", None)  # the notebook's own default starts from its own folder
    is_list = []
    own_given = {}
    own_defaults = {}
    for key, default in declared.items():
        if key in ours:
            is_list.append((key, isinstance(default, list | tuple)))
            continue
        if key in given:
            own_given[key] = like_default(key, given[key], default)
        if isinstance(default, str | int | float | list | tuple):
            own_defaults[key] = default
    notebook = UserNotebook(
        file=facts.file,
        name=name,
        is_list=tuple(is_list),
        own_given=json.dumps(own_given),
        own_defaults=json.dumps(own_defaults, default=str, skipkeys=True),
        has_parts=facts.has_parts,
        reads_seed=facts.reads_seed,
        results_folder=results_folder,
    )
    return notebook, params


def _values_for_hcnb(facts: NotebookFacts, given: Mapping[str, Any]) -> dict[str, Any]:
    """Those of the notebook's values that are hcnb's parameters, and not its own."""
    values = {}
    for name, value in (facts.defaults | dict(given)).items():
        if facts.called:
            is_ours = name in _parameters.readers(facts.called)
        elif name in FOLDERS and name in given:  # outputs go there, so it has to be a folder
            is_ours = True
        else:
            is_ours = name in _PLAIN_NAMES and _has_our_meaning(name, value)
        if not is_ours:
            continue
        if value is _NOT_A_LITERAL:
            raise ValueError(
                f"its parameters cell must give {name} a plain value, such as a number, unless "
                "the parameter file gives one"
            )
        values[name] = value
    return values


def _has_our_meaning(name: str, value: Any) -> bool:
    """A notebook that does not use hcnb may mean something else by it, as `checkpoints="a/"`."""
    try:
        _parameters.read(_UNNAMED, {name: value})
    except ValueError:
        return False
    return True


def _makes_committed_records(file: Path) -> bool:
    return any(file == _shipped_file(name).resolve() for name in RECORDED_NOTEBOOKS)


def edited_copy(name: str, folder: Path) -> Path | None:
    """What `hcnb copy` wrote of a shipped notebook in `folder`, if its code has changed since."""
    copy = folder / "notebooks" / f"{name}.ipynb"
    with suppress(OSError, ValueError):
        if _all_code(copy) != _all_code(name):
            return copy
    return None


def _all_code(source: str | Path) -> list[str]:
    return [_code(cell) for cell in read_notebook(source).cells if _code(cell)]
