"""From a plan to its jobs. A job is one call of papermill: a whole notebook, or a part of one.

A part runs only the cells that compute one checkpoint, seed and study.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from itertools import islice, product
from pathlib import Path
from typing import Any

import nbformat

from hcnb._run.grids import MAX_JOBS, Combination
from hcnb._run.notebooks import UserNotebook, part_cells, read_notebook
from hcnb._run.plan import Plan
from hcnb.experiments._parameters import Parameters, is_own, literals
from hcnb.experiments._studies import selection

DataOnDisk = tuple[str, Path | None]  # a data set's name, and its folder
_AFTER_TRAINING = ("sigma", "draws", "delta", "output_dir")
_FEW_PARTS = 4


@dataclass(frozen=True)
class Job:
    name: str
    parameters: Parameters
    whole: bool  # otherwise it is a part
    source: UserNotebook | None = None  # None for the four shipped names
    combination: Combination | None = None  # of its notebook's grid, if there is one
    # The name of an earlier part that trains the same network. It has no effect on the outputs,
    # so it stays out of the repr that a receipt digests.
    after: str | None = field(default=None, repr=False)

    @property
    def notebook(self) -> str:
        return str(self.source or self.parameters.NOTEBOOK)

    @property
    def family(self) -> tuple[str, str | None]:
        """The same for a whole notebook and its parts."""
        label = self.combination.label if self.combination else None
        return self.notebook, label

    @property
    def home(self) -> Path:
        """The folder that has its cache, its receipt and the run's lock."""
        return self.combination.home if self.combination else self.parameters.output_dir

    @property
    def results_folder(self) -> Path:
        """The output folder that the user named."""
        return self.source.results_folder if self.source else self.home

    @property
    def rows_file(self) -> Path:
        """Its part of results.csv."""
        return state_folder(self.home) / "rows" / f"{self.name}.csv"

    @property
    def values(self) -> dict[str, Any]:
        """What papermill is given."""
        return self.source.values(self.parameters) if self.source else literals(self.parameters)

    @property
    def executed(self) -> Path:
        return self.parameters.output_dir / "executed" / f"{self.name}.ipynb"

    @property
    def data(self) -> DataOnDisk | None:
        """The data set whose presence or content can change its outputs."""
        params = self.parameters
        if params.NOTEBOOK == "theory" or is_own(params.NOTEBOOK):
            return None
        if params.dataset != "mnist-5k":
            return params.dataset, params.data_dir
        # The sweep uses the embedded digits, but the rest of the notebook may use the full set.
        return ("mnist", params.data_dir) if self.whole else None

    def cells(self) -> nbformat.NotebookNode:
        notebook = read_notebook(self.source.file if self.source else self.notebook)
        if not self.whole:
            notebook.cells = part_cells(notebook)
        for cell in notebook.cells:
            if cell.cell_type == "code":  # a failed job must not show the committed outputs
                cell.outputs = []
                cell.execution_count = None
        return notebook

    def needs(self, other: "Job") -> bool:
        if not self.whole:
            return other.name == self.after
        if other.whole:
            return False
        if other.family == self.family:
            return True
        # A notebook with a data set may read any part's record, unless a grid keeps them apart.
        return bool(self.data and other.data) and not (self.combination or other.combination)


def state_folder(output_dir: Path) -> Path:
    return output_dir / "cache" / "jobs"


def make_jobs(plan: Plan) -> list[Job]:
    """First the parts that wait for nothing, then the other parts, and then the whole notebooks."""
    every_job = (
        job
        for notebook, params in plan.items()
        for job in _jobs_of(notebook, params)
        if job.whole or len(plan) == 1 or not _is_quick(notebook, params)
    )
    jobs = list(islice(every_job, MAX_JOBS + 1))
    if len(jobs) > MAX_JOBS:
        raise ValueError(
            f"too many checkpoints, seeds and combinations: the limit is {MAX_JOBS:,} jobs a run"
        )
    return sorted(_sharing_networks(jobs), key=lambda job: (job.whole, job.after is not None))


def _is_quick(notebook: str | UserNotebook | Combination, params: Parameters) -> bool:
    """A part on the embedded digits takes about as long to start as to compute.

    So while other notebooks keep the workers busy, a few such parts are left to their notebook.
    """
    is_embedded = notebook == "mnist" and params.dataset == "mnist-5k"
    return is_embedded and len(params.checkpoints) * len(params.seed) <= _FEW_PARTS


def _sharing_networks(jobs: list[Job]) -> Iterator[Job]:
    """Parts that differ only in what comes after training wait for the first of them."""
    first_to_train: dict[str, str] = {}
    for job in jobs:
        if job.whole or not job.combination:
            yield job
            continue
        values = {name: value for name, value in job.values.items() if name not in _AFTER_TRAINING}
        first = first_to_train.setdefault(repr((job.notebook, values)), job.name)
        yield job if first == job.name else replace(job, after=first)


def _jobs_of(notebook: str | UserNotebook | Combination, params: Parameters) -> Iterator[Job]:
    if isinstance(notebook, str):
        yield from _parts(params, source=None)
        yield Job(notebook, params, whole=True)
    elif isinstance(notebook, Combination):
        for job in _jobs_of(notebook.notebook, params):
            yield replace(job, name=f"{job.name}-{notebook.label}", combination=notebook)
    elif notebook.reads_seed and is_own(params.NOTEBOOK) and len(params.seed) > 1:
        # One last job for all the seeds would give its cells a list, and so other data or code.
        for seed in params.seed:
            alone = replace(notebook, name=f"{notebook}-seed{seed}")
            folder = params.output_dir / f"seed{seed}"
            yield from _jobs_of(alone, replace(params, seed=(seed,), output_dir=folder))
    elif notebook.has_parts:
        yield from _parts(params, notebook)
        yield Job(notebook.name, params, whole=True, source=notebook)
    else:
        yield from _jobs_without_parts(notebook, params)


def _jobs_without_parts(notebook: UserNotebook, params: Parameters) -> Iterator[Job]:
    """No sweep gathers the checkpoints and seeds, so each runs all the cells, in its own folder."""
    parts = list(islice(_parts(params, notebook), MAX_JOBS + 1))
    if len(parts) <= 1:
        yield Job(notebook.name, params, whole=True, source=notebook)
        return
    for part in parts:
        in_own_folder = replace(part.parameters, output_dir=params.output_dir / part.name)
        yield replace(part, parameters=in_own_folder, whole=True)


def _parts(params: Parameters, source: UserNotebook | None) -> Iterator[Job]:
    if params.NOTEBOOK == "ablations":
        for name, study in selection.ablations(params).items():
            template = Job(
                f"{source or 'ablations'}-{name}", replace(params, study=(name,)), False, source
            )
            yield from _split(template, study.checkpoints, study.seeds)
    elif params.NOTEBOOK != "theory":
        template = Job(str(source or params.dataset), params, False, source)
        yield from _split(template, params.checkpoints, params.seed)


def _split(template: Job, checkpoints: tuple[int, ...], seeds: tuple[int, ...]) -> Iterator[Job]:
    """A part for each checkpoint and seed. With no checkpoints, a part trains on every label."""
    # The longest comes first, so that no worker is left alone with it at the end.
    for labels, seed in product(checkpoints[::-1] or [None], seeds):
        name = f"{template.name}-{labels or 'all'}-labels"
        if len(seeds) > 1:
            name += f"-seed{seed}"
        alone = replace(template.parameters, checkpoints=(labels,) if labels else (), seed=(seed,))
        yield replace(template, name=name, parameters=alone)
