"""The paper's MNIST network (section IV-A), and its training."""

from itertools import pairwise
from typing import Any

import numpy as np
import torch
from scipy.special import ndtr, ndtri
from torch import Tensor, nn
from torch.optim.sgd import sgd

from hcnb.models.noise import Stream, generator
from hcnb.models.replica import device_of, trainable
from hcnb.models.runtime import isolated
from hcnb.plumbing.files import Arrays, Snapshot
from hcnb.plumbing.progress import progress

_PIXELS = 784
_INITIAL_STD = 0.04
_INITIAL_CUT = 2.0  # in standard deviations
_FIRST_BIAS = 0.1
_SGD: dict[str, Any] = {
    "lr": 0.01,
    "momentum": 0.9,
    "weight_decay": 0.0,
    "dampening": 0.0,
    "nesterov": False,
    "maximize": False,
}


def build_mlp(depth: int = 3, width: int = 600) -> nn.Module:
    """`depth` hidden ReLU layers and one logit. `initialise` gives it the paper's weights."""
    layers: list[nn.Module] = []
    with isolated():  # torch's own initial weights would use up the global random state
        for inputs, outputs in pairwise((_PIXELS, *[width] * depth, 1)):
            layers += [nn.Linear(inputs, outputs), nn.ReLU()]
    return nn.Sequential(*layers[:-1])


@torch.no_grad()
def initialise(model: nn.Module, seed: int) -> nn.Module:
    """Give its dense layers truncated normal weights, in place."""
    rng = generator(seed, Stream.INITIAL_WEIGHTS)
    dense = [layer for layer in model.modules() if isinstance(layer, nn.Linear)]
    for layer in dense:
        quantiles = rng.uniform(ndtr(-_INITIAL_CUT), ndtr(_INITIAL_CUT), layer.weight.shape)
        layer.weight.copy_(torch.from_numpy(_INITIAL_STD * ndtri(quantiles)))
        if layer.bias is not None:
            layer.bias.fill_(_FIRST_BIAS if layer is dense[0] else 0.0)
    return model


def nested_subset(pool: int, size: int, seed: int) -> np.ndarray:
    """`size` random indices below `pool`. For one seed, a larger subset contains a smaller one."""
    return generator(seed, Stream.SUBSET).permutation(pool)[:size]


def train(
    model: nn.Module,
    data: tuple[Tensor, Tensor],
    epochs: int,
    seed: int,
    snapshot: Snapshot,
    batch_size: int = 100,
) -> nn.Module:
    """SGD on the cross-entropy, in place. A resumed run ends with the same weights."""
    device = device_of(model)
    inputs = data[0].to(device)
    labels = data[1].to(device, torch.float32)
    weights = trainable(model.train())
    momenta = {f"momentum of {name}": torch.zeros_like(w) for name, w in weights.items()}
    state: dict[str, Tensor] = model.state_dict() | momenta
    done = _restore(state, snapshot.load())

    with isolated():
        bar = progress("Training", range(done, epochs), initial=done, total=epochs, unit="epoch")
        for epoch in bar:
            order = generator(seed, Stream.BATCHES, epoch).permutation(len(inputs))
            for batch in torch.from_numpy(order).to(device).split(batch_size):
                outputs = model(inputs[batch])[:, 0]
                loss = nn.functional.binary_cross_entropy_with_logits(outputs, labels[batch])
                _step(loss, list(weights.values()), list(momenta.values()))
            if snapshot.is_due() or epoch + 1 == epochs:
                arrays = {name: tensor.detach().cpu().numpy() for name, tensor in state.items()}
                snapshot.save(arrays | {"epochs": epoch + 1})
    return model.eval()


def _step(loss: Tensor, weights: list[Tensor], momenta: list[Tensor | None]) -> None:
    """The functional form keeps the state in plain tensors, which a snapshot can hold."""
    gradients = list(torch.autograd.grad(loss, weights))
    with torch.no_grad():
        sgd(weights, gradients, momenta, fused=True, **_SGD)


@torch.no_grad()
def _restore(state: dict[str, Tensor], saved: Arrays | None) -> int:
    """Returns the number of epochs that are already done."""
    if saved is None:
        return 0
    for name, tensor in state.items():
        tensor.copy_(torch.from_numpy(saved[name]))
    return int(saved["epochs"])
