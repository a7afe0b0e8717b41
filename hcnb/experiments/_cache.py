"""The cache of the output folder. A stage is a slow step, whose result is kept in one file."""

import inspect
from functools import cache
from pathlib import Path
from typing import Any

import torch

from hcnb._files import Snapshot, cache_dir
from hcnb.experiments._parameters import Parameters
from hcnb.experiments._watch import repr_digest


def stage(params: Parameters, name: str, code: tuple[Any, ...], *inputs: object) -> Snapshot:
    """A stage's file is named by its inputs and by the source of all that computes it.

    `code` holds packages, modules and functions, not their names, so a rename cannot drop one.
    A text among them is a version, which stands in for a source.
    """
    digest = repr_digest((torch.__version__, list(map(_source_digest, code)), inputs))
    return Snapshot(cache_dir(params.output_dir) / f"{name}-{digest[:24]}.npz")


@cache  # an edit on disk must not rename the results of the code that is already loaded
def _source_digest(code: Any) -> str:
    if isinstance(code, str):
        return code
    is_package = hasattr(code, "__path__")
    if not is_package:
        return repr_digest(inspect.getsource(code))
    files = Path(code.__file__).parent.rglob("*.py")
    return repr_digest([file.read_bytes() for file in sorted(files)])
