"""The ablations' figures. Each draws the rows that its notebook cell prints."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from hcnb._suite.designs import AXES
from hcnb._suite.experiment import PAPER_REPORTS
from hcnb._suite.figures import LOOKS, label_axis
from hcnb._suite.records import Variant
from hcnb._suite.style import BLACK, BLUE, GREEN, GREY, ORANGE, PURPLE, RED, SKY
from hcnb._suite.tables import NAMES

Rows = Sequence[Mapping[str, Any]]
_LOOKS = {NAMES[name]: look for name, look in LOOKS.items()}
_TRIO = ((BLUE, "o"), (RED, "s"), (GREEN, "^"))
_BELOW: dict[str, Any] = {"loc": "upper center", "bbox_to_anchor": (0.5, -0.16)}
_RISK = "0-1 risk"


def sizes(runs: Sequence[Any], delta: float) -> str:
    """A subtitle with what a study held fixed, and the paper's value where that differs."""
    settings, parts = [run.settings for run in runs], []
    if getattr(runs[0], "checkpoint", None):
        shared = sizes([run.checkpoint for run in runs], delta)
        return f"{shared}; {settings[0].draws:,} draws for each posterior of the middle panel"
    if settings[0].dataset == "mnist-5k":
        parts.append("the 5,000 embedded digits")
    if settings[0].variant and settings[0].variant.points == "test":
        parts.append(f"N = {runs[0].record.matrix.shape[0]:,} test points (paper: 70,000)")
    if 1 < (checkpoints := len({s.labels for s in settings})) < 4:
        parts.append(f"{checkpoints} checkpoints (paper: 4)")
    is_noisy = any(s.sigma for s in settings)
    for name, text, paper, shown in (
        ("labels", "{:,} labels", None, True),
        ("epochs", "{:,} epochs", 120, True),
        ("draws", "J = {:,}", 7000, is_noisy),
        ("sigma", "σ = {:g}", 1e-4, is_noisy),
        ("seed", "seed {}", None, True),
    ):
        value, *others = {getattr(s, name) for s in settings}
        if shown and not others:
            parts.append(
                text.format(value) + (f" (paper: {paper:,g})" if paper not in (None, value) else "")
            )
    return ", ".join(parts + [f"δ = {delta:g}"] * is_noisy)


def against_sigma(rows: Rows, subtitle: str) -> Figure:
    figure, (bounds, gap) = _panels(2, "The width of the posterior", subtitle)
    _lines(bounds, rows, "sigma", ("bound II", "bound I", "split", "direct", "EER"))
    bounds.set(ylabel=_RISK, yscale="log", title=f"Each bound at δ / {len(rows)}")
    bounds.axhline(rows[0]["error"], color=GREY, linestyle=":", label="error with no noise")
    gap.plot(_column(rows, "sigma"), [abs(r["EER"] - r["error"]) for r in rows], "o-", color=GREEN)
    gap.axhline(1e-3, color=GREY, linestyle="-.", label="effectively deterministic below")
    gap.set_yscale("symlog", linthresh=1e-5)
    gap.set(ylabel="|EER - error|", ylim=(0, 1), title="The effect of the noise")
    for axes in bounds, gap:
        axes.set(xscale="log", xlabel="σ")
    gap.legend(loc="upper left")
    figure.legend(handles=bounds.lines, loc="outside lower center", ncols=6)
    return figure


def against_draws(by_draws: Rows, by_delta: Rows, subtitle: str) -> Figure:
    figure, (left, right) = _panels(2, "The number of draws, and δ", subtitle, sharey=True)
    for axes, rows, x in (left, by_draws, "J"), (right, by_delta, "delta"):
        _lines(axes, rows, x, _LOOKS)
    label_axis(left, _column(by_draws, "J"))
    left.set(xlabel="J, the first draws of one run", ylabel=_RISK, yscale="log", title="Against J")
    right.set(xscale="log", xlabel="δ", title=f"Against δ, at J = {by_delta[0]['J']:,}")
    figure.legend(handles=left.lines, loc="outside right center")
    return figure


def against_m(rows: Rows, subtitle: str) -> Figure:
    figure, (fit, size, bounds) = _panels(
        3, "The number of Frank-Wolfe iterations", subtitle, height=5.2
    )
    m = _column(rows, "m")
    for name, label, look, colour in (
        ("uniform", "uniform subset of that size", "s--", ORANGE),
        ("importance", "importance-sampled subset", "^--", GREEN),
        ("rate", "rate(m) of Theorem 3.1", ":", RED),
        ("residual", "the coreset", "o-", BLUE),
    ):
        fit.plot(m, _column(rows, name), look, color=colour, label=label)
    fit.set_yscale("symlog", linthresh=1e-9)
    fit.set(ylabel="residual ‖L(w) - L‖", title="The fit")
    size.plot(m, _column(rows, "size"), "o-", color=BLUE, label="the coreset")
    size.plot(m, m, ":", color=GREY, label="m")
    size.set(yscale="log", ylabel="points", title="The size")
    _lines(bounds, rows, "m", ("bound II", "bound I"))
    bounds.plot(m, _column(rows, "w = p"), "-.", color=BLACK, label="(22) with no coreset: w = p")
    _lines(bounds, rows, "m", ("EER",))
    bounds.set(ylabel=_RISK, ylim=(0, 1.15 * max(_column(rows, "bound II"))), title="The bounds")
    for axes in fit, size, bounds:
        axes.set(xscale="log", xlabel="m")
        axes.legend(**_BELOW)
    return figure


def against_architecture(rows: Rows, subtitle: str) -> Figure:
    figure, panels = _panels(3, "Depth, width and batch size", subtitle, sharey=True)
    for axes, (axis, values) in zip(panels, AXES.items(), strict=True):
        usual = {other: getattr(Variant, other) for other in AXES if other != axis}
        for value, (colour, marker) in zip(values, _TRIO, strict=True):
            own = _where(rows, **usual, **{axis: value})
            labels = _column(own, "labels")
            axes.plot(
                labels, _column(own, "bound II"), f"{marker}-", c=colour, label=f"{axis} {value}"
            )
            axes.plot(labels, _column(own, "direct"), f"{marker}--", c=colour, fillstyle="none")
        label_axis(axes, labels)
        axes.set(title=", ".join(f"{name} {value}" for name, value in usual.items()).capitalize())
        axes.legend()
    top = 1.3 * max(_column(rows, "bound II"))
    panels[0].set(ylabel="bound II (solid) and direct (dashed)", ylim=(0, top))
    return figure


def against_seeds(rows: Rows, subtitle: str) -> Figure:
    figure, panels = _panels(2, "The spread over seeds", subtitle)
    for axes, name in zip(panels, ("EER", "bound II"), strict=True):
        _each_seed(axes, rows, "labels", name)
        label_axis(axes, sorted(set(_column(rows, "labels"))))
        axes.set(ylabel=name)
        axes.legend()
    return figure


def against_epochs(rows: Rows, subtitle: str) -> Figure:
    figure, (axes,) = _panels(1, "Short training", subtitle)
    _each_seed(axes, rows, "epochs", "error")
    paper = PAPER_REPORTS["eer"][500]
    axes.axhline(
        paper, color=BLACK, linestyle=":", label=f"paper: {paper} at 500 labels, 120 epochs"
    )
    label_axis(axes, sorted(set(_column(rows, "epochs"))))
    axes.set(xlabel="epochs", ylabel="error on the full sample", ylim=(0, 0.6))
    axes.legend(loc="lower left")
    return figure


def baselines(rows: Rows, points: Mapping[str, int], quoted: float, subtitle: str) -> Figure:
    """A panel for each kind of guarantee. `points` counts the "split" and the "test" points."""
    title = "Three different guarantees for the same networks"
    figure, (full, split, unseen) = _panels(3, title, subtitle, sharey=True, height=6.4)
    labels, everything = _column(rows, "labels"), points["split"] + points["test"]
    _lines(full, rows, "labels", ("bound I", "split", "direct", "EER"))
    full.set_title(
        f"Randomised network, on all {everything:,} points\nReads all {everything:,} labels"
    )
    split.set_title(
        f"Randomised network, on the {points['split']:,} of\nthe training split. Reads m labels"
    )
    unseen.set_title("On unseen data\nReads the labels in brackets")
    for axes, name, label, look, colour in (
        (split, "PAC-Bayes-kl", "PAC-Bayes-kl, same σ", "s-", RED),
        (split, "Begin", "Bégin, same σ", "o-", BLUE),
        (split, "sampled risk", "sampled risk at the same σ", ":", GREEN),
        (split, "kl, best σ", "PAC-Bayes-kl, its best σ", "x--", ORANGE),
        (split, "Begin, best σ", "Bégin, its best σ", "+--", SKY),
        (split, "risk at Begin's σ", "sampled risk at Bégin's best σ", "-.", GREEN),
        (unseen, "covering", "covering (m)", "s-", RED),
        (unseen, "finite class", "finite class (m)", "o-", BLUE),
        (unseen, "held-out test", f"held-out test (m + {points['test']:,})", "^-", ORANGE),
        (unseen, "test error", "test error", ":", GREEN),
    ):
        axes.plot(labels, _column(rows, name), look, color=colour, label=label)
    label = f"quoted: Dziugaite and Roy's {quoted},\ntheir randomised network (55,000)"
    unseen.axhline(quoted, color=PURPLE, linestyle="--", label=label)
    for axes in full, split, unseen:
        axes.axhspan(1, 1e4, color=GREY, alpha=0.12, linewidth=0)
        label_axis(axes, labels)
        axes.set_xlabel("m, the training labels")
        axes.legend(**_BELOW)
    full.set_yscale("symlog", linthresh=1, linscale=7)
    full.set_yticks(ticks := [0, 0.2, 0.4, 0.6, 0.8, 1, 10, 100, 1000], map(str, ticks))
    full.set(ylabel="0-1 risk (grey: vacuous)", ylim=(0, 3 * max(_column(rows, "covering"))))
    return figure


def active_learning(rows: Rows, subtitle: str) -> Figure:
    title = "Active learning: the mean and the range over the seeds"
    figure, (error, bound) = _panels(2, title, subtitle, sharey=True)
    labels = sorted(set(_column(rows, "labels")))
    strategies = dict.fromkeys(_column(rows, "strategy"))
    for axes, name in (error, "error"), (bound, "bound"):
        for strategy, (colour, marker) in zip(strategies, _TRIO, strict=True):
            values = np.array(
                [_column(_where(rows, strategy=strategy, labels=n), name) for n in labels]
            )
            axes.plot(labels, values.mean(axis=1), color=colour, marker=marker, label=strategy)
            axes.fill_between(
                labels, values.min(axis=1), values.max(axis=1), color=colour, alpha=0.15
            )
        axes.set(xlabel="training labels", xticks=labels)
        axes.legend()
    audited = sum(stratum["labels"] for stratum in rows[0]["strata"])
    error.set(title="The true error", ylabel="error on the full sample", ylim=(0, None))
    bound.set_title(f"Its certified bound, from {audited:,} more labels")
    return figure


def _panels(
    count: int, title: str, subtitle: str, sharey: bool = False, height: float = 4.2
) -> tuple[Figure, Sequence[Axes]]:
    size = (7, 10.5, 12)[count - 1], height
    figure, grid = plt.subplots(1, count, figsize=size, sharey=sharey, squeeze=False)
    figure.suptitle(f"{title}\n{subtitle}", size=11)
    for axes in grid[0]:
        axes.grid(axis="y", alpha=0.3)
    return figure, grid[0]


def _lines(axes: Axes, rows: Rows, x: str, names: Iterable[str]) -> None:
    for name in names:
        axes.plot(_column(rows, x), _column(rows, name), label=name, **_LOOKS[name])


def _each_seed(axes: Axes, rows: Rows, x: str, y: str) -> None:
    for place, seed in enumerate(dict.fromkeys(_column(rows, "seed"))):
        own = _where(rows, seed=seed)
        axes.plot(_column(own, x), _column(own, y), marker="os^"[place % 3], label=f"seed {seed}")


def _column(rows: Rows, name: str) -> list[Any]:
    return [row[name] for row in rows]


def _where(rows: Rows, **values: object) -> Rows:
    return [row for row in rows if values.items() <= row.items()]
