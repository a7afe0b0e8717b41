"""What the notebooks use: their parameters, the data sets, training, runs as tables, and figures.

Long runs, caching and stored records belong here. The analysis of a run belongs in a notebook.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
