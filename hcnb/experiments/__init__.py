"""What the notebooks use: their parameters, the data sets, training, runs as tables, and figures.

Long runs, caching and stored records belong here. The analysis of a run belongs in a notebook.
"""

from importlib import import_module as _import_module
from typing import TYPE_CHECKING as _TYPE_CHECKING

if _TYPE_CHECKING:
    from hcnb._bounds.rate import rate_constants
    from hcnb.experiments._cache import map_chunks
    from hcnb.experiments._data import load_data
    from hcnb.experiments._figures import (
        plot_bounds,
        plot_coreset,
        plot_terms,
        save_claims,
        save_figure,
    )
    from hcnb.experiments._namespace import parameters
    from hcnb.experiments._pipeline import train_mlp, train_muscle
    from hcnb.experiments._replays import replay_audits
    from hcnb.experiments._tables import add_bounds, paper_scale, risks, study, sweep

__all__ = [
    "add_bounds",
    "load_data",
    "map_chunks",
    "paper_scale",
    "parameters",
    "plot_bounds",
    "plot_coreset",
    "plot_terms",
    "rate_constants",
    "replay_audits",
    "risks",
    "save_claims",
    "save_figure",
    "study",
    "sweep",
    "train_mlp",
    "train_muscle",
]

# Loaded on first use: torch, pandas and Matplotlib take seconds, and many jobs need none of them.
_MODULES = {
    ".._bounds.rate": ("rate_constants",),
    "._cache": ("map_chunks",),
    "._data": ("load_data",),
    "._figures": ("plot_bounds", "plot_coreset", "plot_terms", "save_claims", "save_figure"),
    "._namespace": ("parameters",),
    "._pipeline": ("train_mlp", "train_muscle"),
    "._replays": ("replay_audits",),
    "._tables": ("add_bounds", "paper_scale", "risks", "study", "sweep"),
}


def __getattr__(name: str) -> object:
    for module, names in _MODULES.items():
        if name in names:
            return getattr(_import_module(module, __name__), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
