"""The experiment's figures."""

from collections.abc import Mapping, Sequence
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from hcnb._maths.bounds import Bounds
from hcnb._suite.digits import Digits
from hcnb._suite.experiment import Checkpoint
from hcnb._suite.style import BLACK, BLUE, GREEN, GREY, ORANGE, PURPLE, RED, SKY
from hcnb._suite.tables import NAMES

# Several curves nearly coincide, so their markers nest.
_LOOKS: dict[str, dict[str, Any]] = {
    "bound_2": {"color": RED, "marker": "s", "markersize": 9, "markerfacecolor": "none"},
    "bound_1": {"color": BLUE, "marker": "o", "markersize": 4, "linestyle": "--"},
    "split": {"color": ORANGE, "marker": "^"},
    "first_term": {"color": PURPLE, "marker": "x", "markersize": 13, "linestyle": ":"},
    "direct": {"color": BLACK, "marker": "D", "markersize": 7, "fillstyle": "none", "lw": 0.8},
    "eer": {"color": GREEN, "marker": "o", "markersize": 4, "linestyle": "--"},
}
_DIGITS_PER_ROW, _MOST_DIGITS = 8, 24


def bounds_against_labels(
    checkpoints: Sequence[Checkpoint],
    title: str,
    reported: Mapping[str, Mapping[int, float]] | None = None,
) -> Figure:
    """Figure 1. `reported` holds the paper's values, by quantity and number of labels."""
    figure, axes = plt.subplots(figsize=(8.5, 4.8))
    labels = [checkpoint.labels for checkpoint in checkpoints]
    for name, look in _LOOKS.items():
        values = [getattr(checkpoint.bounds, name) for checkpoint in checkpoints]
        axes.plot(labels, values, label=NAMES[name], **look)
    for name, points in (reported or {}).items():
        look = {"color": _LOOKS[name]["color"], "marker": "*", "markersize": 11, "linestyle": ""}
        axes.plot(list(points), list(points.values()), label=f"paper: {NAMES[name]}", **look)
        for point in points.items():
            offset = (9, 3 if name == "bound_2" else -5)
            axes.annotate(f"{point[1]}", point, offset, textcoords="offset points", size=9)
    _label_axis(axes, labels)
    axes.set(
        ylabel="0-1 risk on the full sample", ylim=(0, None), title=_titled(title, checkpoints)
    )
    axes.grid(axis="y", alpha=0.3)
    figure.legend(loc="outside right center")
    return figure


def bounds_against_rho(rhos: Sequence[float], bounds: Sequence[Bounds]) -> Figure:
    figure, axes = plt.subplots(figsize=(7.5, 4))
    for name in [name for name in _LOOKS if name != "first_term"]:
        label = "worst-case EER" if name == "eer" else NAMES[name]
        axes.plot(rhos, [getattr(b, name) for b in bounds], label=label, **_LOOKS[name])
    axes.set(xscale="log", xlabel="ρ, the size of the ellipsoid", ylabel="worst 0-1 risk")
    axes.set_ylim(0, 1.05)
    figure.legend(loc="outside right center")
    return figure


def terms(bounds: Bounds) -> dict[str, float]:
    """Bound I as a sum; the last term leads on to bound II."""
    coreset = bounds.coreset
    second_root = bounds.bound_1 - bounds.allowance - bounds.first_term
    return {
        "coreset's loss ‖u(w)‖": coreset.norm,
        "ε in the first root": bounds.first_term - coreset.norm,
        "residual": coreset.residual,
        "ε in the second root": second_root - coreset.residual,
        "audit's allowance": bounds.allowance,
        "rate for residual (II only)": bounds.bound_2 - bounds.bound_1,
    }


def term_contributions(checkpoints: Sequence[Checkpoint], title: str) -> Figure:
    figure, (stack, scale) = plt.subplots(1, 2, figsize=(10.5, 4.2))
    labels = [checkpoint.labels for checkpoint in checkpoints]
    parts = [terms(checkpoint.bounds) for checkpoint in checkpoints]
    bottom = np.zeros(len(parts))
    colours = (GREEN, PURPLE, BLUE, SKY, BLACK, RED)
    for name, colour, marker in zip(parts[0], colours, "oxs^Dv", strict=True):
        values = np.array([part[name] for part in parts])
        stack.bar([f"{count:,}" for count in labels], values, bottom=bottom, color=colour)
        scale.plot(labels, values, color=colour, marker=marker, label=name)
        bottom += values
    stack.set(xlabel="training labels", ylabel="contribution to the bound", title="Stacked")
    scale.set(yscale="log", ylabel="contribution to the bound", title="On a logarithmic scale")
    _label_axis(scale, labels)
    figure.suptitle(_titled(title, checkpoints))
    figure.legend(loc="outside right center")
    return figure


def coreset_digits(data: Digits, weights: np.ndarray, title: str) -> Figure:
    """The heaviest coreset points. N * w is how many points of the sample each stands for."""
    heaviest = np.argsort(-weights, kind="stable")[: min(_MOST_DIGITS, np.count_nonzero(weights))]
    lines = max(1, -(-len(heaviest) // _DIGITS_PER_ROW))
    figure, grid = plt.subplots(lines, _DIGITS_PER_ROW, figsize=(9, 0.5 + 1.4 * lines))
    for axes in grid.flat:
        axes.set_axis_off()
    for axes, point in zip(grid.flat, heaviest, strict=False):
        axes.imshow(data.images[point], cmap="gray_r")
        stands_for = weights[point] * len(weights)
        axes.set_title(f"digit {data.digits[point]}\nN·w = {stands_for:,.2f}", size=9)
    figure.suptitle(title)
    return figure


def losses_against_margins(margins: np.ndarray, mean_losses: np.ndarray) -> Figure:
    figure, axes = plt.subplots(figsize=(7, 3.4))
    varies = (mean_losses > 0) & (mean_losses < 1)
    for chosen, kind, colour in (~varies, "never flip", GREY), (varies, "flip", RED):
        label = f"{chosen.sum():,} points {kind}"
        axes.plot(margins[chosen], mean_losses[chosen], ".", color=colour, label=label)
    axes.set_xscale("symlog", linthresh=0.1, linscale=2)
    axes.set_xticks(ticks := [-10, -1, -0.1, 0, 0.1, 1, 10], map(str, ticks))
    axes.set(xlabel="margin under the trained weights", ylabel="share of draws that are wrong")
    axes.legend()
    return figure


def _label_axis(axes: Axes, labels: Sequence[int]) -> None:
    axes.set(xscale="log", xlabel="training labels")
    axes.set_xticks(labels, [f"{count:,}" for count in labels])
    axes.set_xticks([], minor=True)
    axes.margins(x=0.1)


def _titled(title: str, checkpoints: Sequence[Checkpoint]) -> str:
    first = checkpoints[0]
    points, draws = first.record.matrix.shape
    sigma = first.record.settings.sigma
    return f"{title}\nN = {points:,}, J = {draws:,}, σ = {sigma:g}, δ = {first.delta:g}"
