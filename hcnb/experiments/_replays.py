"""Replay many fixed audits on a recorded pool, whose every error is known."""

import numpy as np
import pandas as pd
from scipy.special import expit

from hcnb._checks import one_of
from hcnb._labels.plan import plan_audit
from hcnb.experiments import _data, _records
from hcnb.experiments._lookup import missing_record
from hcnb.experiments._parameters import RunParameters
from hcnb.experiments._records import Pool, Record
from hcnb.experiments._runs import Row
from hcnb.experiments._settings import AUDITED_LABELS, PAPER_CHECKPOINTS, Run, paper_settings

# A sharper ranking needs a narrower stratum. tests/benchmarks/audit.py chooses this one.
_SECOND_OPINION_DESIGN = (0.05, 0.15)
_AUDIT_BUDGETS, _AUDIT_SEEDS = (100, 200, 500, 1000, 2000, 5000), range(12)


def replay_audits(dataset: str, params: RunParameters) -> pd.DataFrame:
    """The mean bound of `hcnb.plan_audit` on the recorded pool of the 10,000-label network.

    Parameters
    ----------
    dataset, params
        As for `paper_scale`.

    Returns
    -------
    DataFrame
        A row for each number of fresh labels, with the true error and each way of sampling.

    Examples
    --------
    >>> replay_audits("cifar100", params).loc[1000].round(3).to_dict()
    {'true error': 0.424, 'uniform': 0.446, 'own confidence': 0.443}
    """
    pool = paper_pool(dataset, params)
    error = float(pool.wrong.mean())
    columns = {
        name: [error + mean_slack(pool, budget, params.delta, way) for budget in _AUDIT_BUDGETS]
        for name, way in rankings(pool).items()
    }
    return pd.DataFrame({"true error": error, **columns}, pd.Index(_AUDIT_BUDGETS, name="labels"))


def paper_pool(dataset: str, params: RunParameters) -> Pool:
    digest = _data.official_digest(one_of("dataset", dataset, PAPER_CHECKPOINTS))
    run = next(Run(s) for s in paper_settings(dataset, digest) if s.labels == AUDITED_LABELS)
    for record in _records.read_stored(run, params.output_dir):
        if isinstance(record, Record) and record.pool:  # a user's own may be of version 1
            return record.pool
    raise missing_record(run)


def rankings(pool: Pool) -> dict[str, Row]:
    """The arguments of `plan_audit` for each way of sampling."""
    own = {"confidence": expit(pool.confidence.astype(float))}
    ways: dict[str, Row] = {"uniform": {**own, "design": "uniform"}, "own confidence": own}
    if (opinion := pool.second_opinion) is not None:
        ways["second opinion"] = {"confidence": opinion, "design": _SECOND_OPINION_DESIGN}
    return ways


def mean_slack(
    pool: Pool, budget: int, delta: float, way: Row, seeds: range = _AUDIT_SEEDS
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
