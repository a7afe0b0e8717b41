"""What a Dask worker does with a job."""

import os
import signal
import time
import uuid
from dataclasses import dataclass

import nbformat
from distributed import get_worker

from hcnb._files import PARTIAL_SUFFIX
from hcnb._suite import journal
from hcnb._suite.parameters import literals
from hcnb._suite.sweep import folders, kernel, receipts
from hcnb._suite.sweep.jobs import Job

_THREAD_LIMITS = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS")


@dataclass(frozen=True)
class Order:
    job: Job
    cells: str  # the driver's notebook, as JSON
    inputs: str  # for the receipt
    run: str  # names the run that holds the output folder, and the topic of its messages
    software: str
    threads: int


@dataclass(frozen=True)
class Outcome:
    seconds: float = 0.0
    failure: str | None = None


def dask_setup(_worker: object) -> None:
    """Dask calls this in each local worker. Ctrl-C is for the driver, which then closes them."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)


def perform(order: Order) -> Outcome:
    started = time.monotonic()
    try:
        _perform(order)
    except (kernel.NotebookError, OSError) as error:
        return Outcome(failure=kernel.one_line(error))
    return Outcome(time.monotonic() - started)


def _perform(order: Order) -> None:
    job, worker, folder = order.job, get_worker(), order.job.parameters.output_dir
    if receipts.software() != order.software:
        raise OSError(
            f"hcnb or its libraries on {worker.address} differ from those the run began with"
        )
    if not folders.is_held_by(folder, order.run):
        raise OSError(f"the worker {worker.address} does not share the folder {folder}")
    task = worker.state.tasks[worker.get_current_task()]
    notes = receipts.folder(folder) / f".{uuid.uuid4().hex}{PARTIAL_SUFFIX}"
    environment = os.environ | dict.fromkeys(_THREAD_LIMITS, str(order.threads))
    environment.pop("MALLOC_TRIM_THRESHOLD_", None)  # Dask's setting makes every tensor a new mmap

    def tell(text: str) -> None:
        worker.log_event(order.run, (job.name, text))

    try:
        tell("started")
        kernel.execute(
            nbformat.reads(order.cells, as_version=4),
            literals(job.parameters),
            job.executed,
            environment | {journal.VARIABLE: str(notes)},
            on_stderr=tell,
            # Dask lets a task run on after its driver has gone, and only marks it.
            is_wanted=lambda: task.state != "cancelled",
        )
        files = journal.read(notes) | {str(job.executed): journal.state(job.executed)}
        if receipts.software() == order.software:  # or else the kernel may have run an edit
            receipts.write(job, order.inputs, files)
    finally:
        notes.unlink(missing_ok=True)
