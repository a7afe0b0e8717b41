"""Atomic writes, array files without pickle, and the snapshots that long stages resume from."""

import hashlib
import os
import time
import uuid
import warnings
import zipfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

Arrays = dict[str, np.ndarray]
SNAPSHOT_SECONDS = 10.0
PARTIAL_SUFFIX = ".hcnb-partial"


@contextmanager
def atomic_write(path: Path) -> Iterator[BinaryIO]:
    """Yield a file that replaces `path` only once it is complete."""
    partial = path.with_name(f".{uuid.uuid4().hex}{PARTIAL_SUFFIX}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())  # a network disk may report that it is full only now
        partial.replace(path)
    except OSError as error:
        if error.errno is None:
            raise
        raise OSError(error.errno, f"cannot write {path}: {error.strerror}") from None
    finally:
        with suppress(OSError):
            partial.unlink()


def write_text(path: Path, text: str) -> None:
    with atomic_write(path) as file:
        file.write(text.encode())


def write_arrays(path: Path, arrays: Mapping[str, Any], compress: bool = False) -> None:
    with atomic_write(path) as file:
        (np.savez_compressed if compress else np.savez)(file, **arrays)


def read_arrays(path: Path) -> Arrays:
    """Read a whole .npz file. Its checksums catch a damaged or truncated one."""
    with path.open("rb") as file:
        try:
            with zipfile.ZipFile(file) as archive:
                return dict(_members(archive))
        except Exception as error:  # zipfile and NumPy raise a dozen kinds on damaged bytes
            raise ValueError(f"{path} is not a readable .npz file of numbers ({error})") from None


def _members(archive: zipfile.ZipFile) -> Iterator[tuple[str, np.ndarray]]:
    for member in archive.infolist():
        if member.comment:  # a wrong length, which hides the entries after it
            raise ValueError("its directory is damaged")
        with archive.open(member) as stream:
            if member.filename.endswith(".npy"):
                array = np.lib.format.read_array(stream, allow_pickle=False)
                if stream.read(1):  # the checksum is only compared at the end
                    raise ValueError(f"{member.filename} is longer than its header says")
                yield member.filename.removesuffix(".npy"), array


def array_digest(*arrays: np.ndarray) -> str:
    """SHA-256 of their types, shapes and values."""
    content = hashlib.sha256()
    for array in arrays:
        content.update(f"{array.dtype.str}{array.shape}".encode())
        content.update(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
    return content.hexdigest()


class Snapshot:
    """The latest state of one stage. With no path, nothing is kept."""

    def __init__(self, path: Path | None = None) -> None:
        self._path = path
        self._saved_at = time.monotonic()
        self.advanced = False  # whether the stage had any work left to do

    def load(self) -> Arrays | None:
        if self._path is None or not self._path.exists():
            return None
        try:
            return read_arrays(self._path)
        except ValueError as error:
            warnings.warn(f"{error}; computing it again", stacklevel=2)
            return None

    def load_or(self, compute: Callable[[], Arrays]) -> Arrays:
        """For a stage that has no state short of its result."""
        saved = self.load()
        if saved is None:
            self.save(saved := compute())
        return saved

    def is_due(self) -> bool:
        return time.monotonic() - self._saved_at >= SNAPSHOT_SECONDS

    def save(self, arrays: Mapping[str, Any]) -> None:
        if self._path is not None:
            write_arrays(self._path, arrays)
        self._saved_at, self.advanced = time.monotonic(), True
