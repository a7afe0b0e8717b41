"""From a trained classifier to a certificate, in one call."""

import math
from typing import Any

import torch
from torch import nn

from hcnb._checks import (
    MOST_DRAWS,
    MOST_POINTS,
    non_negative,
    positive,
    probability,
    refuse,
    whole_number,
)
from hcnb._files import Snapshot
from hcnb._maths.bounds import risk_bounds, working_bytes
from hcnb._maths.certificate import Certificate
from hcnb._maths.matrix import LossMatrix
from hcnb._nets import losses, memory
from hcnb._nets.estimate import estimated_seconds, spoken
from hcnb._nets.hessian import MOST_EXACT_CLASSES, hessian_on
from hcnb._nets.isolation import isolated
from hcnb._nets.model_checks import check_module
from hcnb._nets.posterior import posterior_from_hessian
from hcnb._nets.provenance import digest, environment
from hcnb._nets.reading import Data, check_size
from hcnb._nets.replica import placement, trainable
from hcnb._nets.sample import Sample, read_sample
from hcnb._nets.sampler import Sampler, precision_for
from hcnb._progress import announce

_LEAST_FREE_BYTES = 5 * 10**7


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
    of `train`. The result prints its guarantee, which is `.bounds.direct`. It reads every label
    of `full`; for a pool with few labels, see `plan_audit`. The model is not changed.

    `memory_gb` limits what is allocated beyond the model, the data and the libraries. Where that
    cannot be met, the error says how much is needed.
    """
    settings: dict[str, Any] = {
        "sigma": non_negative("sigma", sigma),
        "draws": whole_number("draws", draws, most=MOST_DRAWS),
        "delta": probability("delta", delta),
        "seed": whole_number("seed", seed, least=0),
    }
    memory_gb = positive("memory_gb", memory_gb)
    check_module(model)
    check_size(train, "train", MOST_POINTS)
    check_size(full, "full", MOST_POINTS)
    fixed = memory.fixed_bytes(model)
    _require(memory_gb, fixed + _LEAST_FREE_BYTES, "the copies of this model's weights")
    shares = memory.Shares.of(int(memory_gb * 1e9) - fixed)

    with isolated():
        samples = [read_sample(model, data, shares, MOST_POINTS) for data in (train, full)]
        facts: dict[str, Any] = {
            "settings": settings,
            "model": None,  # keeps its place in the file
            **{
                name: {"points": len(sample), "digest": digest((sample.inputs, sample.labels))}
                for name, sample in zip(("train", "full"), samples, strict=True)
            },
        }
        matrix, error, facts["model"] = _audited_matrix(
            model, samples[0], samples[1], settings, memory_gb, fixed
        )
    facts["audit"] = {"size": matrix.audit_size, "misses": int(matrix.misses.sum())}
    facts["environment"] = environment(placement(model)[0])
    return Certificate(risk_bounds(matrix, len(samples[0]), delta=settings["delta"]), error, facts)


def _audited_matrix(
    model: nn.Module,
    train: Sample,
    full: Sample,
    settings: dict[str, Any],
    memory_gb: float,
    fixed: int,
) -> tuple[LossMatrix, float, dict[str, Any]]:
    """The loss matrix, the model's own error, and what the certificate says of the model."""
    sigma, draws = settings["sigma"], settings["draws"]
    activations = memory.LEAST_BATCH * max(train.point_bytes, full.point_bytes)
    _require(memory_gb, fixed + activations, "the weights and this model's activations")
    _require(memory_gb, fixed + working_bytes(len(full), 0, draws), f"{len(full):,} points")
    seconds = estimated_seconds(model, train, full, sigma, draws)
    announce(f"Certifying {len(full):,} points on {draws:,} draws: roughly {spoken(seconds)}.")

    posterior = posterior_from_hessian(model, hessian_on(model, train), sigma)
    dtype = precision_for(model, posterior.std)
    if dtype != placement(model)[1]:
        fixed *= 2
        _require(memory_gb, fixed + 2 * activations, "this model in float64, which sigma needs")
    with Sampler(posterior, full, settings["seed"]) as sampler:
        no_effect = losses.warn_of_weights_without_effect(sampler)
        state = losses.screen(sampler, "screened")
        band = len(state["band"])
        reason = f"the {band:,} points that this sigma can flip, on {draws:,} draws"
        _require(memory_gb, fixed + working_bytes(len(full), band, draws), reason)
        matrix = losses.complete(sampler, state, draws, Snapshot())
    return matrix, float(state["wrong"].mean()), _describe(model, full.classes, dtype, no_effect)


def _require(memory_gb: float, needed: int, reason: str) -> None:
    if needed > memory_gb * 1e9:
        least = math.ceil(needed / 1e7) / 100
        raise refuse("memory_gb", memory_gb, f"at least {least:g}, for {reason}")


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
        "hessian": "Gauss-Newton" + (", sampled" if classes > MOST_EXACT_CLASSES else ""),
    }
