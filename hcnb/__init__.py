"""Risk bounds for learning via Hilbert coresets (Douglas, Kumar and Prasanth, arXiv 2103.15569).

The names in `__all__` are public. Anything under a leading underscore may change in any release.
"""

from pathlib import Path as _Path
from typing import TYPE_CHECKING as _TYPE_CHECKING
from typing import Any as _Any

from hcnb import _files, _lazy
from hcnb._bounds import certificate as _certificate
from hcnb._labels import plan as _plan

__version__ = "0.2.0"

# Each name is loaded on first use. `x as x` tells a type checker that it is exported.
if _TYPE_CHECKING:
    from hcnb import experiments as experiments
    from hcnb import uniform as uniform
    from hcnb._bounds.bounds import risk_bounds as risk_bounds
    from hcnb._bounds.coreset import frank_wolfe as frank_wolfe
    from hcnb._bounds.distributions import Ellipsoid as Ellipsoid
    from hcnb._bounds.holdout import holdout_bound as holdout_bound
    from hcnb._bounds.tiny import tiny_test_set as tiny_test_set
    from hcnb._labels.audit import Audit as Audit
    from hcnb._labels.classifier import ClassifierAudit as ClassifierAudit
    from hcnb._labels.plan import plan_audit as plan_audit
    from hcnb._labels.pool import Pool as Pool
    from hcnb._labels.pool import label_pool as label_pool
    from hcnb._posterior.certify import certify as certify
    from hcnb._posterior.hessian import diagonal_hessian as diagonal_hessian
    from hcnb._posterior.losses import loss_matrix as loss_matrix
    from hcnb._posterior.posterior import fit_posterior as fit_posterior
else:
    _exports = _lazy.Exports(__name__)
    __all__ = sorted({"load", *_exports.modules} - {"experiments"})
    __getattr__ = _exports.load
    __dir__ = _exports.listing


def load(source: _files.Location) -> _Any:
    """Open a file that hcnb has stored, in any release.

    Parameters
    ----------
    source : path or str
        The file, or the text that `to_json` returned. One that was edited is refused, unless it is
        a result, which has no checksum.

    Returns
    -------
    A certificate, an audit or an audit plan. It is a copy, whose changes reach the file only
    through `to_json`. A classifier's audit from a path takes no labels: see `ClassifierAudit.open`.
    Or else a record, a study or a result, as docs/formats.md describes them.

    Examples
    --------
    >>> import hcnb
    >>> hcnb.load(hcnb.plan_audit(range(100), budget=10, seed=0).to_json()).seed
    0
    """
    from hcnb._labels import classifier, ledger
    from hcnb.experiments import _records

    if str(source).lower().endswith(".npz"):
        return _records.read_record(_Path(source).expanduser())
    newest = {kind.FORMAT: kind.VERSION for kind in (_certificate, _plan)}
    newest |= {ledger.AUDIT_FORMAT: ledger.VERSION, **_records.DOCUMENTS}
    content = _files.parse_document(source, newest, unchecked=_records.RESULT_FORMAT)
    if content["format"] == _records.RESULT_FORMAT:
        return content
    if content["format"] == _records.STUDY_FORMAT:
        return _records.measurements_of(content)
    if content["format"] == ledger.AUDIT_FORMAT:
        stored = ledger.Ledger.from_content(content)
        if stored.settings["model"] and not _files.is_text(source):  # it would seem to save itself
            stored.copied_from = _Path(source)
        return classifier.audit_of(stored)
    if content["format"] == _plan.FORMAT:
        return _plan.AuditPlan._from_content(content)
    return _certificate.Certificate._from_content(content)
