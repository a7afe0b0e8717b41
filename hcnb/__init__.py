"""Risk bounds for learning via Hilbert coresets (Douglas, Kumar and Prasanth, arXiv 2103.15569).

The paper's method is at the top of this folder, in the order of its steps:

    trained network -> posterior.py -> matrix.py -> coreset.py -> bounds.py

`uniform.py` has the lecture's bounds. Each folder's `__init__.py` says what that folder is for.
The public names are those in `__init__.pyi`. Any other name may change in any release.
"""

import lazy_loader

__version__ = "0.3.0"

# Each name is loaded on first use, since torch, pandas and Matplotlib take seconds to load.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
