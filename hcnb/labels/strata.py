"""Exact upper bounds on the number of errors in a pool, from labels drawn without replacement.

A split says how many of the points are wrong in the first stratum, and how many in the second.
An outcome says how many errors the labels find in each. A split is plausible if it gives an outcome
no worse than the observed one with a probability above delta.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from scipy.special import ndtri

from hcnb.matrix import blocks

_SLACK = 1e-6  # of delta: more than the rounding and the cut tails of any probability below
_TIE = 1e-12  # scores that are this close, relatively, count as equal
_RESOLUTION = 100_000  # beyond this many points, the bound may be up to 1 in this many too high
_GRID = 12  # the cells in each step of the first guess
_NEGLIGIBLE = -700  # the logarithm of a probability; exp is far slower where it underflows
# For some splits, given their wrong points in the first stratum: whether each is plausible.
Plausible = Callable[[np.ndarray], np.ndarray]


class Stratum(NamedTuple):
    points: int
    labels: int  # drawn uniformly from the points
    errors: int  # among the labels


def max_errors(strata: Sequence[Stratum], delta: float) -> int:
    """Bound the number of wrong points in one or two strata, with probability 1 - delta.

    The bound is the largest total of any plausible split. It holds because the true split is
    plausible with probability 1 - delta.

    >>> max_errors([Stratum(70000, 1000, 20)], 0.05)
    2020
    >>> max_errors([Stratum(7000, 300, 53), Stratum(63000, 700, 2)], 0.05)
    1863
    """
    first = strata[0]
    second = strata[1] if len(strata) == 2 else Stratum(0, 0, 0)
    frontier = _frontier(first, second, delta) if second.labels else np.array([first.errors])

    def test(in_second: np.ndarray) -> Plausible:
        """Fix the wrong points in the second stratum, whose part of the work is then done once."""
        counts, chances = _hypergeometric(second, in_second, delta)
        tolerated = frontier.take(counts, mode="clip")

        def plausible(in_first: np.ndarray) -> np.ndarray:
            own, own_chances = _hypergeometric(first, in_first, delta)
            places = tolerated - own[:, :1]
            rows = np.arange(len(own))[:, None]
            at_most = own_chances.cumsum(axis=1)[rows, places.clip(0, own.shape[1] - 1)]
            no_worse = (chances * at_most).sum(axis=1, where=places >= 0)
            return no_worse > delta * (1 - _SLACK)

        return plausible

    seen_right = sum(stratum.labels - stratum.errors for stratum in strata)
    row_size = 8 * _window(max(first.labels, second.labels), delta)  # floats, to test one split
    largest = _largest_total(test, first.points, second.points, row_size)
    return min(largest, first.points + second.points - seen_right)


def _largest_total(
    test: Callable[[np.ndarray], Plausible], first: int, second: int, row_size: int
) -> int:
    """The largest total of a plausible split, between strata of `first` and `second` points.

    The second stratum's possible counts are grouped into cells, which we search by branch and
    bound. More wrong points are never more plausible. So it is safe to test a cell at its start,
    and to count it at its end.
    """
    width = 1 + (first + second) // _RESOLUTION  # of a cell

    def end_of(cells: np.ndarray) -> np.ndarray:
        return np.minimum((cells + 1) * width - 1, second)

    def most_in_first(cells: np.ndarray, lowest: int, highest: int) -> np.ndarray:
        """At each cell's start, the most wrong points that are plausible in the first stratum.

        It is -1 where no number is. The caller knows that it is from `lowest` to `highest`.
        """
        plausible = test(cells * width)

        def is_last(steps: np.ndarray) -> np.ndarray:
            return ~plausible(np.minimum(lowest + 1 + steps, first))

        return lowest + _first_true(is_last, np.full(len(cells), highest - lowest))

    def total(cells: np.ndarray, most: np.ndarray) -> np.ndarray:
        return np.where(most < 0, -1, most + end_of(cells))

    # A good first guess lets the search prune nearly everything. We zoom in on a grid's best cell.
    best = 0
    low = 0
    high = second // width
    bracket = (-1, first)
    while True:
        grid = np.unique(np.linspace(low, high, _GRID).astype(int))
        most = most_in_first(grid, *bracket)
        totals = total(grid, most)
        best = max(best, totals.max())
        if high - low < _GRID:
            break
        top = int(totals.argmax())
        before = max(0, top - 1)
        after = min(top + 1, len(grid) - 1)
        low = grid[before]
        high = grid[after]
        bracket = (most[after], most[before])

    # Drop each range of cells that cannot beat the best total, and halve the others.
    starts = np.array([0])
    ends = np.array([second // width])
    while len(starts):
        needed = best + 1 - end_of(ends)
        hopeful = needed <= first
        for part in blocks(len(starts), row_size):
            hopeful[part] &= test(starts[part] * width)(needed[part].clip(0, first))
        cells = starts[hopeful & (starts == ends)]
        for part in blocks(len(cells), row_size):
            best = total(cells[part], most_in_first(cells[part], -1, first)).max(initial=best)
        is_halved = hopeful & (starts < ends)
        middles = (starts + ends)[is_halved] // 2
        starts = np.append(starts[is_halved], middles + 1)
        ends = np.append(middles, ends[is_halved])
    return int(best)


def _frontier(first: Stratum, second: Stratum, delta: float) -> np.ndarray:
    """Which outcomes are no worse than the observed one.

    For each count of errors found in the second stratum, it gives the most that the first may have.
    Outcomes are ranked by a score, which is a normal approximation to the bound, made monotone.
    Any monotone ranking gives a valid bound.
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
    """For each entry, bisect for the least number below `high` that `holds`, or else `high`."""
    low = np.zeros_like(high)
    while (low < high).any():
        middle = (low + high) // 2
        found = holds(middle)
        low = np.where((low < high) & ~found, middle + 1, low)
        high = np.where(found, middle, high)
    return high


def _window(labels: int, delta: float) -> int:
    """How many counts about the mean hold all but a negligible chance (Hoeffding's inequality)."""
    reach = math.sqrt(labels * (math.log(16 / _SLACK) - math.log(delta)) / 2)
    return min(labels + 1, 2 * math.ceil(reach) + 3)


def _hypergeometric(
    stratum: Stratum, wrong: np.ndarray, delta: float
) -> tuple[np.ndarray, np.ndarray]:
    """For each number of `wrong` points, the counts that the labels may find, and their chances.

    SciPy's distribution gives the same, but takes too long for the million values in a bound.
    """
    points, labels, _ = stratum
    wrong = wrong[:, None]
    size = _window(labels, delta)
    lowest = (labels * wrong // max(1, points) - size // 2).clip(0, labels + 1 - size)
    counts = np.maximum(lowest, labels + wrong - points) + np.arange(size)
    # Each ratio is the chance of the count k + 1 over the chance of the count k.
    k = counts[:, :-1].astype(float)
    ratios = np.maximum(wrong - k, 0) * np.maximum(labels - k, 0)
    ratios /= (k + 1) * (k + (points - wrong - labels + 1))
    logs = np.zeros(counts.shape)
    with np.errstate(divide="ignore"):
        np.log(ratios).cumsum(axis=1, out=logs[:, 1:])
    chances = np.exp(np.maximum(logs - logs.max(axis=1, keepdims=True), _NEGLIGIBLE))
    return counts, chances / chances.sum(axis=1, keepdims=True)
