"""A tiny test set: a stratified random sample that predicts a model's mean loss on a benchmark.

The N rows are items, and the columns are known models. The items are lined up so that similar
ones are neighbours. The line is cut into n equal intervals, and one random point in each picks an
item. Those n draws are independent, and their mean loss is unbiased for any model at all.
"""

import html
import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from scipy.optimize import minimize_scalar
from scipy.special import betaincinv

from hcnb.certificate import percent, rounded
from hcnb.concentration import kl_upper
from hcnb.matrix import is_zero_or_one
from hcnb.plumbing.checks import probability, refuse, whole_number
from hcnb.plumbing.tables import items_in_rows, read_rows, read_table

MAX_SIZE = 10_000
_POWER_STEPS = 10  # the direction only orders the items, so a rough one will do
_ROUNDING = 1e-9  # so that a score at an end of its interval is covered, however it was summed


@dataclass(frozen=True)
class _Interval:
    """The ends of the interval, from the mean of some independent draws between 0 and 1."""

    draws: int | None  # None if every item was taken, so that the mean is exact
    delta: float
    is_binary: bool

    def lower(self, mean: float) -> float:
        if self.draws is None:
            return max(0.0, mean - _ROUNDING)
        if not self.is_binary:
            return 1 - kl_upper(1 - mean, math.log(2 / self.delta) / self.draws)
        ones = round(mean * self.draws)
        if ones <= 1:  # Clopper and Pearson's end is too high for one loss, if the means differ
            return ones * self.delta / 2 / self.draws
        return float(betaincinv(ones, self.draws - ones + 1, self.delta / 2))

    def upper(self, mean: float) -> float:
        return 1 - self.lower(1 - mean)

    def half_width(self) -> float:
        """The largest distance from a mean to an end. The two ends mirror each other."""
        if self.draws is None:
            return _ROUNDING
        if self.is_binary:
            means = np.arange(self.draws + 1) / self.draws
            return max(mean - self.lower(mean) for mean in means.tolist()) + _ROUNDING
        # The distance is concave in the mean, so this finds its one peak.
        options = {"bounds": (0, 1), "options": {"xatol": 1e-12}}
        return _ROUNDING - float(minimize_scalar(lambda q: self.lower(q) - q, **options).fun)


@dataclass(frozen=True, eq=False, repr=False)
class TinyTestSet:
    """Items to run a new model on, and what its losses there say of the whole benchmark."""

    indices: np.ndarray | pd.Index
    weights: np.ndarray
    half_width: float  #: No end of an `interval` is further than this from its `estimate`.
    _interval: _Interval
    _has_own_ids: bool
    _items: str  # "rows" or "columns"
    _sentence: str

    def estimate(self, losses: Any) -> Any:
        """Estimate a model's mean loss on all the items, from its losses on those in `indices`.

        Parameters
        ----------
        losses : Series, DataFrame, mapping, or array of shape (size,) or (size, models)
            An array is in the order of `indices`. The others are read by id, and may hold other
            items too. A table has its items the same way round as the known models' table.

        Returns
        -------
        float, array or Series
            A float for one model, and otherwise an estimate for each model.
        """
        losses = items_in_rows(losses, self._items)
        values = read_rows(losses, pd.Index(self.indices), self._has_own_ids)
        if self._interval.is_binary and not is_zero_or_one(values):
            raise ValueError(
                "losses has values between 0 and 1, but the known models' are all 0 or 1, and the "
                "interval relies on that: score the new model in the same way"
            )
        estimates = np.clip(self.weights @ values, 0, 1)
        if isinstance(losses, pd.DataFrame):
            return pd.Series(estimates, losses.columns)
        return float(estimates) if values.ndim == 1 else estimates

    def interval(self, losses: Any) -> tuple[Any, Any]:
        """(lower, upper), which hold a model's mean loss with probability 1 - delta.

        It takes the same `losses` as `estimate`, and each end has the form of an estimate.
        """
        estimates = self.estimate(losses)
        ends = self._interval.lower, self._interval.upper
        if isinstance(estimates, pd.Series):
            lower, upper = (estimates.map(end) for end in ends)
        elif isinstance(estimates, float):
            lower, upper = (end(estimates) for end in ends)
        else:
            lower, upper = (np.array([*map(end, estimates)]) for end in ends)
        return lower, upper

    def __repr__(self) -> str:
        return self._sentence

    def _repr_html_(self) -> str:
        return f"<blockquote>{html.escape(self._sentence)}</blockquote>"


def tiny_test_set(
    losses: ArrayLike | pd.DataFrame,
    size: int,
    delta: float = 0.1,
    seed: int = 0,
    *,
    items: str | None = None,
) -> TinyTestSet:
    """Choose a few weighted items that predict a new model's mean loss on all of them.

    The interval holds for any model that was not tuned or chosen on those items.

    Parameters
    ----------
    losses : array or DataFrame of shape (items, models)
        Each known model's loss on each item, in [0, 1]. A DataFrame's index holds the items' ids.
        There may be up to 1,000,000 items and 200,000,000 entries.
    size : int
        The most items to choose, up to 10,000. A size that allows every item takes them all.
    delta : float
        The probability that a new model's interval misses, up to 1/2.
    seed : int
        Decides the random draw of the items.
    items : "rows" or "columns", optional
        Which way the items run. A table with more columns than rows needs it.

    Returns
    -------
    TinyTestSet
        With `.indices` (positions, or a DataFrame's ids), their `.weights`, and `.half_width`.
        `.estimate(losses)` and `.interval(losses)` take a new model's losses on those items.

    Examples
    --------
    >>> rng = np.random.default_rng(0)
    >>> wrong = rng.logistic(size=(1000, 61)) > rng.normal(1, 0.5, size=61)
    >>> known, new = wrong[:, :60], wrong[:, 60]
    >>> tiny = tiny_test_set(known, size=100)
    >>> lower, upper = tiny.interval(new[tiny.indices])
    >>> bool(lower <= new.mean() <= upper), round(tiny.half_width, 4)
    (True, 0.0872)
    """
    size = whole_number("size", size)
    if probability("delta", delta) > 1 / 2:
        raise refuse("delta", delta, "at most 0.5")
    seed = whole_number("seed", seed, minimum=0)
    values, ids = read_table(losses, items)
    count = len(values)
    if MAX_SIZE < size < count:
        raise refuse("size", size, f"at most {MAX_SIZE:,}")

    # The spawn key keeps these draws apart from a user's own default_rng(seed).
    rng = np.random.default_rng(np.random.SeedSequence(seed, spawn_key=tuple(b"tiny")))
    picks = np.arange(count)
    if size < count:
        line = _similar_items_together(values.astype(np.float32), picks, size)
        # Point k is uniform on [k N / n, (k + 1) N / n). In whole numbers, that needs no rounding.
        picks = line[(np.arange(size) * count + rng.integers(count, size=size)) // size]
    chosen, times_picked = np.unique(picks, return_counts=True)
    weights = times_picked / len(picks)
    # The interval holds only for these items and weights.
    chosen.flags.writeable = False
    weights.flags.writeable = False

    is_sample = size < count
    interval = _Interval(size if is_sample else None, delta, is_sample and is_zero_or_one(values))
    half_width = interval.half_width()
    sentence = (
        f"With probability at least {percent(delta)}% over the draw of these {len(chosen):,} "
        f"items, a model's mean loss on all {count:,} is in its interval, and so within "
        f"{rounded(half_width)} of its estimate. This holds for any one model that was not tuned "
        "or chosen on these items."
    )
    indices = ids[chosen] if isinstance(losses, pd.DataFrame) else chosen
    has_own_ids = not ids.equals(pd.RangeIndex(count))
    return TinyTestSet(
        indices, weights, half_width, interval, has_own_ids, items or "rows", sentence
    )


def _similar_items_together(table: np.ndarray, rows: np.ndarray, picks: int) -> np.ndarray:
    """Sort the rows along their main direction, cut them in two, and do the same in each half.

    Each half has a share of the rows like its share of the `picks`. It ends at one pick a piece.
    """
    if picks == 1 or len(rows) <= 1:
        return rows
    # At the top, indexing would copy the whole table.
    positions = _along_main_direction(table if len(rows) == len(table) else table[rows])
    rows = rows[np.argsort(positions, kind="stable")]
    half = picks // 2
    first, second = np.split(rows, [round(len(rows) * half / picks)])
    pieces = (first, half), (second, picks - half)
    return np.concatenate([_similar_items_together(table, *piece) for piece in pieces])


def _along_main_direction(rows: np.ndarray) -> np.ndarray:
    """Each row's position along their first principal direction, by power iteration."""
    direction = np.random.default_rng(0).random(rows.shape[1], np.float32)
    for _ in range(_POWER_STEPS):
        positions = rows @ direction
        positions -= positions.mean()  # the same as centring the rows, with no copy of them
        direction = positions @ rows
        direction /= np.linalg.norm(direction) or 1
    return positions
