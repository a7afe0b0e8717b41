"""Open what `to_json` saved."""

from hcnb import _documents
from hcnb._maths import audit, certificate


def load(source: _documents.Location) -> audit.AuditPlan | certificate.Certificate:
    """A certificate or an audit plan, from a file's path or from the text of `to_json()`."""
    newest = {kind.FORMAT: kind.VERSION for kind in (certificate, audit)}
    content = _documents.parse(source, newest)
    if content["format"] == audit.FORMAT:
        return audit.AuditPlan._from_content(content)
    return certificate.Certificate._from_content(content)
