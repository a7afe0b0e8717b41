"""The gradient of a combination of logits, for each point on its own."""

import warnings
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor
from torch.func import functional_call, grad, vmap

from hcnb._nets.replica import Replica, trainable
from hcnb._nets.sample import logits


def per_point_gradients(
    replica: Replica, names: Sequence[str], inputs: Tensor, directions: Tensor, budget: int
) -> Iterator[dict[str, Tensor]]:
    """Gradients of `directions[n] . logits[n]` in the named weights, in `budget` bytes."""

    @torch.no_grad()
    def together(points: Tensor, directions: Tensor) -> dict[str, Tensor]:
        model = replica.model()

        def projected(weights: dict[str, Tensor], point: Tensor, direction: Tensor) -> Tensor:
            outputs = logits(lambda x: functional_call(model, weights, (x,)), point[None].clone())
            return (outputs * direction).sum()

        weights = {name: w.detach() for name, w in trainable(model).items() if name in names}
        return vmap(grad(projected), in_dims=(None, 0, 0))(weights, points, directions)

    @torch.enable_grad()
    def alone(point: Tensor, direction: Tensor) -> list[Tensor]:
        model = replica.model()
        weights = [weight for name, weight in trainable(model).items() if name in names]
        score = (logits(model, point[None].clone()) * direction).sum()
        if not score.requires_grad:
            return [torch.zeros_like(weight) for weight in weights]
        return [g.to_dense() for g in torch.autograd.grad(score, weights, materialize_grads=True)]

    count = sum(w.numel() for name, w in trainable(replica.template).items() if name in names)
    chunk = max(1, budget // max(1, count * replica.dtype.itemsize))
    for pair in zip(inputs.split(chunk), directions.split(chunk), strict=True):
        try:
            with warnings.catch_warnings():  # vmap loops over what it cannot batch, and says so
                warnings.filterwarnings("ignore", "There is a performance drop")
                gradients = together(*pair)
        except RuntimeError:  # vmap refuses recurrent layers, TorchScript, and branches on a value
            stacks = map(torch.stack, zip(*map(alone, *pair), strict=True))
            gradients = dict(zip(names, stacks, strict=True))
        yield gradients
