"""Bounds on unseen data, from a fixed model's losses on independent held-out points."""

import html
from collections.abc import Hashable
from dataclasses import dataclass, field
from decimal import ROUND_FLOOR
from typing import NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from scipy.special import betainccinv

from hcnb.certificate import percent, rounded
from hcnb.concentration import mean_upper
from hcnb.matrix import is_zero_or_one
from hcnb.plumbing.checks import (
    as_array,
    brief,
    check_within,
    checked_range,
    is_column,
    probability,
    undeclared_range,
)
from hcnb.plumbing.groups import as_one_table, indices_by_part, read_groups
from hcnb.plumbing.matching import match_rows

MAX_GROUPS = 10_000
_MAX_ROWS_SHOWN = 60
_FIXED_BEFOREHAND = (
    "It also assumes that their number was fixed beforehand. To add points until the bound is low "
    "enough, pass the losses as numbers and not as booleans, or use hcnb.Audit."
)


@dataclass(frozen=True, eq=False, repr=False)
class HoldoutBound:
    """Bounds on the expected loss on unseen data. With groups, each holds for every group.

    Each of `upper` and `lower` fails with probability at most delta.
    """

    upper: float
    mean: float  #: The mean loss on the given points. It is an estimate, and not a bound.
    _sentence: str = field(repr=False)
    #: Each group's `points` (or `clusters`), `mean`, `upper` and `lower`. The worst comes first.
    by_group: pd.DataFrame | None = None
    worst: Hashable = None  #: The group with the highest upper bound.
    lower: float = field(kw_only=True)

    def _table(self) -> pd.DataFrame | None:
        if self.by_group is None:
            return None
        uppers = self.by_group["upper"].map(rounded)
        lowers = self.by_group["lower"].map(lambda bound: rounded(bound, ROUND_FLOOR))
        return self.by_group.round(4).assign(upper=uppers, lower=lowers)

    def __repr__(self) -> str:
        table = self._table()
        return self._sentence if table is None else f"{self._sentence}\n{table}"

    def _repr_html_(self) -> str:
        table = self._table()
        below = "" if table is None else table.to_html(max_rows=_MAX_ROWS_SHOWN)
        return f"<blockquote>{html.escape(self._sentence)}</blockquote>{below}"


def holdout_bound(
    losses: ArrayLike,
    delta: float = 0.05,
    loss_range: tuple[float, float] | None = None,
    groups: ArrayLike | None = None,
    *,
    clusters: ArrayLike | None = None,
) -> HoldoutBound:
    """Bound a fixed model's expected loss on unseen data.

    The points must be independent draws from the distribution in question, and must have played no
    part in training the model or in choosing it.

    Parameters
    ----------
    losses : array of shape (N,)
        Booleans, for "is wrong", get the Clopper-Pearson bound, which needs N to be fixed before
        any loss is seen. Numbers get the direct bound, even if they are all 0 or 1. That one stays
        valid if you add points until it is low enough.
    delta : float
        The probability that the bound fails. With groups, that any of their bounds does.
    loss_range : (low, high), optional
        It must hold for every possible loss, not only for those observed. It is needed unless
        every loss is 0 or 1.
    groups : array of shape (N,), or table of N rows, optional
        Each point's group, by a rule that was fixed before the losses were seen. With several
        columns, each combination of their values is a group.
    clusters : array of shape (N,), or table of N rows, optional
        For points that are not independent, such as the frames of one video: each point's cluster.
        The clusters must be independent. Each counts once, by its mean loss, whatever its size.

    Returns
    -------
    HoldoutBound
        With `.upper`, `.lower` and `.mean`. With groups, also the table `.by_group` and the name
        `.worst`.

    Examples
    --------
    >>> round(holdout_bound(np.arange(1000) < 20).upper, 4)
    0.0289
    """
    delta = probability("delta", delta)
    low, high = checked_range((0, 1) if loss_range is None else loss_range)
    given = {"losses": losses, "groups": as_one_table(groups), "clusters": as_one_table(clusters)}
    losses, groups, clusters = match_rows(given)
    values = as_array("losses", losses)
    if not is_column(values.shape) or values.size == 0:
        raise ValueError(f"losses has shape {values.shape}: it needs one loss for each point")
    if values.dtype.kind not in "biuf":
        raise ValueError(f"losses has type {values.dtype}: it needs booleans or numbers")
    values = values.ravel()
    if np.isnan(values).any():
        raise ValueError(f"losses is NaN at position {np.isnan(values).argmax()}: it needs a loss")
    if loss_range is None and not is_zero_or_one(values):
        raise undeclared_range("losses has")
    check_within("losses contains", values, (low, high))

    subject = f"the expected {'error' if values.dtype == bool else 'loss'} on unseen data"
    drawn = f"{len(values):,} points"
    closing = assumption("they" if groups is None else "the points")
    cluster_of = None
    if clusters is not None:
        cluster_of, names = read_groups(clusters, len(values), len(values), "clusters")
        subject = "the expected mean loss of an unseen cluster"
        drawn = f"{len(names):,} clusters of {drawn} in all"
        closing = f"Each cluster counts once, whatever its size. {assumption('the clusters')}"
    elif values.dtype == bool:
        closing += f" {_FIXED_BEFOREHAND}"
    opening = f"With probability at least {percent(delta)}% over the {drawn}, {subject}"

    def samples(points: np.ndarray | slice) -> np.ndarray:
        """The independent losses among those points."""
        if cluster_of is None:
            return values[points]
        _, members = np.unique(cluster_of[points], return_inverse=True)
        return np.bincount(members, values[points]) / np.bincount(members)

    if groups is None:
        row = _summary(samples(slice(None)), delta, low, high)
        sentence = f"{opening} is at most {rounded(row.upper)}. {closing}"
        return HoldoutBound(row.upper, row.mean, sentence, lower=row.lower)

    codes, names = read_groups(groups, len(values), MAX_GROUPS)
    parts = [samples(points) for points in indices_by_part(codes, len(names))]
    table = pd.DataFrame([_summary(part, delta / len(names), low, high) for part in parts], names)
    table = table.sort_values("upper", ascending=False, kind="stable")
    if clusters is not None:
        table = table.rename(columns={"points": "clusters"})
    worst = table.index.tolist()[0]
    upper = float(table["upper"].max())
    sentence = (
        f"{opening} is below its upper bound in all {len(names):,} groups at once. The worst is "
        f"{brief(repr(worst))}, at most {rounded(upper)}. A group with no point here is not "
        f"covered. {closing}"
    )
    mean = float(samples(slice(None)).mean(dtype=float))
    return HoldoutBound(upper, mean, sentence, table, worst, lower=float(table["lower"].min()))


class _Summary(NamedTuple):
    points: int
    mean: float
    upper: float
    lower: float


def _summary(losses: np.ndarray, delta: float, low: float, high: float) -> _Summary:
    """A lower bound on the loss is an upper bound on its mirror image."""
    if losses.dtype == bool:
        upper = _clopper_pearson(losses, delta)
        lower = 1 - _clopper_pearson(~losses, delta)
    else:
        width = high - low
        scaled = (losses.astype(float) - low) / width
        upper = min(high, low + width * mean_upper(scaled, delta, small_bets=True))
        lower = max(low, high - width * mean_upper(1 - scaled, delta, small_bets=True))
    return _Summary(len(losses), float(losses.mean(dtype=float)), upper, lower)


def _clopper_pearson(wrong: np.ndarray, delta: float) -> float:
    errors = int(wrong.sum())
    return 1.0 if wrong.all() else float(betainccinv(errors + 1, len(wrong) - errors, delta))


def assumption(points: str) -> str:
    return (
        f"This assumes that {points} are independent draws from the same distribution as the "
        "unseen data, and played no part in training or choosing the model."
    )
