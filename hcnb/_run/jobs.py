"""A plan's jobs, and their state in the output folder: which are up to date, and who may run them.

A finished job leaves a receipt, and is up to date while nothing on that receipt changes.
"""

import json
import os
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from importlib.metadata import version
from itertools import islice, product
from pathlib import Path
from typing import Any

import nbformat
from filelock import FileLock, Timeout

import hcnb
from hcnb._files import PARTIAL_SUFFIX, write_text
from hcnb._run.grids import MAX_JOBS, Combination
from hcnb._run.notebooks import UserNotebook, part_cells, read_notebook
from hcnb._run.plan import Plan
from hcnb.experiments import _data
from hcnb.experiments._parameters import Parameters, is_own, literals
from hcnb.experiments._records import stored_files
from hcnb.experiments._studies import selection
from hcnb.experiments._watch import content_digest, repr_digest

TO_RUN = "to run"
_AFTER_TRAINING = ("sigma", "draws", "delta", "output_dir")
_MAX_FOLDER_BYTES = 200 * 10**6  # a larger folder is followed by its files' sizes and times
_HIDDEN = (".", "__")
_LIBRARIES = ("matplotlib", "numba", "numpy", "pandas", "scipy", "torch")
_WRITTEN = (".", "cache", "cache/jobs", "executed", "figures", "records", "results")
_ABANDONED_SECONDS = 60  # a notebook that is open in Jupyter may be writing a newer one


@dataclass(frozen=True)
class Job:
    name: str
    parameters: Parameters
    whole: bool  # otherwise a part: only the cells that compute one checkpoint, seed and study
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
        return self.notebook, self.combination.label if self.combination else None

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
        return self.source.values(self.parameters) if self.source else literals(self.parameters)

    @property
    def executed(self) -> Path:
        return self.parameters.output_dir / "executed" / f"{self.name}.ipynb"

    @property
    def data(self) -> tuple[str, Path | None] | None:
        """The data set on disk whose presence or content can change its outputs, and its folder."""
        params = self.parameters
        if params.NOTEBOOK == "theory" or is_own(params.NOTEBOOK):
            return None
        if params.dataset == "mnist-5k" and not self.whole:
            return None
        return params.dataset.removesuffix("-5k"), params.data_dir

    def cells(self) -> nbformat.NotebookNode:
        notebook = read_notebook(self.source.file if self.source else self.notebook)
        if not self.whole:
            notebook.cells = part_cells(notebook)
        for cell in notebook.cells:
            if cell.cell_type == "code":  # a failed job must not show the committed outputs
                cell.outputs, cell.execution_count = [], None
        return notebook

    def needs(self, other: "Job") -> bool:
        """A notebook needs its own parts, and one with a data set may read any part's record."""
        if not self.whole:
            return other.name == self.after
        may_read = self.data and other.data and not (self.combination or other.combination)
        return not other.whole and (other.family == self.family or bool(may_read))


def make_jobs(plan: Plan) -> list[Job]:
    every_job = (job for notebook, params in plan.items() for job in _jobs_of(notebook, params))
    jobs = list(islice(every_job, MAX_JOBS + 1))
    if len(jobs) > MAX_JOBS:
        raise ValueError(
            f"too many checkpoints, seeds and combinations: the limit is {MAX_JOBS:,} jobs a run"
        )
    return sorted(_sharing_networks(jobs), key=lambda job: (job.whole, job.after is not None))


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
    if isinstance(notebook, Combination):
        for job in _jobs_of(notebook.notebook, params):
            yield replace(job, name=f"{job.name}-{notebook.label}", combination=notebook)
        return
    source = notebook if isinstance(notebook, UserNotebook) else None
    if source and source.reads_seed and is_own(params.NOTEBOOK) and len(params.seed) > 1:
        # A last job for all the seeds would give its cells a list, and so other data or code.
        for seed in params.seed:
            alone = replace(source, name=f"{source}-seed{seed}")
            folder = params.output_dir / f"seed{seed}"
            yield from _jobs_of(alone, replace(params, seed=(seed,), output_dir=folder))
        return
    parts = _parts(params, source)
    if source is None or source.has_parts:
        yield from parts
    elif len(each := [*islice(parts, MAX_JOBS + 1)]) > 1:
        # With no sweep to gather them, each runs all the cells, in a folder of its own.
        for part in each:
            own_folder = replace(part.parameters, output_dir=params.output_dir / part.name)
            yield replace(part, parameters=own_folder, whole=True)
        return
    yield Job(str(notebook), params, True, source)


def _parts(params: Parameters, source: UserNotebook | None) -> Iterator[Job]:
    if params.NOTEBOOK == "theory":
        return
    grids: list[tuple[str, Parameters, tuple[int, ...], tuple[int, ...]]]
    if params.NOTEBOOK == "ablations":
        grids = [
            (f"{source or 'ablations'}-{n}", replace(params, study=(n,)), d.checkpoints, d.seeds)
            for n, d in selection.ablations(params).items()
        ]
    else:
        grids = [(str(source or params.dataset), params, params.checkpoints, params.seed)]
    for prefix, narrowed, checkpoints, seeds in grids:
        # The longest first, so that no worker is left alone with it at the end.
        for labels, seed in product(checkpoints[::-1] or [None], seeds):
            name = f"{prefix}-{labels or 'all'}-labels" + (f"-seed{seed}" if len(seeds) > 1 else "")
            changes: dict[str, Any] = {"checkpoints": (labels,) if labels else (), "seed": (seed,)}
            yield Job(name, replace(narrowed, **changes), False, source)


class JobStatus:
    """Says of each job whether it is "recorded", "up to date" or "to run"."""

    def __init__(self, threads: int) -> None:
        self.threads, self.software = threads, software_digest()
        self._data_digests: dict[tuple[str, Path | None], str | None] = {}
        self._failed_downloads: dict[tuple[str, Path | None], OSError] = {}
        self._folder_digests: dict[Path, str] = {}
        self._sources: dict[tuple[str, bool], list[str]] = {}

    def of_all(self, jobs: list[Job]) -> dict[Job, str]:
        """A notebook runs again after any of its own parts."""
        found: dict[Job, str] = {}
        pending = set()
        for job in jobs:
            found[job] = TO_RUN if job.whole and job.family in pending else self.of(job)
            if found[job] == TO_RUN:
                pending.add(job.family)
        return found

    def of(self, job: Job) -> str:
        if self._is_recorded(job):
            return "recorded"
        with suppress(OSError, ValueError, KeyError, TypeError):  # no receipt, or a damaged one
            receipt = json.loads(_receipt_file(job).read_bytes())
            if receipt == _receipt(self.inputs(job), map(Path, receipt["files"])):
                return "up to date"
        return TO_RUN

    def inputs(self, job: Job) -> str:
        if (kind := (job.notebook, job.whole)) not in self._sources:
            self._sources[kind] = [c.source for c in job.cells().cells if c.cell_type == "code"]
        data = [self._data_digest(job)]
        if job.source:  # a library written in C may open a file unseen, but a parameter names it
            data += [self._named_digest(path, job) for path in _named_paths(job, job.source)]
        given = self._sources[kind], job, data, self.threads, self.software
        return repr_digest(given)

    def _named_digest(self, path: Path, job: Job) -> str:
        if not os.path.isdir(path):  # noqa: PTH112, since Path raises on a text that is too long
            return content_digest(path)
        if path not in self._folder_digests:
            self._folder_digests[path] = _folder_digest(path, without=job.results_folder)
        return self._folder_digests[path]

    def fetch(self, part: Job) -> None:
        """Download its data here and once: workers would race, and may have no network."""
        if part.data is None or self._data_digest(part):
            return
        if part.data not in self._failed_downloads:
            try:
                self._data_digests[part.data] = _data.download(*part.data).digest
                return
            except OSError as error:
                self._failed_downloads[part.data] = error
        raise self._failed_downloads[part.data]

    def _is_recorded(self, job: Job) -> bool:
        """Whether it is a part whose records all exist, which leaves it nothing to do."""
        params = job.parameters
        if job.whole or not job.data or params.recompute:
            return False
        digest = self._data_digest(job) or _data.official_digest(params.dataset)
        keys = [key for study in selection.of_notebook(params) for key in study.record_keys(digest)]
        return all(any(stored_files(key, params.output_dir)) for key in keys)

    def _data_digest(self, job: Job) -> str | None:
        if job.data and job.data not in self._data_digests:
            try:
                data = _data.on_disk(*job.data)
                self._data_digests[job.data] = data.digest if data else None
            except (ValueError, OSError):  # the job will meet this too, and report it
                self._data_digests[job.data] = "unreadable"
        return self._data_digests[job.data] if job.data else None


def software_digest() -> str:
    """Of hcnb's source, and of the versions of the libraries that compute and draw."""
    package = Path(hcnb.__file__).parent
    sources = sorted([*package.rglob("*.py"), *package.rglob("*.mplstyle")])
    return repr_digest([*map(content_digest, sources), *map(version, _LIBRARIES)])


def write_receipt(job: Job, inputs: str, files: Iterable[Path]) -> None:
    # The whole notebook draws again any figure that a part drew.
    kept = [file for file in files if job.whole or file.parent.name != "figures"]
    write_text(_receipt_file(job), json.dumps(_receipt(inputs, kept), indent=2))


def _receipt(inputs: str, files: Iterable[Path]) -> dict[str, Any]:
    digests = {str(file): content_digest(file, _HIDDEN) for file in files}
    return {"inputs": inputs, "files": digests}


def _receipt_file(job: Job) -> Path:
    return state_folder(job.home) / f"{job.name}.json"


def _named_paths(job: Job, source: UserNotebook) -> list[Path]:
    """Each text among a user's parameters, taken as a path from the notebook's folder."""
    values = json.loads(source.own_defaults) | job.values
    values.pop("output_dir", None)
    texts = [
        text
        for value in values.values()
        for text in (value if isinstance(value, list) else [value])
    ]
    named = [os.path.expanduser(text) for text in texts if isinstance(text, str) and text]  # noqa: PTH111
    # A text such as "/" or "." is more likely a separator than a folder of data.
    return [source.file.parent / text for text in named if text.strip("./")]


def _folder_digest(folder: Path, without: Path) -> str:
    """Of every file below it, apart from hidden ones and those in the folder `without`."""
    files = {}
    for parent, folders, names in os.walk(folder.resolve()):
        shown = [name for name in folders if not name.startswith(_HIDDEN)]
        folders[:] = [name for name in shown if Path(parent, name) != without.resolve()]
        for file in (Path(parent, name) for name in names if not name.startswith(_HIDDEN)):
            with suppress(OSError):
                files[file] = file.stat()
    if sum(status.st_size for status in files.values()) > _MAX_FOLDER_BYTES:
        states = [(file, status.st_size, status.st_mtime_ns) for file, status in files.items()]
        return repr_digest(sorted(states))
    return repr_digest([(file, content_digest(file)) for file in sorted(files)])


def state_folder(output_dir: Path) -> Path:
    return output_dir / "cache" / "jobs"


@contextmanager
def lock(output_dir: Path, run: str) -> Iterator[None]:
    """The system frees the lock when its process ends, so a killed run leaves none."""
    file_lock = FileLock(state_folder(output_dir) / "lock", timeout=0)
    try:
        state_folder(output_dir).mkdir(parents=True, exist_ok=True)
        file_lock.acquire()
    except Timeout:
        raise OSError(
            f"another `hcnb run` is using {output_dir}: wait for it, or pass another --out"
        ) from None
    except OSError as error:
        raise OSError(f"cannot write to {output_dir}: {error.strerror}") from None
    try:
        _remove_abandoned(output_dir)
        write_text(state_folder(output_dir) / "run", run)
        yield
    finally:
        file_lock.release()


def is_locked_by(output_dir: Path, run: str) -> bool:
    """On a worker, this also shows that it sees the same folder as the driver."""
    try:
        return (state_folder(output_dir) / "run").read_text() == run
    except OSError:
        return False


def _remove_abandoned(output_dir: Path) -> None:
    for name in _WRITTEN:
        for file in (output_dir / name).glob(f".*{PARTIAL_SUFFIX}"):
            with suppress(OSError):
                if time.time() - file.stat().st_mtime > _ABANDONED_SECONDS:
                    file.unlink()
