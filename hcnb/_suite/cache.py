"""Where a stage keeps its state: a file named by its inputs and by the code that computes it."""

import hashlib
from functools import cache
from pathlib import Path

import torch

from hcnb import _nets
from hcnb._files import Snapshot
from hcnb._suite.parameters import ExperimentParameters


@cache
def code_digest(*modules: str) -> str:
    """Changed code must not be served results that older code cached. `modules` are patterns."""
    folder = Path(_nets.__file__).parent
    sources = sorted(source for module in modules for source in folder.glob(f"{module}.py"))
    return key(torch.__version__, *(source.read_bytes() for source in sources))


def key(*inputs: object) -> str:
    return hashlib.sha256(repr(inputs).encode()).hexdigest()[:24]


def snapshot(params: ExperimentParameters, stage: str, inputs_key: str) -> Snapshot:
    return Snapshot(params.output_dir / "cache" / f"{stage}-{inputs_key}.npz")
