"""The cache of the output folder. A stage is a slow step, whose result is kept in one file."""

import inspect
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any

from hcnb.experiments.readers import Parameters
from hcnb.plumbing.files import Snapshot, cache_dir, repr_digest


def stage(params: Parameters, name: str, code: tuple[Any, ...], *inputs: object) -> Snapshot:
    """A stage's file is named by its inputs and by the source of all that computes it.

    `code` holds packages, modules and functions, not their names, so a rename cannot drop one.
    """
    libraries = version("torch") if code else None  # with no code, a user's key alone decides
    digest = repr_digest((libraries, list(map(source_digest, code)), inputs))
    return Snapshot(cache_dir(params.output_dir) / f"{name}-{digest[:24]}.npz")


@cache  # an edit on disk must not rename the results of the code that is already loaded
def source_digest(code: Any) -> str:
    is_package = hasattr(code, "__path__")
    if not is_package:
        return repr_digest(inspect.getsource(code))
    files = Path(code.__file__).parent.rglob("*.py")
    return repr_digest([file.read_bytes() for file in sorted(files)])
