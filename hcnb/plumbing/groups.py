"""Groups of points, as a user names them, for a bound on each."""

from typing import Any

import numpy as np
import pandas as pd

from hcnb.plumbing.checks import as_array
from hcnb.plumbing.matching import match_rows


def _group_name(name: Any) -> Any:
    """Unwrap a tensor, since two equal ones would count as two groups."""
    is_date = type(name) is np.datetime64  # its tolist() may give a number
    return name.tolist() if hasattr(name, "tolist") and not is_date else name


def as_one_table(groups: Any) -> Any:
    """A list of Series is a table with those columns. Anything else is returned as it is."""
    is_listed = isinstance(groups, list | tuple) and len(groups) > 0
    if not (is_listed and all(isinstance(part, pd.Series) for part in groups)):
        return groups
    columns = match_rows({f"column {n} of groups": part for n, part in enumerate(groups, start=1)})
    return pd.concat([part.set_axis(columns[0].index) for part in columns], axis=1)


def read_groups(
    groups: Any, points: int, limit: int, name: str = "groups"
) -> tuple[np.ndarray, pd.Index]:
    """Return each point's group as a number, and the name that each number stands for."""
    kind = type(groups).__name__
    if isinstance(groups, list | tuple | range | pd.MultiIndex):
        groups = pd.Series([*map(_group_name, groups)])
    elif hasattr(groups, "detach") or isinstance(groups, np.ndarray):
        groups = as_array(name, groups)
    shape = tuple(getattr(groups, "shape", ()))
    if shape[:1] != (points,) or len(shape) > 2 or 0 in shape:
        raise ValueError(
            f"{name} is a {kind} of shape {shape}: it needs one name for each of the {points:,} "
            "points, or one row of names"
        )
    columns = pd.DataFrame(groups)
    is_missing = columns.isna().any(axis=1).to_numpy()
    if is_missing.any():
        raise ValueError(
            f"{name} is missing at position {is_missing.argmax()}: give that point a name"
        )
    if columns.shape[1] == 1:
        codes, values = pd.factorize(columns.iloc[:, 0])
        names = pd.Index(values, name="group", tupleize_cols=False)
    else:
        codes, values = pd.MultiIndex.from_frame(columns).factorize()
        names = values.set_names(list(columns))
    if len(names) > limit:
        raise ValueError(f"{name} has {len(names):,} names: the limit is {limit:,}")
    return codes, names


def indices_by_part(parts: np.ndarray, count: int) -> list[np.ndarray]:
    """For each part from 0 to count - 1, the places where `parts` has it, in increasing order."""
    ends = np.bincount(parts, minlength=count).cumsum()
    return np.split(parts.argsort(kind="stable"), ends[:-1])
