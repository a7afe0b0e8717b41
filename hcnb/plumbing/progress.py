"""One look for every progress bar. Setting TQDM_DISABLE=1 turns them off."""

import os
import sys
from collections.abc import Iterable
from typing import Any

from tqdm import tqdm

from hcnb.plumbing.files import RUN_FOLDER

_RARE_UPDATES = {"delay": 50, "mininterval": 50, "miniters": 1}  # the first two are in seconds


def progress(
    label: str, steps: Iterable[Any] | None = None, in_jobs: bool = False, **options: Any
) -> tqdm:
    """A bar with the time that is left. It appears only if the work takes more than a moment.

    With `in_jobs`, it also appears in a job of `hcnb run`.
    """
    if in_jobs and RUN_FOLDER in os.environ:  # each update is a line of the command's output
        return tqdm(steps, label, leave=False, disable=False, **_RARE_UPDATES, **options)
    kernel = _kernel()
    if kernel and _is_run_by_a_program(kernel):  # each update stays in the executed notebook
        return tqdm(steps, label, leave=False, **_RARE_UPDATES, **options)
    # Jupyter keeps a red box wherever a cell wrote to stderr, even after the bar is gone.
    stream = sys.stdout if kernel else sys.stderr
    return tqdm(steps, label, file=stream, delay=2, mininterval=1, leave=False, **options)


def _kernel() -> Any:
    ipython = sys.modules.get("IPython")
    return getattr(ipython and ipython.get_ipython(), "kernel", None)


def _is_run_by_a_program(kernel: Any) -> bool:
    """Unlike Jupyter, a program such as papermill offers the cell no keyboard."""
    return kernel.get_parent().get("content", {}).get("allow_stdin") is False
