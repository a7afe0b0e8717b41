"""A kernel extension that logs the records which a job looks for, and the outputs that it writes.

For a user's notebook it also logs the data, folders and modules that it reads. It listens to
Python's audit events, so no code has to report its own files.
"""

import json
import os
import sys
from pathlib import Path

from hcnb._files import PARTIAL_SUFFIX, cache_dir

_VARIABLE = "_HCNB_FILE_LOG"
_LISTINGS = ("os.listdir", "os.scandir")


def variables(
    log: Path, output_dir: Path, records: Path, home: Path | None = None
) -> dict[str, str]:
    """`records` are the shipped ones, and `home` is the folder of a user's notebook."""
    return {_VARIABLE: json.dumps([str(path) for path in (log, output_dir, records, home) if path])}


def read(log: Path) -> list[Path] | None:
    """None if an input was edited after the job had read it."""
    stamps = {Path(name): stamp for name, stamp in map(json.loads, log.read_text().splitlines())}
    is_edited = any(stamp not in (None, _stamp(path)) for path, stamp in stamps.items())
    return None if is_edited else sorted(stamps)


def _stamp(path: Path) -> int | None:
    return path.stat().st_mtime_ns if os.path.isfile(path) else None  # noqa: PTH113


def load_ipython_extension(_shell: object) -> None:
    log, output_dir, shipped_records, *home = map(Path, json.loads(os.environ[_VARIABLE]))
    records, file = (output_dir / "records", shipped_records), log.open("a")
    # The cache can be deleted at any time, and every notebook rewrites the index.
    ignored = cache_dir(output_dir), output_dir / "index.md"
    software = {
        sys.prefix,
        sys.base_prefix,
        str(Path(__file__).parents[1]),
        "/dev",
        "/proc",
        "/sys",
    }
    # A notebook may be in the very folder that its environment was made in.
    software = {place for place in software if not any(f.is_relative_to(place) for f in home)}
    caches, inputs = f"{Path.home()}{os.sep}.", set[Path]()

    def is_users(path: Path) -> bool:
        is_cache = str(path).startswith(caches) and not str(home[0]).startswith(caches)
        is_installed = "site-packages" in path.parts or any(map(path.is_relative_to, software))
        return not (is_cache or is_installed or path.is_relative_to(output_dir))

    def note(path: Path, stamp: int | None = None) -> None:
        print(json.dumps([str(path), stamp]), file=file, flush=True)

    def on_event(event: str, arguments: tuple) -> None:
        if event not in ("open", "os.rename", *_LISTINGS) or isinstance(arguments[0], int):
            return
        if event in _LISTINGS and "importlib" in sys._getframe(1).f_code.co_filename:
            return  # every import lists the notebook's folder
        is_write = event == "os.rename" or (
            event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)
        )
        name = arguments[1] if event == "os.rename" else arguments[0]
        path = Path(os.fsdecode(name or ".")).absolute()
        if path.suffix == PARTIAL_SUFFIX or any(map(path.is_relative_to, ignored)):
            return
        if event == "open" and arguments[1] == "r+" and not path.is_relative_to(output_dir):
            is_write = False  # np.memmap's default
        if path.parent.name == "__pycache__" and not is_write:
            path = path.parents[1] / f"{path.name.partition('.')[0]}.py"
        if path.parent in records or (
            is_write and (path in inputs or path.is_relative_to(output_dir))
        ):
            note(path)
        elif home and not is_write and path not in inputs and is_users(path):
            inputs.add(path)
            note(path, _stamp(path))

    sys.addaudithook(on_event)
