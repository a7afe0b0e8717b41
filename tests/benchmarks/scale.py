"""Time and memory of `certify` and `plan_audit` as the points, weights and classes grow.

    python -m tests.benchmarks.scale

Each case runs in a process of its own, so that none reuses another's freed memory.
"""

import multiprocessing
import sys
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import torch
from torch import nn

import hcnb
from tests.benchmarks.measuring import measured, show

SMALL, LARGE = 70_000, 700_000
NOISE = 1.2  # timings on a shared machine vary by about a fifth


def problem(points, hidden, classes):
    torch.manual_seed(0)
    layers = nn.Linear(32, hidden), nn.ReLU(), nn.Linear(hidden, hidden), nn.ReLU()
    model = nn.Sequential(*layers, nn.Linear(hidden, classes))
    inputs = torch.randn(points, 32)
    with torch.no_grad():
        labels = torch.cat([model(part).argmax(dim=1) for part in inputs.split(64)])
    return model, (inputs[:200], labels[:200]), (inputs, labels)


def certify(points, hidden=32, classes=10, **options):
    hcnb.certify(*problem(100, 4, 2), draws=2)  # loads and compiles the libraries
    return measured(hcnb.certify, *problem(points, hidden, classes), **options)[1:]


def audit(points):
    hcnb.plan_audit(range(9), 2).bound([False, False])  # loads the libraries
    rng = np.random.default_rng(0)
    confidence = rng.random(points)
    wrong = rng.random(points) > confidence  # half are wrong: the slowest case

    def plan_and_bound():
        plan = hcnb.plan_audit(confidence, 1000, seed=0)
        return plan.bound(wrong[plan.indices])

    return measured(plan_and_bound)[1:]


def alone(case, *arguments, **options):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(case, *arguments, **options).result()


def main():
    rows, met = [], True
    for name, case, options in ("certify", certify, {"sigma": 1e-5}), ("plan_audit", audit, {}):
        small, large = (alone(case, points, **options) for points in (SMALL, LARGE))
        rows += [(f"{name}, N = {SMALL:,}", *small), (f"{name}, N = {LARGE:,}", *large)]
        met &= all(b <= NOISE * LARGE / SMALL * a for a, b in zip(small, large, strict=True))
    for name, shape, memory_gb in (
        ("74 million weights", (32, 8600, 2), 2.0),
        ("100,000 classes", (500, 32, 100_000), 0.3),
    ):
        seconds, peak = alone(certify, *shape, draws=4, memory_gb=memory_gb)
        rows.append((f"{name}, memory_gb = {memory_gb}", seconds, peak))
        met &= peak < 1000 * memory_gb
    show((dict(zip(("case", "seconds", "MB"), row, strict=True)) for row in rows), ",.2f")
    return 0 if met else "A target was missed."


if __name__ == "__main__":
    sys.exit(main())
