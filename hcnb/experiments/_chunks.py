"""`map_chunks`: a slow function of an array's rows, cached chunk by chunk.

Each chunk is saved with digests of the files that it came from, so that it can follow them.
"""

import os
import sysconfig
import warnings
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

import numpy as np
from filelock import FileLock, Timeout

from hcnb._checks import as_array, whole_number
from hcnb._files import Arrays, Snapshot, cache_dir
from hcnb._progress import progress
from hcnb.experiments import _watch
from hcnb.experiments._cache import stage
from hcnb.experiments._fingerprint import Findings, Named, fingerprint, first_fingerprint
from hcnb.experiments._parameters import Parameters
from hcnb.experiments._spelling import flag

_CHANGED = "changed while it was read"  # it equals no digest, so the chunk is computed again
_SYSTEM_FOLDERS = ("/dev", "/proc", "/sys", sysconfig.get_path("stdlib"))
_LIBRARY_FOLDERS = {"site-packages", "dist-packages", "__pycache__"}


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
    """One function's results."""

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
        self._file_digests: dict[tuple, str] = {}  # many chunks may read one large file
        self.missing: set[str] = set()  # files that are gone, though a cached chunk came from them
        self._cache_folder = cache_dir(params.output_dir).absolute()
        (self._cache_folder / "chunks").mkdir(parents=True, exist_ok=True)

    def result(self, chunk: np.ndarray, wait: bool) -> np.ndarray:
        snapshot = self._snapshot(chunk, self._code, fingerprint)
        named = _named_files(chunk)
        with FileLock(f"{snapshot.path}.lock", timeout=-1 if wait else 0):
            saved = None if self._recompute else snapshot.load()
            if saved and self._is_current(saved, named):
                return saved["result"]
            with _OpenedFiles(named) as opened:
                is_new = saved is None and not self._recompute
                result = self._by_first_rules(chunk, named) if is_new else None
                if result is None:
                    result = self._compute(chunk)
            inputs = np.array(self._input_digests(opened, named), str)
            # Only now is an earlier result replaced, so a failure loses nothing.
            snapshot.save({"result": result, "inputs": inputs})
            return result

    def _snapshot(self, chunk: np.ndarray, code: str, digest: Callable[[Any], str]) -> Snapshot:
        snapshot = stage(self._params, "chunks/chunk", (), code, digest(chunk))
        wrapped = _as_earlier_releases_read(chunk)
        if wrapped is None:
            return snapshot
        earlier = stage(self._params, "chunks/chunk", (), code, digest(wrapped))
        return earlier if earlier.path and earlier.path.exists() else snapshot

    def _compute(self, chunk: np.ndarray) -> np.ndarray:
        result = as_array("function", self._function(chunk.copy()))
        if result.shape[:1] != chunk.shape[:1] or result.dtype.hasobject:
            raise ValueError(
                f"function gives an array of {result.dtype} with shape {result.shape} for "
                f"{len(chunk)} rows: it must give one row of numbers or text for each"
            )
        return result

    def _is_current(self, saved: Arrays, named: list[str]) -> bool:
        digests = dict(saved["inputs"].tolist())
        if any(name not in digests for name in named):  # a file has appeared
            return False
        changed = [name for name in digests if self._file_digest(name) != digests[name]]
        if any(self._file_digest(name) != _watch.MISSING for name in changed):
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
        snapshot = self._snapshot(chunk, self._first_code, first_fingerprint)
        saved = snapshot.load()
        if saved is None or snapshot.path is None:
            return None
        saved_at = snapshot.path.stat().st_mtime_ns
        for name in named:
            status = Path(name).stat()
            if max(status.st_mtime_ns, status.st_ctime_ns) >= saved_at:
                return None
        return saved["result"]

    def _input_digests(self, opened: "_OpenedFiles", named: list[str]) -> list[tuple[str, str]]:
        """Leaves out software and what the function itself wrote, unless a row names it."""
        digests = []
        for name, stamp in opened.read.copy().items():
            path = Path(name).absolute()
            is_output = name in opened.written or path.is_relative_to(self._cache_folder)
            if name not in named and (is_output or _is_software(path)):
                continue
            digest = self._file_digest(name)
            digests.append((name, digest if _stamp(name) == stamp else _CHANGED))
        return digests

    def _file_digest(self, name: str) -> str:
        key = name, _stamp(name)
        if key not in self._file_digests:
            self._file_digests[key] = _watch.content_digest(Path(name))
        return self._file_digests[key]


class _OpenedFiles:
    """Notes what any thread opens meanwhile, since the function may read in threads of its own."""

    def __init__(self, named: list[str]) -> None:
        self.read = {name: _stamp(name) for name in named}  # each stamp is from before the reading
        self.written: set[str] = set()

    def __enter__(self) -> Self:
        _watch.add_listener(self._note)
        return self

    def __exit__(self, *_error: object) -> None:
        _watch.remove_listener(self._note)

    def _note(self, name: str, use: _watch.Use) -> None:
        if use is _watch.Use.WRITE:
            self.written.add(name)
        elif use is not _watch.Use.REPLACE and name not in self.read:
            self.read[name] = _stamp(name)


def _as_earlier_releases_read(chunk: np.ndarray) -> np.ndarray | None:
    """They wrapped each object of a list, such as a Path, in an array with no dimensions.

    That changed the chunk's name in the cache. None means that this chunk was never wrapped.
    """
    if chunk.dtype != object:
        return None
    try:
        wrapped = np.frompyfunc(np.asarray, 1, 1)(chunk)
    except Exception:  # an object may refuse to be an array, with an error of any kind
        return None
    return None if any(entry.ndim for entry in wrapped.flat) else wrapped


def _named_files(rows: np.ndarray) -> list[str]:
    """The entries that name a file. A library written in C opens those without Python's notice."""
    if rows.dtype.kind not in "OSTU":  # objects, and the three kinds of text
        return []
    names = (os.fsdecode(each) for each in rows.flat if isinstance(each, str | bytes | os.PathLike))
    # `Path.is_file` would raise for a text that is too long to be a name.
    return [str(name) for name in names if os.path.isfile(name)]  # noqa: PTH113


def _is_software(path: Path) -> bool:
    """Code is left to the fingerprint, which knows which edits matter."""
    if path.is_relative_to("/dev/shm"):  # a usual place for data
        return False
    is_installed = any(part in _LIBRARY_FOLDERS for part in path.parts)
    return is_installed or path.suffix == ".py" or any(map(path.is_relative_to, _SYSTEM_FOLDERS))


def _stamp(name: str) -> tuple | None:
    """It changes whenever the file does, and is far quicker than a digest."""
    try:
        status = Path(name).stat()
    except (OSError, ValueError):
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
