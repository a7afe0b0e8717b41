"""From a trained model to a certificate, in one call."""

import math
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import nn

from hcnb.bounds import risk_bounds, working_bytes
from hcnb.certificate import Certificate
from hcnb.concentration import mean_upper
from hcnb.matrix import AnyLossMatrix, FloatLossMatrix
from hcnb.models import memory
from hcnb.models.checks import check_module
from hcnb.models.leaks import check_labels_are_not_inputs
from hcnb.models.points import Points, read_points
from hcnb.models.reading import Data, check_size
from hcnb.models.replica import Replica, device_of, precision_of, trainable
from hcnb.models.runtime import digest, environment, isolated
from hcnb.models.targets import Loss, LossFunction
from hcnb.plumbing.checks import (
    MAX_DRAWS,
    MAX_POINTS,
    non_negative,
    one_of,
    positive,
    probability,
    refuse,
    whole_number,
)
from hcnb.plumbing.files import Snapshot
from hcnb.posterior import posterior_on, precision_for
from hcnb.sampling import losses
from hcnb.sampling.sampler import PosteriorSampler

_MIN_FREE_BYTES = 5 * 10**7
_FLOAT_ENTRY_BYTES = 48  # an entry in float64, with the copies that its bounds take
_TRY_SAMPLED = '; method="sampled" keeps no matrix'


def certify(
    model: nn.Module,
    train: Data,
    full: Data,
    sigma: float = 1e-4,
    draws: int = 7000,
    delta: float = 0.05,
    seed: int = 0,
    *,
    memory_gb: float = 2.0,
    method: str = "screened",
    loss: LossFunction | None = None,
    loss_range: tuple[float, float] | None = None,
    reads_labels: bool = False,
) -> Certificate:
    """Bound the expected loss on `full` of `model` with Gaussian noise on its weights.

    This is `fit_posterior` on `train`, `loss_matrix` on `full` and `risk_bounds`, with m the size
    of `train`. It reads every label of `full`; for a pool with few labels, see `Audit`, and for
    unseen data, `holdout_bound`.

    Parameters
    ----------
    model : torch.nn.Module
        It returns raw logits, or whatever `loss` takes. It is not changed.
    train, full : (inputs, labels), Dataset or DataLoader
        The training points, and all the points that the bound is about.
    sigma : float
        The largest standard deviation of a weight's noise. At 0 the bound is exact, from one pass.
    draws, seed : int
        The number of draws of the weights, and their seed.
    delta : float
        The probability that the bound fails.
    memory_gb : float
        Limits what is allocated beyond the model, the data and the libraries. Where that cannot be
        met, the error says how much is needed.
    method : "screened", "plain" or "sampled"
        The first two are those of `loss_matrix`. "sampled" makes one exact pass, and then runs
        each draw on 4 random points. It is the fastest, and as tight while few losses change.
    loss, loss_range, reads_labels
        As for `loss_matrix`. The default is the 0-1 error.

    Returns
    -------
    Certificate
        It prints its guarantee, which is `.bounds.direct`.

    Examples
    --------
    >>> model, data = nn.Linear(2, 2), (torch.eye(2), [0, 1])
    >>> model.weight.data = 5 * torch.eye(2)
    >>> round(certify(model, data, data, draws=100).bounds.direct, 3)
    0.036
    """
    settings: dict[str, Any] = {
        "sigma": non_negative("sigma", sigma),
        "draws": whole_number("draws", draws, maximum=MAX_DRAWS),
        "delta": probability("delta", delta),
        "seed": whole_number("seed", seed, minimum=0),
    }
    memory_gb = positive("memory_gb", memory_gb)
    method = one_of("method", method, ("screened", "plain", "sampled"))
    checked = Loss.checked(loss, loss_range, reads_labels)
    check_module(model)
    check_size(train, "train", MAX_POINTS)
    check_size(full, "full", MAX_POINTS)
    if sigma == 0 or not trainable(model):
        method = "exact"
    elif loss is not None and method == "screened":  # a margin says nothing of another loss
        method = "plain"
    fixed = memory.model_bytes(model) if method == "exact" else memory.fixed_bytes(model)
    _require(memory_gb, fixed + _MIN_FREE_BYTES, "the copies of this model's weights")
    budget = memory.MemoryBudget.of(int(memory_gb * 1e9) - fixed)

    with isolated():
        perturbed = None if method == "exact" else trainable(model)
        train_points = read_points(model, train, budget, MAX_POINTS, checked, perturbed)
        full_points = read_points(model, full, budget, MAX_POINTS, checked, perturbed)
        # The training points only shape the posterior, and any posterior gives a valid bound.
        full_points = check_labels_are_not_inputs(model, full_points)
        facts: dict[str, Any] = {
            "settings": settings,
            "loss": {"name": checked.name, "range": [*checked.range]},
            "method": method,
            "model": None,  # keeps its place in the file
            "train": {"points": len(train_points), "digest": digest(train_points.tensors())},
            "full": {"points": len(full_points), "digest": digest(full_points.tensors())},
        }
        matrix, error, facts["model"], posterior_warnings = _checked_matrix(
            model, train_points, full_points, settings, method, memory_gb, fixed
        )
    given = *train_points.warnings, *full_points.warnings, *posterior_warnings
    facts["warnings"] = list(dict.fromkeys(given))
    misses = float(matrix.misses.sum()) if checked.is_custom else int(matrix.misses.sum())
    facts["audit"] = {"size": matrix.audit_size, "misses": misses}
    facts["environment"] = environment(device_of(model))
    bounds = risk_bounds(matrix, len(train_points), delta=settings["delta"])
    low, high = checked.range
    if method == "exact":
        bounds = replace(bounds, eer=error, direct=error)
    elif method == "sampled":  # the centre's risk is exact, so the excess has all of delta
        excess = mean_upper(matrix.misses / matrix.audit_size, settings["delta"])
        bounds = replace(bounds, eer=error, direct=min(high, error + (high - low) * excess))
    return Certificate(bounds, error, facts)


def _checked_matrix(
    model: nn.Module,
    train: Points,
    full: Points,
    settings: dict[str, Any],
    method: str,
    memory_gb: float,
    fixed: int,
) -> tuple[AnyLossMatrix, float, dict[str, Any], tuple[str, ...]]:
    """The loss matrix, the model's own mean loss, its description, and the posterior's warnings."""
    sigma = settings["sigma"]
    draws = settings["draws"]
    points = len(full)
    activations = memory.MIN_BATCH * max(train.point_bytes, full.point_bytes)
    _require(memory_gb, fixed + activations, "the weights and this model's activations")
    _require(memory_gb, fixed + working_bytes(points, 0, draws), f"{points:,} points")
    matrix: AnyLossMatrix
    if method == "exact":
        centre = full.losses(Replica(model))
        matrix = FloatLossMatrix(centre[:, None], full.loss.range, 0, np.zeros(draws))
        described = _describe(model, full, precision_of(model), [], "none")
        return matrix, float(centre.mean()), described, ()
    if method == "plain":
        floats = _FLOAT_ENTRY_BYTES * points * draws if full.loss.is_custom else 0
        reason = f"every loss of {points:,} points on {draws:,} draws{_TRY_SAMPLED}"
        _require(memory_gb, fixed + max(floats, working_bytes(points, points, draws)), reason)

    posterior = posterior_on(model, train, sigma)
    dtype = precision_for(model, posterior.std)
    if dtype != precision_of(model):
        fixed *= 2
        _require(memory_gb, fixed + 2 * activations, "this model in float64, which sigma needs")
    with PosteriorSampler(posterior, full, settings["seed"]) as sampler:
        no_effect = losses.warn_of_weights_without_effect(sampler)
        if method == "sampled":
            matrix = losses.sampled_matrix(sampler, draws)
            centre = matrix._values
        elif full.loss.is_custom:
            centre = full.losses(sampler.centre)
            matrix = losses.plain_matrix(sampler, draws)
        else:
            state = losses.screen(sampler, method)
            centre = state["wrong"] if method == "screened" else full.losses(sampler.centre)
            band = len(state["band"])
            reason = f"the {band:,} points that this sigma can flip, on {draws:,} draws"
            _require(memory_gb, fixed + working_bytes(points, band, draws), reason + _TRY_SAMPLED)
            matrix = losses.complete(sampler, state, draws, Snapshot())
    described = _describe(model, full, dtype, no_effect, posterior._hessian)
    return matrix, float(centre.mean()), described, posterior._warnings


def _require(memory_gb: float, needed: int, reason: str) -> None:
    if needed > memory_gb * 1e9:
        enough = math.ceil(needed / 1e7) / 100  # in GB, rounded up to two decimals
        raise refuse("memory_gb", memory_gb, f"at least {enough:g}, for {reason}")


def _describe(
    model: nn.Module, full: Points, dtype: torch.dtype, no_effect: list[str], hessian: str
) -> dict[str, Any]:
    sizes = {name: weight.numel() for name, weight in trainable(model).items()}
    frozen = {name: w.numel() for name, w in model.named_parameters() if name not in sizes}
    is_half = any(w.dtype in (torch.float16, torch.bfloat16) for w in model.parameters())
    return {
        "class": type(model).__name__,
        "digest": digest((*model.parameters(), *model.buffers())),
        "classes": None if full.loss.is_custom else full.classes,
        "perturbed_weights": sum(size for name, size in sizes.items() if name not in no_effect),
        "frozen_weights": sum(frozen.values()),
        "frozen": list(frozen),
        "no_effect": no_effect,
        "upcast": is_half or dtype != precision_of(model),
        "precision": str(dtype).removeprefix("torch."),
        "hessian": hessian,
    }
