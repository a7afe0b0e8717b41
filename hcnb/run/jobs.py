"""A job is one call of papermill: a whole notebook, or a part that runs its `sweep` cells."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hcnb.experiments.namespace import NOT_A_LITERAL, check_derived
from hcnb.experiments.readers import Parameters, literals, read
from hcnb.run.notebooks import FOLDERS, Notebook

MAX_JOBS = 10_000


@dataclass(eq=False)
class Job:
    stem: str
    label: str  # of its combination, if its notebook has a grid
    notebook: Notebook
    given: dict[str, Any]  # the values that replace the notebook's defaults
    top: Path  # the output folder that the user named
    home: Path  # the notebook's output folder, with the cache that its combinations share
    remake: bool  # whether the committed records are ignored
    whole: bool = True

    def __post_init__(self) -> None:
        self.is_recorded = False  # whether it is a part whose records all exist
        self.needs: list[Job] = []  # it runs only if these parts succeed
        self.after: list[Job] = []  # it waits for these, however they end
        self.name = f"{self.stem}-{self.label}" if self.label else self.stem
        self.params = checked(self.notebook, self.given)
        self.executed = self.params.output_dir / "executed" / f"{self.name}.ipynb"
        self.values = {}  # what is injected into the notebook
        standard = literals(self.params)
        for name, default in self.notebook.defaults.items():
            if name in self.given and name in self.notebook.standard:
                is_list = isinstance(default, list | tuple)
                self.values[name] = type(default)(self.given[name]) if is_list else standard[name]
            elif name in self.given:
                self.values[name] = self.given[name]
        check_derived(self.notebook.declaration, self.values)


def checked(notebook: Notebook, given: Mapping[str, Any]) -> Parameters:
    """The standard parameters, as the notebook will read them."""
    values = notebook.defaults | dict(given)
    standard = {name: values[name] for name in values if name in notebook.standard}
    for name in [name for name in standard if standard[name] is NOT_A_LITERAL]:
        if name not in FOLDERS:
            raise ValueError(f"its parameters cell must give {name} a plain value")
        del standard[name]
    return read(notebook.experiment or "own", standard)
