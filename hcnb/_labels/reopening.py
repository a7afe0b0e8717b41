"""Checks that a file of labels is about the pool that reopens it."""

from typing import Any

import numpy as np
import pandas as pd

from hcnb._checks import warn_caller
from hcnb._labels.items import Items
from hcnb._labels.learner import Fit, Learner
from hcnb._labels.ledger import Ledger
from hcnb._labels.rounds import Rounds

_LEAST_KAPPA = 0.15  # Cohen's: the share of the disagreements by chance that do not occur
_LEAST_DISAGREEMENTS = 50  # expected by chance; fewer tell nothing


def check_same_pool(ledger: Ledger, items: Items, fit: Fit, run: dict[str, Any] | None) -> bool:
    """Refuse what looks like another pool. Return False if `fit` is seen to have changed.

    Without ids, the only evidence is whether `fit` repeats a stored classifier: that of the pool's
    own `run`, or else the latest. Since `fit` may be random, only a gross difference is refused.
    """
    if ledger.items.size != items.size:
        raise ValueError(f"{ledger.file} is about a pool of {ledger.items.size:,} items")
    if items.have_ids and ledger.items.have_ids:
        if not items.are_same(ledger.items):
            raise ValueError(f"{ledger.file} is about other ids, or the same in another order")
        # The ids 0, 1, 2 and so on identify nothing, since a reordered pool may have them too.
        if not items.are_numbered:
            return True
    trained = [each for each in [run, *reversed(ledger.runs)] if each and each["classifier"]]
    if fit is None or not trained:
        return True

    rounds = Rounds(trained[0], ledger)
    trained_on = rounds.run.trained_on
    try:
        scores, classes = Learner(fit, items.size, ledger.classes).scores(rounds.labels(trained_on))
    except Exception as error:  # the file must still open, so that a label can be corrected
        warn_caller(f"Could not check that {ledger.file} is about this pool: {error!r}")
        return True
    fresh = np.delete(np.array(classes, object)[scores.argmax(axis=1)], trained_on)
    stored = np.delete(rounds.run.predictions(), trained_on)
    if _agree_only_by_chance(fresh, stored):
        raise ValueError(
            f"{ledger.file} seems to be about another pool, or this one in another order: a fresh "
            "fit on its labels agrees with its classifier little better than chance. If it is the "
            "same pool, open it once with fit=None and with texts as ids=, and pass those ids from "
            "then on"
        )
    return np.array_equal(fresh, stored)


def _agree_only_by_chance(first: np.ndarray, second: np.ndarray) -> bool:
    """Whether two classifiers' predictions look as if they were about different items."""
    pairs_alike = pd.Series(first).value_counts().mul(pd.Series(second).value_counts()).sum()
    by_chance = len(first) - pairs_alike / max(1, len(first))
    disagreements = np.count_nonzero(first != second)
    return by_chance >= _LEAST_DISAGREEMENTS and disagreements > (1 - _LEAST_KAPPA) * by_chance
