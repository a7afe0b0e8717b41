"""The fixed audit: a bound on a frozen classifier's error over a pool, from a few fresh labels."""

import hashlib
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from hcnb.bounds import risk_bounds
from hcnb.labels.strata import Stratum, max_errors
from hcnb.matrix import LossMatrix
from hcnb.plumbing.checks import (
    MAX_POINTS,
    as_array,
    is_column,
    probability,
    refuse,
    seed_or_fresh,
    whole_number,
)
from hcnb.plumbing.files import Location, dump_document
from hcnb.plumbing.matching import match_rows

FORMAT = "hcnb-audit-plan"
VERSION = 1
MAX_LABELS = 100_000
_ROUNDING = 0.01  # by which a probability may leave [0, 1] in half precision
# The default design for each of three expected errors. Between them, it is interpolated.
_EXPECTED_ERRORS = (0.03, 0.15, 0.50)
_SHARES_OF_POINTS = (0.10, 0.40, 0.70)  # in the doubtful stratum
_SHARES_OF_LABELS = (0.30, 0.60, 0.75)


@dataclass(frozen=True, eq=False, repr=False)
class AuditPlan:
    """`indices` are the points to label, in increasing order."""

    indices: np.ndarray
    seed: int
    _points: int
    _stratum_sizes: tuple[int, ...]  # of the points that were not yet labelled
    _stratum_of: np.ndarray = field(repr=False)  # for each of `indices`
    _confidence_digest: str

    def bound(
        self,
        errors: ArrayLike,
        known_errors: int | None = None,
        delta: float = 0.05,
        pseudo_losses: LossMatrix | ArrayLike | None = None,
    ) -> float:
        """Bound the error on all N points, with probability 1 - delta over the plan's seed.

        Parameters
        ----------
        errors : booleans
            For each of `indices`, in that order, whether the classifier is wrong there. A pandas
            Series whose index is `indices` may be in any order.
        known_errors : int, optional
            Its errors on the points that were `labelled` beforehand. It is needed if there are any.
        delta : float
            The probability that the bound fails.
        pseudo_losses : LossMatrix or array of shape (N, J), optional
            A posterior's losses against the classifier's own predictions. The bound is then on that
            posterior's expected risk.
        """
        delta = probability("delta", delta)
        wrong = self._checked_errors(errors)
        known = self._checked_known(known_errors)
        pseudo_risk = 0.0
        if pseudo_losses is not None:
            delta /= 2
            if np.shape(pseudo_losses)[:1] != (self._points,):
                raise ValueError(
                    f"pseudo_losses has shape {np.shape(pseudo_losses)}: "
                    f"it must have one row for each of the {self._points} points"
                )
            pseudo_risk = risk_bounds(pseudo_losses, 1, delta=delta, loss_range=(0, 1)).direct
        unknown = max_errors(self._strata(wrong), delta)
        return min(1.0, pseudo_risk + (known + unknown) / self._points)

    def _strata(self, wrong: np.ndarray) -> list[Stratum]:
        strata = []
        for number, size in enumerate(self._stratum_sizes):
            own = wrong[self._stratum_of == number]
            strata.append(Stratum(size, len(own), int(own.sum())))
        return strata

    def _checked_known(self, known_errors: Any) -> int:
        labelled = self._points - sum(self._stratum_sizes)
        if known_errors is None:
            if labelled:
                raise ValueError(
                    f"the plan left out {labelled:,} labelled points, so the bound needs the "
                    "number of errors among them: pass known_errors, even if it is 0"
                )
            return 0
        if getattr(known_errors, "ndim", None) == 0:  # a sum of a tensor or an array
            known_errors = known_errors.item()
        known = whole_number("known_errors", known_errors, minimum=0)
        if known > labelled:
            raise refuse("known_errors", known, f"at most {labelled}, the number `labelled`")
        return known

    def _checked_errors(self, errors: ArrayLike) -> np.ndarray:
        """Return them as booleans, in the order of `indices`."""
        (errors,) = match_rows({"errors": errors}, pd.Index(self.indices), strict=True)
        wrong = as_array("errors", errors)
        count = len(self.indices)
        allowed = f"errors must be {count} booleans, one for each of the plan's indices"
        if not is_column(wrong.shape) or len(wrong) != count:
            raise ValueError(f"errors has shape {wrong.shape}: {allowed}")
        invalid = wrong[(wrong != 0) & (wrong != 1)]
        if len(invalid):
            raise ValueError(f"errors contains {invalid.tolist()[0]!r}: {allowed}")
        return wrong.ravel().astype(bool)

    def to_json(self, path: Location | None = None) -> str:
        """The plan as text for `hcnb.load`. A `path` that holds anything else is not replaced."""
        return dump_document(FORMAT, VERSION, self._content(), path, replace=False)

    def _content(self) -> dict[str, Any]:
        return {
            "seed": self.seed,
            "points": self._points,
            "stratum_sizes": list(self._stratum_sizes),
            "confidence_digest": self._confidence_digest,
            "indices": self.indices.tolist(),
            "stratum_of": self._stratum_of.tolist(),
        }

    @classmethod
    def _from_content(cls, content: dict[str, Any]) -> Self:
        return cls(
            _read_only(content["indices"]),
            content["seed"],
            content["points"],
            tuple(content["stratum_sizes"]),
            _read_only(content["stratum_of"]),
            content["confidence_digest"],
        )

    def __repr__(self) -> str:
        parts = zip(np.bincount(self._stratum_of), self._stratum_sizes, strict=True)
        drawn = " and ".join(f"{labels:,} of {size:,}" for labels, size in parts)
        return f"<audit plan for {self._points:,} points: label {drawn}; seed {self.seed}>"


def _read_only(values: ArrayLike) -> np.ndarray:
    """Shuffling a plan's indices in place would part them from their strata."""
    array = np.array(values, np.int64)
    array.flags.writeable = False
    return array


def plan_audit(
    confidence: ArrayLike,
    budget: int,
    labelled: ArrayLike | None = None,
    seed: int | None = None,
    *,
    design: tuple[float, float] | str | None = None,
) -> AuditPlan:
    """Choose `budget` of N points to label, for an exact bound on a frozen classifier's error.

    Parameters
    ----------
    confidence : array of shape (N,)
        Higher where the classifier is more likely right. The bound holds for any such ranking, and
        a good one tightens it.
    budget : int
        The number of fresh labels.
    labelled : indices or a mask, optional
        Points that are left out, because their errors are known and counted exactly.
    seed : int, optional
        Fresh unless given. A classifier that was changed after an audit needs a new one.
    design : "uniform" or (float, float), optional
        The least confident points form a stratum of their own. The two numbers are its share of
        the points and its share of the labels, by default (0.1, 0.3). Confidences in [0, 1] are
        read as probabilities, and the default widens to (0.7, 0.75) as their mean falls to a half.

    Returns
    -------
    AuditPlan
        Have its `.indices` labelled, then call its `.bound`.

    Examples
    --------
    >>> plan = plan_audit(np.arange(1000), budget=100, seed=0)
    >>> plan
    <audit plan for 1,000 points: label 30 of 100 and 70 of 900; seed 0>
    >>> plan.bound(errors=np.zeros(100, bool))
    0.036
    """
    budget = whole_number("budget", budget, maximum=MAX_LABELS)
    seed = seed_or_fresh(seed)
    scores = checked_confidence(confidence)
    match_rows({"confidence": confidence}, strict=True)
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
    order = np.argsort(indices)
    sizes = tuple(len(points) for points, _ in strata)
    digest = hashlib.sha256(scores.data).hexdigest()
    return AuditPlan(
        _read_only(indices[order]), seed, len(scores), sizes, _read_only(stratum_of[order]), digest
    )


def _shares(design: Any, scores: np.ndarray) -> list[float]:
    """The doubtful stratum's shares of the points and of the labels. A uniform design has none."""
    if design is None:
        are_probabilities = scores.min() >= -_ROUNDING and scores.max() <= 1 + _ROUNDING
        expected_error = 1 - scores.mean() if are_probabilities else 0.0
        return [
            np.interp(expected_error, _EXPECTED_ERRORS, shares)
            for shares in (_SHARES_OF_POINTS, _SHARES_OF_LABELS)
        ]
    if isinstance(design, str) and design == "uniform":
        return []
    if isinstance(design, tuple | list) and len(design) == 2:
        return [probability("design", share) for share in design]
    raise refuse("design", design, "None, 'uniform' or (share of the points, share of the labels)")


def _two_strata(
    pool: np.ndarray, scores: np.ndarray, budget: int, shares: list[float]
) -> list[tuple[np.ndarray, int]]:
    """Return the points and the number of labels of the doubtful stratum, and then of the other."""
    share_of_points, share_of_labels = shares
    size = int(np.clip(round(share_of_points * len(pool)), 1, len(pool) - 1))
    # Each stratum gets at least one label, and no more than it has points.
    fewest = max(1, budget - (len(pool) - size))
    most = min(size, budget - 1)
    labels = int(np.clip(round(share_of_labels * budget), fewest, most))
    # Ties at the cut go by index, so that the split is the same on every machine.
    cut = np.partition(scores, size - 1)[size - 1]
    doubtful = scores < cut
    doubtful[np.flatnonzero(scores == cut)[: size - doubtful.sum()]] = True
    return [(pool[doubtful], labels), (pool[~doubtful], budget - labels)]


def checked_confidence(confidence: Any) -> np.ndarray:
    allowed = f"confidence must be one number for each point, for 1 to {MAX_POINTS:,} points"
    # The shape is checked first, since an input that is too large may not fit in an array.
    shape: Any = getattr(confidence, "shape", None)
    if shape is None:
        shape = (len(confidence),) if hasattr(confidence, "__len__") else ()
    if not is_column(shape) or not 1 <= shape[0] <= MAX_POINTS:
        raise ValueError(f"confidence has shape {tuple(shape)}: {allowed}")
    values = as_array("confidence", confidence)
    try:
        scores = np.ascontiguousarray(values, float).reshape(shape[0])
    except (TypeError, ValueError):
        raise ValueError(f"confidence holds something other than numbers: {allowed}") from None
    if np.isnan(scores).any():
        raise ValueError(f"confidence is NaN at point {np.isnan(scores).argmax()}: {allowed}")
    return scores


def _labelled_mask(labelled: ArrayLike | None, points: int) -> np.ndarray:
    given = as_array("labelled", [] if labelled is None else labelled)
    allowed = f"labelled must be distinct indices from 0 to {points - 1}, or {points} booleans"
    if given.dtype == bool and given.shape == (points,):
        match_rows({"labelled": labelled}, strict=True)
        return given
    if given.ndim != 1 or (given.size and given.dtype.kind not in "iu"):
        raise ValueError(f"labelled has shape {given.shape} and type {given.dtype}: {allowed}")
    outside = given[(given < 0) | (given >= points)]
    if len(outside):
        raise ValueError(f"labelled contains {outside[0]}: {allowed}")
    mask = np.zeros(points, bool)
    mask[given.astype(np.intp)] = True
    if mask.sum() < len(given):
        raise ValueError(f"labelled repeats an index: {allowed}")
    return mask
