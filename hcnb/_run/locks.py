"""Only one `hcnb run` at a time may use an output folder."""

import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from hcnb._files import PARTIAL_SUFFIX, write_text
from hcnb._run.jobs import state_folder

_WRITTEN_FOLDERS = (".", "cache", "cache/jobs", "executed", "figures", "records", "results")
_ABANDONED_SECONDS = 60  # a notebook that is open in Jupyter may be writing a newer file


@contextmanager
def lock(output_dir: Path, run_id: str) -> Iterator[None]:
    """The system frees the lock when its process ends, so a killed run leaves none."""
    folder = state_folder(output_dir)
    file_lock = FileLock(folder / "lock", timeout=0)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        file_lock.acquire()
    except Timeout:
        raise OSError(
            f"another `hcnb run` is using {output_dir}: wait for it, or pass another --out"
        ) from None
    except OSError as error:
        raise OSError(f"cannot write to {output_dir}: {error.strerror}") from None
    try:
        _remove_abandoned_files(output_dir)
        write_text(folder / "run", run_id)
        yield
    finally:
        file_lock.release()


def is_locked_by(output_dir: Path, run_id: str) -> bool:
    """On a worker, this also shows that it sees the same folder as the driver."""
    try:
        return (state_folder(output_dir) / "run").read_text() == run_id
    except OSError:
        return False


def _remove_abandoned_files(output_dir: Path) -> None:
    """A killed run may leave files that were only partly written."""
    for name in _WRITTEN_FOLDERS:
        for file in (output_dir / name).glob(f".*{PARTIAL_SUFFIX}"):
            with suppress(OSError):
                if time.time() - file.stat().st_mtime > _ABANDONED_SECONDS:
                    file.unlink()
