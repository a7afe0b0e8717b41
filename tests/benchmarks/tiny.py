"""A tiny test set beside other ways to predict a score from 100 items, and its time and memory.

python -m tests.benchmarks.tiny FOLDER

FOLDER has an .npz file for each leaderboard, whose array `correct` is models by items.
"""

import argparse
import sys
import time
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.cluster import KMeans

import hcnb
from tests.benchmarks.measuring import measured

SIZE = 100
DELTA = 0.1
RANDOM_SETS = 30  # for each split
RIDGES = np.logspace(-1, 4, 16)

TARGET_SHARES_OF_RANDOM = {"random_quarter": 0.75, "better_models": 0.9}
TARGET_SECONDS = 10
TARGET_MB = 500


def read_leaderboard(path):
    correct = np.load(path)["correct"]
    return 1.0 - correct[correct.any(axis=1)].T


def random_quarter(losses, rng):
    """The known models' losses and the new ones', which are exchangeable."""
    order = rng.permutation(losses.shape[1])
    new, known = np.split(order, [len(order) // 4])
    return losses[:, known], losses[:, new]


def better_models(losses, rng):
    """The worse half of the models is known, and the best 30% are new."""
    best_first = np.argsort(losses.mean(axis=0))
    known = rng.permutation(best_first[len(best_first) // 2 :])
    new = best_first[: round(0.3 * len(best_first))]
    return losses[:, known], losses[:, new]


def by_regression(known, new, items):
    """Regress the score on these items, with the ridge whose leave-one-out error is least."""
    scores = known.mean(axis=0)
    centre = known[items].mean(axis=1)
    left, singular, right = np.linalg.svd(known[items].T - centre, full_matrices=False)
    projected = (scores - scores.mean()) @ left
    shrinkage = singular**2 / (singular**2 + RIDGES[:, None])
    residuals = scores - scores.mean() - (shrinkage * projected) @ left.T
    leverage = 1 / len(scores) + shrinkage @ left.T**2
    ridge = RIDGES[np.mean((residuals / (1 - leverage)) ** 2, axis=1).argmin()]
    slopes = (singular / (singular**2 + ridge) * projected) @ right
    return scores.mean() + (new[items].T - centre) @ slopes


def by_k_means(known, new, seed):
    """The item nearest to each cluster's centre stands for the cluster."""
    clusters = KMeans(SIZE, n_init=1, random_state=seed)
    distances = clusters.fit_transform(known)
    is_member = clusters.labels_[:, None] == np.arange(SIZE)
    nearest = np.where(is_member, distances, np.inf).argmin(axis=0)
    return is_member.mean(axis=0) @ new[nearest]


def one_split(losses, split, seed):
    """Each method's mean absolute error, and how our interval did. All are in points."""
    rng = np.random.default_rng(seed)
    known, new = split(rng.permutation(losses), rng)
    scores = new.mean(axis=0)
    random_sets = [rng.choice(len(known), SIZE, replace=False) for _ in range(RANDOM_SETS)]
    tiny = hcnb.tiny_test_set(known, SIZE, DELTA, seed)
    ours = tiny.estimate(new[tiny.indices])
    lower, upper = tiny.interval(new[tiny.indices])
    estimates = {
        "random": [new[items].mean(axis=0) for items in random_sets],
        "regression": [by_regression(known, new, items) for items in random_sets],
        "k-means": by_k_means(known, new, seed),
        "Algorithm 1": hcnb.frank_wolfe(known, m=SIZE).weights @ new,
        "ours": ours,
    }
    row = {name: abs(np.array(values) - scores).mean() for name, values in estimates.items()}
    row["half-width"] = np.mean(upper - lower) / 2
    row["coverage"] = np.mean((lower <= scores) & (scores <= upper))
    return 100 * pd.Series(row)


def compare(leaderboards, split, splits):
    """Print each leaderboard's means, and return them with their mean."""
    rows = {
        (name, seed): one_split(losses, split, seed)
        for name, losses in leaderboards.items()
        for seed in range(splits)
    }
    results = pd.DataFrame(rows).T
    table = results.groupby(level=0).mean()
    by_seed = results.groupby(level=1).mean()
    table.loc["mean"] = by_seed.mean()
    table.loc["standard error"] = by_seed.sem()
    print(f"\n{split.__name__}, {splits} splits\n{table.round(2).to_string()}")
    return table.drop("standard error")


def time_and_memory(items=100_000, models=500):
    """Print the cost for each type of input, and return the worst seconds and megabytes."""
    rng = np.random.default_rng(0)
    difficulty = rng.normal(size=items)
    columns = [rng.logistic(difficulty) > ability for ability in rng.normal(size=models)]
    wrong = np.stack(columns, axis=1)
    inputs = {
        "bool": lambda: wrong,
        "float32": lambda: wrong.astype(np.float32),
        "float64": lambda: wrong.astype(float),
        "DataFrame": lambda: pd.DataFrame(wrong, dtype=float),
    }
    print(f"\n{SIZE} items from {items:,}, on {models} models")
    costs = []
    for name, make in inputs.items():
        losses = make()
        started = time.process_time()
        _, _, megabytes = measured(hcnb.tiny_test_set, losses, SIZE)
        seconds = time.process_time() - started
        print(f"{name}: {seconds:.1f} s of processor time, {megabytes:.0f} MB beyond the input")
        costs.append((seconds, megabytes))
    return np.max(costs, axis=0)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--splits", type=int, default=60)
    options = parser.parse_args()
    paths = sorted(options.folder.glob("*.npz"))
    if not paths:
        parser.error(f"{options.folder} has no .npz file")
    leaderboards = {path.stem: read_leaderboard(path) for path in paths}

    targets = {}
    for split in random_quarter, better_models:
        name = split.__name__
        table = compare(leaderboards, split, options.splits)
        share = table.loc["mean", "ours"] / table.loc["mean", "random"]
        print(
            f"{share:.3f} of random items' error; the least coverage is {table.coverage.min():.1f}%"
        )
        targets[f"error on {name}"] = share <= TARGET_SHARES_OF_RANDOM[name]
        targets[f"coverage on {name}"] = table.coverage.min() >= 100 * (1 - DELTA)
    seconds, megabytes = time_and_memory()
    targets |= {"time": seconds <= TARGET_SECONDS, "memory": megabytes <= TARGET_MB}
    missed = [name for name, is_met in targets.items() if not is_met]
    return f"Targets missed: {', '.join(missed)}." if missed else 0


if __name__ == "__main__":
    sys.exit(main())
