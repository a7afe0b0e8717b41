"""A tiny test set: a few weighted items that predict a model's mean loss on a whole benchmark.

The N rows are items, and the J columns are different models. The weights w >= 0 sum to 1, and
Frank-Wolfe lowers

    (1/J) sum_j (sum_n (w_n - 1/N) l_nj)^2  +  ridge * sum_n (w_n - 1/N)^2.

The first term alone would overfit the J models. The interval is a split conformal one, from the
errors on models that the fit never saw.
"""

import html
import math
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from hcnb._bounds.certificate import percent, rounded
from hcnb._bounds.coreset import first_maximum
from hcnb._bounds.tables import read_rows, read_table
from hcnb._checks import probability, refuse, warn_caller, whole_number
from hcnb._progress import progress

MAX_SIZE = 10_000
_RIDGE = 1.0
_HELD_OUT_SHARE = Fraction(1, 3)
_STEPS_PER_ITEM = 10  # a step may return to an item that has weight already
_ROUNDING = 1e-9  # so that an error equal to the half-width is covered, however it was summed


@dataclass(frozen=True, eq=False, repr=False)
class TinyTestSet:
    """Items to run a new model on. Its interval is `estimate(...)` plus or minus `half_width`."""

    indices: np.ndarray | pd.Index
    weights: np.ndarray
    half_width: float
    _has_own_ids: bool
    _lowest_score: float
    _highest_score: float
    _sentence: str

    def estimate(self, losses: Any) -> Any:
        """Estimate a model's mean loss on all the items, from its losses on those in `indices`.

        Parameters
        ----------
        losses : Series, DataFrame, mapping, or array of shape (size,) or (size, models)
            An array is in the order of `indices`. The others are read by id, and may hold other
            items too.

        Returns
        -------
        float, array or Series
            A float for one model, and otherwise an estimate for each column. It warns of one that
            is outside the scores of the models that the set was made from.
        """
        values = read_rows(losses, pd.Index(self.indices), self._has_own_ids)
        estimates = np.clip(self.weights @ values, 0, 1)
        is_below = estimates < self._lowest_score - _ROUNDING
        is_above = estimates > self._highest_score + _ROUNDING
        outside = np.extract(is_below | is_above, estimates)
        if len(outside):
            others = f" (like {len(outside) - 1:,} more)" if len(outside) > 1 else ""
            warn_caller(
                f"The estimate {outside[0]:.4f}{others} is outside the given models' scores, "
                f"{self._lowest_score:.4f} to {self._highest_score:.4f}. Such a model may be "
                "unlike them, and then its interval may be too narrow."
            )
        if isinstance(losses, pd.DataFrame):
            return pd.Series(estimates, losses.columns)
        return float(estimates) if values.ndim == 1 else estimates

    def __repr__(self) -> str:
        return self._sentence

    def _repr_html_(self) -> str:
        return f"<blockquote>{html.escape(self._sentence)}</blockquote>"


def tiny_test_set(
    losses: ArrayLike | pd.DataFrame, size: int, delta: float = 0.1, seed: int = 0
) -> TinyTestSet:
    """Choose a few weighted items that predict a new model's mean loss on all of them.

    The interval needs the new model to be exchangeable with those given, as it is if all are drawn
    independently from one family. A model that is better than all of them is not.

    Parameters
    ----------
    losses : array or DataFrame of shape (items, models)
        Each known model's loss on each item, in [0, 1]. A DataFrame's index holds the items' ids.
        There may be up to 1,000,000 items and 200,000,000 entries.
    size : int
        The most items to choose, up to 10,000. A size that allows every item takes them all.
    delta : float
        The probability that a new model's interval misses. It needs at least 1 / delta models.
    seed : int
        Decides which models are kept out of the fit to measure the interval, and breaks ties
        between items. Trying several and keeping the narrowest interval voids the guarantee.

    Returns
    -------
    TinyTestSet
        With `.indices` (positions, or a DataFrame's ids), their `.weights`, the interval's
        `.half_width`, and `.estimate(losses)` for a new model's losses on those items.

    Examples
    --------
    >>> rng = np.random.default_rng(0)
    >>> wrong = rng.logistic(size=(1000, 61)) > rng.normal(1, 0.5, size=61)
    >>> known, new = wrong[:, :60], wrong[:, 60]
    >>> tiny = tiny_test_set(known, size=100)
    >>> bool(abs(tiny.estimate(new[tiny.indices]) - new.mean()) <= tiny.half_width < 0.1)
    True
    """
    size = whole_number("size", size)
    delta = probability("delta", delta)
    seed = whole_number("seed", seed, minimum=0)
    values, ids = read_table(losses)
    items, models = values.shape
    if MAX_SIZE < size < items:
        raise refuse("size", size, f"at most {MAX_SIZE:,}")
    count, rank = _held_out_and_rank(models, delta)

    # The spawn key keeps these draws apart from a user's own default_rng(seed).
    rng = np.random.default_rng(np.random.SeedSequence(seed, spawn_key=tuple(b"tiny")))
    held_out = rng.choice(models, count, replace=False)
    if size < items:
        all_weights = _fit(values, held_out, size, tie_order=rng.permutation(items))
    else:
        all_weights = np.full(items, 1 / items)
    chosen = np.flatnonzero(all_weights)
    weights = all_weights[chosen]
    # The half-width holds only for these items and weights.
    chosen.flags.writeable = False
    weights.flags.writeable = False

    scores = values.mean(axis=0, dtype=float)
    estimates = np.einsum("n,nj->j", all_weights, values)  # `@` would copy them all to float64
    errors = abs(estimates - scores)[held_out]
    half_width = float(np.sort(errors)[rank - 1]) + _ROUNDING
    sentence = (
        f"With probability at least {percent(delta)}%, a new model's mean loss on all {items:,} "
        f"items is within {rounded(half_width)} of its estimate from these {len(chosen):,}. This "
        f"needs a model like the {models:,} given (exchangeable with them): one that is better "
        "than all of them, or was tuned on these items, is not covered. The probability is over "
        f"all the models, and the choice of the {count:,} that were kept out of the fit."
    )
    return TinyTestSet(
        indices=ids[chosen] if isinstance(losses, pd.DataFrame) else chosen,
        weights=weights,
        half_width=half_width,
        _has_own_ids=not ids.equals(pd.RangeIndex(items)),
        _lowest_score=float(scores.min()),
        _highest_score=float(scores.max()),
        _sentence=sentence,
    )


def _held_out_and_rank(models: int, delta: float) -> tuple[int, int]:
    """How many models to keep out of the fit, and the rank of the error that is the half-width.

    A new model's error is equally likely to fall in each of the count + 1 gaps that theirs leave.
    A share delta of those gaps may lie above the half-width.
    """
    exact_delta = Fraction(repr(delta))  # with floats, a ceiling could land one rank too low
    gaps_above = max(1, math.floor((models * _HELD_OUT_SHARE + 1) * exact_delta))
    count = math.ceil(gaps_above / exact_delta) - 1  # the fewest models that allow those gaps
    if count >= models:
        raise ValueError(
            f"delta={delta} needs at least {count + 1:,} models, and losses has {models:,} (its "
            "columns): add models, or raise delta"
        )
    return count, count + 1 - gaps_above


def _fit(values: np.ndarray, held_out: np.ndarray, size: int, tie_order: np.ndarray) -> np.ndarray:
    """Run Frank-Wolfe on the models that are not held out, and return a weight for every item.

    Of tied items, the first in `tie_order` wins. A benchmark is often sorted by topic, so its own
    order would favour the first topics.
    """
    # Products of 0s and 1s are exact in float32, so rounding does not choose between such items.
    table = values.astype(np.float32)
    table[:, held_out] = 0  # a column of zeros adds nothing to the objective
    items, models = table.shape
    penalty = _RIDGE * (models - len(held_out))  # all terms are J times the objective's
    target = table.mean(axis=0, dtype=float)
    products_with_target = np.einsum("nj,j->n", table, target)
    squared_norms = np.einsum("nj,nj->n", table, table, dtype=float)

    weights = np.zeros(items)
    fitted = np.zeros(models)  # the estimates of the models' scores
    products_with_fitted = np.zeros(items)
    gains = 2 * products_with_target - squared_norms  # highest for the item nearest to the target
    for step in progress("Choosing items", range(_STEPS_PER_ITEM * size), total=size):
        best = tie_order[first_maximum(gains[tie_order])]
        share = 1.0
        if step > 0:  # the exact line search, from the weights towards that item alone
            slope = gains[best] - gains @ weights
            distance = 1 - 2 * weights[best] + weights @ weights
            share = slope / (np.sum((table[best] - fitted) ** 2) + penalty * distance)
        if share <= 0:  # only rounding error is left
            break
        weights *= 1 - share
        weights[best] += share
        if np.count_nonzero(weights) == size:
            break
        fitted += share * (table[best] - fitted)
        products_with_fitted += share * (table @ table[best] - products_with_fitted)
        gains = products_with_target - products_with_fitted - penalty * (weights - 1 / items)
    return weights
