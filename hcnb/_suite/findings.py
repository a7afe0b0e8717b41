"""The paper's claims about its two experiments, each with a verdict computed from the records."""

import math
from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

from tabulate import tabulate

from hcnb._suite import tables
from hcnb._suite.experiment import PAPER_REPORTS, Checkpoint

DZIUGAITE_AND_ROY = 0.207  # as section IV-E quotes it
DETERMINISTIC_GAP = 1e-3  # the largest |EER - error| that counts as effectively deterministic
_CIFAR_CORESET, _CIFAR_CROSSING = 150, 8000  # section IV-E
HEADINGS = ("The paper says", "We measure", "Verdict")


class Finding(NamedTuple):
    claim: str
    measured: str
    verdict: str


def finding(claim: str, measured: str, *checks: bool) -> Finding:
    """The checks are the claim's readings or parts."""
    verdict = "reproduces" if all(checks) else "in part" if any(checks) else "does not"
    return Finding(claim, measured, verdict)


def is_near(ours: float, theirs: float) -> bool:
    return abs(ours - theirs) <= 0.1 * theirs


def falls(values: Iterable[float]) -> bool:
    return all(later < earlier for earlier, later in pairwise(values))


def show(findings: Iterable[Finding]) -> None:
    print(tabulate(findings, HEADINGS, maxcolwidths=[42, 44, None], disable_numparse=True))


def on_mnist(checkpoints: Sequence[Checkpoint]) -> Iterator[Finding]:
    risks = {checkpoint.labels: tables.risks(checkpoint.bounds) for checkpoint in checkpoints}
    loosest = max(row["bound II"] for row in risks.values())
    yield finding("MNIST: the bounds are below 1", f"At most {loosest:.4f}", loosest < 1)
    for name, points in PAPER_REPORTS.items():
        for labels, value in points.items():
            printed, row = tables.NAMES[name], risks[labels]
            readings = [row[printed], *([row["first term"]] if name == "bound_1" else [])]
            yield finding(
                f"MNIST: {printed} is {value} at {labels:,} labels",
                "; its first term is ".join(f"{ours:.4f}" for ours in readings),
                *(is_near(ours, value) for ours in readings),
            )
    last = risks[checkpoints[-1].labels]
    yield finding(
        f"MNIST: both bounds beat Dziugaite and Roy's {DZIUGAITE_AND_ROY}",
        f"{last['bound I']:.4f} and {last['bound II']:.4f}; the first term (no bound) is "
        f"{last['first term']:.4f}. Theirs is about unseen data",
        *(last[name] < DZIUGAITE_AND_ROY for name in ("bound I", "bound II", "first term")),
    )
    yield from _on_both("MNIST", checkpoints)


def on_cifar(checkpoints: Sequence[Checkpoint]) -> Iterator[Finding]:
    everywhere = [checkpoint.labels for checkpoint in checkpoints]
    first, whole, second = (
        [c.labels for c in checkpoints if getattr(c.bounds, name) < 1]
        for name in ("first_term", "bound_1", "bound_2")
    )
    yield finding(
        "CIFAR-100: bound I is below 1 at every checkpoint",
        f"At {len(whole)} of {len(everywhere)}; its first term (no bound) at {len(first)}",
        whole == everywhere,
        first == everywhere,
    )
    yield finding(
        f"CIFAR-100: bound II is below 1 from about {_CIFAR_CROSSING:,} labels",
        f"From {second[0]:,} labels" if second else "Never",
        all(labels in second for labels in everywhere if labels > _CIFAR_CROSSING),
        bool(second) and second[0] > _CIFAR_CROSSING,
    )
    size = checkpoints[-1].bounds.coreset.size
    yield finding(
        f"CIFAR-100: the coreset has about {_CIFAR_CORESET} points, a hundredth of the labels",
        f"{size:,} at {everywhere[-1]:,} labels",
        1 / 2 < size / _CIFAR_CORESET < 2,
    )
    yield from _on_both("CIFAR-100", checkpoints)


def _on_both(dataset: str, checkpoints: Sequence[Checkpoint]) -> Iterator[Finding]:
    # The paper's own example of tight is a gap of 0.07.
    allowed = PAPER_REPORTS["bound_2"][500] - PAPER_REPORTS["eer"][500]
    whole = max(c.bounds.bound_2 - c.bounds.eer for c in checkpoints)
    first = max(c.bounds.first_term - c.bounds.eer for c in checkpoints)
    yield finding(
        f"{dataset}: the bounds are tight",
        f"Bound II is up to {whole:.3f} above the EER; the first term (no bound), {first:.3f}",
        whole <= allowed,
        first <= allowed,
    )
    loosest = [tables.risks(c.bounds)["bound II"] for c in checkpoints]
    yield finding(
        f"{dataset}: the bounds fall as labels are added",
        f"Bound II: {loosest[0]:.4f} to {loosest[-1]:.4f}",
        falls(loosest),
    )
    gap = max(abs(c.bounds.eer - c.record.network["error"]) for c in checkpoints)
    yield finding(
        f"{dataset}: at σ = 1e-4 they are effectively deterministic",
        f"The EER is within {gap:.5f} of the error",
        gap < DETERMINISTIC_GAP,
    )
    share = max(c.bounds.coreset.size / c.labels for c in checkpoints)
    yield finding(
        f"{dataset}: the coreset is much smaller than m", f"At most {share:.0%} of m", share < 1 / 3
    )
    steps = max(c.bounds.constants.log_beta * -c.labels for c in checkpoints)
    yield finding(
        f"{dataset}: the rate falls like β^m",
        f"β^m stays within {-math.expm1(-steps):.1e} of 1",
        steps > 1,
    )
