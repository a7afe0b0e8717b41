"""`hcnb.load`, which hands a stored file to the reader of its format."""

from pathlib import Path
from typing import Any

from hcnb import certificate
from hcnb.experiments import records
from hcnb.labels import classifier, ledger, plan, pool
from hcnb.plumbing import files


def load(source: files.Location) -> Any:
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
    Or else a record, a study, a result or a pool's labels, as docs/formats.md describes them.

    Examples
    --------
    >>> import hcnb
    >>> hcnb.load(hcnb.plan_audit(range(100), budget=10, seed=0).to_json()).seed
    0
    """
    if str(source).lower().endswith(".npz"):
        return records.read_record(Path(source).expanduser())
    newest = {kind.FORMAT: kind.VERSION for kind in (certificate, plan)}
    newest |= dict.fromkeys([ledger.AUDIT_FORMAT, ledger.POOL_FORMAT], ledger.VERSION)
    newest |= records.DOCUMENTS
    content = files.parse_document(source, newest, unchecked=records.RESULT_FORMAT)
    if content["format"] == records.RESULT_FORMAT:
        return content
    if content["format"] == records.STUDY_FORMAT:
        return records.measurements_of(content)
    if content["format"] == ledger.AUDIT_FORMAT:
        stored = ledger.Ledger.from_content(content)
        if stored.settings["model"] and not files.is_text(source):  # it would seem to save itself
            stored.copied_from = Path(source)
        return classifier.audit_of(stored)
    if content["format"] == ledger.POOL_FORMAT:
        return pool.StoredPool.of(ledger.Ledger.from_content(content))
    if content["format"] == plan.FORMAT:
        return plan.AuditPlan._from_content(content)
    return certificate.Certificate._from_content(content)
