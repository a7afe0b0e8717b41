"""The numbers behind the figures, as text tables."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict
from itertools import pairwise
from typing import Any

from tabulate import tabulate

from hcnb._maths.bounds import GUARANTEES, Bounds
from hcnb._suite.experiment import Checkpoint

NAMES = {
    "eer": "EER",
    "first_term": "first term",
    "bound_1": "bound I",
    "bound_2": "bound II",
    "split": "split",
    "direct": "direct",
}


def show(rows: Iterable[Mapping[str, Any]], digits: str = ".4f") -> None:
    """Print dictionaries as a table; `digits` formats the floats."""

    def text(value: Any) -> str:
        if isinstance(value, float):
            return format(value, digits)
        return f"{value:,}" if type(value) is int else str(value)

    cells = [{name: text(value) for name, value in row.items()} for row in rows]
    print(tabulate(cells, headers="keys", disable_numparse=True, stralign="right"))


def risks(bounds: Bounds) -> dict[str, float]:
    """By printed name. The four bounds are rounded up, so that they still hold as printed."""
    values = {name: getattr(bounds, name) for name in NAMES}
    values |= {name: math.ceil(values[name] * 1e4) / 1e4 for name in GUARANTEES}
    return {NAMES[name]: value for name, value in values.items()}


def show_bounds(checkpoints: Sequence[Checkpoint]) -> None:
    show(
        {
            "labels": c.labels,
            **risks(c.bounds),
            "coreset": c.bounds.coreset.size,
            "matrix": c.source,
        }
        for c in checkpoints
    )


def show_constants(checkpoints: Sequence[Checkpoint]) -> None:
    rows = [
        {
            "m": checkpoint.labels,
            **asdict(constants := checkpoint.bounds.constants),
            "1 - beta^2": -math.expm1(2 * constants.log_beta),
            "rate(m)": constants.rate(checkpoint.labels),
            "residual": checkpoint.bounds.coreset.residual,
        }
        for checkpoint in checkpoints
    ]
    show(rows, ".3g")


def show_networks(checkpoints: Sequence[Checkpoint]) -> None:
    show(
        {
            "labels": checkpoint.labels,
            "error": (network := checkpoint.record.network)["error"],
            "training error": network["training_error"],
            "test error": network["test_error"],
            "largest H": f"{network['largest_hessian']:.1e}",
            "weights narrowed": f"{network['share_narrowed']:.0%}",
            "audit misses": int(checkpoint.record.matrix.misses.sum()),
            "allowance": f"{checkpoint.bounds.allowance:.5f}",
        }
        for checkpoint in checkpoints
    )


def show_findings(
    checkpoints: Sequence[Checkpoint], reported: Mapping[str, Mapping[int, float]]
) -> None:
    """The paper's claims about one data set, each with a verdict computed from the results."""
    bounds = {checkpoint.labels: checkpoint.bounds for checkpoint in checkpoints}
    loosest = [risks(b)["bound II"] for b in bounds.values()]
    gap = max(abs(c.bounds.eer - c.record.network["error"]) for c in checkpoints)
    share = max(b.coreset.size / labels for labels, b in bounds.items())
    steps = max(b.constants.log_beta * -labels for labels, b in bounds.items())
    findings = [
        ("the bounds are below 1", f"largest: {max(loosest):.4f}", max(loosest) < 1),
        (
            "they fall as labels are added",
            f"bound II: {loosest[0]:.4f} to {loosest[-1]:.4f}",
            all(later < earlier for earlier, later in pairwise(loosest)),
        ),
        ("they are effectively deterministic", f"|EER - error| <= {gap:.5f}", gap < 1e-3),
        ("the coreset is much smaller than m", f"at most {share:.0%} of m", share < 1 / 3),
        ("the rate falls like beta^m", f"beta^m >= {math.exp(-steps):.6f}", steps > 1),
    ]
    for name, points in reported.items():
        for labels, value in points.items():
            ours = risks(bounds[labels])[NAMES[name]]
            claim = f"{NAMES[name]} is {value} at {labels:,} labels"
            findings.append((claim, f"{ours:.4f}", math.isclose(ours, value, rel_tol=0.1)))
    show(
        {"the paper says": claim, "we measure": measured, "reproduces": "yes" if holds else "no"}
        for claim, measured, holds in findings
    )
