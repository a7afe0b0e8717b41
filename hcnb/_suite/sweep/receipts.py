"""A finished job leaves a receipt. It is up to date while nothing on the receipt changes."""

import hashlib
import json
from importlib.metadata import version
from pathlib import Path

import hcnb
from hcnb._files import write_text
from hcnb._suite import journal
from hcnb._suite.sweep.jobs import Job

_LIBRARIES = ("matplotlib", "numba", "numpy", "scipy", "torch")


def software() -> str:
    """A digest of hcnb's source, and of the versions of the libraries that compute and draw."""
    sources = sorted(Path(hcnb.__file__).parent.rglob("*.py"))
    return _digest([source.read_bytes() for source in sources], [*map(version, _LIBRARIES)])


def inputs(job: Job, *others: object) -> str:
    cells = [cell.source for cell in job.cells().cells]
    return _digest(cells, job, *others)


def is_current(job: Job, expected_inputs: str) -> bool:
    try:
        receipt = json.loads(_path(job).read_bytes())
        files = receipt["files"].items()
        return receipt["inputs"] == expected_inputs and all(
            journal.state(Path(name)) == state for name, state in files
        )
    except (OSError, ValueError, KeyError, TypeError, AttributeError):
        return False


def write(job: Job, given_inputs: str, files: dict[str, str | None]) -> None:
    write_text(_path(job), json.dumps({"inputs": given_inputs, "files": files}, indent=2))


def folder(output_dir: Path) -> Path:
    return output_dir / "cache" / "jobs"


def _path(job: Job) -> Path:
    return folder(job.parameters.output_dir) / f"{job.name}.json"


def _digest(*values: object) -> str:
    return hashlib.sha256(repr(values).encode()).hexdigest()
