"""A bound on a frozen classifier's error over a pool, from a few fresh labels."""

import warnings
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from hcnb import _documents
from hcnb._checks import as_array, index_of, probability, refuse, whole_number
from hcnb._maths.bounds import risk_bounds
from hcnb._maths.matrix import LossMatrix
from hcnb._maths.strata import Stratum, most_errors

FORMAT, VERSION = "hcnb-audit-plan", 1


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
        """At least the error on all N points, with probability 1 - delta over the plan's seed.

        `errors` says for each of `indices`, in that order, whether the classifier is wrong there.
        A pandas Series whose index is `indices` may be in any order.
        `known_errors` counts its errors on the points that were `labelled` beforehand; left
        out, it is 0, with a warning if there are any.

        With `pseudo_losses`, a posterior's loss matrix on all N points against the classifier's
        own predictions, the bound is on that posterior's expected risk instead.
        """
        delta, wrong = probability("delta", delta), self._checked_errors(errors)
        known = self._checked_known(known_errors)
        pseudo_risk = 0.0
        if pseudo_losses is not None:
            delta /= 2
            if np.shape(pseudo_losses)[:1] != (self._points,):
                raise ValueError(
                    f"pseudo_losses has shape {np.shape(pseudo_losses)}: "
                    f"it must have one row for each of the {self._points} points"
                )
            pseudo_risk = risk_bounds(pseudo_losses, m=1, delta=delta).direct
        unknown = most_errors(self._strata(wrong), delta)
        return min(1.0, pseudo_risk + (known + unknown) / self._points)

    def _strata(self, wrong: np.ndarray) -> list[Stratum]:
        found = [wrong[self._stratum_of == place] for place in range(len(self._stratum_sizes))]
        pairs = zip(self._stratum_sizes, found, strict=True)
        return [Stratum(size, len(part), int(part.sum())) for size, part in pairs]

    def _checked_known(self, known_errors: Any) -> int:
        labelled = self._points - sum(self._stratum_sizes)
        if known_errors is None:
            if labelled:
                warnings.warn(
                    f"known_errors was not given, so this bound holds only if all {labelled:,} "
                    "labelled points are classified correctly",
                    stacklevel=3,
                )
            return 0
        if getattr(known_errors, "ndim", None) == 0:  # a sum of a tensor or an array
            known_errors = known_errors.item()
        known = whole_number("known_errors", known_errors, least=0)
        if known > labelled:
            raise refuse("known_errors", known, f"at most {labelled}, the number `labelled`")
        return known

    def _checked_errors(self, errors: ArrayLike) -> np.ndarray:
        wrong, count = as_array("errors", errors), len(self.indices)
        allowed = f"errors must be {count} booleans, one for each of the plan's indices"
        if wrong.shape not in ((count,), (count, 1)):
            raise ValueError(f"errors has shape {wrong.shape}: {allowed}")
        if not (valid := (wrong == 0) | (wrong == 1)).all():
            raise ValueError(f"errors contains {wrong[~valid].tolist()[0]!r}: {allowed}")
        return wrong.ravel().astype(bool)[self._order_of(index_of(errors))]

    def _order_of(self, index: Any) -> np.ndarray | slice:
        """Where each of `indices` is among values with this pandas index, or with none."""
        if index is None:
            return slice(None)
        if index.is_unique and (places := index.get_indexer(self.indices)).min() >= 0:
            return places
        if not np.array_equal(index, np.arange(len(index))):
            warnings.warn(
                "errors has an index that is not the plan's indices, so it is read by position: "
                "pass errors.to_numpy() if it is in the plan's order",
                stacklevel=4,
            )
        return slice(None)

    def to_json(self, path: _documents.Location | None = None) -> str:
        """The plan as text for `hcnb.load`. A `path` that holds anything else is not replaced."""
        content = {
            "seed": self.seed,
            "points": self._points,
            "stratum_sizes": self._stratum_sizes,
            "confidence_digest": self._confidence_digest,
            "indices": self.indices.tolist(),
            "stratum_of": self._stratum_of.tolist(),
        }
        return _documents.dump(FORMAT, VERSION, content, path, replace=False)

    @classmethod
    def _from_content(cls, content: dict[str, Any]) -> Self:
        indices, stratum_of = (frozen(content[name]) for name in ("indices", "stratum_of"))
        sizes, digest = tuple(content["stratum_sizes"]), content["confidence_digest"]
        return cls(indices, content["seed"], content["points"], sizes, stratum_of, digest)

    def __repr__(self) -> str:
        parts = zip(np.bincount(self._stratum_of), self._stratum_sizes, strict=True)
        drawn = " and ".join(f"{labels:,} of {size:,}" for labels, size in parts)
        return f"<audit plan for {self._points:,} points: label {drawn}; seed {self.seed}>"


def frozen(values: ArrayLike) -> np.ndarray:
    """Shuffling a plan's indices in place would part them from their strata."""
    array = np.array(values, np.int64)
    array.flags.writeable = False
    return array
