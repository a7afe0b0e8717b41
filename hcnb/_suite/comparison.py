"""The baselines on one measured network, with delta shared out over every choice that is made."""

from typing import Any

import numpy as np

from hcnb._maths import baselines
from hcnb._maths.concentration import mean_upper
from hcnb._suite.ablations import Measured
from hcnb._suite.records import Variant
from hcnb._suite.tables import rounded_up

PRIOR_STDS = np.geomspace(1e-4, 1, 161)  # fixed beforehand
_RADII = [2.0**power for power in range(1, 17)]
_GIBBS_SHARE = 0.2  # of delta, for the Gibbs training risks; the priors get the rest
_LARGEST_INPUT_NORM = 28.0  # 784 pixels in [0, 1]


def deterministic_bounds(run: Measured, delta: float) -> dict[str, float]:
    """On the trained network's error on unseen data."""
    found, m = run.values, run.settings.labels
    radius = next(r for r in _RADII if r**2 >= found["squared_norm"])
    reach = radius * baselines.lipschitz_constant(radius, Variant.depth + 1, _LARGEST_INPUT_NORM)
    bounds = {
        "finite class": baselines.finite_class(
            found["training_errors"] / m, found["weights"], m, delta
        ),
        "covering": baselines.covering(
            found["ramp_loss"], found["weights"], reach, m, delta / len(_RADII)
        ),
        "held-out test": baselines.held_out(found["test_errors"], found["test_points"], delta),
    }
    return {name: rounded_up(bound) for name, bound in bounds.items()}


def pac_bayes_bounds(run: Measured, delta: float) -> list[dict[str, Any]]:
    """On the Gibbs risk over the training split, for each posterior. All hold at once."""
    found, m = run.values, run.settings.labels
    each_prior = (1 - _GIBBS_SHARE) * delta / len(PRIOR_STDS)
    each_posterior = _GIBBS_SHARE * delta / len(found["posteriors"])
    rows = []
    for posterior in found["posteriors"]:
        labelled, split = (
            np.array(posterior["errors"][sample]) / found["points_per_draw"]
            for sample in ("labelled", "split")
        )
        q = mean_upper(labelled, each_posterior)
        divergence = _least_divergence(found, posterior["variances"])
        kl = baselines.pac_bayes_kl(q, divergence, m, each_prior)
        begin = baselines.begin_transductive(q, divergence, m, found["split_points"], each_prior)
        rows.append(
            {
                "sigma": posterior["sigma"],
                "KL": divergence,
                "sampled risk": float(split.mean()),
                "PAC-Bayes-kl": rounded_up(kl),
                "Begin": rounded_up(begin),
            }
        )
    return rows


def _least_divergence(found: dict[str, Any], variances: dict[str, float]) -> float:
    """From the priors, which are centred at the initial weights."""
    sums = found["weights"], variances["sum"], variances["sum_of_logs"], found["squared_distance"]
    return min(baselines.gaussian_divergence(*sums, std) for std in PRIOR_STDS.tolist())
