"""Exact upper bounds on the number of errors in a pool, from labels drawn without replacement."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from scipy.special import ndtri

from hcnb._bounds.matrix import blocks

_SLACK = 1e-6  # of delta: more than the rounding and the cut tails of any probability below
_TIE = 1e-12
_RESOLUTION = 100_000  # beyond this many points, the bound may be up to 1 in this many too high
_GRID = 12
Plausible = Callable[[np.ndarray], np.ndarray]


class Stratum(NamedTuple):
    points: int
    labels: int  # drawn uniformly from the points
    errors: int  # among the labels


def max_errors(strata: Sequence[Stratum], delta: float) -> int:
    """At least the number of errors in one or two strata, with probability 1 - delta.

    It is the largest total K for which some split of K gives an outcome at most as bad as the
    observed one with probability above delta. At the true split that probability is a p-value.

    >>> max_errors([Stratum(70000, 1000, 20)], 0.05)
    2020
    >>> max_errors([Stratum(7000, 300, 53), Stratum(63000, 700, 2)], 0.05)
    1863
    """
    first, second = strata if len(strata) == 2 else (strata[0], Stratum(0, 0, 0))
    frontier = _frontier(first, second, delta) if second.labels else np.array([first.errors])

    def test(in_second: np.ndarray) -> Plausible:
        counts, chances = _hypergeometric(second, in_second, delta)
        tolerated = frontier.take(counts, mode="clip")

        def plausible(in_first: np.ndarray) -> np.ndarray:
            own, own_chances = _hypergeometric(first, in_first, delta)
            places = tolerated - own[:, :1]
            rows = np.arange(len(own))[:, None]
            at_most = own_chances.cumsum(axis=1)[rows, places.clip(0, own.shape[1] - 1)]
            return (chances * at_most).sum(axis=1, where=places >= 0) > delta * (1 - _SLACK)

        return plausible

    seen_right = sum(stratum.labels - stratum.errors for stratum in strata)
    row_size = 8 * _window(max(first.labels, second.labels), delta)
    largest = _largest_total(test, first.points, second.points, row_size)
    return min(largest, first.points + second.points - seen_right)


def _largest_total(
    test: Callable[[np.ndarray], Plausible], first: int, second: int, row_size: int
) -> int:
    """Branch and bound over cells of the second count. More errors are never more plausible."""
    width = 1 + (first + second) // _RESOLUTION  # of a cell

    def end_of(cells: np.ndarray) -> np.ndarray:
        return np.minimum((cells + 1) * width - 1, second)

    def most_in_first(cells: np.ndarray, lowest: int, highest: int) -> np.ndarray:
        """The largest plausible first count at each cell's start, or -1. It is in that range."""
        plausible, span = test(cells * width), np.full(len(cells), highest - lowest)
        return lowest + _first_true(lambda k: ~plausible(np.minimum(lowest + 1 + k, first)), span)

    def total(cells: np.ndarray, most: np.ndarray) -> np.ndarray:
        return np.where(most < 0, -1, most + end_of(cells))

    best, low, high, bracket = 0, 0, second // width, (-1, first)
    while True:  # a good first guess lets the search prune nearly everything
        grid = np.unique(np.linspace(low, high, _GRID).astype(int))
        totals = total(grid, most := most_in_first(grid, *bracket))
        best, top = max(best, totals.max()), int(totals.argmax())
        if high - low < _GRID:
            break
        before, after = max(0, top - 1), min(top + 1, len(grid) - 1)
        low, high, bracket = grid[before], grid[after], (most[after], most[before])

    starts, ends = np.array([0]), np.array([second // width])
    while len(starts):
        needed = best + 1 - end_of(ends)
        hopeful = needed <= first
        for part in blocks(len(starts), row_size):
            hopeful[part] &= test(starts[part] * width)(needed[part].clip(0, first))
        cells = starts[hopeful & (starts == ends)]
        for part in blocks(len(cells), row_size):
            best = total(cells[part], most_in_first(cells[part], -1, first)).max(initial=best)
        starts, ends = (side[hopeful & (starts < ends)] for side in (starts, ends))
        middles = (starts + ends) // 2
        starts, ends = np.append(starts, middles + 1), np.append(middles, ends)
    return int(best)


def _frontier(first: Stratum, second: Stratum, delta: float) -> np.ndarray:
    """For each count in the second stratum, the most in the first that is no worse than observed.

    Outcomes are ordered by an approximate bound, made monotone. Any such order keeps coverage.
    """
    z = max(0.0, -ndtri(delta))
    weights = first.points / first.labels, second.points / second.labels
    rows = np.arange(second.labels + 1)

    def score(counts: np.ndarray) -> np.ndarray:
        variance = weights[0] ** 2 * counts * (1 - counts / first.labels)
        variance += weights[1] ** 2 * rows * (1 - rows / second.labels) + max(weights) ** 2 / 4
        return weights[0] * counts + weights[1] * rows + z * np.sqrt(variance.clip(min=0))

    # The score is concave in the first count, so each row rises to one peak.
    peaks = _first_true(lambda k: score(k + 1) <= score(k), np.full(len(rows), first.labels))
    observed = score(np.minimum(peaks, first.errors))[: second.errors + 1].max() * (1 + _TIE)
    first_worse = _first_true(lambda k: score(k) > observed, peaks + 1)
    return np.minimum.accumulate(np.where(first_worse > peaks, first.labels, first_worse - 1))


def _first_true(holds: Callable[[np.ndarray], np.ndarray], high: np.ndarray) -> np.ndarray:
    """Bisect every entry at once over [0, high); `high` where the condition never holds."""
    low = np.zeros_like(high)
    while (open_ := low < high).any():
        middle = (low + high) // 2
        found = holds(middle)
        low, high = np.where(open_ & ~found, middle + 1, low), np.where(found, middle, high)
    return high


def _window(labels: int, delta: float) -> int:
    """How many counts about the mean hold all but a negligible chance (Hoeffding's inequality)."""
    reach = math.sqrt(labels * (math.log(16 / _SLACK) - math.log(delta)) / 2)
    return min(labels + 1, 2 * math.ceil(reach) + 3)


def _hypergeometric(
    stratum: Stratum, wrong: np.ndarray, delta: float
) -> tuple[np.ndarray, np.ndarray]:
    """For each number of `wrong` points, a row of counts and a row of their probabilities.

    SciPy's distribution gives the same, but takes too long for the million values in a bound.
    """
    (points, labels, _), wrong = stratum, wrong[:, None]
    size = _window(labels, delta)
    lowest = (labels * wrong // max(1, points) - size // 2).clip(0, labels + 1 - size)
    counts = np.maximum(lowest, labels + wrong - points) + np.arange(size)
    k, logs = counts[:, :-1].astype(float), np.zeros(counts.shape)
    ratios = np.maximum(wrong - k, 0) * np.maximum(labels - k, 0)
    ratios /= (k + 1) * (k + (points - wrong - labels + 1))
    with np.errstate(divide="ignore"):
        np.log(ratios).cumsum(axis=1, out=logs[:, 1:])
    # exp is far slower where it underflows, and what it gives there is negligible either way.
    chances = np.exp(np.maximum(logs - logs.max(axis=1, keepdims=True), -700))
    return counts, chances / chances.sum(axis=1, keepdims=True)
