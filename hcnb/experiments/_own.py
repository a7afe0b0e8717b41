"""A user's own experiment: their arrays, their network and their training function."""

import os
import random
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from torch import nn

from hcnb._checks import as_array, check_same_order, refuse
from hcnb._files import array_digest, read_arrays
from hcnb._posterior import runtime
from hcnb._posterior.model_checks import check_module
from hcnb._posterior.replica import trainable
from hcnb.experiments._data import KEYS, Images, check_keys
from hcnb.experiments._fingerprint import fingerprint

_ALLOWED = f"((x_train, y_train), (x_test, y_test)), or a dict or .npz file with {', '.join(KEYS)}"


@dataclass(frozen=True, eq=False)
class OwnExperiment:
    """Stands in for a data set's `Images` in the pipeline."""

    full: tuple[np.ndarray, np.ndarray]
    training_points: int
    model: Callable[[], Any]
    train: Callable[..., Any]
    code_digest: str  # of both functions, and of the initial weights

    @classmethod
    def checked(cls, data: Any, model: Any, train: Any) -> Self:
        if not callable(model) or hasattr(type(model), "state_dict"):
            raise refuse("model", type(model), "a function or class that builds a new network")
        if not callable(train):
            raise refuse("train", train, "a function of (model, inputs, labels)")
        arrays, code = _read(data), fingerprint(model, train)
        with runtime.isolated():
            first, second = build(model, seed=0), build(model, seed=0)
        if {*trainable(first).values()} & {*trainable(second).values()}:
            raise ValueError(
                "model() gives the same trainable weights twice, so each checkpoint would go on "
                "from the last: build a new network, or return copy.deepcopy(network)"
            )
        # It may load weights from a file. Those that are random despite the seeds are left out.
        pairs = zip(_weight_digests(first), _weight_digests(second), strict=False)
        return cls(*arrays, model, train, fingerprint(code, *(a for a, b in pairs if a == b)))

    @cached_property
    def _full_digest(self) -> str:
        return array_digest(*self.full, np.array(self.training_points))

    @cached_property
    def digest(self) -> str:
        """Names its records, so that none outlives a change to the data or the code."""
        return array_digest(np.array([self._full_digest, self.code_digest]))


def build(model: Callable[[], Any], seed: int) -> nn.Module:
    for set_seed in torch.manual_seed, np.random.seed, random.seed:
        set_seed(seed % 2**32)
    check_module(network := model())
    return network


def _weight_digests(network: nn.Module) -> list[str]:
    tensors = *network.parameters(), *network.buffers()
    return [runtime.digest([tensor]) for tensor in tensors if not nn.parameter.is_lazy(tensor)]


def _read(data: Any) -> tuple[tuple[np.ndarray, np.ndarray], int]:
    if isinstance(data, Images):
        return data.full, data.training_points
    source = "data"
    if isinstance(data, str | os.PathLike):
        source, data = os.fspath(data), read_arrays(Path(data).expanduser())
    match data:
        case [[x_train, y_train], [x_test, y_test]]:
            data = dict(zip(KEYS, (x_train, y_train, x_test, y_test), strict=True))
    if not isinstance(data, Mapping):
        raise ValueError(f"data is a {type(data).__name__} of another form: it must be {_ALLOWED}")
    check_keys(data, source)
    (x, y), (x_test, y_test) = (_split(source, data, split) for split in ("train", "test"))
    if x.shape[1:] != x_test.shape[1:]:
        raise ValueError(f"{source}: x_train has shape {x.shape}, and x_test {x_test.shape}")
    inputs = np.concatenate([x, x_test])
    inputs = inputs.astype(np.float32, copy=False) if inputs.dtype.kind == "f" else inputs
    if not np.isfinite(inputs).all():
        raise ValueError(f"{source} has inputs that are NaN or infinite: fill or drop them")
    return (inputs, np.concatenate([y, y_test])), len(y)


def _split(source: str, data: Mapping[str, Any], split: str) -> tuple[np.ndarray, np.ndarray]:
    given = {key: data[key] for key in (f"x_{split}", f"y_{split}")}
    check_same_order(**given)
    x, y = (as_array(*pair) for pair in given.items())
    if x.dtype.kind not in "biuf" or x.ndim == 0 or len(x) == 0:
        raise ValueError(f"{source}: x_{split} must be an array of numbers, with a row a point")
    is_whole = y.dtype.kind in "biuf" and np.isfinite(y).all() and (y % 1 == 0).all()
    if y.shape not in ((len(x),), (len(x), 1)) or not is_whole:
        raise ValueError(f"{source}: y_{split} must be {len(x):,} class indices, one for each row")
    return x, y.ravel().astype(np.int64)
