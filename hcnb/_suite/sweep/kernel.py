"""Run one notebook through papermill, in a kernel that does not outlive the call."""

import logging
import re
import subprocess
import threading
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import nbformat
import papermill
from jupyter_client.kernelspec import KernelSpecManager
from jupyter_client.manager import AsyncKernelManager
from nbclient.exceptions import DeadKernelError
from traitlets.config import Config

from hcnb._files import write_text

_POLL_SECONDS = 0.5
_STARTS = 4  # kernels that start together can pick the same free port, and one of them then dies
logging.getLogger("papermill").addHandler(logging.NullHandler())  # the driver gives each cause


class NotebookError(RuntimeError):
    """Its message is the cause, in one line."""


def execute(
    notebook: nbformat.NotebookNode,
    values: Mapping[str, Any],
    copy: Path,
    environment: Mapping[str, str],
    on_stderr: Callable[[str], None],
    is_wanted: Callable[[], bool],
) -> None:
    """The executed notebook is kept as `copy`, whether or not it succeeds."""
    managers: list[AsyncKernelManager] = []
    running, finished = [], threading.Event()

    class Manager(AsyncKernelManager):
        async def start_kernel(self, **options: Any) -> None:  # type: ignore[override]
            # This interpreter, whichever one the user has registered as "python3".
            self.kernel_spec_manager = KernelSpecManager(kernel_dirs=[])
            managers.append(self)
            # What its cells print still arrives, as messages.
            await super().start_kernel(**options, env=dict(environment), stderr=subprocess.DEVNULL)

    def kill_when_unwanted() -> None:
        while not finished.wait(_POLL_SECONDS):
            if not is_wanted():
                _kill(managers)

    def attempt() -> None:
        papermill.execute_notebook(
            notebook,
            None,  # papermill would rewrite the file in place after each cell
            dict(values),
            progress_bar=False,
            stderr_file=_Forward(on_stderr),
            on_notebook_start=lambda notebook: running.append(notebook),
            kernel_manager_class=Manager,
            config=Config(KernelManager={"transport_encryption": "auto"}),
            # The kernel logs the interrupt that is part of a normal shutdown as an error.
            extra_arguments=["--IPKernelApp.log_level=CRITICAL"],
            start_timeout=300,
        )

    threading.Thread(target=kill_when_unwanted, daemon=True).start()
    cause = None
    try:
        for starts_left in reversed(range(_STARTS)):
            try:
                attempt()
                break
            except RuntimeError as error:
                if running:
                    raise
                if not (starts_left and is_wanted()):
                    raise NotebookError(f"its kernel did not start ({one_line(error)})") from None
    except papermill.PapermillExecutionError as error:
        cause = one_line(error.evalue or error.ename)
    except DeadKernelError:
        cause = "its kernel was killed, perhaps for lack of memory; a rerun resumes it"
    finally:
        finished.set()
        _kill(managers)
    try:
        write_text(copy, nbformat.writes(running[0]))
    except OSError as error:
        raise NotebookError(cause or one_line(error)) from None
    if cause:
        raise NotebookError(f"{cause} (see {copy})")


def one_line(cause: object) -> str:
    return " ".join(re.sub(r"^\[Errno \d+\] ", "", str(cause)).split())


def _kill(managers: list[AsyncKernelManager]) -> None:
    for manager in managers:
        if process := getattr(manager.provisioner, "process", None):
            process.kill()


class _Forward:
    def __init__(self, write: Callable[[str], None]) -> None:
        self.write = write

    def flush(self) -> None:
        pass
