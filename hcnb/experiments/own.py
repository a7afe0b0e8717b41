"""A user's own experiment: their arrays, their network and their training function."""

import random
import uuid
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from hcnb.experiments.datasets import read_own_data
from hcnb.experiments.readers import Parameters
from hcnb.experiments.reuse import Call
from hcnb.models import runtime
from hcnb.models.batch import Batch, logits
from hcnb.models.checks import check_module
from hcnb.models.replica import trainable
from hcnb.plumbing.checks import as_array, refuse
from hcnb.plumbing.files import Arrays, array_digest

_PROBE_POINTS = 100  # on which a restored network must agree with the trained one


class OwnExperiment:
    """Stands in for a data set's `Images` in the pipeline."""

    def __init__(
        self, data: Any, model: Any, train: Any, params: Parameters, key: str | None
    ) -> None:
        if not callable(model) or hasattr(type(model), "state_dict"):
            raise refuse("model", type(model), "a function or class that builds a new network")
        if not callable(train):
            raise refuse("train", train, "a function of (model, inputs, labels)")
        runtime.pick_device(params.device)
        self._model = model
        self._train = train
        self.full, self.training_points = read_own_data(data)
        self._full_digest = array_digest(*self.full, np.array(self.training_points))
        self.call = Call(params, key, [model, train], (self._full_digest, _initial_network(model)))
        self.digest = self.call.digest  # names its records

    def trained_network(
        self, points: tuple[Tensor, Tensor], seed: int, device: torch.device
    ) -> tuple[nn.Module, str | None]:
        """A new network with the trained weights, and a name for its later stages in the cache.

        Each training has a new name, since the same weights may now belong to another `forward`.
        With no key the name is None, and nothing is cached.
        """
        snapshot = self.call.stage("network", runtime.digest(points), seed, device.type)
        with runtime.isolated():
            saved = snapshot.load_or(lambda: self._train_weights(points, seed, device))
            return self._restore(saved, seed, device), str(saved["name"]) if self.call.key else None

    def _train_weights(
        self, points: tuple[Tensor, Tensor], seed: int, device: torch.device
    ) -> Arrays:
        network = _build(self._model, seed).to(device)
        returned = self._train(network, *(part.to(device, copy=True) for part in points))
        if isinstance(returned, nn.Module):
            network = returned
        network.eval()
        # The dot keeps the weights apart from the other two entries.
        saved = {f".{name}": as_array(name, value) for name, value in network.state_dict().items()}
        saved["trainable"] = np.array(list(trainable(network)), str)
        saved["name"] = np.array(uuid.uuid4().hex)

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
        network = _build(self._model, seed).to(device)
        state = {name[1:]: torch.from_numpy(saved[name]) for name in saved if name.startswith(".")}
        network.load_state_dict(state)
        for name, weight in network.named_parameters():
            weight.requires_grad_(name in saved["trainable"].tolist())
        return network.eval()


def _build(model: Callable[[], Any], seed: int) -> nn.Module:
    for set_seed in torch.default_generator.manual_seed, np.random.seed, random.seed:
        set_seed(seed % 2**32)
    if torch.cuda.is_initialized():  # before that, this would replace a seed that the user has set
        torch.cuda.manual_seed_all(seed % 2**32)
    network = model()
    check_module(network)
    return network


def _initial_network(model: Callable[[], Any]) -> list[str]:
    """Its layers and its weights, apart from those that are random despite the seed."""
    with runtime.isolated():
        first = _build(model, seed=0)
        second = _build(model, seed=0)
    if set(trainable(first).values()) & set(trainable(second).values()):
        raise ValueError(
            "model() gives the same trainable weights twice, so each checkpoint would go on "
            "from the last: build a new network, or return copy.deepcopy(network)"
        )
    pairs = zip(_digests(first), _digests(second), strict=False)
    return [digest for digest, again in pairs if digest == again]


def _digests(network: nn.Module) -> list[str]:
    tensors = [*network.parameters(), *network.buffers()]
    weights = [runtime.digest([tensor]) for tensor in tensors if not nn.parameter.is_lazy(tensor)]
    return [repr(network), *weights]
