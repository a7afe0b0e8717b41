"""A tiny test set beside other ways to predict a score from 100 items, and its time and memory.

python -m tests.benchmarks.tiny FOLDER

FOLDER has an .npz file for each leaderboard, whose array `correct` is models by items.
"""

import argparse
import sys
import time
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.cluster import KMeans

import hcnb
from hcnb._bounds.tiny import _held_out_and_rank
from tests.benchmarks.measuring import measured

SIZE = 100
DELTA = 0.1
RANDOM_SETS = 30  # for each split
RIDGES = np.logspace(-1, 4, 16)
# These two were chosen on the splits with seeds 1000 to 1011, which are not reported.
ITEM_VARIANCE = 0.1
SHIFT_DEVIATION = 0.3

TARGET_SHARE_OF_RANDOM = 0.72
TARGET_COVERAGE_GAP = 0.02
TARGET_SECONDS = 10
TARGET_MB = 1000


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


def by_gaussian_model(known, new):
    """Take a model's losses for Gaussian, and pick the items that most reduce its score's variance.

    Their covariance is that of the known models, plus a shift common to all items, plus noise for
    each. The estimate is the score's conditional mean, so its weights may be negative.
    """
    count, models = known.shape
    centre = known.mean(axis=1, keepdims=True)
    shift = np.full((count, 1), SHIFT_DEVIATION)
    factors = np.hstack([(known - centre) / np.sqrt(models), shift])
    with_score = factors @ factors.mean(axis=0) + ITEM_VARIANCE / count

    # A Cholesky factor grows by one item a step. What is `left` is conditional on those items.
    cholesky = np.zeros((SIZE, count))
    covariance_left = with_score.copy()
    variance_left = (factors**2).sum(axis=1) + ITEM_VARIANCE
    items = []
    for step in range(SIZE):
        best = np.argmax(covariance_left**2 / variance_left)
        column = factors @ factors[best] - cholesky[:step, best] @ cholesky[:step]
        column[best] += ITEM_VARIANCE
        deviation = np.sqrt(variance_left[best])
        cholesky[step] = column / deviation
        covariance_left -= cholesky[step] * covariance_left[best] / deviation
        variance_left -= cholesky[step] ** 2
        variance_left[best] = np.inf  # so that it is not picked again
        items.append(best)

    covariance = factors[items] @ factors[items].T + ITEM_VARIANCE * np.eye(SIZE)
    weights = np.linalg.solve(covariance, with_score[items])
    return np.clip(centre.mean() + weights @ (new - centre)[items], 0, 1)


def one_split(losses, split, seed):
    """Each method's mean absolute error, and how our interval did. All are in points."""
    rng = np.random.default_rng(seed)
    known, new = split(rng.permutation(losses), rng)
    scores = new.mean(axis=0)
    random_sets = [rng.choice(len(known), SIZE, replace=False) for _ in range(RANDOM_SETS)]
    tiny = hcnb.tiny_test_set(known, SIZE, DELTA, seed)
    ours = tiny.estimate(new[tiny.indices])
    held_out, _ = _held_out_and_rank(known.shape[1], DELTA)
    estimates = {
        "random": [new[items].mean(axis=0) for items in random_sets],
        "regression": [by_regression(known, new, items) for items in random_sets],
        "k-means": by_k_means(known, new, seed),
        "Algorithm 1": hcnb.frank_wolfe(known, m=SIZE).weights @ new,
        "ours": ours,
        "Gaussian": by_gaussian_model(known[:, held_out:], new),  # it leaves as many out as ours
        "Gaussian, all": by_gaussian_model(known, new),
    }
    row = {name: abs(np.array(values) - scores).mean() for name, values in estimates.items()}
    row["half-width"] = tiny.half_width
    row["coverage"] = np.mean(abs(ours - scores) <= tiny.half_width)
    known_scores = known.mean(axis=0)
    row["warned"] = np.mean((ours < known_scores.min()) | (ours > known_scores.max()))
    return 100 * pd.Series(row)


def compare(leaderboards, split, splits):
    """Print each leaderboard's means, and return the means over all of them."""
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
    return by_seed.mean()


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
    warnings.filterwarnings("ignore", "The estimate")  # the column `warned` counts these

    means = compare(leaderboards, random_quarter, options.splits)
    for name in "ours", "Gaussian", "Gaussian, all":
        of_random = means[name] / means["random"]
        of_regression = means[name] / means["regression"]
        print(
            f"{name}: {of_random:.3f} of random items' error, {of_regression:.3f} of regression's"
        )
    compare(leaderboards, better_models, options.splits)
    seconds, megabytes = time_and_memory()

    targets = {
        "error": means["ours"] <= TARGET_SHARE_OF_RANDOM * means["random"],
        "coverage": abs(means["coverage"] / 100 - (1 - DELTA)) <= TARGET_COVERAGE_GAP,
        "time": seconds < TARGET_SECONDS,
        "memory": megabytes < TARGET_MB,
    }
    missed = [name for name, is_met in targets.items() if not is_met]
    return f"Targets missed: {', '.join(missed)}." if missed else 0


if __name__ == "__main__":
    sys.exit(main())
