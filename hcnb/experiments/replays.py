"""Replay many fixed audits on a recorded pool, whose every error is known."""

from itertools import product
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import expit

from hcnb.experiments.lookup import missing_record, paper_settings
from hcnb.experiments.readers import Parameters
from hcnb.experiments.records import Pool, Record, read_stored, stored_files
from hcnb.experiments.settings import AUDITED_LABELS, RecordKey
from hcnb.experiments.studies import PAPER_SCALE
from hcnb.labels.plan import plan_audit
from hcnb.plumbing.checks import one_of
from hcnb.plumbing.progress import progress

# A sharper ranking needs a narrower stratum. tests/benchmarks/audit.py chooses this one.
_SECOND_OPINION_DESIGN = (0.05, 0.15)
_AUDIT_BUDGETS = (100, 200, 500, 1000, 2000, 5000)
_AUDIT_SEEDS = range(12)
Way = dict[str, Any]  # of sampling: the arguments of `plan_audit`


def replay_audits(dataset: str, params: Parameters) -> pd.DataFrame:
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
    ways = rankings(pool)
    columns: dict[str, list[float]] = {name: [] for name in ways}
    for name, budget in progress("Audits", list(product(ways, _AUDIT_BUDGETS))):
        columns[name].append(error + mean_slack(pool, budget, params.delta, ways[name]))
    return pd.DataFrame({"true error": error, **columns}, pd.Index(_AUDIT_BUDGETS, name="labels"))


def paper_pool(dataset: str, params: Parameters) -> Pool:
    on_our_data = [name for name, entry in PAPER_SCALE.items() if entry.digest is None]
    runs = paper_settings(one_of("dataset", dataset, on_our_data))
    key = RecordKey(next(run for run in runs if run.labels == AUDITED_LABELS))
    for file in stored_files(key, params.output_dir):
        record = read_stored(file, key)
        if isinstance(record, Record) and record.pool:  # a user's own may be of version 1
            return record.pool
    raise missing_record(PAPER_SCALE[dataset], key)


def rankings(pool: Pool) -> dict[str, Way]:
    own = {"confidence": expit(pool.confidence.astype(float))}
    ways: dict[str, Way] = {"uniform": {**own, "design": "uniform"}, "own confidence": own}
    if pool.second_opinion is not None:
        ways["second opinion"] = {
            "confidence": pool.second_opinion,
            "design": _SECOND_OPINION_DESIGN,
        }
    return ways


def mean_slack(
    pool: Pool, budget: int, delta: float, way: Way, seeds: range = _AUDIT_SEEDS
) -> float:
    """The expected bound minus the true error.

    An audit's unbiased estimate stands in for the true error. That leaves the mean as it is, and
    cancels most of the noise, so a few seeds do the work of hundreds.
    """
    known = pool.wrong[pool.labelled].sum()
    slacks = []
    for seed in seeds:
        plan = plan_audit(budget=budget, labelled=pool.labelled, seed=seed, **way)
        errors = pool.wrong[plan.indices]
        strata = plan._strata(errors)
        estimate = known + sum(each.points * each.errors / each.labels for each in strata)
        slacks.append(plan.bound(errors, known, delta) - estimate / len(pool.wrong))
    return float(np.mean(slacks))
