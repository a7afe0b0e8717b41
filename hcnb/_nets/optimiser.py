"""Nesterov SGD, with Muon's orthogonalised steps (Jordan et al., 2024) for convolutions.

torch's own Muon takes only matrices, and computes in bfloat16, which most CPUs emulate slowly.
"""

import math

import torch
from torch import Tensor

from hcnb._nets.recipe import Recipe

_MOMENTUM = 0.9
_NEWTON_SCHULZ, _ITERATIONS = (3.4445, -4.7750, 2.0315), 4


def orthogonalised(matrix: Tensor) -> Tensor:
    """The same singular vectors, with all but the smallest singular values moved near 1."""
    if matrix.shape[0] > matrix.shape[1]:
        return orthogonalised(matrix.T).T
    linear, cubic, quintic = _NEWTON_SCHULZ
    matrix = matrix / (matrix.norm() + 1e-7)
    for _ in range(_ITERATIONS):
        gram = matrix @ matrix.T
        matrix = linear * matrix + (cubic * gram + quintic * gram @ gram) @ matrix
    return matrix


@torch.no_grad()
def descend(weight: Tensor, slope: Tensor, momentum: Tensor, recipe: Recipe, pace: float) -> None:
    """One step, in place. `pace` scales the recipe's rates."""
    uses_muon = recipe.muon_rate > 0 and weight.ndim == 4
    if not uses_muon:
        slope = slope.add(weight, alpha=recipe.weight_decay)
    step = slope.add(momentum.mul_(_MOMENTUM).add_(slope), alpha=_MOMENTUM)
    if uses_muon:
        # Batch norm makes the weights' scale arbitrary, so fixing it replaces weight decay.
        weight.mul_(math.sqrt(len(weight)) / weight.norm())
        step = orthogonalised(step.flatten(1)).reshape(weight.shape)
    weight.sub_(step, alpha=pace * (recipe.muon_rate if uses_muon else recipe.learning_rate))
