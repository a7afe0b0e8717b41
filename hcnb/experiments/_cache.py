"""The cache of the output folder: how a stage's file is named, and a stage cut into chunks."""

import hashlib
import inspect
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
from filelock import FileLock, Timeout

from hcnb._checks import as_array, whole_number
from hcnb._files import Arrays, Snapshot
from hcnb._progress import progress
from hcnb.experiments._fingerprint import first_fingerprint as fingerprint
from hcnb.experiments._parameters import RunParameters


def stage(params: RunParameters, name: str, code: tuple[Any, ...], *inputs: object) -> Snapshot:
    """A stage's file is named by its inputs and by the source of all that computes it.

    `code` holds packages, modules and functions, not their names, so a rename cannot drop one.
    """
    key = repr((torch.__version__, [*map(_source_digest, code)], inputs)).encode()
    file = f"{name}-{hashlib.sha256(key).hexdigest()[:24]}.npz"
    return Snapshot(params.output_dir / "cache" / file)


@cache  # an edit on disk must not rename the results of the code that is already loaded
def _source_digest(code: Any) -> str:
    files = [file for folder in getattr(code, "__path__", ()) for file in Path(folder).glob("*.py")]
    sources = [file.read_bytes() for file in sorted(files)] or inspect.getsource(code)
    return hashlib.sha256(repr(sources).encode()).hexdigest()


def map_chunks(
    function: Callable[[np.ndarray], Any], array: Any, params: RunParameters, size: int = 100
) -> np.ndarray:
    """Apply a slow function, such as a frozen backbone, to an array's rows. Each chunk is cached.

    So an interrupted call resumes, and jobs that run at once share the work.

    Parameters
    ----------
    function : callable
        From an array of rows to as many results. A change to it, or to anything that it refers
        to, is noticed.
    array : array
    params : from `parameters`
        Gives the folder of the cache.
    size : int
        The rows in a chunk.

    Examples
    --------
    >>> map_chunks(lambda rows: 2 * rows, [1, 2, 3], params, size=2).tolist()
    [2, 4, 6]
    """
    rows, size, code = as_array("array", array), whole_number("size", size), fingerprint(function)
    chunks = [rows[start : start + size] for start in range(0, len(rows), size)]

    def result(chunk: np.ndarray, timeout: float) -> np.ndarray:
        def compute() -> Arrays:
            found = as_array("function", function(chunk.copy()))
            if found.shape[:1] != chunk.shape[:1] or found.dtype.hasobject:
                raise ValueError(
                    f"function gives {found.shape} for {len(chunk)} rows: it must give one each"
                )
            return {"result": found}

        snapshot = stage(params, "chunks/chunk", (), code, fingerprint(chunk))
        with FileLock(f"{snapshot.path}.lock", timeout):
            return snapshot.load_or(compute)["result"]

    (params.output_dir / "cache" / "chunks").mkdir(parents=True, exist_ok=True)
    done = {}
    for place, chunk in enumerate(progress("Chunks", chunks, in_jobs=True, unit="chunk")):
        with suppress(Timeout):  # another job has this one
            done[place] = result(chunk, timeout=0)
    return np.concatenate([done[n] if n in done else result(c, -1) for n, c in enumerate(chunks)])
