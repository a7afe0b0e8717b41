"""How many labels a sequential audit takes to certify a requirement, checked after each label.

python -m tests.benchmarks.sequential [FOLDER]

FOLDER may hold cifar10.npz: public predictions, with the arrays label, prediction and confidence.
"""

import bisect
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np

import hcnb
from hcnb.experiments.records import read_record
from hcnb.labels.requirements import Losses
from hcnb.plumbing import files
from tests.benchmarks.measuring import show

AUDITS = 300


def rare_pool(seed=0):
    """200,000 items, of which 1% are positive. Returns predictions, confidences and labels."""
    rng = np.random.default_rng(seed)
    labels = rng.random(200_000) < 0.01
    scores = rng.normal(size=200_000) + 4 * labels
    return scores > 3.15, abs(scores - 3.15), labels


def recorded_pool(dataset):
    """The unlabelled points of a 10,000-label record, which says only where the network errs."""
    (file,) = files.RECORDS.glob(f"{dataset}_*_labels10000_*_draws7000_seed0.npz")
    pool = read_record(file).pool
    wrong = pool.wrong[~pool.labelled]
    return np.zeros(len(wrong), bool), pool.confidence[~pool.labelled], wrong


def public_pool(file):
    with np.load(file) as arrays:
        return arrays["prediction"], arrays["confidence"], arrays["label"]


def first_crossing(audit, wrong):
    """The first count of labels at which the bets reject the target. No verdict comes sooner."""
    order = audit._setup.order.positions
    (unlabelled,) = audit._now().rows

    def has_crossed(count):
        losses = np.full(len(wrong), np.nan)
        losses[order[:count]] = wrong[order[:count]]
        row = replace(unlabelled, losses=Losses(losses, []))
        if row.metric == "error":
            return row.sample.shows_below(row.target * len(order), row.delta)
        return row._certifies(row.target)

    enough = 256
    while enough < len(order) and not has_crossed(enough):
        enough *= 2
    return bisect.bisect_left(range(min(enough, len(order))), True, key=has_crossed)


def labels_to_certify(pool, requirement, seed):
    """A refuted audit counts as the whole pool."""
    predictions, confidence, labels = pool
    positive = None if requirement.startswith("error") else True
    audit = hcnb.ClassifierAudit(
        predictions,
        confidence,
        require=requirement,
        positive=positive,
        classes=np.unique(labels),
        seed=seed,
    )
    count = first_crossing(audit, predictions != labels)
    while audit.verdict == "open":
        audit.add({item: labels[item] for item in audit.next(count)})
        count = 1
    return audit.labels if audit.verdict == "certified" else len(labels)


def main(folder):
    cases = [
        ("rare", rare_pool(), "recall>=0.7", 5200),
        ("rare", rare_pool(), "f1>=0.75", 2800),
        ("MNIST", recorded_pool("mnist"), "error<=0.05", 540),
        ("MNIST", recorded_pool("mnist"), "error<=0.04", 2050),
        ("CIFAR-100", recorded_pool("cifar100"), "error<=0.55", 390),
    ]
    if folder:
        cifar10 = public_pool(Path(folder) / "cifar10.npz")
        cases.append(("CIFAR-10", cifar10, "error<=0.1", 400))
        cases.append(("CIFAR-10", cifar10, "error<=0.085", 1080))
    rows = []
    for name, pool, requirement, most in cases:
        counts = [labels_to_certify(pool, requirement, seed) for seed in range(AUDITS)]
        measured = {"labels": np.mean(counts), "standard error": np.std(counts) / AUDITS**0.5}
        rows.append({"pool": name, "requirement": requirement, **measured, "target": most})
    show(rows, ",.0f")
    return 0 if all(row["labels"] <= row["target"] for row in rows) else "A target was missed."


if __name__ == "__main__":
    sys.exit(main(sys.argv[1] if sys.argv[1:] else None))
