"""What the methods share in turning records into the rows of a table."""

from dataclasses import asdict
from typing import Any, NamedTuple

from hcnb.certificate import rounded
from hcnb.experiments.settings import Settings

Row = dict[str, Any]


class Found(NamedTuple):
    record: Any  # a `Record` of a loss matrix, or `Measurements`
    source: str  # "recorded", "cached" or "computed"


def settings_columns(settings: Settings) -> Row:
    return {name: value for name, value in asdict(settings).items() if value is not None}


def round_up(bound: float) -> float:
    """So that the bound holds as it is printed."""
    return float(rounded(bound))
