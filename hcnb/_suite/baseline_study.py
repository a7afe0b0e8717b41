"""Measure, on a checkpoint's network, what the other kinds of bound are computed from."""

from typing import Any

import numpy as np

from hcnb._nets import gibbs, mlp
from hcnb._nets.posterior import posterior_from_hessian
from hcnb._suite import cache
from hcnb._suite.images import Images
from hcnb._suite.networks import margins, pick_device, train_checkpoint
from hcnb._suite.parameters import Workspace
from hcnb._suite.records import Settings
from hcnb._suite.stages import cached_hessian

# PAC-Bayes pays for a narrow posterior, so it also gets these wider ones to choose from.
_WIDER = (0.01, 0.02, 0.03, 0.04, 0.05, 0.07, 0.1, 0.2)
_POINTS_PER_DRAW = 64


def measure(data: Images, settings: Settings, params: Workspace) -> tuple[dict[str, Any], bool]:
    """The measurements, and whether they were computed now."""
    inputs = settings, pick_device(params.device).type
    return cache.measured(
        params, "baselines", __file__, data.full_digest, inputs, _measure, data, params
    )


def _measure(data: Images, params: Workspace, settings: Settings, _device: str) -> dict[str, Any]:
    trained, split = train_checkpoint(data, settings, params), data.training_points
    hessian, margin = cached_hessian(trained, params), margins(trained.model, data.full)
    weights = gibbs.weight_vector(trained.model)
    moved = weights - gibbs.weight_vector(mlp.initial_mlp(settings.seed))
    samples = {"labelled": trained.train, "split": (data.full[0][:split], data.full[1][:split])}
    sampling = settings.draws, _POINTS_PER_DRAW, settings.seed
    posteriors = []
    for sigma in dict.fromkeys((settings.sigma, *_WIDER)):
        posterior = posterior_from_hessian(trained.model, hessian, sigma)
        errors = {k: gibbs.sampled_errors(posterior, v, *sampling) for k, v in samples.items()}
        posteriors.append(
            {"sigma": sigma, "variances": gibbs.variances(posterior), "errors": errors}
        )
    return {
        "weights": len(weights),
        "squared_norm": float(np.sum(weights**2)),
        "squared_distance": float(np.sum(moved**2)),
        "ramp_loss": float(np.clip(1 - margin[trained.chosen].astype(float), 0, 1).mean()),
        "training_errors": int(np.sum(margin[trained.chosen] <= 0)),
        "split_points": split,
        "test_points": len(margin) - split,
        "test_errors": int(np.sum(margin[split:] <= 0)),
        "points_per_draw": _POINTS_PER_DRAW,
        "posteriors": posteriors,
    }
