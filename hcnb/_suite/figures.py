"""The experiment's figures."""

from collections.abc import Mapping, Sequence
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from hcnb._maths.bounds import Bounds
from hcnb._suite.experiment import Checkpoint
from hcnb._suite.images import Images
from hcnb._suite.style import BLACK, BLUE, GREEN, GREY, ORANGE, PURPLE, RED, SKY
from hcnb._suite.tables import NAMES

# Several curves nearly coincide, so their markers nest.
LOOKS: dict[str, dict[str, Any]] = {
    "bound_2": {"color": RED, "marker": "s", "markersize": 9, "markerfacecolor": "none"},
    "bound_1": {"color": BLUE, "marker": "o", "markersize": 4, "linestyle": "--"},
    "split": {"color": ORANGE, "marker": "^"},
    "first_term": {"color": PURPLE, "marker": "x", "markersize": 13, "linestyle": ":"},
    "direct": {"color": BLACK, "marker": "D", "markersize": 7, "fillstyle": "none", "lw": 0.8},
    "eer": {"color": GREEN, "marker": "o", "markersize": 4, "linestyle": "--"},
}
_IMAGES_PER_ROW, _MOST_IMAGES = 8, 24


def bounds_against_labels(
    checkpoints: Sequence[Checkpoint],
    title: str,
    reported: Mapping[str, Mapping[int, float]] | None = None,
) -> Figure:
    """`reported` holds the paper's values, by quantity and number of labels."""
    figure, axes = plt.subplots(figsize=(8.5, 4.8))
    _draw_bounds(axes, checkpoints, title, reported or {})
    figure.legend(loc="outside right center")
    return figure


def figure_1(
    mnist: Sequence[Checkpoint],
    cifar: Sequence[Checkpoint],
    reported: Mapping[str, Mapping[int, float]],
) -> Figure:
    figure, (left, right) = plt.subplots(1, 2, figsize=(12, 4.8))
    _draw_bounds(left, mnist, "Binary MNIST", reported)
    _draw_bounds(right, cifar, "CIFAR-100, with our network", {})
    entries = {line.get_label(): line for axes in (left, right) for line in axes.lines}
    figure.legend(handles=entries.values(), loc="outside right center")
    return figure


def _draw_bounds(
    axes: Axes,
    checkpoints: Sequence[Checkpoint],
    title: str,
    reported: Mapping[str, Mapping[int, float]],
) -> None:
    labels = sorted({checkpoint.labels for checkpoint in checkpoints})
    for name, look in LOOKS.items():
        values = [getattr(checkpoint.bounds, name) for checkpoint in checkpoints]
        each_seed = axes.plot(labels, np.reshape(values, (-1, len(labels))).T, **look)
        each_seed[0].set_label(NAMES[name])
    for name, points in reported.items():
        look = {"color": LOOKS[name]["color"], "marker": "*", "markersize": 11, "linestyle": ""}
        axes.plot(list(points), list(points.values()), label=f"paper: {NAMES[name]}", **look)
        for point in points.items():
            offset = (9, 3 if name == "bound_2" else -5)
            axes.annotate(f"{point[1]}", point, offset, textcoords="offset points", size=9)
    if max(checkpoint.bounds.bound_2 for checkpoint in checkpoints) > 0.9:
        axes.axhline(1, color=GREY, linestyle="-.", linewidth=1, label="vacuous above")
    label_axis(axes, labels)
    axes.set(
        ylabel="0-1 risk on the full sample", ylim=(0, None), title=_titled(title, checkpoints)
    )
    axes.grid(axis="y", alpha=0.3)


def bounds_against_rho(rhos: Sequence[float], bounds: Sequence[Bounds]) -> Figure:
    figure, axes = plt.subplots(figsize=(7.5, 4))
    for name in [name for name in LOOKS if name != "first_term"]:
        label = "worst-case EER" if name == "eer" else NAMES[name]
        axes.plot(rhos, [getattr(b, name) for b in bounds], label=label, **LOOKS[name])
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
    label_axis(scale, labels)
    figure.suptitle(_titled(title, checkpoints))
    figure.legend(loc="outside right center")
    return figure


def coreset_images(data: Images, weights: np.ndarray, title: str) -> Figure:
    """The heaviest coreset points. N * w is how many points of the sample each stands for."""
    heaviest = np.argsort(-weights, kind="stable")[: min(_MOST_IMAGES, np.count_nonzero(weights))]
    lines = max(1, -(-len(heaviest) // _IMAGES_PER_ROW))
    figure, grid = plt.subplots(lines, _IMAGES_PER_ROW, figsize=(9, 0.5 + 1.4 * lines))
    for axes in grid.flat:
        axes.set_axis_off()
    for axes, point in zip(grid.flat, heaviest, strict=False):
        axes.imshow(data.images[point], cmap="gray_r")
        stands_for = weights[point] * len(weights)
        name = data.class_names[data.classes[point]].replace("_", " ")
        axes.set_title(f"{name}\nN·w = {stands_for:,.2f}", size=9, parse_math=False)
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


def training_terms(terms: Mapping[str, np.ndarray], title: str) -> Figure:
    """Each term of the loss against the step, before its weight."""
    figure, grid = plt.subplots(1, len(terms), figsize=(10.5, 2.9))
    for axes, (name, values) in zip(grid, terms.items(), strict=True):
        axes.plot(values, linewidth=1)
        axes.set(title=name, xlabel="step", ylim=(0, None))
    grid[0].set_ylabel("value, before its weight")
    figure.suptitle(title)
    return figure


def bound_against_labels_read(rows: Sequence[Mapping[str, float]], title: str) -> Figure:
    """`rows` come from `replay.audits`."""
    figure, axes = plt.subplots(figsize=(7, 4.2))
    column = {name: [row[name] for row in rows] for name in rows[0]}
    fresh = [int(count) for count in column["fresh labels"]]
    for name, label, look, colour in (
        ("uniform", "uniform sample", "s--", RED),
        ("own confidence", "two strata, by the network's confidence", "o-", BLUE),
        ("second opinion", "two strata, by a second network's", "^-", GREEN),
    ):
        if name in column:
            axes.plot(fresh, column[name], look, color=colour, label=label)
    axes.plot(fresh, column["true error"], ":", color=BLACK, label="true error (reads all N)")
    label_axis(axes, fresh)
    axes.set(xlabel="labels read, beyond the training labels", title=title)
    axes.set_ylabel("mean bound on the full-sample error")
    axes.grid(axis="y", alpha=0.3)
    axes.legend()
    return figure


def label_axis(axes: Axes, labels: Sequence[int]) -> None:
    axes.set(xscale="log", xlabel="training labels")
    axes.set_xticks(labels, [f"{count:,}" for count in labels])
    axes.set_xticks([], minor=True)
    axes.margins(x=0.1)


def _titled(title: str, checkpoints: Sequence[Checkpoint]) -> str:
    first = checkpoints[0]
    points, draws = first.record.matrix.shape
    sigma = first.record.settings.sigma
    return f"{title}\nN = {points:,}, J = {draws:,}, σ = {sigma:g}, δ = {first.delta:g}"
