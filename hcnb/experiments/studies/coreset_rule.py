"""The paper's proposal for choosing labels, as the `active` and `budgets` studies run it.

mnist.ipynb shows the same rule, and a test holds the two equal.
"""

import numpy as np
from numpy.typing import ArrayLike

from hcnb.coreset import frank_wolfe


def pick_by_coreset(pseudo_losses: ArrayLike, count: int) -> np.ndarray:
    """The rows of a coreset, then those of a coreset of the rest, until there are `count`.

    There are fewer if no other row has a loss.
    """
    losses = np.array(pseudo_losses)
    is_picked = np.zeros(len(losses), bool)
    while is_picked.sum() < count and losses.any():
        missing = count - int(is_picked.sum())
        is_picked |= frank_wolfe(losses, missing).weights > 0
        losses[is_picked] = 0
    return np.flatnonzero(is_picked)
