"""The sequential audit: the labels that it takes on recorded pools, and its speed at 10 million.

python -m tests.benchmarks.sequential
python -m tests.benchmarks.sequential choose    # compares weights and bets on other pools
"""

import sys
from unittest import mock

import numpy as np

import hcnb
from hcnb import _files
from hcnb._labels import audit as audit_module
from hcnb.experiments._records import read_record
from tests.benchmarks.measuring import measured, show, timed

AUDITS, STEP = 300, 10
CASES = [("mnist", 0.05, 560), ("mnist", 0.04, 2050), ("cifar100", 0.55, 430)]
MAX_START_SECONDS, MAX_MB, MAX_BATCH_SECONDS = 10, 1000, 1


def unlabelled_pool(dataset, labels):
    (file,) = _files.RECORDS.glob(f"{dataset}_*_labels{labels}_*_draws7000_seed0.npz")
    pool = read_record(file).pool
    return pool.confidence[~pool.labelled], pool.wrong[~pool.labelled]


def labels_to_certify(confidence, wrong, target, seed):
    """Checked after every STEP labels. Past 500, after every 2% more."""
    audit, count = hcnb.Audit(confidence, target=target, seed=seed), 0
    while audit.verdict == "open":
        step = max(STEP, count // 50)
        audit.record({key: wrong[key] for key in audit.next(step)})
        count += step
    return audit.labels if audit.verdict == "certified" else len(wrong)


def mean_labels(pool, target, audits):
    return np.mean([labels_to_certify(*pool, target, seed) for seed in range(audits)])


def choose():
    rows = []
    for dataset, labels, target in (
        ("mnist", 3000, 0.08),
        ("mnist", 30000, 0.04),
        ("cifar100", 4000, 0.65),
    ):
        pool, row = (
            unlabelled_pool(dataset, labels),
            {"pool": f"{dataset} {labels}", "target": target},
        )
        for extra in 0, 2, 5:
            weights = 1 + extra * np.exp(-np.arange(256) / 256 / 0.05)
            with mock.patch.object(audit_module, "rank_weights", lambda _, w=weights: w):
                row[f"extra weight {extra}"] = mean_labels(pool, target, 60)
        for bets in (0.3, 0.3, 0.3, 0.1), (0.1, 0.2, 0.3, 0.4):
            with mock.patch.object(audit_module, "bet_weights", lambda _, w=bets: w):
                row[f"bets {bets}"] = mean_labels(pool, target, 60)
        rows.append(row)
    show(rows, ".4g")


def measure():
    confidence = np.random.default_rng(0).random(10**7)
    audit, start, peak = measured(hcnb.Audit, confidence, target=0.05)
    _, batch = timed(lambda: (audit.record(dict.fromkeys(audit.next(1000), False)), str(audit)))
    print(f"10 million items: start {start:.1f} s and {peak:.0f} MB; a batch {batch:.2f} s")
    met = start < MAX_START_SECONDS and peak < MAX_MB and batch < MAX_BATCH_SECONDS
    for dataset, target, most in CASES:
        labels = mean_labels(unlabelled_pool(dataset, 10000), target, AUDITS)
        print(f"{dataset}, to certify {target}: {labels:,.0f} labels (target {most:,})", flush=True)
        met &= labels <= most
    return 0 if met else "A target was missed."


if __name__ == "__main__":
    sys.exit(choose() if sys.argv[1:] == ["choose"] else measure())
