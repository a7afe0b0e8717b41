"""A notebook as the runner sees it: its parameters, and the cells that a job runs."""

import ast
import copy
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import nbformat

from hcnb.experiments.namespace import HEADING, declared_in
from hcnb.experiments.readers import readers
from hcnb.plumbing import files
from hcnb.plumbing.checks import brief, one_line

FOLDERS = ("data_dir", "output_dir")
SHARED_OUT = ("checkpoints", "seed", "study")  # among a notebook's parts
_MAX_BYTES = 100 * 10**6
# The call of `experiments.parameters`. It takes a name in quotes, or any expression and globals().
_PARAMETERS_CALL = re.compile(
    r"""(?m)^[^#\n]*\bparameters\(\s*(notebook\s*=\s*)?(["'](?P<name>.+?)["']\s*,|.*globals\()"""
)


def read_notebook(source: str | Path) -> nbformat.NotebookNode:
    """`source` is a shipped name, or a path."""
    file = source if isinstance(source, Path) else files.NOTEBOOKS / f"{source}.ipynb"
    if file.stat().st_size > _MAX_BYTES:
        raise ValueError(f"{file} is too large: the limit is {_MAX_BYTES:,} bytes")
    try:
        notebook = nbformat.reads(file.read_text("utf-8-sig"), as_version=4)
        notebook.cells = [cell for cell in notebook.cells if not _has(cell, "injected-parameters")]
    except Exception as error:  # nbformat raises several kinds
        raise ValueError(f"{file} is not a notebook ({brief(one_line(error))})") from None
    return notebook


def _has(cell: nbformat.NotebookNode, tag: str) -> bool:
    return tag in cell.metadata.get("tags", [])


class Notebook:
    def __init__(self, source: str | Path) -> None:
        self.file = source if isinstance(source, Path) else None  # None for a shipped name
        self.name = source.stem if isinstance(source, Path) else source
        self._content = read_notebook(source)
        cells = [cell for cell in self._content.cells if cell.cell_type == "code"]
        for cell in cells:
            cell.outputs = []
        self.code = "\n".join(cell.source for cell in cells)
        self.has_parts = any(_has(cell, "sweep") for cell in cells)
        call = _PARAMETERS_CALL.search(self.code)
        # The name that it gives to `experiments.parameters`; None if it does not call that.
        self.experiment = (call["name"] or "own") if call else None

        tagged = [cell.source for cell in cells if _has(cell, "parameters")]
        if len(tagged) > 1:
            raise ValueError(f"{source} has {len(tagged)} cells tagged `parameters`: merge them")
        self.declaration = "".join(tagged)
        try:
            self.defaults = declared_in(self.declaration)
        except SyntaxError as error:
            message = f"the parameters cell of {source} is not plain Python: {error}"
            raise ValueError(message) from None

        # Those of its parameters that are hcnb's. A notebook that does not use hcnb may mean
        # something else by `seed`, unless it has asked for parts.
        self.standard = readers(self.experiment or "own")
        if not self.experiment:
            kept = (*FOLDERS, *SHARED_OUT) if self.has_parts else FOLDERS
            self.standard = {name: self.standard[name] for name in self.standard if name in kept}

    def to_execute(self, values: Mapping[str, Any], whole: bool) -> nbformat.NotebookNode:
        """The values are injected here, because papermill would turn a tuple into text."""
        notebook = copy.deepcopy(self._content)
        cells = []
        for cell in notebook.cells:
            if _has(cell, "parameters"):
                cell.source = HEADING + cell.source.removeprefix(HEADING)  # so the kernel finds it
                lines = [f"{name} = {_as_python(value)}" for name, value in values.items()]
                injected = nbformat.v4.new_code_cell(HEADING + "\n".join(lines))
                injected.metadata.tags = ["injected-parameters"]
                cells += [cell, injected]
            elif whole or _has(cell, "sweep"):
                cells.append(cell)
        notebook.cells = cells
        return notebook


def _as_python(value: Any) -> str:
    """Unlike `repr`, this spells an infinity or a NaN in a way that Python can read."""
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key!r}: {_as_python(value[key])}" for key in value) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(_as_python, value)) + "]"
    if isinstance(value, tuple):
        return "(" + "".join(f"{_as_python(item)}, " for item in value) + ")"
    return ast.unparse(ast.Constant(value))
