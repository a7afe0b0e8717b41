"""Run a plan through papermill: one job for each checkpoint, then each whole notebook."""

import sys
import tempfile
import time
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import nbformat
import papermill
from nbclient.exceptions import DeadKernelError
from traitlets.config import Config

from hcnb._files import atomic_write
from hcnb._suite.parameters import ExperimentParameters, Parameters
from hcnb._suite.plan import read_notebook

_SWEEP_TAGS = {"parameters", "sweep"}


@dataclass(frozen=True)
class Job:
    name: str
    notebook: str
    parameters: Parameters
    whole: bool  # otherwise only the cells that compute a checkpoint, which fill the cache


class JobError(RuntimeError):
    """A notebook failed; the message gives the cause and where its executed copy is."""


def jobs(plan: Mapping[str, Parameters]) -> Iterator[Job]:
    for notebook, parameters in plan.items():
        if isinstance(parameters, ExperimentParameters):
            for labels in parameters.checkpoints:
                one = replace(parameters, checkpoints=(labels,))
                yield Job(f"{parameters.dataset}-{labels}-labels", notebook, one, whole=False)
        yield Job(notebook, notebook, parameters, whole=True)


def run(plan: Mapping[str, Parameters]) -> None:
    queue = list(jobs(plan))
    for position, job in enumerate(queue, start=1):
        print(f"[{position}/{len(queue)}] {job.name}", flush=True)
        started = time.monotonic()
        execute(job)
        print(f"      done in {time.monotonic() - started:.0f} s", flush=True)
    for folder in dict.fromkeys(job.parameters.output_dir for job in queue):
        print(f"Figures are in {folder / 'figures'}, executed notebooks in {folder / 'executed'}")


def execute(job: Job) -> None:
    """Run one job. Its executed notebook is kept, whether or not it succeeds."""
    copy = job.parameters.output_dir / "executed" / f"{job.name}.ipynb"
    copy.parent.mkdir(parents=True, exist_ok=True)
    values = {name: _literal(value) for name, value in asdict(job.parameters).items()}
    # papermill rewrites its output after each cell, so it gets a scratch file.
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder) / copy.name
        try:
            papermill.execute_notebook(_cells_to_run(job), scratch, values, **_papermill_options())
        except papermill.PapermillExecutionError as error:
            raise JobError(
                f"{job.name} failed: {error.evalue or error.ename} (see {copy})"
            ) from None
        except DeadKernelError:
            raise JobError(f"{job.name} was interrupted or killed; a rerun resumes it") from None
        finally:
            if scratch.exists():
                with atomic_write(copy) as file:
                    file.write(scratch.read_bytes())


def _cells_to_run(job: Job) -> nbformat.NotebookNode:
    notebook = read_notebook(job.notebook)
    if not job.whole:
        notebook.cells = [c for c in notebook.cells if _SWEEP_TAGS & {*c.metadata.get("tags", ())}]
    return notebook


def _papermill_options() -> dict[str, Any]:
    return {
        "progress_bar": False,
        "stderr_file": sys.stderr,  # where the stages draw their own bars
        "config": Config(KernelManager={"transport_encryption": "auto"}),
        # The kernel logs the interrupt that is part of a normal shutdown as an error.
        "extra_arguments": ["--IPKernelApp.log_level=CRITICAL"],
    }


def _literal(value: object) -> object:
    if isinstance(value, tuple):
        return list(value)
    return str(value) if isinstance(value, Path) else value
