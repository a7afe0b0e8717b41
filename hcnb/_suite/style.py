"""One style for every figure, and the one way they are saved."""

from pathlib import Path

import matplotlib as mpl
from cycler import cycler
from matplotlib.figure import Figure

from hcnb._files import atomic_write
from hcnb._suite import index, journal

# Okabe and Ito's colours, which stay distinct under the common kinds of colour blindness.
BLUE, RED, GREEN, ORANGE = "#0072B2", "#D55E00", "#009E73", "#E69F00"
PURPLE, SKY, BLACK, GREY = "#CC79A7", "#56B4E9", "#000000", "#888888"


def use() -> None:
    mpl.rcParams.update(
        {
            "axes.prop_cycle": cycler(color=[BLUE, RED, GREEN, ORANGE, PURPLE, SKY, BLACK]),
            "axes.spines.right": False,
            "axes.spines.top": False,
            "axes.titlesize": 11,
            "figure.constrained_layout.use": True,
            "figure.dpi": 80,
            "figure.figsize": (6.4, 4),
            "legend.fontsize": 9,
            "legend.frameon": False,
        }
    )


def save(figure: Figure, name: str, output_dir: Path) -> None:
    """Write figures/NAME.png and .pdf, with no date, so that an unchanged figure stays the same."""
    png = {"Software": None, **index.stamp()}
    for suffix, metadata in ("pdf", {"CreationDate": None}), ("png", png):
        with atomic_write(path := output_dir / "figures" / f"{name}.{suffix}") as file:
            figure.savefig(file, format=suffix, dpi=150, metadata=metadata)
        journal.note(path)
    index.rebuild(output_dir)
