"""Risk bounds for learning via Hilbert coresets (Douglas, Kumar and Prasanth, arXiv 2103.15569).

The names in `__all__` are public. Anything under a leading underscore may change in any release.
"""

from importlib import import_module as _import_module
from typing import TYPE_CHECKING as _TYPE_CHECKING

from hcnb import _files
from hcnb._bounds import certificate as _certificate
from hcnb._bounds.bounds import risk_bounds
from hcnb._bounds.coreset import frank_wolfe
from hcnb._bounds.distributions import Ellipsoid
from hcnb._labels import plan as _plan
from hcnb._labels.plan import plan_audit

__version__ = "0.1.0"
__all__ = [
    "Audit",
    "ClassifierAudit",
    "Ellipsoid",
    "Pool",
    "certify",
    "diagonal_hessian",
    "fit_posterior",
    "frank_wolfe",
    "holdout_bound",
    "label_pool",
    "load",
    "loss_matrix",
    "plan_audit",
    "risk_bounds",
    "uniform",
]

# Loaded on first use, so that `import hcnb` loads neither torch nor pandas.
_LOADED_LATER = {
    "Audit": "hcnb._labels.audit",
    "ClassifierAudit": "hcnb._labels.classifier",
    "Pool": "hcnb._labels.pool",
    "holdout_bound": "hcnb._bounds.holdout",
    "label_pool": "hcnb._labels.pool",
    "certify": "hcnb._posterior.certify",
    "diagonal_hessian": "hcnb._posterior.hessian",
    "fit_posterior": "hcnb._posterior.posterior",
    "loss_matrix": "hcnb._posterior.losses",
}

if _TYPE_CHECKING:
    from hcnb import uniform
    from hcnb._bounds.holdout import holdout_bound
    from hcnb._labels.audit import Audit
    from hcnb._labels.classifier import ClassifierAudit
    from hcnb._labels.pool import Pool, label_pool
    from hcnb._posterior.certify import certify
    from hcnb._posterior.hessian import diagonal_hessian
    from hcnb._posterior.losses import loss_matrix
    from hcnb._posterior.posterior import fit_posterior


def load(source: _files.Location) -> "Audit | _plan.AuditPlan | _certificate.Certificate":
    """Open a certificate, an audit or an audit plan that `to_json` saved.

    Parameters
    ----------
    source : path or str
        The file, or the text itself. One that was edited is refused. The result is a copy, whose
        changes reach the file only through `to_json`.

    Examples
    --------
    >>> load(plan_audit(range(100), budget=10, seed=0).to_json()).seed
    0
    """
    from hcnb._labels import classifier, ledger

    newest = {kind.FORMAT: kind.VERSION for kind in (_certificate, _plan)}
    content = _files.parse_document(source, newest | {ledger.AUDIT_FORMAT: ledger.VERSION})
    if content["format"] == ledger.AUDIT_FORMAT:
        return classifier.audit_of(ledger.Ledger.from_content(content))
    if content["format"] == _plan.FORMAT:
        return _plan.AuditPlan._from_content(content)
    return _certificate.Certificate._from_content(content)


def __getattr__(name: str) -> object:
    if name in ("experiments", "uniform"):
        return _import_module(f"hcnb.{name}")
    if name not in _LOADED_LATER:
        raise AttributeError(f"module 'hcnb' has no attribute {name!r}")
    return getattr(_import_module(_LOADED_LATER[name]), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
