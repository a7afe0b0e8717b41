"""One look for every progress bar. Setting TQDM_DISABLE=1 turns them off."""

import os
import sys
from collections.abc import Iterable
from typing import Any

from tqdm import tqdm

IN_JOB = "_HCNB_JOB"  # set in the kernels of `hcnb run`, which otherwise show no bars
_SECONDS_IN_JOB = 50  # between two updates, each of which is a line of the command's output


def progress(
    label: str, steps: Iterable[Any] | None = None, in_jobs: bool = False, **options: Any
) -> tqdm:
    """A bar that appears only if the work takes more than a moment.

    With `in_jobs`, it also appears in a job of `hcnb run`.
    """
    if in_jobs and os.environ.get(IN_JOB):
        options.update(
            delay=_SECONDS_IN_JOB, mininterval=_SECONDS_IN_JOB, miniters=1, disable=False
        )
        return tqdm(steps, label, leave=False, **options)
    return tqdm(steps, label, delay=2, mininterval=1, leave=False, **options)


def announce(message: str) -> None:
    if not os.environ.get("TQDM_DISABLE"):
        print(message, file=sys.stderr, flush=True)


def format_duration(seconds: float) -> str:
    """Round to the largest unit of which there are at least two.

    >>> [format_duration(seconds) for seconds in (0.2, 50, 400, 40000)]
    ['1 s', '50 s', '7 min', '11 h']
    """
    for unit, size in [("h", 3600), ("min", 60)]:
        if seconds >= 2 * size:
            return f"{round(seconds / size):,} {unit}"
    return f"{max(1, round(seconds))} s"
