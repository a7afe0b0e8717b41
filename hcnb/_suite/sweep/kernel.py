"""Run one notebook through papermill, in a kernel that does not outlive the call."""

import logging
import os
import re
import subprocess
import tempfile
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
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

    threading.Thread(target=kill_when_unwanted, daemon=True).start()
    cause = None
    try:
        with _transport() as config:
            papermill.execute_notebook(
                notebook,
                None,  # papermill would rewrite the file in place after each cell
                dict(values),
                progress_bar=False,
                stderr_file=_Forward(on_stderr),
                on_notebook_start=lambda notebook: running.append(notebook),
                kernel_manager_class=Manager,
                config=config,
                # The kernel logs the interrupt that is part of a normal shutdown as an error.
                extra_arguments=["--IPKernelApp.log_level=CRITICAL"],
                start_timeout=300,
            )
    except papermill.PapermillExecutionError as error:
        cause = one_line(error.evalue or error.ename)
    except DeadKernelError:
        cause = "its kernel was killed, perhaps for lack of memory; a rerun resumes it"
    except RuntimeError as error:
        if running:
            raise
        raise NotebookError(f"its kernel did not start ({one_line(error)})") from None
    finally:
        finished.set()
        _kill(managers)
    try:
        write_text(copy, nbformat.writes(running[0]))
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
    is_short = len(tempfile.gettempdir()) < 60  # a socket's path has at most about 100 bytes
    with tempfile.TemporaryDirectory(prefix="hcnb-", dir=None if is_short else "/tmp") as folder:
        yield Config(KernelManager={"transport": "ipc", "ip": f"{folder}/kernel"})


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
