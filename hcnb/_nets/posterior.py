"""The Gaussian posterior of equation (24)."""

from dataclasses import dataclass, field

from torch import Tensor, nn

from hcnb._checks import non_negative
from hcnb._nets.hessian import diagonal_hessian
from hcnb._nets.isolation import isolated
from hcnb._nets.reading import Data
from hcnb._nets.replica import copy_model


@dataclass(frozen=True, eq=False)
class Posterior:
    """Independent Gaussians about a copy of a model's weights; `std` is by parameter name."""

    _model: nn.Module = field(repr=False)
    std: dict[str, Tensor] = field(repr=False)
    sigma: float
    # Weights that may have no effect at all.
    _without_curvature: tuple[str, ...] = field(default=(), repr=False)


def fit_posterior(model: nn.Module, data: Data, sigma: float = 1e-4) -> Posterior:
    """Equation (24): weight j gets the variance 1 / max(H_jj, 1 / sigma^2).

    H is `diagonal_hessian(model, data)` on the training data. The posterior keeps its own copy of
    the model, on the same device. Frozen weights are not perturbed.
    """
    sigma = non_negative("sigma", sigma)
    hessian = diagonal_hessian(model, data)
    with isolated():
        return posterior_from_hessian(copy_model(model), hessian, sigma)


def posterior_from_hessian(model: nn.Module, hessian: dict[str, Tensor], sigma: float) -> Posterior:
    """`model` must not change while the posterior is in use."""
    std = {name: diagonal.rsqrt().clamp_(max=sigma) for name, diagonal in hessian.items()}
    flat = tuple(name for name, diagonal in hessian.items() if not diagonal.any())
    return Posterior(model, std, sigma, flat)
