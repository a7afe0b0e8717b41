"""What the notebooks use: their parameters, the data sets, training, runs as tables, and figures.

Long runs, caching and stored records belong here. The analysis of a run belongs in a notebook.
"""

from typing import TYPE_CHECKING as _TYPE_CHECKING

from hcnb import _lazy

# Each name is loaded on first use. `x as x` tells a type checker that it is exported.
if _TYPE_CHECKING:
    from hcnb._bounds.rate import rate_constants as rate_constants
    from hcnb.experiments._chunks import map_chunks as map_chunks
    from hcnb.experiments._data import load_data as load_data
    from hcnb.experiments._figures import plot_bounds as plot_bounds
    from hcnb.experiments._figures import plot_coreset as plot_coreset
    from hcnb.experiments._figures import plot_terms as plot_terms
    from hcnb.experiments._figures import save_claims as save_claims
    from hcnb.experiments._figures import save_figure as save_figure
    from hcnb.experiments._namespace import parameters as parameters
    from hcnb.experiments._pipeline import train_mlp as train_mlp
    from hcnb.experiments._pipeline import train_muscle as train_muscle
    from hcnb.experiments._replays import replay_audits as replay_audits
    from hcnb.experiments._runs import read_runs as read_runs
    from hcnb.experiments._tables import add_bounds as add_bounds
    from hcnb.experiments._tables import paper_scale as paper_scale
    from hcnb.experiments._tables import risks as risks
    from hcnb.experiments._tables import study as study
    from hcnb.experiments._tables import sweep as sweep
else:
    _exports = _lazy.Exports(__name__)
    __all__ = sorted(_exports.modules)
    __getattr__ = _exports.load
    __dir__ = _exports.listing
