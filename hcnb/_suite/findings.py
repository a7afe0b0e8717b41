"""The paper's claims, each with what we measure and a verdict computed from it."""

import math
from collections.abc import Iterator, Sequence
from itertools import pairwise

from hcnb._suite import tables
from hcnb._suite.experiment import PAPER_REPORTS, Checkpoint

Finding = tuple[str, str, bool]
_CIFAR_CORESET, _CIFAR_CROSSING = 150, 8000  # section IV-E


def show(findings: Iterator[Finding]) -> None:
    tables.show(
        {"the paper says": claim, "we measure": measured, "reproduces": "yes" if holds else "no"}
        for claim, measured, holds in findings
    )


def on_mnist(checkpoints: Sequence[Checkpoint]) -> Iterator[Finding]:
    risks = {checkpoint.labels: tables.risks(checkpoint.bounds) for checkpoint in checkpoints}
    loosest = max(row["bound II"] for row in risks.values())
    yield "the bounds are below 1", f"largest: {loosest:.4f}", loosest < 1
    yield from _on_both(checkpoints)
    for name, points in PAPER_REPORTS.items():
        for labels, value in points.items():
            ours = risks[labels][tables.NAMES[name]]
            claim = f"{tables.NAMES[name]} is {value} at {labels:,} labels"
            yield claim, f"{ours:.4f}", math.isclose(ours, value, rel_tol=0.1)


def on_cifar(checkpoints: Sequence[Checkpoint]) -> Iterator[Finding]:
    everywhere = [checkpoint.labels for checkpoint in checkpoints]
    late = [labels for labels in everywhere if labels > _CIFAR_CROSSING]
    for claim, name, expected in (
        ("bound I < 1 everywhere (its first term)", "first_term", everywhere),
        ("bound I < 1 everywhere (all of (22))", "bound_1", everywhere),
        (f"bound II < 1 only above {_CIFAR_CROSSING:,} labels", "bound_2", late),
    ):
        below = [c.labels for c in checkpoints if getattr(c.bounds, name) < 1]
        yield claim, f"at {'; '.join(f'{n:,}' for n in below) or 'none'}", below == expected
    size = checkpoints[-1].bounds.coreset.size
    yield (
        f"the coreset has about {_CIFAR_CORESET} points",
        f"{size:,} at {everywhere[-1]:,} labels",
        1 / 2 < size / _CIFAR_CORESET < 2,
    )
    yield from _on_both(checkpoints)


def _on_both(checkpoints: Sequence[Checkpoint]) -> Iterator[Finding]:
    loosest = [tables.risks(c.bounds)["bound II"] for c in checkpoints]
    yield (
        "the bounds fall as labels are added",
        f"bound II: {loosest[0]:.4f} to {loosest[-1]:.4f}",
        all(later < earlier for earlier, later in pairwise(loosest)),
    )
    gap = max(abs(c.bounds.eer - c.record.network["error"]) for c in checkpoints)
    yield "they are effectively deterministic", f"|EER - error| <= {gap:.5f}", gap < 1e-3
    share = max(c.bounds.coreset.size / c.labels for c in checkpoints)
    yield "the coreset is much smaller than m", f"at most {share:.0%} of m", share < 1 / 3
    steps = max(c.bounds.constants.log_beta * -c.labels for c in checkpoints)
    yield "the rate falls like beta^m", f"beta^m >= {math.exp(-steps):.6f}", steps > 1
