"""Split a plan into jobs: the parts that fill the records and the cache, then each notebook."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import islice, product
from pathlib import Path
from typing import Any

import nbformat

from hcnb._suite import experiment, store
from hcnb._suite.parameters import AblationParameters, Parameters, TheoryParameters
from hcnb._suite.plan import read_notebook
from hcnb._suite.records import Settings

_MOST_JOBS = 10_000
_PART_TAGS = {"parameters", "sweep"}


@dataclass(frozen=True)
class Job:
    name: str
    notebook: str
    parameters: Parameters
    whole: bool  # otherwise only the cells that compute one checkpoint, seed and study

    @property
    def executed(self) -> Path:
        return self.parameters.output_dir / "executed" / f"{self.name}.ipynb"

    @property
    def full_dataset(self) -> str | None:
        """The data set on disk whose presence or content can change this job's outputs."""
        if isinstance(self.parameters, TheoryParameters):
            return None
        if self.parameters.dataset in store.SOURCES:
            return self.parameters.dataset
        return "mnist" if self.whole else None

    def cells(self) -> nbformat.NotebookNode:
        notebook = read_notebook(self.notebook)
        if not self.whole:
            notebook.cells = [
                c for c in notebook.cells if _PART_TAGS & {*c.metadata.get("tags", ())}
            ]
        for cell in notebook.cells:
            if cell.cell_type == "code":  # a failed job must not show the committed outputs
                cell.outputs, cell.execution_count = [], None
        return notebook

    def is_recorded(self, digest: str) -> bool:
        """Whether this part would only read records of the data with that digest."""
        params = self.parameters
        if self.whole or isinstance(params, TheoryParameters) or params.recompute:
            return False
        needed: list[tuple[Settings | None, str | None]]
        if isinstance(params, AblationParameters):
            (design,) = params.designs.values()
            runs = list(design.runs(params.dataset, digest))
            needed = [(s, design.measures) for s in runs]
            needed += [(design.companion(s), None) for s in runs]
        else:
            controls = {False, getattr(params, "control", False)}
            needed = [(s, None) for c in controls for s in experiment.asked_for(params, digest, c)]
        return all(store.is_recorded(s, study, params.output_dir) for s, study in needed if s)


def jobs(plan: Mapping[str, Parameters]) -> list[Job]:
    every_part = (part for notebook, params in plan.items() for part in _parts(notebook, params))
    parts = list(islice(every_part, _MOST_JOBS))
    if len(parts) + len(plan) > _MOST_JOBS:
        raise ValueError(f"too many checkpoints and seeds: the limit is {_MOST_JOBS:,} jobs a run")
    return parts + [Job(notebook, notebook, params, True) for notebook, params in plan.items()]


def _parts(notebook: str, params: Parameters) -> Iterator[Job]:
    if isinstance(params, TheoryParameters):
        return
    grids: list[tuple[str, Parameters, tuple[int, ...], tuple[int, ...]]]
    if isinstance(params, AblationParameters):
        grids = [
            (f"{notebook}-{name}", replace(params, study=(name,)), design.checkpoints, design.seeds)
            for name, design in params.designs.items()
        ]
    else:
        grids = [(params.dataset, params, params.checkpoints, params.seed)]
    for prefix, narrowed, checkpoints, seeds in grids:
        # The longest first, so that no worker is left alone with it at the end.
        for labels, seed in product(reversed(checkpoints), seeds):
            name = f"{prefix}-{labels}-labels" + (f"-seed{seed}" if len(seeds) > 1 else "")
            changes: dict[str, Any] = {"checkpoints": (labels,), "seed": (seed,)}
            yield Job(name, notebook, replace(narrowed, **changes), whole=False)
