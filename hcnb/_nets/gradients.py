"""The gradient of a combination of logits, for each point on its own."""

import warnings
from collections.abc import Iterator, Mapping

import torch
from torch import Tensor, nn
from torch.func import functional_call, grad, vmap

from hcnb._nets.sample import logits


def per_point_gradients(
    model: nn.Module, weights: Mapping[str, Tensor], inputs: Tensor, directions: Tensor, budget: int
) -> Iterator[dict[str, Tensor]]:
    """Gradients of `directions[n] . logits[n]` in the model's `weights`, in `budget` bytes."""

    def projected(weights: dict[str, Tensor], point: Tensor, direction: Tensor) -> Tensor:
        outputs = logits(lambda x: functional_call(model, weights, (x,)), point[None].clone())
        return (outputs * direction).sum()

    @torch.enable_grad()
    def one_at_a_time(points: Tensor, directions: Tensor) -> dict[str, Tensor]:
        scores = (
            (logits(model, point[None].clone()) * direction).sum()
            for point, direction in zip(points, directions, strict=True)
        )
        each = [torch.autograd.grad(s, [*weights.values()], materialize_grads=True) for s in scores]
        stacks = (torch.stack([g.to_dense() for g in same]) for same in zip(*each, strict=True))
        return dict(zip(weights, stacks, strict=True))

    together = torch.no_grad()(vmap(grad(projected), in_dims=(None, 0, 0)))
    fixed = {name: weight.detach() for name, weight in weights.items()}
    chunk = max(1, budget // sum(weight.nbytes for weight in weights.values()))
    for pair in zip(inputs.split(chunk), directions.split(chunk), strict=True):
        try:
            with warnings.catch_warnings():  # vmap loops over what it cannot batch, and says so
                warnings.filterwarnings("ignore", "There is a performance drop")
                gradients = together(fixed, *pair)
        except RuntimeError:  # vmap refuses recurrent layers, TorchScript, and branches on a value
            gradients = one_at_a_time(*pair)
        yield gradients
