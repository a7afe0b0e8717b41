"""Choose the next points to label, from a network's own predictions on them."""

from bisect import bisect_left

import numpy as np

from hcnb._maths.coreset import frank_wolfe
from hcnb._maths.matrix import LossMatrix

_MOST_STEPS_PER_POINT = 20


def by_coreset(pseudo_losses: LossMatrix | np.ndarray, count: int) -> np.ndarray:
    """The first `count` points that Frank-Wolfe picks; fewer if it fits or stalls before that."""
    steps = range(1, _MOST_STEPS_PER_POINT * count + 1)
    # A step adds at most one point and drops none, so the size is sorted by m.
    place = bisect_left(steps, count, key=lambda m: frank_wolfe(pseudo_losses, m).size)
    return np.flatnonzero(frank_wolfe(pseudo_losses, steps[min(place, len(steps) - 1)]).weights)


def by_margin(confidence: np.ndarray, count: int) -> np.ndarray:
    return np.argsort(confidence, kind="stable")[:count]


def filled(picked: np.ndarray, count: int) -> np.ndarray:
    """`picked`, then the first other candidates, which are in random order, up to `count`."""
    return np.concatenate([picked, np.setdiff1d(np.arange(count), picked)])[:count].astype(int)
