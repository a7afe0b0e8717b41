"""The report's plots, of a row's bounds against the number of labels."""

import io
from collections.abc import Sequence
from typing import Any

import numpy as np

from hcnb.labels.findings import Findings
from hcnb.labels.requirements import Row

_PLOT_POINTS = 25
_AXIS_OVERHANG = 0.002  # beyond 0 and 1, so that a curve along either stays in view
_BOUND_COLOUR = "#0072B2"
_TARGET_COLOUR = "#D55E00"


def draw(findings: Findings, places: list[int]) -> list[bytes]:
    """An SVG picture for each of the rows at these `places`."""
    labels, bounds = _replay(findings, places)
    return [_svg(labels, np.transpose(bounds[place]), findings.rows[place]) for place in places]


def _replay(findings: Findings, places: list[int]) -> tuple[list[int], dict[int, list[Any]]]:
    """Take the answers again in the audit's order, and stop at intervals.

    Return the number of labels at each stop, and the bounds there of the rows at these `places`.
    """
    setup = findings.setup
    positions = setup.order.positions
    answered = positions[np.isin(positions, list(findings.answers))].tolist()
    labels = []
    bounds: dict[int, list[Any]] = {place: [] for place in places}
    passed: dict[int, set[tuple[str, float]]] = {place: set() for place in places}
    for count in np.unique(np.linspace(0, len(answered), _PLOT_POINTS).astype(int)):
        early = {at: findings.answers[at] for at in setup.known + answered[:count]}
        earlier = Findings(setup, early)
        labels.append(earlier.labels)
        for place in places:
            row = earlier.rows[place]
            row.passed = passed[place]
            bounds[place].append((row.lower, row.upper))
    return labels, bounds


def _svg(labels: Sequence[int], curves: np.ndarray, row: Row) -> bytes:
    import matplotlib  # it takes a while to load, and only the page needs it
    from matplotlib.figure import Figure

    lower, upper = curves
    figure = Figure(figsize=(4.2, 2.7), layout="constrained")
    axes = figure.subplots()
    axes.fill_between(labels, lower, upper, color=_BOUND_COLOUR, alpha=0.15, linewidth=0)
    axes.plot(labels, upper, color=_BOUND_COLOUR, label="Bounds")
    axes.plot(labels, lower, color=_BOUND_COLOUR)
    # The first bounds span everything, and would flatten the part that matters.
    later = list(curves[:, len(labels) // 5 :].flat)
    if row.target:
        axes.axhline(row.target, color=_TARGET_COLOUR, linestyle="--", label="Target")
        later.append(row.target)
    bottom = min(later)
    top = max(later)
    margin = 0.1 * (top - bottom) if top > bottom else 0.01
    axes.set(xlabel="Fresh labels in the whole audit", ylabel=row.metric, xlim=(0, labels[-1]))
    axes.set_ylim(max(-_AXIS_OVERHANG, bottom - margin), min(1 + _AXIS_OVERHANG, top + margin))
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper right", ncols=2, frameon=False)
    picture = io.BytesIO()
    with matplotlib.rc_context({"svg.hashsalt": "hcnb"}):  # the same audit gives the same page
        figure.savefig(picture, format="svg", metadata={"Date": None})
    return picture.getvalue()
