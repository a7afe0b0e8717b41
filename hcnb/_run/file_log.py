"""A kernel extension that logs the records which a job looks for, and the outputs that it writes.

For a user's notebook it also logs the data, folders and modules that the notebook reads.
"""

import json
import os
import sys
from pathlib import Path

from hcnb._files import PARTIAL_SUFFIX, cache_dir
from hcnb.experiments._watch import Use, add_listener

_VARIABLE = "_HCNB_FILE_LOG"
_SOFTWARE = (sys.prefix, sys.base_prefix, Path(__file__).parents[1], "/dev", "/proc", "/sys")


def variables(
    log: Path, output_dir: Path, shipped_records: Path, notebook_folder: Path | None = None
) -> dict[str, str]:
    """For the kernel's environment. Only a user's notebook has a `notebook_folder`."""
    paths = log, output_dir, shipped_records, notebook_folder
    return {_VARIABLE: json.dumps([str(path) for path in paths if path])}


def read(log: Path) -> list[Path] | None:
    """The logged files; None if an input was edited after the job had read it."""
    times = {Path(name): time for name, time in map(json.loads, log.read_text().splitlines())}
    is_edited = any(time not in (None, _modified_at(path)) for path, time in times.items())
    return None if is_edited else sorted(times)


def load_ipython_extension(_shell: object) -> None:
    paths = map(Path, json.loads(os.environ[_VARIABLE]))
    add_listener(_Log(*paths).note)


class _Log:
    def __init__(
        self,
        log: Path,
        output_dir: Path,
        shipped_records: Path,
        notebook_folder: Path | None = None,
    ) -> None:
        self._file = log.open("a")
        self._output_dir = output_dir
        self._record_folders = output_dir / "records", shipped_records
        self._notebook_folder = notebook_folder
        # The cache can be deleted at any time, and every notebook rewrites the index.
        self._ignored = cache_dir(output_dir), output_dir / "index.md"
        self._hidden_in_home = f"{Path.home()}{os.sep}."  # such as ~/.cache
        self._inputs: set[Path] = set()

    def note(self, name: str, use: Use) -> None:
        path = Path(name).absolute()
        if path.suffix == PARTIAL_SUFFIX or any(map(path.is_relative_to, self._ignored)):
            return
        is_output = path.is_relative_to(self._output_dir)
        is_write = use in (Use.WRITE, Use.REPLACE) or (use is Use.UPDATE and is_output)
        if path.parent.name == "__pycache__" and not is_write:  # follow the module's source
            path = path.parents[1] / f"{path.name.partition('.')[0]}.py"

        if path.parent in self._record_folders:
            self._write(path)
        elif is_write:
            if is_output or path in self._inputs:  # the job itself may change one of its inputs
                self._write(path)
        elif not is_output and path not in self._inputs and self._is_users(path):
            self._inputs.add(path)
            self._write(path, _modified_at(path))

    def _is_users(self, path: Path) -> bool:
        """Software and caches are not, unless the notebook itself is in the same place."""
        folder = self._notebook_folder
        if folder is None or "site-packages" in path.parts:
            return False
        hidden = self._hidden_in_home
        if str(path).startswith(hidden) and not str(folder).startswith(hidden):
            return False
        return not any(
            path.is_relative_to(place) and not folder.is_relative_to(place) for place in _SOFTWARE
        )

    def _write(self, path: Path, modified_at: int | None = None) -> None:
        print(json.dumps([str(path), modified_at]), file=self._file, flush=True)


def _modified_at(path: Path) -> int | None:
    # `Path.is_file` would raise for a name that is too long.
    return path.stat().st_mtime_ns if os.path.isfile(path) else None  # noqa: PTH113
