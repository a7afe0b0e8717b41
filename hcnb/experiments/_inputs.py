"""The files that a user's function reads, so that its cached result can follow them."""

import hashlib
import os
import sys
import sysconfig
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

import numpy as np

MISSING = "missing"
_CHANGED = "changed while it was read"  # it equals no digest, so the result is computed again
_LISTINGS = ("os.listdir", "os.scandir")
_SYSTEM_FOLDERS = ("/dev", "/proc", "/sys", sysconfig.get_path("stdlib"))
_LIBRARY_FOLDERS = {"site-packages", "dist-packages", "__pycache__"}


@dataclass(eq=False)
class Reads:
    """The files and folders that were opened, each with its stamp from before it was read."""

    stamps: dict[str, tuple | None] = field(default_factory=dict)
    written: set[str] = field(default_factory=set)

    def note(self, name: str) -> None:
        if name not in self.stamps:
            self.stamps[name] = _stamp(name)


class Contents:
    """Digests of files. One that many chunks read, such as a backbone, is digested once."""

    def __init__(self, cache_folder: Path) -> None:
        self._cache_folder = cache_folder.absolute()
        self._known: dict[tuple, str] = {}

    def digest(self, name: str) -> str:
        key = (name, _stamp(name))
        if key not in self._known:
            self._known[key] = _digest(Path(name))
        return self._known[key]

    def of_inputs(self, reads: Reads, named: list[str]) -> dict[str, str]:
        """Leaves out software and what the function itself wrote, unless a row names it."""
        digests = {}
        for name, stamp in reads.stamps.copy().items():
            path = Path(name).absolute()
            is_ours = path.is_relative_to(self._cache_folder)
            is_other = name in reads.written or is_ours or _is_software(path)
            if is_other and name not in named:
                continue
            digest = self.digest(name)
            digests[name] = digest if _stamp(name) == stamp else _CHANGED
        return digests


def named_files(rows: np.ndarray) -> list[str]:
    """The entries that name a file. A library written in C opens those without Python's notice."""
    if rows.dtype.kind not in "OSTU":
        return []
    # `as_array` wraps each Path of a list in an array with no dimensions.
    entries = (row[()] if isinstance(row, np.ndarray) else row for row in rows.flat)
    names = (os.fsdecode(each) for each in entries if isinstance(each, str | bytes | os.PathLike))
    # `Path.is_file` would raise for a text that is too long to be a name.
    return [str(name) for name in names if os.path.isfile(name)]  # noqa: PTH113


_watchers: list[Reads] = []


@contextmanager
def watching() -> Iterator[Reads]:
    """Notes what any thread opens meanwhile, since the function may read in threads of its own."""
    _listen()
    reads = Reads()
    _watchers.append(reads)
    try:
        yield reads
    finally:
        _watchers.remove(reads)


@cache  # Python cannot remove an audit hook, so there is only ever one
def _listen() -> None:
    sys.addaudithook(_on_event)


def _on_event(event: str, arguments: tuple) -> None:
    if not _watchers or event not in ("open", *_LISTINGS) or isinstance(arguments[0], int):
        return
    if event in _LISTINGS and "importlib" in sys._getframe(1).f_code.co_filename:
        return  # every import lists the notebook's folder
    name = str(os.fsdecode(arguments[0] or "."))
    is_write = event == "open" and arguments[2] & (os.O_WRONLY | os.O_CREAT)
    for reads in _watchers.copy():
        if is_write:
            reads.written.add(name)
        else:
            reads.note(name)


def _is_software(path: Path) -> bool:
    """Code is left to the fingerprint, which knows which edits matter."""
    if path.is_relative_to("/dev/shm"):  # a usual place for data
        return False
    is_installed = any(part in _LIBRARY_FOLDERS for part in path.parts)
    return is_installed or path.suffix == ".py" or any(map(path.is_relative_to, _SYSTEM_FOLDERS))


def _stamp(name: str) -> tuple | None:
    try:
        status = Path(name).stat()
    except (OSError, ValueError):
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _digest(path: Path) -> str:
    """Of the content, so that copying or touching a file loses no result."""
    try:
        if path.is_dir():
            names = sorted(entry.name for entry in path.iterdir())
            return hashlib.sha256(repr(names).encode()).hexdigest()
        if not path.is_file():  # reading a pipe would wait for ever
            return MISSING
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except (OSError, ValueError):
        return MISSING
