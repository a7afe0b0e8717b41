"""Read a notebook, shipped or a user's own: its parameters, and the cells that its parts run."""

import ast
import hashlib
import json
import os
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any, NamedTuple, Self

import nbformat

from hcnb import _files
from hcnb._checks import brief, one_line, refuse
from hcnb._run.seeds import reads_seed
from hcnb.experiments._parameters import (
    OF_NOTEBOOK,
    OPTIONAL,
    OwnParameters,
    Parameters,
    assignments,
    lacks_parameters,
    literals,
)
from hcnb.experiments._spelling import check_separators, check_thousands, flag, items, number

_MAX_BYTES = 100 * 10**6
FOLDERS = ("data_dir", "output_dir")
_PLAIN_NAMES = ("checkpoints", "seed", *FOLDERS)
_NOT_A_LITERAL = object()


def read_notebook(source: str | Path) -> nbformat.NotebookNode:
    """`source` is a shipped name, or a path."""
    file = source if isinstance(source, Path) else _files.NOTEBOOKS / f"{source}.ipynb"
    if file.stat().st_size > _MAX_BYTES:
        raise ValueError(f"{file} is too large: the limit is {_MAX_BYTES:,} bytes")
    text = file.read_bytes()
    try:
        notebook = nbformat.reads(text.decode("utf-8-sig"), as_version=4)
        kept = (c for c in notebook.cells if "injected-parameters" not in _tags(c))
        notebook.cells = [cell for cell in kept if cell.source is not None]
    except Exception as error:  # nbformat raises several kinds
        raise ValueError(f"{file} is not a notebook ({brief(one_line(error))})") from None
    return notebook


def _tags(cell: nbformat.NotebookNode) -> list[str]:
    return cell.metadata.get("tags", [])


def _code(cell: nbformat.NotebookNode) -> str:
    return re.sub(r"(?m)^\s*#.*", "", cell.source) if cell.cell_type == "code" else ""


def defaults(source: str | Path) -> dict[str, Any]:
    cells = read_notebook(source).cells
    tagged = [cell.source for cell in cells if "parameters" in _tags(cell)]
    if len(tagged) > 1:
        raise ValueError(
            f"{source} has {len(tagged)} cells tagged `parameters`, and the later ones would undo "
            "the values that are given: merge them into one"
        )
    code = tagged[0] if tagged else ""
    try:
        found = dict.fromkeys(declared := assignments(code), _NOT_A_LITERAL)
    except SyntaxError as error:
        raise ValueError(f"the parameters cell of {source} is not plain Python: {error}") from None
    for name, expression in declared.items():
        with suppress(ValueError, TypeError):
            value = ast.literal_eval(expression)
            is_float = type(value) is int and re.search(
                rf"(?m)^{re.escape(name)}\s*:\s*float\b", code
            )
            found[name] = float(value) if is_float else value
    return found


def part_cells(notebook: nbformat.NotebookNode) -> list[nbformat.NotebookNode]:
    """Those tagged `sweep`, or else all up to the first call of `sweep`. There may be none."""
    cells = notebook.cells
    if any("sweep" in _tags(cell) for cell in cells):
        return [cell for cell in cells if {"parameters", "sweep"} & {*_tags(cell)}]
    calls = (n for n, cell in enumerate(cells) if re.search(r"(?<!def )\bsweep\(", _code(cell)))
    return cells[: next(calls, -1) + 1] if _name_in_call(notebook) else []


def _name_in_call(notebook: nbformat.NotebookNode) -> str | None:
    """What it gives to `experiments.parameters`, if it calls that; "own" for an expression."""
    code = "\n".join(map(_code, notebook.cells))
    call = re.search(
        r"""\bparameters\(\s*(?:notebook\s*=\s*)?(?:["']([^"']+)["']\s*,|[^)\s].*,.*globals\()""",
        code,
    )
    return call and (call[1] or "own")


@dataclass(frozen=True)
class UserNotebook:
    """One that a parameter file names by its path."""

    file: Path
    name: str  # of its jobs
    is_list: tuple[tuple[str, bool], ...]  # for each of hcnb's parameters that it declares
    others: str  # the values of its own parameters, as JSON
    has_parts: bool
    reads_seed: bool  # in the cells of its parts
    own_defaults: str  # those of its own parameters that are plain values, as JSON
    results_folder: Path  # the run's output folder, which holds the notebook's own

    def __str__(self) -> str:
        return self.name

    def values(self, params: Parameters) -> dict[str, Any]:
        """For papermill."""
        ours = literals(params)
        declared = {name: items(ours[name]) if many else ours[name] for name, many in self.is_list}
        return declared | json.loads(self.others)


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
    """Check the values that are `given`. Its outputs get a folder of their own."""
    file = facts.file
    called = facts.called
    default_of = dict(facts.defaults)
    schema = OF_NOTEBOOK.get(called or "", OwnParameters)
    ours: Sequence[str] = [field.name for field in fields(schema)] if called else _PLAIN_NAMES
    values = {name: value for name, value in (default_of | dict(given)).items() if name in ours}
    if not called:  # a folder that is given must be one, since outputs go there
        values = {
            k: v for k, v in values.items() if _is_ours(k, v) or (k in FOLDERS and k in given)
        }
        ours = [*values]
    missing = [name for name in ours if name not in (*values, *OPTIONAL)]
    if schema is not OwnParameters and missing:
        raise ValueError(lacks_parameters(str(called), missing))
    for name in [name for name, value in values.items() if value is _NOT_A_LITERAL]:
        raise ValueError(
            f"its parameters cell must give {name} a plain value, unless the parameter file does"
        )
    if schema is OwnParameters and "data_dir" not in given:  # it starts from the notebook's folder
        default_of.pop("data_dir", None)
    params, name = schema.read(values | {"_name": called or "own"}), file.stem
    results_folder = params.output_dir
    if file != (_files.NOTEBOOKS / "pretrained.ipynb").resolve():  # which makes shipped records
        # Relative, so that a project which is moved as a whole keeps its outputs.
        place = os.fsencode(os.path.relpath(file, params.output_dir.resolve()))
        name = f"{name}-{hashlib.sha256(place).hexdigest()[:6]}"
        params = replace(params, output_dir=params.output_dir / name)
    is_list = [
        (key, isinstance(default, list | tuple))
        for key, default in default_of.items()
        if key in ours
    ]
    others = {
        key: _like(key, given[key], default)
        for key, default in default_of.items()
        if key in given and key not in ours
    }
    own_defaults = {
        key: default
        for key, default in default_of.items()
        if key not in ours and isinstance(default, str | int | float | list | tuple)
    }
    found = UserNotebook(
        file=file,
        name=name,
        is_list=tuple(is_list),
        others=json.dumps(others),
        has_parts=facts.has_parts,
        reads_seed=facts.reads_seed,
        own_defaults=json.dumps(own_defaults, default=str, skipkeys=True),
        results_folder=results_folder,
    )
    return found, params


def _is_ours(name: str, value: Any) -> bool:
    """A notebook that does not use hcnb may mean something else by it, as `checkpoints="a/"`."""
    with suppress(ValueError):
        return bool(OwnParameters.read({"_name": "own", name: value}))
    return False


def edited_copy(name: str, folder: Path) -> Path | None:
    """What `hcnb copy` wrote of a shipped notebook in `folder`, if its code has changed since."""
    copy = folder / "notebooks" / f"{name}.ipynb"
    with suppress(OSError, ValueError):
        ours, theirs = ([*filter(None, map(_code, read_notebook(n).cells))] for n in (name, copy))
        return copy if ours != theirs else None
    return None


def _like(name: str, value: Any, default: Any) -> Any:
    """A parameter file's text, in the type of the notebook's default."""
    if isinstance(default, bool):
        return flag(name, value)
    if isinstance(default, int | float):
        is_whole = isinstance(default, int)
        found: Any = number(check_separators(name, value) if is_whole else value)
        if not isinstance(found, int | float) or (is_whole and found % 1 != 0):
            raise refuse(name, value, f"a {'whole ' * is_whole}number, like its default {default}")
        return int(found) if is_whole else float(found)
    if isinstance(default, str):
        if not isinstance(value, str | None):
            raise refuse(name, value, "text, like its default")
        return value or ""
    if isinstance(default, list | tuple) or isinstance(value, list):
        kinds = {*map(type, default)} if isinstance(default, list | tuple) else set()
        if isinstance(value, str) and kinds == {str}:
            value = re.split(r"\s*,\s*", value)
        elif isinstance(value, str):
            check_thousands(name, value)
        return [_like(name, item, default[0] if len(kinds) == 1 else None) for item in items(value)]
    if isinstance(value, dict):
        known = default if isinstance(default, dict) else {}
        if not all(isinstance(key, str) for key in known):
            raise refuse(name, value, "left to the notebook: papermill passes only text as keys")
        return {str(key): _like(name, item, known.get(key)) for key, item in value.items()}
    if not isinstance(value, str | int | float | None):
        raise refuse(name, value, "a number, text, a list or a mapping")
    return {"true": True, "false": False}.get(str(value).lower(), number(value))
