"""Risk bounds for learning via Hilbert coresets (Douglas, Kumar and Prasanth, arXiv 2103.15569).

The names in `__all__` are public. Anything under a leading underscore may change in any release.
"""

from importlib import import_module as _import_module
from typing import TYPE_CHECKING as _TYPE_CHECKING

from hcnb._maths.audit_design import plan_audit
from hcnb._maths.bounds import risk_bounds
from hcnb._maths.coreset import frank_wolfe
from hcnb._maths.distributions import Ellipsoid
from hcnb._maths.loading import load

__version__ = "0.1.0"
__all__ = [
    "Ellipsoid",
    "certify",
    "diagonal_hessian",
    "fit_posterior",
    "frank_wolfe",
    "load",
    "loss_matrix",
    "plan_audit",
    "risk_bounds",
    "uniform",
]

# Loaded on first use, so that `import hcnb` does not load torch.
_NEEDS_TORCH = {
    "certify": "hcnb._nets.certify",
    "diagonal_hessian": "hcnb._nets.hessian",
    "fit_posterior": "hcnb._nets.posterior",
    "loss_matrix": "hcnb._nets.losses",
}

if _TYPE_CHECKING:
    from hcnb import uniform
    from hcnb._nets.certify import certify
    from hcnb._nets.hessian import diagonal_hessian
    from hcnb._nets.losses import loss_matrix
    from hcnb._nets.posterior import fit_posterior


def __getattr__(name: str) -> object:
    if name == "uniform":
        return _import_module("hcnb.uniform")
    if name not in _NEEDS_TORCH:
        raise AttributeError(f"module 'hcnb' has no attribute {name!r}")
    return getattr(_import_module(_NEEDS_TORCH[name]), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
