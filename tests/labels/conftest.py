from functools import cache

import pytest

from hcnb.labels.strata import max_errors


@pytest.fixture
def remembered_bounds(monkeypatch):
    """Trials of a fixed audit meet the same few outcomes, so each is bounded only once."""
    remembered = cache(max_errors)
    monkeypatch.setattr(
        "hcnb.labels.plan.max_errors", lambda strata, delta: remembered(tuple(strata), delta)
    )
