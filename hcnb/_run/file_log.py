"""A kernel extension that logs the records which a job looks for, and the outputs that it writes.

For a user's notebook it also logs the data and the modules that it reads. It listens to Python's
audit events, so no code has to report its own files.
"""

import json
import os
import sys
from pathlib import Path

from hcnb._files import PARTIAL_SUFFIX

_VARIABLE = "_HCNB_FILE_LOG"


def variables(
    log: Path, output_dir: Path, shipped_records: Path, home: Path | None
) -> dict[str, str]:
    """`home` is the folder of a user's notebook."""
    places = log, output_dir, shipped_records, home
    return {_VARIABLE: json.dumps([str(place) for place in places if place])}


def read(log: Path) -> list[Path]:
    return [Path(json.loads(line)) for line in sorted(set(log.read_text().splitlines()))]


def load_ipython_extension(_shell: object) -> None:
    log, output_dir, shipped_records, *home = map(Path, json.loads(os.environ[_VARIABLE]))
    records, file = (output_dir / "records", shipped_records), log.open("a")
    # The cache can be deleted at any time, and every notebook rewrites the index.
    ignored = output_dir / "cache", output_dir / "index.md"

    software = {sys.prefix, sys.base_prefix, str(Path(__file__).parents[1])}
    software |= {"/dev", "/proc", "/sys"}
    # A notebook may be in the very folder that its environment was made in.
    software = {place for place in software if not any(f.is_relative_to(place) for f in home)}

    def is_users_input(path: Path) -> bool:
        """Hidden folders hold the libraries' caches and settings."""
        parts = path.relative_to(home[0]).parts if path.is_relative_to(home[0]) else path.parts
        is_hidden = any(part.startswith(".") and part != ".." for part in parts)
        is_installed = "site-packages" in parts or any(map(path.is_relative_to, software))
        return not (is_hidden or is_installed or path.is_relative_to(output_dir))

    def on_event(event: str, arguments: tuple) -> None:
        if event not in ("open", "os.rename") or isinstance(arguments[0], int):
            return
        is_write = event == "os.rename" or arguments[2] & (os.O_WRONLY | os.O_RDWR)
        path = Path(os.fsdecode(arguments[event == "os.rename"])).absolute()
        is_output = is_write and path.is_relative_to(output_dir)
        is_kept = path.suffix != PARTIAL_SUFFIX and not any(map(path.is_relative_to, ignored))
        if path.suffix == ".pyc" and path.parent.name == "__pycache__":
            path = path.parents[1] / f"{path.name.partition('.')[0]}.py"
        is_input = home and not is_write and is_users_input(path)
        if (is_output or is_input or path.parent in records) and is_kept:
            print(json.dumps(str(path)), file=file, flush=True)

    sys.addaudithook(on_event)
