"""Hold an output folder for one run."""

import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from hcnb._files import PARTIAL_SUFFIX, write_text
from hcnb._suite.sweep import receipts

_WRITTEN = (".", "cache", "cache/jobs", "executed", "figures", "records", "results")
_ABANDONED_SECONDS = 60  # a notebook that is open in Jupyter may be writing a newer one


@contextmanager
def held(output_dir: Path, run: str) -> Iterator[None]:
    """The system frees the lock when its process ends, so a killed run leaves none."""
    lock = FileLock(receipts.folder(output_dir) / "lock", timeout=0)
    try:
        receipts.folder(output_dir).mkdir(parents=True, exist_ok=True)
        lock.acquire()
    except Timeout:
        raise OSError(
            f"another `hcnb run` is using {output_dir}: wait for it, or pass another --out"
        ) from None
    except OSError as error:
        raise OSError(f"cannot write to {output_dir}: {error.strerror}") from None
    try:
        _remove_abandoned(output_dir)
        write_text(_marker(output_dir), run)
        yield
    finally:
        lock.release()


def is_held_by(output_dir: Path, run: str) -> bool:
    """On a worker, this also shows that it sees the same folder as the driver."""
    try:
        return _marker(output_dir).read_text() == run
    except OSError:
        return False


def _marker(output_dir: Path) -> Path:
    return receipts.folder(output_dir) / "run"


def _remove_abandoned(output_dir: Path) -> None:
    for name in _WRITTEN:
        for file in (output_dir / name).glob(f".*{PARTIAL_SUFFIX}"):
            with suppress(OSError):
                if time.time() - file.stat().st_mtime > _ABANDONED_SECONDS:
                    file.unlink()
