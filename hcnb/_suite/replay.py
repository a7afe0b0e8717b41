"""Replay label audits on a recorded pool, whose every error is known."""

from typing import Any

import numpy as np
from scipy.special import expit

from hcnb._maths.audit_design import plan_audit
from hcnb._suite.records import Pool

# A sharper ranking needs a narrower stratum. tests/benchmarks/audit.py chooses this one.
SECOND_OPINION_DESIGN = (0.05, 0.15)
_BUDGETS = (100, 200, 500, 1000, 2000, 5000)
_SEEDS = range(12)


def rankings(pool: Pool) -> dict[str, dict[str, Any]]:
    """The arguments of `plan_audit` for each way of sampling."""
    own = expit(pool.confidence.astype(float))
    ways: dict[str, dict[str, Any]] = {
        "uniform": {"confidence": own, "design": "uniform"},
        "own confidence": {"confidence": own},
    }
    if pool.second_opinion is not None:
        ways["second opinion"] = {
            "confidence": pool.second_opinion,
            "design": SECOND_OPINION_DESIGN,
        }
    return ways


def audits(pool: Pool, delta: float) -> list[dict[str, float]]:
    """For each budget, the mean bound of each way of sampling."""
    error, ways = float(pool.wrong.mean()), rankings(pool)
    return [
        {"fresh labels": budget, "true error": error}
        | {name: error + mean_slack(pool, budget, delta, way) for name, way in ways.items()}
        for budget in _BUDGETS
    ]


def mean_slack(
    pool: Pool, budget: int, delta: float, way: dict[str, Any], seeds: range = _SEEDS
) -> float:
    """The expected bound minus the true error.

    An audit's unbiased estimate stands in for the true error. That leaves the mean as it is, and
    cancels most of the noise, so a few seeds do the work of hundreds.
    """
    known, slacks = pool.wrong[pool.labelled].sum(), []
    for seed in seeds:
        plan = plan_audit(budget=budget, labelled=pool.labelled, seed=seed, **way)
        errors = pool.wrong[plan.indices]
        estimate = known + sum(s.points * s.errors / s.labels for s in plan._strata(errors))
        slacks.append(plan.bound(errors, known, delta) - estimate / len(pool.wrong))
    return float(np.mean(slacks))
