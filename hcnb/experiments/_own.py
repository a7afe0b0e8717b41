"""A user's own experiment: their arrays, their network and their training function."""

import os
import random
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from hcnb._checks import as_array, refuse
from hcnb._files import Arrays, array_digest, read_arrays
from hcnb._posterior._models import runtime
from hcnb._posterior._models.batch import Batch, logits
from hcnb._posterior._models.checks import check_module
from hcnb._posterior._models.replica import trainable
from hcnb.experiments._cache import stage
from hcnb.experiments._data import KEYS, Images, checked_splits
from hcnb.experiments._fingerprint import Findings, Named, fingerprint, first_fingerprint
from hcnb.experiments._parameters import Parameters
from hcnb.experiments._records import has_records

_ALLOWED = f"((x_train, y_train), (x_test, y_test)), or a dict or .npz file with {', '.join(KEYS)}"
# A TorchScript graph cites the lines that it came from, and numbers each class that it compiles.
_SOURCE_AND_SERIALS = re.compile(r" # .*|___torch_mangle_\d+\.")
# This stands for our part of the training in the cache's names. A user's network may have taken
# days, so change it only if `trained_network` would give other weights.
_TRAINER_VERSION = (
    "9d500eea562e78c75aa72df83ae656db50b86dc599a8592e4079e114914566a6",
    "e1167f3c62235fdfad247dbfa385f1a1d3ecad17d43089e2b3dc3c53e525b62d",
)
_PROBE_POINTS = 100  # on which a restored network must agree with the trained one


@dataclass(frozen=True, eq=False)
class OwnExperiment:
    """Stands in for a data set's `Images` in the pipeline."""

    full: tuple[np.ndarray, np.ndarray]
    training_points: int
    model: Callable[[], Any]
    train: Callable[..., Any]
    code_digest: str  # of both functions, and of the network that `model` builds

    @classmethod
    def checked(cls, data: Any, model: Any, train: Any, params: Parameters) -> Self:
        if not callable(model) or hasattr(type(model), "state_dict"):
            raise refuse("model", type(model), "a function or class that builds a new network")
        if not callable(train):
            raise refuse("train", train, "a function of (model, inputs, labels)")
        full, training_points = _read(data)

        # The code is digested before it runs, since running may change what it refers to.
        first_code = first_fingerprint(model, train)
        findings = Findings()
        fingerprint(Named("model", model), findings=findings)
        is_builder_self_contained = not (findings.may_look_outside or findings.unreadable)
        functions = fingerprint(Named("model", model), Named("train", train), findings=findings)

        networks = _build_twice(model)
        weights = _repeatable_weights(*networks)
        structure = _repeatable_structure(*networks, findings)
        findings.warn()
        code = fingerprint(functions, structure, weights)
        experiment = cls(full, training_points, model, train, code)

        # The first rules saw the builder, and not what it built. Their name is safe only if the
        # builder alone decides the network.
        if findings.is_beyond_first_rules or not is_builder_self_contained:
            return experiment
        as_first_named = replace(experiment, code_digest=first_fingerprint(first_code, *weights))
        if has_records(as_first_named.digest, params.output_dir):
            return as_first_named
        return experiment

    @cached_property
    def _full_digest(self) -> str:
        return array_digest(*self.full, np.array(self.training_points))

    @cached_property
    def digest(self) -> str:
        """Names its records, so that none outlives a change to the data or the code."""
        return array_digest(np.array([self._full_digest, self.code_digest]))

    def trained_network(
        self, points: tuple[Tensor, Tensor], seed: int, device: torch.device, params: Parameters
    ) -> nn.Module:
        """The cache holds only weights, so this is always a new network that is given them."""
        inputs = self.code_digest, runtime.digest(points), seed, device.type
        snapshot = stage(params, "network", _TRAINER_VERSION, *inputs)
        with runtime.isolated():
            weights = snapshot.load_or(lambda: self._train_weights(points, seed, device))
            return self._restore(weights, seed, device)

    def _train_weights(
        self, points: tuple[Tensor, Tensor], seed: int, device: torch.device
    ) -> Arrays:
        network = _build(self.model, seed).to(device)
        returned = self.train(network, *(part.to(device, copy=True) for part in points))
        if isinstance(returned, nn.Module):
            network = returned
        network.eval()
        # The dot keeps a weight's name apart from "trainable".
        saved = {f".{name}": as_array(name, value) for name, value in network.state_dict().items()}
        saved["trainable"] = np.array(list(trainable(network)), str)

        probe = Batch.of(points[0][:_PROBE_POINTS].to(device))
        with torch.no_grad():
            expected = logits(network, probe.clone())
            with suppress(RuntimeError, AttributeError):  # the weights may not fit a new network
                found = logits(self._restore(saved, seed, device), probe)
                if torch.allclose(found, expected, rtol=1e-4, atol=1e-5, equal_nan=True):
                    return saved
        raise ValueError(
            "a new model() with the trained weights differs from the trained one: train must "
            "change only its parameters and buffers, and it must not be random in eval mode"
        )

    def _restore(self, saved: Arrays, seed: int, device: torch.device) -> nn.Module:
        network = _build(self.model, seed).to(device)
        state = {
            name.removeprefix("."): torch.from_numpy(array)
            for name, array in saved.items()
            if name != "trainable"
        }
        network.load_state_dict(state)
        for name, weight in network.named_parameters():
            weight.requires_grad_(name in saved["trainable"].tolist())
        return network.eval()


def _build(model: Callable[[], Any], seed: int) -> nn.Module:
    for set_seed in torch.manual_seed, np.random.seed, random.seed:
        set_seed(seed % 2**32)
    network = model()
    check_module(network)
    return network


def _build_twice(model: Callable[[], Any]) -> tuple[nn.Module, nn.Module]:
    """Two networks from one seed show which of their parts are random despite it."""
    with runtime.isolated():
        first = _build(model, seed=0)
        second = _build(model, seed=0)
    if set(trainable(first).values()) & set(trainable(second).values()):
        raise ValueError(
            "model() gives the same trainable weights twice, so each checkpoint would go on "
            "from the last: build a new network, or return copy.deepcopy(network)"
        )
    return first, second


def _repeatable_weights(first: nn.Module, second: nn.Module) -> tuple[str, ...]:
    """Digests of the weights that are the same in both. They count, as a file may give them."""
    pairs = zip(_weight_digests(first), _weight_digests(second), strict=False)
    return tuple(digest for digest, again in pairs if digest == again)


def _weight_digests(network: nn.Module) -> list[str]:
    tensors = [*network.parameters(), *network.buffers()]
    return [runtime.digest([tensor]) for tensor in tensors if not nn.parameter.is_lazy(tensor)]


def _repeatable_structure(first: nn.Module, second: nn.Module, findings: Findings) -> tuple:
    """Digests of the layers' classes and attributes that are the same in both."""
    digests = _structure(first, findings)
    again = _structure(second, findings)
    repeatable = []
    for name, digest in digests.items():
        if digest == again.get(name):
            repeatable.append((name, digest))
        else:
            findings.unreadable[name] = "it differs each time that model() is called"
    return tuple(repeatable)


def _structure(network: nn.Module, findings: Findings) -> dict[str, str]:
    """A digest for each layer's class and for each of its attributes, without the weights."""
    layers = dict(network.named_modules(prefix="model()"))
    # Where a layer or a weight is referred to, its name stands for it. That shows tied weights too.
    labels = {id(layer): name for name, layer in layers.items()}
    for name, tensor in (*network.named_parameters(), *network.named_buffers()):
        shape = None if nn.parameter.is_lazy(tensor) else tuple(tensor.shape)
        labels[id(tensor)] = f"{name} {shape} {tensor.dtype} {tensor.requires_grad}"

    # Many layers share a class, whose code may refer to large arrays.
    kinds = dict.fromkeys(type(layer) for layer in layers.values())
    class_digests = {kind: fingerprint(kind, findings=findings, labels=labels) for kind in kinds}

    digests = {}
    for path, layer in layers.items():
        if isinstance(layer, torch.jit.ScriptModule):
            digests[path] = _SOURCE_AND_SERIALS.sub("", str(getattr(layer, "inlined_graph", "")))
            findings.is_beyond_first_rules = True
            continue
        if type(layer).__module__.startswith("torch._dynamo."):
            continue  # it only wraps a layer, with the state of the compiler
        digests[path] = class_digests[type(layer)]
        for attribute, value in _attributes(layer):
            name = f"{path}.{attribute}"
            try:
                digests[name] = fingerprint(Named(name, value), findings=findings, labels=labels)
            except RecursionError:
                findings.unreadable[name] = "it is nested too deeply to have a digest"
    return digests


def _attributes(layer: nn.Module) -> Iterator[tuple[str, Any]]:
    """All that the layer holds, apart from what depends on the history of the process."""
    for name, value in vars(layer).items():
        if name == "_compiled_call_impl" or isinstance(value, RemovableHandle):
            continue
        if name.startswith("_") and "_hooks" in name and isinstance(value, dict):
            yield name, tuple(value.values())  # the keys count every hook that was ever made
        else:
            yield name, value


def _read(data: Any) -> tuple[tuple[np.ndarray, np.ndarray], int]:
    if isinstance(data, Images):
        return data.full, data.training_points
    source = "data"
    if isinstance(data, str | os.PathLike):
        source = os.fspath(data)
        data = read_arrays(Path(data).expanduser())
    match data:
        case [[x_train, y_train], [x_test, y_test]]:
            data = dict(zip(KEYS, (x_train, y_train, x_test, y_test), strict=True))
    if not isinstance(data, Mapping):
        raise ValueError(f"data must be {_ALLOWED}, and this {type(data).__name__} is not")
    train, test = checked_splits(data, source).values()
    if train.x.shape[1:] != test.x.shape[1:]:
        raise ValueError(
            f"{source}: x_train has shape {train.x.shape}, and x_test {test.x.shape}: their rows "
            "must have the same shape"
        )
    inputs = np.concatenate([train.x, test.x])
    if inputs.dtype.kind == "f":
        inputs = inputs.astype(np.float32, copy=False)
    if not np.isfinite(inputs).all():
        raise ValueError(f"{source} has inputs that are NaN or infinite: fill or drop them")
    labels = np.concatenate([train.y, test.y])
    return (inputs, labels), len(train.y)
