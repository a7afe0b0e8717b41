"""Watch which files this process opens, and digest their content.

It listens to Python's audit events, so no code has to report its own files.
"""

import hashlib
import os
import sys
from collections.abc import Callable
from enum import Enum, auto
from functools import cache
from pathlib import Path

MISSING = "missing"  # the digest of a file that cannot be read
_LISTINGS = ("os.listdir", "os.scandir")


class Use(Enum):
    READ = auto()  # a file is read, or a folder is listed
    UPDATE = auto()  # a file is opened for both. np.memmap does that by default, even to read
    WRITE = auto()
    REPLACE = auto()  # another file is renamed to it


Listener = Callable[[str, Use], None]
_listeners: list[Listener] = []


def add_listener(listener: Listener) -> None:
    """It is told of each file that any thread uses, before the file is opened."""
    _install_hook()
    _listeners.append(listener)


def remove_listener(listener: Listener) -> None:
    _listeners.remove(listener)


@cache  # Python cannot remove an audit hook, so there is only ever one
def _install_hook() -> None:
    sys.addaudithook(_on_event)


def _on_event(event: str, arguments: tuple) -> None:
    if not _listeners:
        return
    if event == "open":
        name, _mode, flags = arguments
        use = _use_of(flags)
    elif event == "os.rename":
        name = arguments[1]
        use = Use.REPLACE
    elif event in _LISTINGS:
        if "importlib" in sys._getframe(1).f_code.co_filename:
            return  # every import lists the notebook's folder
        name = arguments[0]
        use = Use.READ
    else:
        return
    if isinstance(name, int):  # a descriptor, whose file was seen when it was opened
        return
    for listener in _listeners.copy():
        listener(str(os.fsdecode(name or ".")), use)


def _use_of(flags: int) -> Use:
    if flags & (os.O_WRONLY | os.O_CREAT):
        return Use.WRITE
    return Use.UPDATE if flags & os.O_RDWR else Use.READ


def content_digest(path: Path, hidden: tuple[str, ...] = ()) -> str:
    """Of a file's content, so that copying or touching it changes nothing.

    Of a folder, it covers the names of the entries, apart from those that start like `hidden`.
    """
    try:
        if path.is_dir():
            names = (entry.name for entry in path.iterdir())
            return repr_digest(sorted(name for name in names if not name.startswith(hidden)))
        if not path.is_file():  # reading a pipe would wait for ever
            return MISSING
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except (OSError, ValueError):
        return MISSING


def repr_digest(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()
