"""A kernel extension that logs the records which a job looks for, and the outputs that it writes.

It listens to Python's audit events, so no code has to report its own files.
"""

import json
import os
import sys
from pathlib import Path

from hcnb._files import PARTIAL_SUFFIX

_VARIABLE = "_HCNB_FILE_LOG"


def variables(log: Path, output_dir: Path, shipped_records: Path) -> dict[str, str]:
    return {_VARIABLE: json.dumps([str(log), str(output_dir), str(shipped_records)])}


def read(log: Path) -> list[Path]:
    return [Path(json.loads(line)) for line in sorted(set(log.read_text().splitlines()))]


def load_ipython_extension(_shell: object) -> None:
    log, output_dir, shipped_records = map(Path, json.loads(os.environ[_VARIABLE]))
    records, file = (output_dir / "records", shipped_records), log.open("a")
    # The cache can be deleted at any time, and every notebook rewrites the index.
    ignored = output_dir / "cache", output_dir / "index.md"

    def on_event(event: str, arguments: tuple) -> None:
        if event not in ("open", "os.rename") or isinstance(arguments[0], int):
            return
        is_write = event == "os.rename" or arguments[2] & (os.O_WRONLY | os.O_RDWR)
        path = Path(os.fsdecode(arguments[event == "os.rename"])).absolute()
        is_output = is_write and path.is_relative_to(output_dir)
        is_kept = path.suffix != PARTIAL_SUFFIX and not any(map(path.is_relative_to, ignored))
        if (is_output or path.parent in records) and is_kept:
            print(json.dumps(str(path)), file=file, flush=True)

    sys.addaudithook(on_event)
