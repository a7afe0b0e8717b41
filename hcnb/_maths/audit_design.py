"""Choose the points of an audit, from label-free information only."""

import hashlib
import secrets
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from hcnb._checks import (
    MOST_POINTS,
    as_array,
    check_same_order,
    probability,
    refuse,
    warn_if_shuffled,
    whole_number,
)
from hcnb._maths.audit import AuditPlan, frozen

_MOST_LABELS = 100_000
# By expected error: the share of the points in the doubtful stratum, and its share of the labels.
_DESIGNS = np.array([(0.03, 0.10, 0.30), (0.15, 0.40, 0.60), (0.50, 0.70, 0.75)])


def plan_audit(
    confidence: ArrayLike,
    budget: int,
    labelled: ArrayLike | None = None,
    seed: int | None = None,
    *,
    design: tuple[float, float] | str | None = None,
) -> AuditPlan:
    """Choose `budget` of N points to label, for an exact bound on a frozen classifier's error.

    `confidence` is higher where the classifier is more likely right. The bound holds for any such
    ranking, and a good one tightens it. `labelled` (indices or a mask) are left out, to be counted
    exactly. The seed is fresh unless given; a classifier changed after an audit needs a new one.

    `design` is "uniform", or two shares: of the points, the least confident, that form a stratum,
    and of the labels that it gets. The default is (0.1, 0.3). If the confidences lie in [0, 1] they
    are read as probabilities, and it widens to (0.7, 0.75) as their mean falls to a half.

    >>> plan = plan_audit(np.arange(1000), budget=100, seed=0)
    >>> plan
    <audit plan for 1,000 points: label 30 of 100 and 70 of 900; seed 0>
    >>> plan.bound(errors=np.zeros(100, bool))
    0.036
    """
    budget = whole_number("budget", budget, most=_MOST_LABELS)
    seed = secrets.randbits(53) if seed is None else whole_number("seed", seed, least=0)
    scores = _checked_confidence(confidence)
    check_same_order(confidence=confidence, labelled=labelled)
    warn_if_shuffled("confidence", confidence)
    pool = np.flatnonzero(~_labelled_mask(labelled, len(scores)))
    if budget > len(pool):
        raise refuse("budget", budget, f"at most {len(pool)}, the number of unlabelled points")
    shares = _shares(design, scores[pool])
    # The spawn key keeps these draws apart from a user's own default_rng(seed).
    rng = np.random.default_rng(np.random.SeedSequence(seed, spawn_key=tuple(b"audit")))
    strata = [(pool, budget)]
    if shares and 1 < budget < len(pool) and scores[pool].min() < scores[pool].max():
        strata = _two_strata(pool, scores[pool], budget, shares)
    indices = np.concatenate([rng.choice(points, size, replace=False) for points, size in strata])
    stratum_of = np.repeat(np.arange(len(strata)), [size for _, size in strata])
    order, sizes = np.argsort(indices), tuple(len(points) for points, _ in strata)
    digest = hashlib.sha256(scores.data).hexdigest()
    return AuditPlan(
        frozen(indices[order]), seed, len(scores), sizes, frozen(stratum_of[order]), digest
    )


def _shares(design: Any, scores: np.ndarray) -> list[float]:
    """The doubtful stratum's shares of the points and of the labels; none for a uniform sample."""
    if design is None:
        are_probabilities = scores.min() >= 0 and scores.max() <= 1
        expected_error = 1 - scores.mean() if are_probabilities else 0.0
        return [np.interp(expected_error, _DESIGNS[:, 0], column) for column in _DESIGNS.T[1:]]
    if isinstance(design, str) and design == "uniform":
        return []
    if isinstance(design, tuple | list) and len(design) == 2:
        return [probability("design", share) for share in design]
    raise refuse("design", design, "None, 'uniform' or (share of the points, share of the labels)")


def _two_strata(
    pool: np.ndarray, scores: np.ndarray, budget: int, shares: list[float]
) -> list[tuple[np.ndarray, int]]:
    size = int(np.clip(round(shares[0] * len(pool)), 1, len(pool) - 1))
    least, most = max(1, budget - (len(pool) - size)), min(size, budget - 1)
    labels = int(np.clip(round(shares[1] * budget), least, most))
    # Ties at the cut go by index, so that the split is the same on every machine.
    cut = np.partition(scores, size - 1)[size - 1]
    doubtful = scores < cut
    doubtful[np.flatnonzero(scores == cut)[: size - doubtful.sum()]] = True
    return [(pool[doubtful], labels), (pool[~doubtful], budget - labels)]


def _checked_confidence(confidence: Any) -> np.ndarray:
    allowed = f"confidence must be one number for each point, for 1 to {MOST_POINTS:,} points"
    shape = getattr(confidence, "shape", None)
    if shape is None:
        shape = (len(confidence),) if hasattr(confidence, "__len__") else ()
    if not (shape and 1 <= shape[0] <= MOST_POINTS and tuple(shape[1:]) in ((), (1,))):
        raise ValueError(f"confidence has shape {tuple(shape)}: {allowed}")
    values = as_array("confidence", confidence)
    try:
        scores = np.ascontiguousarray(values, float).reshape(shape[0])
    except (TypeError, ValueError):
        raise ValueError(f"confidence holds something else than numbers: {allowed}") from None
    if np.isnan(scores).any():
        raise ValueError(f"confidence is NaN at point {np.isnan(scores).argmax()}: {allowed}")
    return scores


def _labelled_mask(labelled: ArrayLike | None, points: int) -> np.ndarray:
    given, mask = as_array("labelled", [] if labelled is None else labelled), np.zeros(points, bool)
    allowed = f"labelled must be distinct indices from 0 to {points - 1}, or {points} booleans"
    if given.dtype == bool and given.shape == (points,):
        warn_if_shuffled("labelled", labelled)
        return given
    if given.ndim != 1 or (given.size and given.dtype.kind not in "iu"):
        raise ValueError(f"labelled has shape {given.shape} and type {given.dtype}: {allowed}")
    if (outside := (given < 0) | (given >= points)).any():
        raise ValueError(f"labelled contains {given[outside][0]}: {allowed}")
    mask[given.astype(np.intp)] = True
    if mask.sum() < len(given):
        raise ValueError(f"labelled repeats an index: {allowed}")
    return mask
