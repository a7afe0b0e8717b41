"""A digest of a user's function and of all that it refers to, to name what it computes.

It reads the code that is loaded, and not the files, which may have been edited since.

`fingerprint` names new results. `first_fingerprint` follows hcnb's first rules, and serves only
to find what was stored under them. Both walk through the objects as walk.py says. Stored results
have these digests in their names, so any change to a digest makes users train again.
"""

from collections.abc import Mapping

from hcnb.experiments._fingerprint.first_rules import FirstWalk
from hcnb.experiments._fingerprint.present_rules import Findings, PresentWalk
from hcnb.experiments._fingerprint.walk import Named

__all__ = ["Findings", "Named", "fingerprint", "first_fingerprint"]


def fingerprint(
    *values: object, findings: Findings | None = None, labels: Mapping[int, str] | None = None
) -> str:
    """Follows globals, closures, defaults, imports and classes, up to installed libraries.

    An object whose id is in `labels` is not followed: its label stands for it.
    """
    return PresentWalk(findings or Findings(), labels or {}).digest(values)


def first_fingerprint(*values: object) -> str:
    return FirstWalk().digest(values)
