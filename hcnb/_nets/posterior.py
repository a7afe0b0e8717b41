"""The Gaussian posterior of equation (24)."""

from dataclasses import dataclass, field

from torch import Tensor, nn

from hcnb._checks import non_negative
from hcnb._nets.hessian import diagonal_hessian
from hcnb._nets.isolation import evaluation_copy, isolated
from hcnb._nets.reading import Data


@dataclass(frozen=True, eq=False)
class Posterior:
    """Independent Gaussians about a copy of a model's weights; `std` is by parameter name."""

    _model: nn.Module = field(repr=False)
    std: dict[str, Tensor] = field(repr=False)
    sigma: float


def fit_posterior(model: nn.Module, data: Data, sigma: float = 1e-4) -> Posterior:
    """Equation (24): weight j gets the variance 1 / max(H_jj, 1 / sigma^2).

    H is `diagonal_hessian(model, data)` on the training data. The posterior keeps its own copy of
    the model, in eval mode and on the same device. Frozen weights are not perturbed.
    """
    sigma = non_negative("sigma", sigma)
    return posterior_from_hessian(model, diagonal_hessian(model, data), sigma)


def posterior_from_hessian(model: nn.Module, hessian: dict[str, Tensor], sigma: float) -> Posterior:
    with isolated():
        return Posterior(evaluation_copy(model), widths(hessian, sigma), sigma)


def widths(hessian: dict[str, Tensor], sigma: float) -> dict[str, Tensor]:
    return {name: diagonal.rsqrt().clamp_(max=sigma) for name, diagonal in hessian.items()}
