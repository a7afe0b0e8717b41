"""Where files are, and how they are read and written: atomically, and with no pickle."""

import errno
import hashlib
import json
import os
import pickle
import stat
import string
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
Location = str | os.PathLike[str]
SNAPSHOT_SECONDS = 10.0
PARTIAL_SUFFIX = ".hcnb-partial"
_ABANDONED_SECONDS = 60  # a notebook that is open in Jupyter may be writing a newer file
# Environment variables that `hcnb run` sets for a job.
SHARED_CACHE = "_HCNB_CACHE_DIR"
RUN_FOLDER = "_HCNB_RUN_DIR"  # where the jobs hand their results on, until the command ends
REMAKE = "_HCNB_REMAKE"  # if set, the committed records are being made again, and are not read
JOB_ROWS = "_HCNB_ROWS"  # the file for its rows of results.csv, which the run gathers
_KINDS = {  # what each format of document holds
    "hcnb-audit": "an audit",
    "hcnb-audit-plan": "an audit plan",
    "hcnb-certificate": "a certificate",
    "hcnb-labels": "the labels of a Pool",
    "hcnb-result": "the result of a sweep",
    "hcnb-study": "a study's measurements",
}
_ANY_VERSION = 10**6
_BASE64 = f"{string.ascii_letters}{string.digits}+/=".encode()

# Folders. A wheel holds the shipped files inside the package, and a checkout has them beside it.

_PACKAGE = Path(__file__).resolve().parents[1]
_INSTALLED = (_PACKAGE / "_shipped").is_dir()
SHIPPED = _PACKAGE / "_shipped" if _INSTALLED else _PACKAGE.parent
NOTEBOOKS = SHIPPED / "notebooks"
PARAMS = SHIPPED / "params"
RECORDS = SHIPPED / "outputs" / "records"


def shipped_names() -> list[str]:
    return sorted(file.stem for file in PARAMS.glob("*.yaml"))


def default_output_dir() -> Path:
    """The checkout's outputs/ from anywhere inside it, and ./outputs from anywhere else."""
    scratch = os.environ.get("_HCNB_OUTPUT_DIR")  # for tests, which must start with no cache
    if scratch:
        return Path(scratch)
    in_checkout = not _INSTALLED and Path.cwd().is_relative_to(SHIPPED)
    return (SHIPPED if in_checkout else Path.cwd()) / "outputs"


def cache_dir(output_dir: Path) -> Path:
    """The combinations of a grid have output folders of their own, and share one cache."""
    return Path(os.environ.get(SHARED_CACHE) or output_dir / "cache")


def default_download_dir() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "hcnb"


# Writing a file whole or not at all


@contextmanager
def atomic_write(path: Path, is_locked: bool = False) -> Iterator[BinaryIO]:
    """Yield a file that replaces `path` only once it is complete.

    A symbolic link stays, and its target is replaced. The permissions stay as they were.
    `is_locked` says that nobody else can be writing `path`. The partial file then has a fixed
    name, so this write removes the one that a killed write has left.
    """
    target = Path(os.path.realpath(path))
    mark = repr_digest(target.name) if is_locked else uuid.uuid4().hex
    partial = target.with_name(f".{mark}{PARTIAL_SUFFIX}")
    try:
        if path.is_char_device() or path.is_block_device() or path.is_fifo():
            raise OSError(errno.EINVAL, "it is a device or a pipe, and not a file")
        target.parent.mkdir(parents=True, exist_ok=True)
        partial.unlink(missing_ok=True)  # it may be another user's, and so not writable
        with partial.open("xb") as file:
            _copy_permissions(target, partial)
            yield file
            file.flush()
            os.fsync(file.fileno())  # a network disk may report that it is full only now
        partial.replace(target)
    except OSError as error:
        if error.errno is None:
            raise
        raise OSError(error.errno, f"cannot write {path}: {error.strerror}") from None
    finally:
        with suppress(OSError):
            partial.unlink()


def remove_abandoned_files(folder: Path) -> None:
    """A killed process may leave files that were only partly written, anywhere below `folder`."""
    for file in folder.rglob(f".*{PARTIAL_SUFFIX}"):
        with suppress(OSError):
            if time.time() - file.stat().st_mtime > _ABANDONED_SECONDS:
                file.unlink()


def _copy_permissions(source: Path, copy: Path) -> None:
    """Copy the group, owner and mode, as far as this user and this file system allow."""
    if not source.is_file():
        return
    status = source.stat()
    if hasattr(os, "chown"):
        with suppress(OSError):
            os.chown(copy, -1, status.st_gid)
            os.chown(copy, status.st_uid, -1)  # last, since only root may do it
    with suppress(OSError):
        copy.chmod(stat.S_IMODE(status.st_mode))


def check_replaceable(file: Path, kind: str, is_spent: Callable[[], bool]) -> None:
    """The rule for every file that a user names: we replace only our own, and lose nothing.

    `is_spent` says whether the file is an earlier one of this `kind`, with no label or plan that
    the new one would lack.
    """
    if file.is_file() and file.stat().st_size and not is_spent():
        raise ValueError(
            f"{file} already holds something other than an earlier {kind}: choose a new name"
        )


def write_text(path: Path, text: str) -> None:
    with atomic_write(path) as file:
        file.write(text.encode())


# Arrays


def write_arrays(path: Path, arrays: Mapping[str, Any], compress: bool = False) -> None:
    save = np.savez_compressed if compress else np.savez
    with atomic_write(path) as file:
        save(file, **arrays)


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
    """The SHA-256 of their types, shapes and values."""
    content = hashlib.sha256()
    for array in arrays:
        content.update(f"{array.dtype.str}{array.shape}".encode())
        if array.dtype.hasobject:  # such as paths, whose bytes in the array are only addresses
            content.update(pickle.dumps(array.tolist()))
        else:
            content.update(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
    return content.hexdigest()


def repr_digest(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()


class Snapshot:
    """The latest state of one stage. With no path, nothing is kept."""

    def __init__(self, path: Path | None = None) -> None:
        self.path = path
        self._saved_at = time.monotonic()
        self.advanced = False  # whether the stage had any work left to do

    def load(self) -> Arrays | None:
        if self.path is None or not self.path.exists():
            return None
        try:
            return read_arrays(self.path)
        except ValueError as error:
            warnings.warn(f"{error}; computing it again", stacklevel=2)
            return None

    def load_or(self, compute: Callable[[], Arrays]) -> Arrays:
        """Load the result, or compute and save it. This suits a stage that cannot stop halfway."""
        saved = self.load()
        if saved is None:
            saved = compute()
            self.save(saved)
        return saved

    def is_due(self) -> bool:
        return time.monotonic() - self._saved_at >= SNAPSHOT_SECONDS

    def save(self, arrays: Mapping[str, Any]) -> None:
        if self.path is not None:
            write_arrays(self.path, arrays)
        self._saved_at = time.monotonic()
        self.advanced = True


# Documents: JSON that names its format and version, and ends with a checksum


def dump_document(
    kind: str, version: int, content: dict[str, Any], path: Location | None, replace: bool = True
) -> str:
    """Return the document's text, and write it to `path` too if there is one.

    It may replace another document of this kind. Without `replace`, only an identical one.
    """
    text = b"".join(_document_pieces(kind, version, content)).decode()
    if path is None:
        return text
    file = Path(path).expanduser()

    def is_spent() -> bool:
        with suppress(ValueError):
            earlier = parse_document(file, {kind: _ANY_VERSION})
            return replace or earlier == parse_document(text, {kind: version})
        return False

    check_replaceable(file, kind.removeprefix("hcnb-") if replace else "copy of it", is_spent)
    write_text(file, text)
    return text


def write_document(
    kind: str, version: int, content: dict[str, Any], path: Path, is_locked: bool = False
) -> None:
    """Write the same text as `dump_document`, without ever holding all of it in memory."""
    with atomic_write(path, is_locked) as file:
        file.writelines(_document_pieces(kind, version, content))


def _document_pieces(kind: str, version: int, content: dict[str, Any]) -> Iterator[bytes]:
    """JSON with one line for each field."""
    document = {"format": kind, "version": version, **content}
    yield b"{\n"
    for name, value in document.items():
        yield f"  {json.dumps(name)}: ".encode()
        yield from _json_pieces(value, canonical=False)
        yield b",\n"
    yield f'  "checksum": "{_checksum(document)}"\n}}\n'.encode()


def _json_pieces(value: Any, canonical: bool) -> Iterator[bytes]:
    """The value as JSON, in pieces, so that only one long text at a time is copied.

    A formatter may reorder keys or write 1.0 as 1. The `canonical` form is the same either way,
    since it has sorted keys, and a float for every number.
    """
    if isinstance(value, dict) and all(isinstance(key, str) for key in value):
        keys = sorted(value) if canonical else value
        yield b"{"
        for place, key in enumerate(keys):
            if place > 0:
                yield b", "
            yield f"{json.dumps(key)}: ".encode()
            yield from _json_pieces(value[key], canonical)
        yield b"}"
    elif isinstance(value, list) and all(isinstance(part, str) for part in value):
        yield b"["
        for place, part in enumerate(value):
            if place > 0:
                yield b", "
            yield from _json_pieces(part, canonical)
        yield b"]"
    elif isinstance(value, str) and _is_base64(value):
        # Nearly all of a large file is base64, and JSON's search for things to escape is slow.
        yield from (b'"', value.encode(), b'"')
    elif canonical:
        with_floats = json.loads(json.dumps(value), parse_int=float)
        yield json.dumps(with_floats, sort_keys=True).encode()
    else:
        yield json.dumps(value, allow_nan=False).encode()


def _is_base64(text: str) -> bool:
    return text.isascii() and not text.encode().translate(None, delete=_BASE64)


def is_text(source: Location) -> bool:
    """Whether it is a document itself, perhaps after a byte-order mark, and not a path."""
    return isinstance(source, str) and source.removeprefix("\ufeff").lstrip().startswith("{")


def parse_document(
    source: Location, newest: dict[str, int], unchecked: str | None = None
) -> dict[str, Any]:
    """`source` is a path or the text itself. `newest` is the latest version of each format.

    `unchecked` names a format that has no checksum.
    """
    name = "the text" if is_text(source) else os.fspath(source)
    try:
        saved = str(source).encode() if is_text(source) else Path(source).expanduser().read_bytes()
        document = json.loads(saved)
        kind = document["format"]
        version = document["version"]
        is_other_kind = kind in _KINDS and kind not in newest
        is_too_new = not is_other_kind and version > newest[kind]
    except (ValueError, TypeError, KeyError, RecursionError):
        raise ValueError(f"{name} is damaged, or is not one of: {', '.join(newest)}") from None
    if is_other_kind:
        wanted = " or ".join(_KINDS[each] for each in newest)
        raise ValueError(f"{name} holds {_KINDS[kind]}, and not {wanted}: hcnb.load opens it")
    if is_too_new:
        raise ValueError(
            f"{name} is {kind} version {version}, and this release reads up to version "
            f"{newest[kind]}: upgrade hcnb"
        )
    if kind != unchecked and document.pop("checksum", None) != _checksum(document):
        raise ValueError(f"{name} was edited or damaged after it was saved: its checksum differs")
    return document


def _checksum(document: dict[str, Any]) -> str:
    content = hashlib.sha256()
    for piece in _json_pieces(document, canonical=True):
        content.update(piece)
    return content.hexdigest()
