"""Run one job through papermill, in a kernel that does not outlive it."""

import logging
import os
import subprocess
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

import nbformat
import psutil
from jupyter_client.kernelspec import KernelSpecManager
from jupyter_client.manager import AsyncKernelManager
from nbclient.exceptions import DeadKernelError
from papermill.engines import NBClientEngine
from traitlets.config import Config

from hcnb.plumbing.files import write_text

# glibc then keeps freed memory, which saves the page faults of each step of training.
_KEEP_FREED_MEMORY = (
    "glibc.malloc.trim_threshold=1000000000:glibc.malloc.mmap_threshold=33554432"
    ":glibc.malloc.top_pad=268435456"
)
_ALLOCATOR = {
    "GLIBC_TUNABLES",
    "MALLOC_TRIM_THRESHOLD_",
    "MALLOC_MMAP_THRESHOLD_",
    "MALLOC_TOP_PAD_",
}
_POLL_SECONDS = 0.25
_START_SECONDS = 300
_LONGEST_SOCKET_FOLDER = 60  # a socket's whole path has at most about 100 bytes
logging.getLogger("papermill").addHandler(logging.NullHandler())  # the runner gives each cause


class Task(NamedTuple):
    """All that a worker needs to know of a job."""

    name: str
    build: Callable[[], nbformat.NotebookNode]  # called late, since thousands of tasks may wait
    copy: Path  # where the executed notebook is kept, whether or not it succeeds
    variables: Mapping[str, str]  # added to the worker's environment
    working_dir: Path | None


Say = Callable[[str, str | None], None]  # takes a job's name, and a warning or None as it starts


def execute(task: Task, say: Say, is_wanted: Callable[[], bool]) -> float:
    """Returns the seconds that it took. A failure is an OSError that gives its cause."""
    say(task.name, None)
    started = time.monotonic()
    finished = threading.Event()
    environment = {**os.environ, **task.variables}
    if not _ALLOCATOR & environment.keys():
        environment["GLIBC_TUNABLES"] = _KEEP_FREED_MEMORY

    def kill_when_unwanted(kernel: psutil.Process) -> None:
        while is_wanted() and not finished.wait(_POLL_SECONDS):
            pass
        with suppress(psutil.NoSuchProcess):
            for process in [*kernel.children(recursive=True), kernel]:
                with suppress(psutil.NoSuchProcess):
                    process.kill()

    class Manager(AsyncKernelManager):
        async def start_kernel(self, **options: Any) -> None:  # type: ignore[override]
            # This interpreter, whichever one the user has registered as "python3".
            self.kernel_spec_manager = KernelSpecManager(kernel_dirs=[])
            # What its cells print arrives as messages.
            options |= {"env": environment, "cwd": task.working_dir, "stderr": subprocess.DEVNULL}
            await super().start_kernel(**options)
            kernel = psutil.Process(self.provisioner.pid)  # type: ignore[union-attr]
            threading.Thread(target=kill_when_unwanted, args=[kernel]).start()

    notebook = task.build()
    notebook.metadata.papermill = {}
    try:
        with _transport() as config:
            NBClientEngine.execute_notebook(
                notebook,
                "python3",
                progress_bar=False,
                stderr_file=SimpleNamespace(write=lambda text: say(task.name, text), flush=tuple),
                kernel_manager_class=Manager,
                config=config,
                start_timeout=_START_SECONDS,
            )
        cause = _error_in(notebook)
    except DeadKernelError:
        cause = "its kernel was killed, perhaps for lack of memory"
    except (RuntimeError, OSError) as error:
        raise OSError(f"its kernel did not start in {tempfile.gettempdir()} ({error})") from None
    finally:
        finished.set()
    try:
        write_text(task.copy, nbformat.writes(notebook))
    except OSError as error:
        raise OSError(cause or error) from None
    if cause:
        raise OSError(f"{cause} (see {task.copy})")
    return time.monotonic() - started


def _error_in(notebook: nbformat.NotebookNode) -> str | None:
    """A cell that is tagged `raises-exception` is not marked as failed."""
    failed = [cell for cell in notebook.cells if cell.metadata.papermill["exception"]]
    for cell in failed:
        error = next((each for each in cell.outputs if each.output_type == "error"), None)
        if error is None:
            return "a cell failed"
        if (error.ename, error.evalue) not in (("SystemExit", ""), ("SystemExit", "0")):
            is_sentence = error.evalue and error.ename in ("ValueError", "OSError")
            return error.evalue if is_sentence else f"{error.ename}: {error.evalue}"
    return None


@contextmanager
def _transport() -> Iterator[Config]:
    """Sockets in a private folder need no encryption, and no other kernel can take them."""
    if os.name != "posix":
        yield Config()
        return
    is_short = len(tempfile.gettempdir()) < _LONGEST_SOCKET_FOLDER
    with tempfile.TemporaryDirectory(prefix="hcnb-", dir=None if is_short else "/tmp") as folder:
        yield Config(KernelManager={"transport": "ipc", "ip": f"{folder}/kernel"})
