"""`map_chunks`: a slow function of an array's rows, cached chunk by chunk."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np
from filelock import FileLock, Timeout

from hcnb.experiments.readers import Parameters
from hcnb.experiments.reuse import Call, hand_on, handed_on, run_folder
from hcnb.experiments.spelling import flag
from hcnb.plumbing.checks import as_array, whole_number
from hcnb.plumbing.files import Snapshot, array_digest, cache_dir, repr_digest
from hcnb.plumbing.progress import progress


def map_chunks(
    function: Callable[[np.ndarray], Any],
    array: Any,
    params: Parameters,
    size: int = 100,
    *,
    recompute: bool = False,
    key: str | None = None,
) -> np.ndarray:
    """Apply a slow function, such as a frozen backbone, to an array's rows, a chunk at a time.

    Parameters
    ----------
    function : callable
        From an array of rows to as many results. It must not depend on the checkpoint or the seed.
    array : array
    params : from `parameters`
    size : int
        The rows in a chunk.
    recompute : bool
        Compute every chunk again. `params.recompute` alone does not, since that may take hours.
    key : str, optional
        With a key, such as "v1", each chunk is cached, and an interrupted call resumes.
        Change it when you change the function, or a file that the function reads.

    Examples
    --------
    >>> map_chunks(lambda rows: 2 * rows, [1, 2, 3], params, size=2).tolist()
    [2, 4, 6]
    """
    rows = as_array("array", array)
    size = whole_number("size", size)
    recompute = flag("recompute", recompute)
    chunks = [rows[start : start + size] for start in range(0, len(rows), size)]
    # With no key, the combinations of a grid share nothing, and each has its own output folder.
    call = Call(params, key, [function], () if key else params.output_dir, has_runs=False)
    folder = cache_dir(params.output_dir) if key else run_folder()

    def result_of(chunk: np.ndarray, wait: bool) -> np.ndarray:
        if folder is None:
            return _apply(function, chunk)
        name = repr_digest((call.digest, call.place, array_digest(chunk)))
        file = folder / "chunks" / f"chunk-{name[:24]}.npz"
        with FileLock(f"{file}.lock", timeout=-1 if wait else 0):
            saved = Snapshot(file).load() if handed_on(file) or not recompute else None
            if saved is None:
                saved = {"result": _apply(function, chunk)}
                Snapshot(file).save(saved)
                hand_on(file, "computed")
            elif not handed_on(file):
                call.report_reuse()
            return saved["result"]

    results = {}
    for place, chunk in enumerate(progress("Chunks", chunks, in_jobs=True, unit="chunk")):
        with suppress(Timeout):  # another job has this one
            results[place] = result_of(chunk, wait=False)
    for place, chunk in enumerate(chunks):
        if place not in results:
            results[place] = result_of(chunk, wait=True)
    return np.concatenate([results[place] for place in range(len(chunks))])


def _apply(function: Callable[[np.ndarray], Any], chunk: np.ndarray) -> np.ndarray:
    result = as_array("function", function(chunk.copy())).copy()  # it may refill one buffer
    if result.shape[:1] != chunk.shape[:1] or result.dtype.hasobject:
        raise ValueError(
            f"function gives an array of {result.dtype} with shape {result.shape} for "
            f"{len(chunk)} rows: it must give one row of numbers or text for each"
        )
    return result
