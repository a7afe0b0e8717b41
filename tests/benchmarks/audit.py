"""The label audit's slack and speed on the recorded pools, and how its design was chosen.

python -m tests.benchmarks.audit
HCNB_DATA=folder python -m tests.benchmarks.audit choose
"""

import sys
import time

import numpy as np

import hcnb
from hcnb import experiments
from hcnb.experiments import mlp, pipeline, replays
from hcnb.experiments.records import Pool
from tests.benchmarks.measuring import full_data, show
from tests.parameters import params_of

BUDGET, DELTA, TRIALS = 1000, 0.05, 20_000
TARGET_RATIO, TARGET_SECONDS = 0.80, 2
DESIGNS = [(0.04, 0.15), (0.05, 0.15), (0.05, 0.2), (0.07, 0.2), (0.1, 0.3), (0.15, 0.35)]


def trials(pool, way):
    """Plain repeated audits. A bound depends only on the strata's counts, so each is found once."""
    bounds, found, slowest, known = {}, [], 0, pool.wrong[pool.labelled].sum()
    for seed in range(TRIALS):
        audit = hcnb.plan_audit(budget=BUDGET, labelled=pool.labelled, seed=seed, **way)
        errors = pool.wrong[audit.indices]
        if (outcome := tuple(audit._strata(errors))) not in bounds:
            started = time.perf_counter()
            bounds[outcome] = audit.bound(errors, known, DELTA)
            slowest = max(slowest, time.perf_counter() - started)
        found.append(bounds[outcome])
    slacks = np.array(found) - pool.wrong.mean()
    return {"slack": slacks.mean(), "too low": np.mean(slacks < 0), "slowest (s)": slowest}


def measure(params):
    pool = replays.paper_pool("mnist", params)
    rows = {name: trials(pool, way) for name, way in replays.rankings(pool).items()}
    ratios = {name: row["slack"] / rows["uniform"]["slack"] for name, row in rows.items()}
    show({"MNIST": name, **row, "ratio": ratios[name]} for name, row in rows.items())
    pool = replays.paper_pool("cifar100", params)
    uniform, own = (
        replays.mean_slack(pool, BUDGET, DELTA, way, range(50))
        for way in replays.rankings(pool).values()
    )
    print(f"CIFAR-100: slack {own:.4f} against {uniform:.4f} uniform: {own / uniform:.2f}")
    slowest = max(row["slowest (s)"] for row in rows.values())
    return 0 if ratios["own confidence"] <= TARGET_RATIO and slowest < TARGET_SECONDS else "Missed."


def choose(params):
    """Reads only the 10,000 training labels, never the audited pool's.

    The networks train on 3,000 of them. The other 7,000, repeated, stand in for a pool.
    """
    data = full_data("mnist")
    trained = experiments.train_mlp(mlp.build_mlp(), data, 3000, params)
    predicted = pipeline.predictions(trained.model, data.full)
    opinion = pipeline.second_opinion(data, predicted.classes, 3000, params.seed[0], params)
    rows = np.resize(mlp.nested_subset(60000, 10000, params.seed[0])[3000:], 60000)
    pool = Pool(predicted.confidence[rows], predicted.margins[rows] <= 0, np.zeros(60000, bool))

    def slack(confidence, design):
        way = {"confidence": confidence, "design": design}
        return replays.mean_slack(pool, BUDGET, DELTA, way, range(40))

    uniform = slack(pool.confidence, "uniform")
    scores = {"own confidence": pool.confidence, "second opinion": opinion[rows]}
    show(
        {"design": design} | {name: slack(s, design) / uniform for name, s in scores.items()}
        for design in DESIGNS
    )


if __name__ == "__main__":
    command = choose if sys.argv[1:] == ["choose"] else measure
    sys.exit(command(params_of("paper", "mnist", device="cpu")))
