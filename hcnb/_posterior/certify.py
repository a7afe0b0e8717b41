"""From a trained classifier to a certificate, in one call."""

import math
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import nn

from hcnb._bounds.bounds import risk_bounds, working_bytes
from hcnb._bounds.certificate import Certificate
from hcnb._bounds.matrix import LossMatrix
from hcnb._checks import (
    MAX_DRAWS,
    MAX_POINTS,
    non_negative,
    positive,
    probability,
    refuse,
    whole_number,
)
from hcnb._files import Snapshot
from hcnb._posterior import losses, memory
from hcnb._posterior.hessian import MAX_EXACT_CLASSES, hessian_on
from hcnb._posterior.linearised import cost_of_a_class_pair
from hcnb._posterior.model_checks import check_module
from hcnb._posterior.points import Points, read_points, spread_rows
from hcnb._posterior.posterior import Posterior, posterior_from_hessian, precision_for
from hcnb._posterior.reading import Data, check_size
from hcnb._posterior.replica import Replica, placement, trainable
from hcnb._posterior.runtime import digest, environment, isolated
from hcnb._posterior.sampler import PosteriorSampler
from hcnb._posterior.screen import BAND_SPREADS, screening_passes, spreads_of
from hcnb._progress import announce, format_duration

_MIN_FREE_BYTES = 5 * 10**7
_TRIAL_SECONDS, _TRIAL_PILOTS = 0.25, range(2**31, 2**31 + 4)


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
) -> Certificate:
    """Bound the expected 0-1 error on `full` of `model` with Gaussian noise on its weights.

    This is `fit_posterior` on `train`, `loss_matrix` on `full` and `risk_bounds`, with m the size
    of `train`. It reads every label of `full`; for a pool with few labels, see `plan_audit`.

    Parameters
    ----------
    model : torch.nn.Module
        A trained classifier that returns raw logits. It is not changed.
    train, full : (inputs, labels), Dataset or DataLoader
        The training points, and all the points that the bound is about.
    sigma : float
        The largest standard deviation of a weight's noise.
    draws, seed : int
        The number of draws of the weights, and their seed.
    delta : float
        The probability that the bound fails.
    memory_gb : float
        Limits what is allocated beyond the model, the data and the libraries. Where that cannot be
        met, the error says how much is needed.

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
    check_module(model)
    check_size(train, "train", MAX_POINTS)
    check_size(full, "full", MAX_POINTS)
    fixed = memory.fixed_bytes(model)
    _require(memory_gb, fixed + _MIN_FREE_BYTES, "the copies of this model's weights")
    budget = memory.MemoryBudget.of(int(memory_gb * 1e9) - fixed)

    with isolated():
        read = [read_points(model, data, budget, MAX_POINTS) for data in (train, full)]
        facts: dict[str, Any] = {
            "settings": settings,
            "model": None,  # keeps its place in the file
            **{
                name: {"points": len(points), "digest": digest((points.inputs, points.labels))}
                for name, points in zip(("train", "full"), read, strict=True)
            },
        }
        matrix, error, facts["model"] = _checked_matrix(
            model, read[0], read[1], settings, memory_gb, fixed
        )
    facts["audit"] = {"size": matrix.audit_size, "misses": int(matrix.misses.sum())}
    facts["environment"] = environment(placement(model)[0])
    return Certificate(risk_bounds(matrix, len(read[0]), delta=settings["delta"]), error, facts)


def _checked_matrix(
    model: nn.Module,
    train: Points,
    full: Points,
    settings: dict[str, Any],
    memory_gb: float,
    fixed: int,
) -> tuple[LossMatrix, float, dict[str, Any]]:
    """The loss matrix, the model's own error, and what the certificate says of the model."""
    sigma, draws = settings["sigma"], settings["draws"]
    activations = memory.MIN_BATCH * max(train.point_bytes, full.point_bytes)
    _require(memory_gb, fixed + activations, "the weights and this model's activations")
    _require(memory_gb, fixed + working_bytes(len(full), 0, draws), f"{len(full):,} points")
    seconds = _estimate_seconds(model, train, full, sigma, draws)
    announce(
        f"Certifying {len(full):,} points on {draws:,} draws: roughly {format_duration(seconds)}."
    )

    posterior = posterior_from_hessian(model, hessian_on(model, train), sigma)
    dtype = precision_for(model, posterior.std)
    if dtype != placement(model)[1]:
        fixed *= 2
        _require(memory_gb, fixed + 2 * activations, "this model in float64, which sigma needs")
    with PosteriorSampler(posterior, full, settings["seed"]) as sampler:
        no_effect = losses.warn_of_weights_without_effect(sampler)
        state = losses.screen(sampler, "screened")
        band = len(state["band"])
        reason = f"the {band:,} points that this sigma can flip, on {draws:,} draws"
        _require(memory_gb, fixed + working_bytes(len(full), band, draws), reason)
        matrix = losses.complete(sampler, state, draws, Snapshot())
    return matrix, float(state["wrong"].mean()), _describe(model, full.classes, dtype, no_effect)


def _require(memory_gb: float, needed: int, reason: str) -> None:
    if needed > memory_gb * 1e9:
        enough = math.ceil(needed / 1e7) / 100
        raise refuse("memory_gb", memory_gb, f"at least {enough:g}, for {reason}")


def _describe(
    model: nn.Module, classes: int, dtype: torch.dtype, no_effect: list[str]
) -> dict[str, Any]:
    sizes = {name: weight.numel() for name, weight in trainable(model).items()}
    frozen = {name: w.numel() for name, w in model.named_parameters() if name not in sizes}
    return {
        "class": type(model).__name__,
        "digest": digest((*model.parameters(), *model.buffers())),
        "classes": classes,
        "perturbed_weights": sum(size for name, size in sizes.items() if name not in no_effect),
        "frozen_weights": sum(frozen.values()),
        "frozen": list(frozen),
        "no_effect": no_effect,
        "upcast": dtype != placement(model)[1]
        or any(w.dtype in (torch.float16, torch.bfloat16) for w in model.parameters()),
        "precision": str(dtype).removeprefix("torch."),
        "hessian": "Gauss-Newton" + (", sampled" if classes > MAX_EXACT_CLASSES else ""),
    }


def _estimate_seconds(
    model: nn.Module, train: Points, full: Points, sigma: float, draws: int
) -> float:
    """From a short trial, with sigma for every width. Nothing here affects a result."""
    hessian, _ = _seconds_per_point(lambda rows: hessian_on(model, train, rows), len(train))
    forward, rows = _seconds_per_point(partial(full.margins, Replica(model)), len(full))
    std = {
        n: torch.tensor(sigma, device="cpu").expand(w.shape) for n, w in trainable(model).items()
    }
    with PosteriorSampler(Posterior(model, std, sigma), full, seed=0) as sampler:
        margins, started = full.margins(sampler.centre, rows), time.perf_counter()
        reach = BAND_SPREADS * spreads_of(sampler, rows, margins, _TRIAL_PILOTS)
        noise = (time.perf_counter() - started) / len(_TRIAL_PILOTS) - forward * len(rows)
        cost = min(1.0, cost_of_a_class_pair(sampler) + 0.1)  # the network still runs on a tenth
    # So few rows may hold no point of the band, so wider bands are scaled down too.
    share = max(float(np.mean(abs(margins) < wider * reach)) / wider for wider in (1, 10, 100))
    draw = max(0.0, noise) + forward * (cost * share * len(full) + losses.SPOT_CHECK_SIZE)
    return hessian * len(train) + forward * len(full) * screening_passes(share) + draw * draws


def _seconds_per_point(
    work: Callable[[np.ndarray], object], points: int
) -> tuple[float, np.ndarray]:
    """Try more and more rows, spread over the data, until the time can be trusted."""
    work(rows := np.arange(min(points, 2)))  # the first call loads and compiles
    while True:
        rows, started = spread_rows(points, 4 * len(rows)), time.perf_counter()
        work(rows)
        if (elapsed := time.perf_counter() - started) > _TRIAL_SECONDS or len(rows) == points:
            return elapsed / len(rows), rows
