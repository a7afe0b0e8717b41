"""Bounds on unseen data, from a fixed model's losses on independent held-out points."""

import html
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from scipy.special import betainccinv

from hcnb._bounds.certificate import percent, rounded
from hcnb._bounds.concentration import mean_upper
from hcnb._checks import (
    as_array,
    brief,
    check_same_order,
    check_within,
    checked_range,
    probability,
)

MAX_GROUPS = 10_000


@dataclass(frozen=True, eq=False, repr=False)
class HoldoutBound:
    """`upper` bounds the expected loss on unseen data: with groups, that of the `worst` one."""

    upper: float
    mean: float  # on the points at hand: an estimate, not a bound
    _sentence: str = field(repr=False)
    by_group: pd.DataFrame | None = None  # `points`, `mean` and `upper`, the worst first
    worst: Hashable = None

    def _table(self) -> pd.DataFrame | None:
        if self.by_group is None:
            return None
        return self.by_group.round(4).assign(upper=self.by_group["upper"].map(rounded))

    def __repr__(self) -> str:
        table = self._table()
        return self._sentence + ("" if table is None else f"\n{table}")

    def _repr_html_(self) -> str:
        table = self._table()
        below = "" if table is None else table.to_html(max_rows=60)
        return f"<blockquote>{html.escape(self._sentence)}</blockquote>{below}"


def holdout_bound(
    losses: ArrayLike,
    delta: float = 0.05,
    loss_range: tuple[float, float] = (0, 1),
    groups: ArrayLike | None = None,
) -> HoldoutBound:
    """Bound a fixed model's expected loss on unseen data.

    The points must be independent draws from the distribution in question, and must have played no
    part in training the model or in choosing it.

    Parameters
    ----------
    losses : array of shape (N,)
        Booleans, for "is wrong", get the Clopper-Pearson bound. Numbers get the direct bound,
        even if they are all 0 or 1.
    delta : float
        The probability that the bound fails. With groups, that any of their bounds does.
    loss_range : (low, high)
        It must hold for every possible loss, not only for those observed.
    groups : array of shape (N,), optional
        Each point's group, by a rule that was fixed before the losses were seen.

    Returns
    -------
    HoldoutBound
        With `.upper` and `.mean`; with groups, the table `.by_group` and the name `.worst`.

    Examples
    --------
    >>> round(holdout_bound(np.arange(1000) < 20).upper, 4)
    0.0289
    """
    delta, (low, high) = probability("delta", delta), checked_range(loss_range)
    values = as_array("losses", losses)
    if values.shape[1:] not in ((), (1,)) or not (values.ndim and values.size):
        raise ValueError(f"losses has shape {values.shape}: it needs one loss for each point")
    if values.dtype.kind not in "biuf":
        raise ValueError(f"losses has type {values.dtype}: it needs booleans or numbers")
    if np.isnan(values := values.ravel()).any():
        raise ValueError(f"losses is NaN at position {np.isnan(values).argmax()}: it needs a loss")
    check_within("losses contains", values, (low, high))

    def upper(some: np.ndarray, share: float) -> float:
        if some.dtype != bool:
            scaled = (some.astype(float) - low) / (high - low)
            return min(high, low + (high - low) * mean_upper(scaled, share))
        errors = int(some.sum())
        return float(betainccinv(errors + 1, len(some) - errors, share)) if not some.all() else 1.0

    mean, loss = float(values.mean(dtype=float)), "error" if values.dtype == bool else "loss"
    opening = f"With probability at least {percent(delta)}% over the {len(values):,} points, "
    if groups is None:
        bound = upper(values, delta)
        claim = f"the expected {loss} on unseen data is at most {rounded(bound)}. "
        return HoldoutBound(bound, mean, opening + claim + assumption("they"))

    check_same_order(losses=losses, groups=groups)
    codes, names = _read_groups(groups, len(values))
    parts = np.split(values[codes.argsort(kind="stable")], np.bincount(codes).cumsum()[:-1])
    rows = [(len(p), float(p.mean(dtype=float)), upper(p, delta / len(names))) for p in parts]
    table = pd.DataFrame(rows, names, ["points", "mean", "upper"])
    table = table.sort_values("upper", ascending=False, kind="stable")
    bound, worst = float(table["upper"].iloc[0]), table.index.tolist()[0]
    claim = (
        f"the expected {loss} on unseen data is within its bound in all {len(names):,} groups at "
        f"once. The worst is {brief(repr(worst))}, at most {rounded(bound)}. A group with no point "
        "here is not covered. "
    )
    return HoldoutBound(bound, mean, opening + claim + assumption("the points"), table, worst)


def assumption(points: str) -> str:
    return (
        f"This assumes that {points} are independent draws from the same distribution as the "
        "unseen data, and played no part in training or choosing the model."
    )


def _group_name(name: Any) -> Any:
    """A tensor's hash is its id, so it is unwrapped; a date would become a number."""
    return name.tolist() if hasattr(name, "tolist") and type(name) is not np.datetime64 else name


def _read_groups(groups: Any, points: int) -> tuple[np.ndarray, pd.Index]:
    kind = type(groups).__name__
    if isinstance(groups, list | tuple | range | pd.MultiIndex):
        groups = pd.Series([*map(_group_name, groups)])
    elif hasattr(groups, "detach") or isinstance(groups, np.ndarray | pd.DataFrame):
        groups = as_array("groups", groups)
        groups = groups[:, 0] if groups.shape[1:] == (1,) else groups
    if (shape := getattr(groups, "shape", ())) != (points,):
        raise ValueError(
            f"groups is a {kind} of shape {shape}: "
            f"it needs one name for each of the {points:,} losses"
        )
    codes, names = pd.factorize(pd.Series(groups))
    if (codes < 0).any():
        raise ValueError(f"groups is missing at position {codes.argmin()}: give that point a group")
    if len(names) > MAX_GROUPS:
        raise ValueError(f"groups has {len(names):,} names: the limit is {MAX_GROUPS:,}")
    return codes, pd.Index(names, name="group", tupleize_cols=False)
