"""What a Dask worker does: run a job through papermill, in a kernel that does not outlive it."""

import json
import logging
import os
import signal
import subprocess
import tempfile
import threading
import time
import uuid
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import nbformat
import papermill
from distributed import get_worker
from jupyter_client.kernelspec import KernelSpecManager
from jupyter_client.manager import AsyncKernelManager
from nbclient.exceptions import DeadKernelError
from traitlets.config import Config

from hcnb import _files
from hcnb._checks import one_line
from hcnb._files import PARTIAL_SUFFIX, write_text
from hcnb._progress import IN_JOB
from hcnb._run import file_log
from hcnb._run.jobs import Job, state_folder
from hcnb._run.locks import is_locked_by
from hcnb._run.status import software_digest, write_receipt

_THREAD_LIMITS = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS")
_POLL_SECONDS = 0.5
_START_SECONDS = 300  # for a kernel
_LONGEST_SOCKET_FOLDER = 60  # a socket's whole path has at most about 100 bytes
logging.getLogger("papermill").addHandler(logging.NullHandler())  # the driver gives each cause


class NotebookError(RuntimeError):
    """Its message is the cause, in one line."""


@dataclass(frozen=True)
class Task:
    job: Job
    cells: str  # the driver's notebook, as JSON
    inputs: str  # for the receipt
    run_id: str  # names the run that holds the output folder, and the topic of its messages
    software: str
    threads: int


@dataclass(frozen=True)
class Outcome:
    seconds: float = 0.0
    failure: str | None = None


def dask_setup(_worker: object) -> None:
    """Dask calls this in each local worker. Ctrl-C is for the driver, which then closes them."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)


def perform(task: Task) -> Outcome:
    started = time.monotonic()
    try:
        _perform(task)
    except (NotebookError, OSError) as error:
        return Outcome(failure=one_line(error))
    return Outcome(time.monotonic() - started)


def _perform(task: Task) -> None:
    job = task.job
    worker = get_worker()
    if software_digest() != task.software:
        raise OSError(
            f"hcnb or its libraries on {worker.address} differ from those the run began with"
        )
    if not is_locked_by(job.home, task.run_id):
        folder = job.parameters.output_dir
        raise OSError(f"the worker {worker.address} does not share the folder {folder}")
    dask_task = worker.state.tasks[worker.get_current_task()]
    log = state_folder(job.home) / f".{uuid.uuid4().hex}{PARTIAL_SUFFIX}"
    notebook_folder = job.source.file.parent if job.source else None
    environment = _environment(task)
    environment |= file_log.variables(
        log, job.parameters.output_dir, _files.RECORDS, notebook_folder
    )
    job.rows_file.unlink(missing_ok=True)
    try:
        worker.log_event(task.run_id, (job.name, None))  # tells the driver that it has started
        execute(
            nbformat.reads(task.cells, as_version=4),
            job.values,
            job.executed,
            environment,
            on_stderr=lambda text: worker.log_event(task.run_id, (job.name, text)),
            # Dask lets a task run on after its driver has gone, and only marks it.
            is_wanted=lambda: dask_task.state != "cancelled",
            working_dir=notebook_folder,
        )
        # If an input or hcnb itself was edited meanwhile, the job gets no receipt.
        files = file_log.read(log)
        if files is not None and software_digest() == task.software:
            write_receipt(job, task.inputs, [*files, job.executed])
    finally:
        log.unlink(missing_ok=True)


def _environment(task: Task) -> dict[str, str]:
    job = task.job
    environment = os.environ | dict.fromkeys(_THREAD_LIMITS, str(task.threads))
    environment.pop("MALLOC_TRIM_THRESHOLD_", None)  # Dask's setting makes every tensor a new mmap
    environment |= {"TQDM_DISABLE": "1", IN_JOB: "1", _files.JOB_ROWS: str(job.rows_file)}
    if job.combination:
        environment[_files.SHARED_CACHE] = str(job.home / "cache")
    if job.source:
        environment[_files.OWN_PARAMETERS] = " ".join(json.loads(job.source.own_defaults))
        # A user's notebook need not declare these two as parameters.
        environment["_HCNB_OUTPUT_DIR"] = str(job.parameters.output_dir)
        environment["HCNB_DATA"] = str(getattr(job.parameters, "data_dir", None) or "")
    return environment


def execute(
    notebook: nbformat.NotebookNode,
    values: Mapping[str, Any],
    copy: Path,
    environment: Mapping[str, str],
    on_stderr: Callable[[str], None],
    is_wanted: Callable[[], bool],
    working_dir: Path | None = None,
) -> None:
    """The executed notebook is kept as `copy`, whether or not it succeeds."""
    managers: list[AsyncKernelManager] = []
    started = []  # papermill's copy of the notebook, which it fills in as it runs
    finished = threading.Event()

    class Manager(AsyncKernelManager):
        async def start_kernel(self, **options: Any) -> None:  # type: ignore[override]
            # This interpreter, whichever one the user has registered as "python3".
            self.kernel_spec_manager = KernelSpecManager(kernel_dirs=[])
            managers.append(self)
            options["env"] = dict(environment)
            options["stderr"] = subprocess.DEVNULL  # what its cells print arrives as messages
            if working_dir:
                options["cwd"] = str(working_dir)
            await super().start_kernel(**options)

    def kill_when_unwanted() -> None:
        while not finished.wait(_POLL_SECONDS):
            if not is_wanted():
                _kill(managers)

    threading.Thread(target=kill_when_unwanted, daemon=True).start()
    cause = None
    try:
        with _transport() as config:
            papermill.execute_notebook(
                notebook,
                None,  # papermill would rewrite the file in place after each cell
                dict(values),
                kernel_name="python3",
                language="python",
                progress_bar=False,
                stderr_file=_Forward(on_stderr),
                on_notebook_start=lambda notebook: started.append(notebook),
                kernel_manager_class=Manager,
                config=config,
                # The kernel logs the interrupt that is part of a normal shutdown as an error.
                extra_arguments=["--IPKernelApp.log_level=CRITICAL", f"--ext={file_log.__name__}"],
                start_timeout=_START_SECONDS,
            )
    except papermill.PapermillExecutionError as error:
        is_sentence = error.evalue and error.ename in ("ValueError", "OSError")
        cause = one_line(error.evalue if is_sentence else f"{error.ename}: {error.evalue}")
    except DeadKernelError:
        cause = "its kernel was killed, perhaps for lack of memory; a rerun resumes it"
    except RuntimeError as error:
        if started:
            raise
        raise NotebookError(f"its kernel did not start ({one_line(error)})") from None
    finally:
        finished.set()
        _kill(managers)
    try:
        write_text(copy, nbformat.writes(started[0]))
    except OSError as error:
        raise NotebookError(cause or one_line(error)) from None
    if cause:
        raise NotebookError(f"{cause} (see {copy})")


@contextmanager
def _transport() -> Iterator[Config]:
    """Sockets in a private folder need no encryption, and no other kernel can take them."""
    if os.name != "posix":
        yield Config()
        return
    is_short = len(tempfile.gettempdir()) < _LONGEST_SOCKET_FOLDER
    with tempfile.TemporaryDirectory(prefix="hcnb-", dir=None if is_short else "/tmp") as folder:
        yield Config(KernelManager={"transport": "ipc", "ip": f"{folder}/kernel"})


def _kill(managers: list[AsyncKernelManager]) -> None:
    for manager in managers:
        process = getattr(manager.provisioner, "process", None)
        if process:
            process.kill()


class _Forward:
    """A file that passes on whatever is written to it."""

    def __init__(self, write: Callable[[str], None]) -> None:
        self.write = write

    def flush(self) -> None:
        pass
