"""Which jobs have to run.

A finished job leaves a receipt, and is up to date while nothing on that receipt changes.
"""

import json
import os
from collections.abc import Iterable
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path
from typing import Any

import hcnb
from hcnb._files import write_text
from hcnb._run.jobs import DataOnDisk, Job, state_folder
from hcnb._run.notebooks import UserNotebook
from hcnb.experiments import _data
from hcnb.experiments._records import stored_files
from hcnb.experiments._studies import selection
from hcnb.experiments._watch import content_digest, repr_digest

TO_RUN = "to run"
_MAX_FOLDER_BYTES = 200 * 10**6  # a larger folder is followed by its files' sizes and times
_HIDDEN = (".", "__")  # how the names of hidden files and folders start
_LIBRARIES = ("matplotlib", "numba", "numpy", "pandas", "scipy", "torch")


class JobStatus:
    """Says of each job whether it is "recorded", "up to date" or "to run"."""

    def __init__(self, threads: int) -> None:
        self.threads = threads
        self.software = software_digest()
        # Many jobs share these, and each is slow to find.
        self._data_digests: dict[DataOnDisk, str | None] = {}
        self._failed_downloads: dict[DataOnDisk, OSError] = {}
        self._folder_digests: dict[Path, str] = {}
        self._code: dict[tuple[str, bool], list[str]] = {}

    def of_all(self, jobs: list[Job]) -> dict[Job, str]:
        """A notebook runs again after any of its own parts."""
        statuses: dict[Job, str] = {}
        pending = set()
        for job in jobs:
            follows_a_part = job.whole and job.family in pending
            statuses[job] = TO_RUN if follows_a_part else self.of(job)
            if statuses[job] == TO_RUN:
                pending.add(job.family)
        return statuses

    def of(self, job: Job) -> str:
        if self._is_recorded(job):
            return "recorded"
        with suppress(OSError, ValueError, KeyError, TypeError):  # no receipt, or a damaged one
            receipt = json.loads(_receipt_file(job).read_bytes())
            if receipt == _receipt(self.inputs(job), map(Path, receipt["files"])):
                return "up to date"
        return TO_RUN

    def inputs(self, job: Job) -> str:
        """A digest of all that is known to decide the job's outputs before it runs."""
        data = [self._data_digest(job)]
        if job.source:  # a library written in C may open a file unseen, but a parameter names it
            data += [self._path_digest(path, job) for path in _named_paths(job, job.source)]
        return repr_digest((self._code_of(job), job, data, self.threads, self.software))

    def fetch(self, part: Job) -> None:
        """Downloads its data here and once: workers would race, and may have no network."""
        if part.data is None or self._data_digest(part):
            return
        if part.data in self._failed_downloads:
            raise self._failed_downloads[part.data]
        try:
            self._data_digests[part.data] = _data.download(*part.data).digest
        except OSError as error:
            self._failed_downloads[part.data] = error
            raise

    def _is_recorded(self, job: Job) -> bool:
        """Whether it is a part whose records all exist, which leaves it nothing to do."""
        params = job.parameters
        if job.whole or not job.data or params.recompute:
            return False
        digest = self._data_digest(job) or _data.official_digest(params.dataset)
        keys = [key for study in selection.of_notebook(params) for key in study.record_keys(digest)]
        return all(any(stored_files(key, params.output_dir)) for key in keys)

    def _code_of(self, job: Job) -> list[str]:
        key = job.notebook, job.whole
        if key not in self._code:
            cells = job.cells().cells
            self._code[key] = [cell.source for cell in cells if cell.cell_type == "code"]
        return self._code[key]

    def _data_digest(self, job: Job) -> str | None:
        if job.data is None:
            return None
        if job.data not in self._data_digests:
            try:
                data = _data.on_disk(*job.data)
                self._data_digests[job.data] = data.digest if data else None
            except (ValueError, OSError):  # the job will meet this too, and report it
                self._data_digests[job.data] = "unreadable"
        return self._data_digests[job.data]

    def _path_digest(self, path: Path, job: Job) -> str:
        if not os.path.isdir(path):  # noqa: PTH112, since Path raises on a text that is too long
            return content_digest(path)
        if path not in self._folder_digests:
            self._folder_digests[path] = _folder_digest(path, without=job.results_folder)
        return self._folder_digests[path]


def software_digest() -> str:
    """Of hcnb's source, and of the versions of the libraries that compute and draw."""
    package = Path(hcnb.__file__).parent
    sources = sorted([*package.rglob("*.py"), *package.rglob("*.mplstyle")])
    return repr_digest([*map(content_digest, sources), *map(version, _LIBRARIES)])


def write_receipt(job: Job, inputs: str, files: Iterable[Path]) -> None:
    # The whole notebook draws again any figure that a part drew.
    kept = [file for file in files if job.whole or file.parent.name != "figures"]
    write_text(_receipt_file(job), json.dumps(_receipt(inputs, kept), indent=2))


def _receipt(inputs: str, files: Iterable[Path]) -> dict[str, Any]:
    digests = {str(file): content_digest(file, _HIDDEN) for file in files}
    return {"inputs": inputs, "files": digests}


def _receipt_file(job: Job) -> Path:
    return state_folder(job.home) / f"{job.name}.json"


def _named_paths(job: Job, source: UserNotebook) -> list[Path]:
    """Each text among a user's parameters, taken as a path from the notebook's folder."""
    values = json.loads(source.own_defaults) | job.values
    values.pop("output_dir", None)
    paths = []
    for value in values.values():
        for text in value if isinstance(value, list) else [value]:
            # A text such as "/" or "." is more likely a separator than a folder of data.
            if isinstance(text, str) and text.strip("./"):
                paths.append(source.file.parent / os.path.expanduser(text))  # noqa: PTH111
    return paths


def _folder_digest(folder: Path, without: Path) -> str:
    """Of every file below it, apart from hidden ones and those in the folder `without`."""
    files = {}
    for parent, folders, names in os.walk(folder.resolve()):
        # `os.walk` enters only the folders that are left in this list.
        folders[:] = [name for name in _shown(folders) if Path(parent, name) != without.resolve()]
        for name in _shown(names):
            file = Path(parent, name)
            with suppress(OSError):
                files[file] = file.stat()
    if sum(status.st_size for status in files.values()) > _MAX_FOLDER_BYTES:
        states = [(file, status.st_size, status.st_mtime_ns) for file, status in files.items()]
        return repr_digest(sorted(states))
    return repr_digest([(file, content_digest(file)) for file in sorted(files)])


def _shown(names: list[str]) -> list[str]:
    return [name for name in names if not name.startswith(_HIDDEN)]
