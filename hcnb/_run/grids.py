"""Grids: a list for a parameter that takes one value is an axis, and each combination runs."""

import hashlib
import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Any

from hcnb._checks import refuse
from hcnb._run.notebooks import FOLDERS, UserNotebook
from hcnb._run.yaml_file import TypedList
from hcnb.experiments._spelling import check_thousands

MAX_JOBS = 10_000
_LONGEST_LABEL = 80


@dataclass(frozen=True)
class Combination:
    """One value on each axis of a notebook's grid."""

    notebook: str | UserNotebook
    label: str  # names its jobs, and its folder
    home: Path  # the notebook's output folder, which holds that folder and the shared cache

    def __str__(self) -> str:
        return f"{self.notebook}, {self.label}"


def combinations(
    given: Mapping[str, Any], defaults: Mapping[str, Any], take_several: tuple[str, ...]
) -> Iterator[tuple[str, dict[str, Any]]]:
    """Each combination's label and values. The label is empty if there is only one.

    >>> grid = combinations({"rate": ["0.1", "1"], "widths": [2, 3]}, {"rate": 1.0}, ())
    >>> [label for label, _ in grid]
    ['rate=0.1', 'rate=1']
    """
    axes = {
        name: _checked_axis(name, value, defaults[name])
        for name, value in sorted(given.items())
        if isinstance(value, list)
        and isinstance(defaults.get(name), str | int | float)
        and name not in (*take_several, *FOLDERS)
    }
    count = math.prod(map(len, axes.values()))
    if count > MAX_JOBS:
        raise ValueError(
            f"its grid has {count:,} combinations: the limit is {MAX_JOBS:,} jobs a run"
        )
    for values in product(*axes.values()):
        chosen = dict(zip(axes, values, strict=True))
        varied = {name: value for name, value in chosen.items() if len(axes[name]) > 1}
        yield _label(varied), {**given, **chosen}


def _checked_axis(name: str, values: list[Any], default: Any) -> list[Any]:
    if isinstance(values, TypedList) and type(default) is int:
        check_thousands(name, values.text)
    has_repeats = len(set(map(repr, values))) < len(values)
    if not values or has_repeats:
        raise refuse(name, values, "one value, or a list of different values")
    return values


def _label(values: Mapping[str, Any]) -> str:
    """Safe as a folder's name, and different for different values on any file system."""
    text = ",".join(f"{name}={value}" for name, value in values.items())
    safe = re.sub(r"[^a-z0-9_=,.+-]", "_", text.lower())[:_LONGEST_LABEL].rstrip(".")
    has_comma_in_a_value = any("," in str(value) for value in values.values())
    if safe == text and not has_comma_in_a_value:
        return text
    return f"{safe}-{hashlib.sha256(repr(values).encode()).hexdigest()[:8]}"
