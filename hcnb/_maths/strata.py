"""Exact upper bounds on the number of errors in a pool, from labels drawn without replacement."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy.special import ndtri

from hcnb._maths.rows import blocks

_SLACK = 1e-6  # of delta: more than the rounding and the cut tails of any probability below
_TIE = 1e-12
_RESOLUTION = 100_000  # beyond this many points, the bound may be up to 1 in this many too high
_GRID = 32


class Stratum(NamedTuple):
    points: int
    labels: int  # drawn uniformly from the points
    errors: int  # among the labels


def most_errors(strata: list[Stratum], delta: float) -> int:
    """At least the number of errors in one or two strata, with probability 1 - delta.

    It is the largest total K for which some split of K gives an outcome at most as bad as the
    observed one with probability above delta. At the true split that probability is a p-value.

    >>> most_errors([Stratum(70000, 1000, 20)], 0.05)
    2020
    >>> most_errors([Stratum(7000, 300, 53), Stratum(63000, 700, 2)], 0.05)
    1863
    """
    first, second = strata if len(strata) == 2 else (strata[0], Stratum(0, 0, 0))
    frontier = _frontier(first, second, delta) if second.labels else np.array([first.errors])

    def plausible(in_first: np.ndarray, in_second: np.ndarray) -> np.ndarray:
        p_values = np.empty(len(in_first))
        for part in blocks(len(p_values), 8 * _window(max(first.labels, second.labels), delta)):
            counts, chances = _hypergeometric(second, in_second[part], delta)
            own, own_chances = _hypergeometric(first, in_first[part], delta)
            at_most = np.pad(own_chances.cumsum(axis=1), ((0, 0), (1, 0)))
            places = (frontier.take(counts, mode="clip") - own[:, :1] + 1).clip(0, own.shape[1])
            p_values[part] = (chances * np.take_along_axis(at_most, places, axis=1)).sum(axis=1)
        return p_values > delta * (1 - _SLACK)

    seen_right = sum(stratum.labels - stratum.errors for stratum in strata)
    largest = _largest_total(plausible, first.points, second.points)
    return min(largest, first.points + second.points - seen_right)


def _largest_total(
    plausible: Callable[[np.ndarray, np.ndarray], np.ndarray], first: int, second: int
) -> int:
    """Branch and bound over cells of the second count. More errors are never more plausible."""
    width = 1 + (first + second) // _RESOLUTION  # of a cell

    def end_of(cells: np.ndarray) -> np.ndarray:
        return np.minimum((cells + 1) * width - 1, second)

    def totals(cells: np.ndarray) -> np.ndarray:
        """The most that each cell allows: the first count for its start, plus its end."""
        beyond = np.full(len(cells), first + 1)
        most = _first_true(lambda k: ~plausible(np.minimum(k, first), cells * width), beyond) - 1
        return np.where(most < 0, -1, most + end_of(cells))

    best, low, high = 0, 0, second // width
    for _ in range(3):  # a good first guess lets the search prune nearly everything
        grid = np.unique(np.linspace(low, high, _GRID).astype(int))
        top = int((found := totals(grid)).argmax())
        best = max(best, found[top])
        low, high = grid[max(0, top - 1)], grid[min(top + 1, len(grid) - 1)]

    starts, ends = np.array([0]), np.array([second // width])
    while len(starts):
        needed = best + 1 - end_of(ends)
        hopeful = (needed <= first) & plausible(needed.clip(0, first), starts * width)
        best = totals(starts[hopeful & (starts == ends)]).max(initial=best)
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
    k = counts[:, :-1]
    ratios = (
        (wrong - k).clip(0) * (labels - k).clip(0) / ((k + 1) * (points - wrong - labels + k + 1))
    )
    with np.errstate(divide="ignore"):
        logs = np.pad(np.log(ratios).cumsum(axis=1), ((0, 0), (1, 0)))
    chances = np.exp(logs - logs.max(axis=1, keepdims=True))
    return counts, chances / chances.sum(axis=1, keepdims=True)
