"""Which items an audit draws sooner, and how it bets.

Every choice here gives valid bounds, because none reads a label. A good one needs fewer labels.
"""

from collections.abc import Mapping

import numpy as np

from hcnb.labels.order import Weights
from hcnb.labels.sequential import Bets

_LEVELS = 256
_USUAL_TARGET = 0.1  # stands in where an audit has none
_RARE_ERRORS = 0.15  # above this target, the extra weight of doubtful items fades
COMMON_ERRORS = 0.3  # from this target on, equal weights do better
_EXTRA_WEIGHT = 6.0  # of the most doubtful item
# The share of the items that count as doubtful is this many times the target, or at least this.
_DOUBTFUL_PER_ERROR = 1.5
_LEAST_DOUBTFUL_SHARE = 0.04

_MEAN_EXTRA_WEIGHT = 0.25  # of the items that are not flagged, where recall matters
_LEAST_FLAGGED_WEIGHT = 2.0

# The best stake is 1 - error / target, which tends to be small where errors are common.
_MANY_BETS = Bets((0.97, 0.8, 0.6, 0.4, 0.25, 0.12, 0.05), (0.2, 0.2, 0.2, 0.15, 0.1, 0.1, 0.05))
CAUTIOUS_BETS = Bets((0.9, 0.6, 0.3, 0.1), (0.1, 0.2, 0.3, 0.4))


def bets_for(target: float | None) -> Bets:
    return _MANY_BETS if (target or _USUAL_TARGET) < COMMON_ERRORS else CAUTIOUS_BETS


def by_doubt(confidence: np.ndarray, extra: float, doubtful_share: float) -> Weights:
    """Give each item the weight 1 + extra * exp(-rank / doubtful_share).

    The rank goes from 0 for the least confident item to 1 for the most confident.
    """
    values = 1 + extra * np.exp(-np.arange(_LEVELS) / _LEVELS / doubtful_share)
    if not len(confidence):
        return Weights(np.empty(0, np.uint8), values)
    cuts = np.sort(confidence)[np.arange(1, _LEVELS) * len(confidence) // _LEVELS]
    return Weights(np.searchsorted(cuts, confidence).astype(np.uint8), values)


def for_error(confidence: np.ndarray, target: float | None) -> Weights:
    """Doubtful items are drawn sooner. That pays only while errors are rare."""
    target = target or _USUAL_TARGET
    extra = np.interp(target, [_RARE_ERRORS, COMMON_ERRORS], [_EXTRA_WEIGHT, 0])
    doubtful_share = max(_LEAST_DOUBTFUL_SHARE, _DOUBTFUL_PER_ERROR * target)
    return by_doubt(confidence, float(extra), doubtful_share)


def for_requirements(
    confidence: np.ndarray,
    flagged: np.ndarray,
    groups: list[np.ndarray],
    is_known: np.ndarray,
    targets: Mapping[str, float],
) -> Weights:
    """Weigh the items that are not known. `groups` holds the positions in each group."""
    if len(groups) == 1 and targets.keys() <= {"error"}:
        return for_error(confidence[~is_known], targets.get("error"))
    weights = np.ones(len(confidence))
    for group in groups:
        fresh = group[~is_known[group]]
        own = _within_group(confidence[fresh], flagged[fresh], flagged[group].sum(), targets)
        # A small group needs about as many labels as a large one, so all get the same total.
        weights[fresh] = own / own.sum()
    return _rounded_to_levels(weights[~is_known])


def _within_group(
    confidence: np.ndarray, flagged: np.ndarray, flagged_count: int, targets: Mapping[str, float]
) -> np.ndarray:
    """`flagged_count` includes the group's known items, which the two arrays leave out."""
    levels, values = for_error(confidence, targets.get("error"))
    weights = values[levels]
    if targets.keys() <= {"error"} or flagged.all():
        return weights
    if targets.keys() & {"recall", "f1"}:  # most labels must go to finding what the model missed
        weights[~flagged] = _for_misses(confidence[~flagged], flagged_count)
        flagged_share = 0.1
    else:  # precision and the false-positive rate turn on the flagged items
        flagged_share = 0.5 if "error" in targets else 0.9
    flagged_total = weights[~flagged].sum() * flagged_share / (1 - flagged_share)
    weights[flagged] = max(_LEAST_FLAGGED_WEIGHT, flagged_total / max(1, flagged.sum()))
    return weights


def _for_misses(confidence: np.ndarray, flagged_count: int) -> np.ndarray:
    """A missed positive is likeliest among about as many doubtful items as are flagged."""
    _, tie, tie_sizes = np.unique(confidence, return_inverse=True, return_counts=True)
    ranks = tie_sizes.cumsum() - tie_sizes / 2
    doubt = np.exp(-(ranks - ranks[0]) / max(1, flagged_count))[tie]
    return 1 + doubt * _MEAN_EXTRA_WEIGHT * len(doubt) / doubt.sum()


def _rounded_to_levels(weights: np.ndarray) -> Weights:
    """The levels are evenly spaced in the logarithm."""
    if not len(weights) or weights.min() == weights.max():
        return Weights(np.zeros(len(weights), np.uint8), np.ones(1))
    logs = np.log(weights / weights.min())
    step = logs.max() / (_LEVELS - 1)
    return Weights(np.rint(logs / step).astype(np.uint8), np.exp(step * np.arange(_LEVELS)))
