"""The Gaussian posterior of the paper's equation (24).

Each trained weight j gets independent Gaussian noise, with the standard deviation sigma_j. That is
sigma, or less where the training loss curves sharply. `hessian` computes the curvature H_jj.
"""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any
from weakref import WeakValueDictionary

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn

from hcnb.hessian import MAX_EXACT_CLASSES, hessian_on, rough_curvature
from hcnb.models.checks import check_module
from hcnb.models.noise import LANES, Stream, draw_writer
from hcnb.models.points import Points, read_points
from hcnb.models.reading import Data
from hcnb.models.replica import (
    Replica,
    copy_model,
    device_of,
    precision_of,
    train_mode_copy,
    trainable,
    upcast_inputs,
)
from hcnb.models.runtime import isolated
from hcnb.plumbing.checks import (
    as_array,
    brief,
    non_negative,
    one_line,
    refuse,
    warn_caller,
    whole_number,
)

_PAPERS_SIGMA = 1e-4
_STEPS_PER_STD = 32  # rounding to so fine a grid changes a variance by under 1 in 10,000
_NEGLIGIBLE = 1e-5  # a rough curvature below this share of 1 / sigma^2 needs no exact one
_MASK = -1e9  # a weight this low masks a class, whatever its noise


def standard_deviations(hessian: Tensor, sigma: float) -> Tensor:
    """Equation (24): 1 / sigma_j^2 = max(H_jj, 1 / sigma^2), from the Hessian's diagonal."""
    return hessian.rsqrt().clamp_(max=sigma)


@dataclass(frozen=True, eq=False)
class Posterior:
    """Independent Gaussians about a copy of a model's weights; `std` is by parameter name."""

    _model: nn.Module = field(repr=False)
    std: dict[str, Tensor] = field(repr=False)
    sigma: float
    # Weights that may have no effect at all.
    _without_curvature: tuple[str, ...] = field(default=(), repr=False)
    _hessian: str = field(default="Gauss-Newton", repr=False)  # for the certificate
    _warnings: tuple[str, ...] = field(default=(), repr=False)  # likewise
    # The user's own weights, which a loss must not read. They are not kept alive.
    _originals: Mapping[str, Tensor] | None = field(default=None, repr=False)

    def __getstate__(self) -> dict[str, object]:
        """Leave out the weak references, which cannot be pickled."""
        return vars(self) | {"_originals": None}

    def draw(self, index: int, seed: int = 0) -> nn.Module:
        """A new copy of the model, in eval mode, with the weights of one draw.

        Parameters
        ----------
        index, seed : int
            It is the draw behind column `index` of `loss_matrix` with that `seed`.

        Examples
        --------
        >>> posterior = fit_posterior(nn.Linear(2, 3), (torch.eye(2), [0, 1]), sigma=0.1)
        >>> torch.equal(posterior.draw(0).weight, posterior.draw(1).weight)
        False
        """
        index = whole_number("index", index, minimum=0)
        seed = whole_number("seed", seed, minimum=0)
        with isolated():
            dtype, mean, std = self._flat_moments()
            replica = Replica(self._model, dtype)
            replica.set_weights(draw_writer(mean, std, seed, Stream.DRAW, index))
            model = replica.model()
        first_weight = next(self._model.parameters(), None)
        if first_weight is not None and first_weight.dtype != dtype:
            with suppress(RuntimeError):  # TorchScript takes no hooks
                model.register_forward_pre_hook(partial(upcast_inputs, dtype), with_kwargs=True)
        return model

    def _flat_moments(self) -> tuple[torch.dtype, np.ndarray, np.ndarray]:
        """The precision of the draws, and their mean and widths as `perturb` takes them."""
        dtype = precision_for(self._model, self.std)
        mean = flatten([*trainable(train_mode_copy(self._model, dtype)).values()], dtype)
        widths = [self.std[name] for name in trainable(self._model)]
        extremes = set()
        for each in widths:
            if each.numel():
                extremes |= {float(each.min()), float(each.max())}
        if len(extremes) == 1:  # every weight has the same width
            return dtype, mean, np.full(min(len(mean), 2 * LANES), extremes.pop(), mean.dtype)
        return dtype, mean, flatten(widths, dtype)


def fit_posterior(
    model: nn.Module,
    data: Data | None = None,
    sigma: float | None = None,
    *,
    std: Mapping[str, Tensor | ArrayLike] | None = None,
) -> Posterior:
    """Equation (24): weight j gets the variance 1 / max(H_jj, 1 / sigma^2).

    Parameters
    ----------
    model : torch.nn.Module
        It returns raw logits, or a regression's predictions. It is not changed.
    data : (inputs, labels), Dataset or DataLoader
        The training points, on which H is `diagonal_hessian(model, data)`. That is not computed
        where a quick estimate puts it far below 1 / sigma^2.
    sigma : float
        The largest standard deviation of a weight; 1e-4 by default. Frozen weights get no noise.
    std : {parameter name: tensor or number}, optional
        Your own standard deviations, in place of (24). Then `data` is not read, and `sigma` must be
        left out. It must name every trainable parameter. A value has that parameter's shape, or is
        one number for all of it. A value becomes 0 if it is so small that adding it to its weight
        would be lost in float64's rounding.

    Returns
    -------
    Posterior
        With `.std`, `.sigma` and `.draw(index, seed)`. It keeps its own copy of the model.

    Examples
    --------
    >>> fit_posterior(nn.Linear(1, 2), ([[1.0], [2.0]], [0, 1]), sigma=0.5).std["bias"]
    tensor([0.5000, 0.5000])
    """
    if std is not None and sigma is not None:
        raise refuse("sigma", sigma, "left out where std is given")
    sigma = non_negative("sigma", _PAPERS_SIGMA if sigma is None else sigma)
    check_module(model)
    with isolated():
        if std is not None:
            posterior = _own_posterior(copy_model(model), std)
        elif data is not None:
            points = read_points(model, data, loss=None)
            posterior = posterior_on(copy_model(model), points, sigma)
        else:
            raise refuse("data", data, "the training points, unless std is given")
        widths = {name: each.clone() for name, each in posterior.std.items()}
        originals = WeakValueDictionary(trainable(model)) if posterior.sigma else None
        return replace(posterior, std=widths, _originals=originals)


def _own_posterior(model: nn.Module, std: Mapping[str, Tensor | ArrayLike]) -> Posterior:
    weights = trainable(model)
    if not isinstance(std, Mapping):
        raise refuse("std", std, "a dict, with the names of model.named_parameters()")
    if unknown := [name for name in std if name not in weights]:
        raise ValueError(
            f"std has {unknown[0]!r}, which is no trainable parameter of the model. Use the names "
            f"of model.named_parameters(), and leave out the frozen ones: {brief(str([*weights]))}"
        )
    if missing := [name for name in weights if name not in std]:
        raise ValueError(f"std lacks {missing[0]!r}: give it 0 if it should get no noise")
    widths = {name: _own_widths(name, std[name], weights[name], model) for name in weights}
    noisy = tuple(name for name, each in widths.items() if each.any())
    sigma = max((float(widths[name].max()) for name in noisy), default=0.0)
    return Posterior(model, widths, sigma, noisy, "none: given")


def _own_widths(name: str, given: Any, weight: Tensor, model: nn.Module) -> Tensor:
    dtype = precision_of(model)
    values = as_array(f"std[{name!r}]", given)
    if values.shape not in ((), weight.shape) or values.dtype.kind not in "iuf":
        raise ValueError(
            f"std[{name!r}] has shape {values.shape} and type {values.dtype}: it must be one "
            f"number, or have the parameter's shape {tuple(weight.shape)}"
        )
    is_wrong = ~((values >= 0) & (values <= torch.finfo(dtype).max))
    if is_wrong.any():
        raise ValueError(
            f"std[{name!r}] contains {values[is_wrong][0]}: a standard deviation must be finite, "
            "and at least 0"
        )
    widths = torch.tensor(values.astype(float), dtype=dtype, device=device_of(model))
    widths = widths.expand(weight.shape)
    return widths.masked_fill(_too_coarse(weight, widths, torch.float64), 0)


def posterior_on(model: nn.Module, points: Points, sigma: float) -> Posterior:
    """`fit_posterior` on points that are already read. The result shares the given model."""
    if not sigma:
        return _isotropic(model, sigma, (), "negligible")
    try:
        peaks = rough_curvature(model, points, _NEGLIGIBLE / sigma / sigma)
    except torch.OutOfMemoryError:
        raise
    except RuntimeError as error:  # any posterior gives a valid bound
        message = f"every weight gets the width sigma: no gradient ({brief(one_line(error))})"
        warn_caller(message)
        posterior = _isotropic(model, sigma, tuple(trainable(model)), "none: no gradient")
        return replace(posterior, _warnings=(message,))
    if peaks is not None:
        flat = tuple(name for name, peak in peaks.items() if not peak)
        return _isotropic(model, sigma, flat, "negligible")
    posterior = posterior_from_hessian(model, hessian_on(model, points), sigma)
    is_exact = points.classes <= MAX_EXACT_CLASSES
    return posterior if is_exact else replace(posterior, _hessian="Gauss-Newton, sampled")


def _isotropic(model: nn.Module, sigma: float, flat: tuple[str, ...], hessian: str) -> Posterior:
    """The posterior that gives every weight the width sigma. Its widths take no memory."""
    width = torch.tensor(sigma, dtype=precision_of(model), device=device_of(model))
    std = {name: width.expand(weight.shape) for name, weight in trainable(model).items()}
    return Posterior(model, std, sigma, flat, hessian)


def posterior_from_hessian(model: nn.Module, hessian: dict[str, Tensor], sigma: float) -> Posterior:
    """`model` must not change while the posterior is in use."""
    std = {name: standard_deviations(diagonal, sigma) for name, diagonal in hessian.items()}
    flat = tuple(name for name, diagonal in hessian.items() if not diagonal.any())
    return Posterior(model, std, sigma, flat)


def precision_for(model: nn.Module, std: Mapping[str, Tensor]) -> torch.dtype:
    """The model's own precision, or float64 where rounding would swallow some weight's noise."""
    for dtype in precision_of(model), torch.float64:
        weights = trainable(model).items()
        coarse = [name for name, weight in weights if _too_coarse(weight, std[name], dtype).any()]
        if not coarse:
            return dtype
    raise ValueError(f"the noise on {coarse[0]} is below the rounding of float64: raise sigma")


def _too_coarse(weight: Tensor, std: Tensor, dtype: torch.dtype) -> Tensor:
    """Where rounding to `dtype` would distort a weight's noise."""
    weight = weight.detach().to(std.device)
    spacing = weight.abs().to(std.dtype).mul_(torch.finfo(dtype).eps * _STEPS_PER_STD)
    return (spacing > std) & (std > 0) & (weight > _MASK)


def flatten(tensors: Sequence[Tensor], dtype: torch.dtype) -> np.ndarray:
    parts = [tensor.detach().flatten().cpu().to(dtype) for tensor in tensors]
    return torch.cat([torch.empty(0, dtype=dtype, device="cpu"), *parts]).numpy()
