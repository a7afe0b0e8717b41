"""The theory notebook's figures."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.colors import ListedColormap
from matplotlib.figure import Figure
from matplotlib.patches import Circle, Patch, Polygon
from numpy.typing import ArrayLike
from scipy.spatial import ConvexHull

from hcnb._suite.style import BLACK, BLUE, GREEN, GREY, RED

# An equilateral triangle with sides of sqrt(2): distances in it are those between distributions.
_CORNERS = np.array([[0, 0], [1, 0], [0.5, np.sqrt(3) / 2]]) * np.sqrt(2)


@dataclass(frozen=True)
class Panel:
    """Measured or exact values (solid) beside bounds (dashed), on logarithmic axes."""

    title: str
    x: ArrayLike
    measured: Mapping[str, ArrayLike]
    bounds: Mapping[str, ArrayLike]
    lowest: float | None = None  # where to cut off curves that fall to zero


def curves(panels: Sequence[Panel], xlabel: str, ylabel: str) -> Figure:
    columns = min(2, len(panels))
    lines = -(-len(panels) // columns)
    size = (6.4 if columns == 1 else 9.5, 3.6 * lines)
    figure, grid = plt.subplots(lines, columns, figsize=size, squeeze=False)
    for axes, panel in zip(grid.flat, panels, strict=True):
        for label, values in panel.measured.items():
            axes.loglog(panel.x, values, label=label)
        for (label, values), dashes in zip(panel.bounds.items(), ("--", "-.", ":"), strict=False):
            axes.loglog(panel.x, values, dashes, label=label)
        axes.set(title=panel.title, xlabel=xlabel, ylabel=ylabel)
        if panel.lowest:
            top = max(np.max(values) for values in panel.bounds.values())
            axes.set_ylim(panel.lowest, 3 * top)
        axes.legend()
    return figure


def loss_matrix(losses: np.ndarray) -> Figure:
    figure, axes = plt.subplots(figsize=(5.6, 3.2))
    axes.pcolormesh(losses, cmap=ListedColormap(["white", BLUE]), edgecolors=GREY, linewidth=0.5)
    axes.set_xticks(np.arange(losses.shape[1]) + 0.5, map(str, range(losses.shape[1])))
    axes.set_yticks(np.arange(len(losses)) + 0.5, map(str, range(len(losses))))
    axes.set(xlabel="hypothesis j", ylabel="point n", aspect="equal", ylim=(len(losses), 0))
    kinds = {"wrong (loss 1)": BLUE, "right (loss 0)": "white"}
    keys = [Patch(facecolor=colour, edgecolor=GREY, label=kind) for kind, colour in kinds.items()]
    figure.legend(handles=keys, loc="outside right center")
    return figure


def frank_wolfe_path(vertices: np.ndarray, target: np.ndarray, path: np.ndarray) -> Figure:
    figure, (whole, close) = plt.subplots(1, 2, figsize=(10, 4.2))
    outline = vertices[ConvexHull(vertices).vertices]
    for axes, title in (whole, "The polytope"), (close, "Close to the target"):
        axes.add_patch(Polygon(outline, color=BLUE, alpha=0.12, label="reachable L(w)"))
        axes.plot(*vertices.T, "o", color=BLUE, label="vertices")
        axes.plot(*path.T, ".-", color=RED, lw=1, markersize=4, label="Frank-Wolfe's path")
        axes.plot(*target, "*", color=BLACK, markersize=11, label="target L")
        axes.set(xlabel="loss under hypothesis 0", ylabel="loss under hypothesis 1")
        axes.set(title=title, aspect="equal")
    for m, axes in enumerate([whole, close], start=1):
        axes.annotate(f"m = {m}", path[m - 1], (6, 4), textcoords="offset points", color=RED)
    centre, window = (
        (target + path[1]) / 2,
        np.linalg.norm(path[1] - target) * np.array([-0.8, 0.8]),
    )
    close.set(xlim=centre[0] + window, ylim=centre[1] + window)
    figure.legend(*whole.get_legend_handles_labels(), loc="outside right center")
    return figure


def classes_in_simplex(
    risks: np.ndarray, vertices: np.ndarray, rho: float, worst: Sequence[np.ndarray]
) -> Figure:
    """All distributions on three points, with a hull, an ellipsoid and their worst members."""
    figure, axes = plt.subplots(figsize=(7.6, 4))
    x, y = _CORNERS.T
    shading = axes.tricontourf(x, y, risks, levels=12, cmap="Greys", alpha=0.45)
    simplex = axes.add_patch(Polygon(_CORNERS, fill=False))
    axes.add_patch(Polygon(vertices @ _CORNERS, fill=False, color=BLUE, lw=2, label="hull"))
    ball = Circle(_CORNERS.mean(axis=0), np.sqrt(rho / 3), fill=False, color=RED, lw=2, ls="--")
    ball.set(label=f"ellipsoid, ρ = {rho:g}")
    axes.add_patch(ball).set_clip_path(simplex)
    axes.plot(*_CORNERS.mean(axis=0), "+", color=BLACK, label="uniform")
    axes.plot(*(np.array(worst) @ _CORNERS).T, "*", color=GREEN, ms=14, label="worst cases")
    for point, (corner, shift) in enumerate(zip(_CORNERS, (-14, -14, 6), strict=True)):
        name = f"all on point {point}"
        axes.annotate(name, corner, (0, shift), textcoords="offset points", ha="center")
    axes.set(aspect="equal", xlim=(-0.25, 1.67), ylim=(-0.12, 1.35))
    axes.set_axis_off()
    figure.colorbar(shading, label="risk under p", shrink=0.8)
    figure.legend(loc="outside left center")
    return figure
