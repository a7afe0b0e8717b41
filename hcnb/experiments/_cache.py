"""The cache of the output folder: how a stage's file is named, and a stage cut into chunks."""

import hashlib
import inspect
import warnings
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
from filelock import FileLock, Timeout

from hcnb._checks import as_array, whole_number
from hcnb._files import Arrays, Snapshot, cache_dir
from hcnb._progress import progress
from hcnb.experiments import _inputs
from hcnb.experiments._fingerprint import Findings, Named, fingerprint, first_fingerprint
from hcnb.experiments._parameters import Parameters
from hcnb.experiments._spelling import flag


def stage(params: Parameters, name: str, code: tuple[Any, ...], *inputs: object) -> Snapshot:
    """A stage's file is named by its inputs and by the source of all that computes it.

    `code` holds packages, modules and functions, not their names, so a rename cannot drop one.
    """
    key = repr((torch.__version__, [*map(_source_digest, code)], inputs)).encode()
    file = f"{name}-{hashlib.sha256(key).hexdigest()[:24]}.npz"
    return Snapshot(cache_dir(params.output_dir) / file)


@cache  # an edit on disk must not rename the results of the code that is already loaded
def _source_digest(code: Any) -> str:
    folders = getattr(code, "__path__", ())  # only a package has any
    files = [file for folder in folders for file in Path(folder).rglob("*.py")]
    sources = [file.read_bytes() for file in sorted(files)] or inspect.getsource(code)
    return hashlib.sha256(repr(sources).encode()).hexdigest()


def map_chunks(
    function: Callable[[np.ndarray], Any],
    array: Any,
    params: Parameters,
    size: int = 100,
    *,
    recompute: bool = False,
) -> np.ndarray:
    """Apply a slow function, such as a frozen backbone, to an array's rows. Each chunk is cached.

    So an interrupted call resumes, and jobs that run at once share the work.

    Parameters
    ----------
    function : callable
        From an array of rows to as many results. A change to it, or to anything that it refers
        to, is noticed. So is a change to a file that it opens.
    array : array
        Where a row names a file, a change to that file is noticed too.
    params : from `parameters`
        Gives the folder of the cache.
    size : int
        The rows in a chunk.
    recompute : bool
        Compute every chunk again. `params.recompute` alone does not, since that may take hours.

    Examples
    --------
    >>> map_chunks(lambda rows: 2 * rows, [1, 2, 3], params, size=2).tolist()
    [2, 4, 6]
    """
    rows = as_array("array", array)
    size = whole_number("size", size)
    chunks = [rows[start : start + size] for start in range(0, len(rows), size)]
    store = _ChunkStore(function, params, flag("recompute", recompute))

    results = {}
    for place, chunk in enumerate(progress("Chunks", chunks, in_jobs=True, unit="chunk")):
        with suppress(Timeout):  # another job has this one
            results[place] = store.result(chunk, wait=False)
    for place, chunk in enumerate(chunks):
        if place not in results:
            results[place] = store.result(chunk, wait=True)
    if store.missing:
        warnings.warn(
            f"{len(store.missing):,} of the files that the function read can no longer be read, "
            f"such as {min(store.missing)}. Their cached results are used: pass recompute=True "
            "to compute them again",
            stacklevel=2,
        )
    return np.concatenate([results[place] for place in range(len(chunks))])


class _ChunkStore:
    """One function's results. Each chunk is saved with digests of the files that it came from."""

    def __init__(
        self, function: Callable[[np.ndarray], Any], params: Parameters, recompute: bool
    ) -> None:
        self._function = function
        self._params = params
        self._recompute = recompute
        self._first_code = first_fingerprint(function)
        self._findings = Findings()
        self._code = fingerprint(Named("function", function), findings=self._findings)
        self._findings.warn()
        self._contents = _inputs.Contents(cache_dir(params.output_dir))
        self.missing: set[str] = set()  # files that are gone, though a cached chunk came from them
        (cache_dir(params.output_dir) / "chunks").mkdir(parents=True, exist_ok=True)

    def result(self, chunk: np.ndarray, wait: bool) -> np.ndarray:
        snapshot = stage(self._params, "chunks/chunk", (), self._code, fingerprint(chunk))
        named = _inputs.named_files(chunk)
        with FileLock(f"{snapshot.path}.lock", timeout=-1 if wait else 0):
            saved = None if self._recompute else snapshot.load()
            if saved and self._is_current(saved, named):
                return saved["result"]
            with _inputs.watching() as reads:
                for name in named:
                    reads.note(name)
                is_new = saved is None and not self._recompute
                result = self._by_first_rules(chunk, named) if is_new else None
                if result is None:
                    result = self._compute(chunk)
            digests = self._contents.of_inputs(reads, named)
            # Only now is an earlier result replaced, so a failure loses nothing.
            snapshot.save({"result": result, "inputs": np.array([*digests.items()], str)})
            return result

    def _compute(self, chunk: np.ndarray) -> np.ndarray:
        found = as_array("function", self._function(chunk.copy()))
        if found.shape[:1] != chunk.shape[:1] or found.dtype.hasobject:
            raise ValueError(
                f"function gives {found.shape} for {len(chunk)} rows: it must give one each"
            )
        return found

    def _is_current(self, saved: Arrays, named: list[str]) -> bool:
        digests = dict(saved["inputs"].tolist())
        if not digests.keys() >= {*named}:  # a file has appeared
            return False
        changed = [name for name in digests if self._contents.digest(name) != digests[name]]
        if any(self._contents.digest(name) != _inputs.MISSING for name in changed):
            return False
        # People delete raw data once they have its features, and nothing could compute them again.
        self.missing.update(changed)
        return True

    def _by_first_rules(self, chunk: np.ndarray, named: list[str]) -> np.ndarray | None:
        """The result that was cached with no list of files, if it is still safe to use."""
        if self._findings.is_beyond_first_rules:
            return None
        if self._findings.may_read_files and not named:
            return None  # nothing says which files it read
        key = self._first_code, first_fingerprint(chunk)
        snapshot = stage(self._params, "chunks/chunk", (), *key)
        saved = snapshot.load()
        if saved is None or snapshot.path is None:
            return None
        saved_at = snapshot.path.stat().st_mtime_ns
        for name in named:
            status = Path(name).stat()
            if max(status.st_mtime_ns, status.st_ctime_ns) >= saved_at:
                return None
        return saved["result"]
