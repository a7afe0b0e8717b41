"""Where a stage keeps its state: a file named by its inputs and by the code that computes it."""

import hashlib
import json
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import torch

from hcnb import _nets
from hcnb._files import Snapshot
from hcnb._suite.parameters import Workspace


@cache
def code_digest(*modules: str) -> str:
    """Changed code must not be served results that older code cached. `modules` are patterns."""
    folder = Path(_nets.__file__).parent
    found = [sorted(folder.glob(f"{module}.py")) for module in modules]
    if not all(found):
        raise FileNotFoundError(f"a cache key names a module that is gone, among {modules}")
    sources = [source for each in found for source in each]
    return key(torch.__version__, *(source.read_bytes() for source in sources))


def key(*inputs: object) -> str:
    return hashlib.sha256(repr(inputs).encode()).hexdigest()[:24]


def snapshot(params: Workspace, stage: str, inputs_key: str) -> Snapshot:
    return Snapshot(params.output_dir / "cache" / f"{stage}-{inputs_key}.npz")


def measured(
    params: Workspace,
    stage: str,
    source: str,
    data_digest: str,
    inputs: tuple,
    measure: Callable[..., dict[str, Any]],
    *context: object,
) -> tuple[dict[str, Any], bool]:
    """`measure(*context, *inputs)`, and whether it ran now. `source` is its file."""
    code = code_digest("*", "../_maths/*"), Path(source).read_bytes()
    kept = snapshot(params, stage, key(code, data_digest, inputs))
    saved = kept.load_or(lambda: {"json": np.array(json.dumps(measure(*context, *inputs)))})
    return json.loads(saved["json"].item()), kept.advanced
