"""The sequential audit: its random order, its labels by id, its sentence and its file."""

import base64
import math
import secrets
from collections.abc import Iterable, Mapping
from decimal import ROUND_FLOOR
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from hcnb._bounds.certificate import percent, rounded
from hcnb._bounds.concentration import kl_upper
from hcnb._bounds.holdout import HoldoutBound, assumption
from hcnb._checks import (
    as_array,
    brief,
    check_same_order,
    index_of,
    probability,
    refuse,
    whole_number,
)
from hcnb._files import Location, array_digest, dump_document, parse_document
from hcnb._labels import sequential
from hcnb._labels.plan import checked_confidence

FORMAT, VERSION = "hcnb-audit", 1
_RANKS = 256  # confidences are grouped into this many ranks, so that each takes one byte
_DOUBTFUL_SHARE, _EXTRA_WEIGHT, _EQUAL_WEIGHTS_FROM = 0.05, 5.0, 0.3


class Audit:
    """Bounds on a frozen model's mean loss over a pool, which hold after every label at once.

    Label the items that `next` gives, `record` their losses, and stop whenever you like.

    Parameters
    ----------
    confidence : array of shape (N,)
        Higher where the model is more likely right. The bounds hold for any such ranking.
    ids : N distinct integers or strings, optional
        They default to 0 to N - 1.
    target : float, optional
        The mean loss to certify or refute.
    delta : float
        The probability that `upper` is ever too low; likewise that `lower` is ever too high.
    seed : int, optional
        Fresh unless given. A model that was changed after an audit needs a new one.
    known : mapping or Series, optional
        The losses, by id, of items that were labelled beforehand. They are counted exactly.

    Examples
    --------
    >>> audit = Audit(np.ones(1000), target=0.05, seed=0)
    >>> audit.record(dict.fromkeys(audit.next(100), False))
    >>> round(audit.upper, 4), audit.labels, audit.verdict
    (0.0401, 100, 'certified')
    """

    def __init__(
        self,
        confidence: ArrayLike,
        ids: Iterable[int | str] | None = None,
        target: float | None = None,
        delta: float = 0.05,
        seed: int | None = None,
        *,
        known: Mapping[Any, Any] | pd.Series | None = None,
    ) -> None:
        scores = checked_confidence(confidence)
        check_same_order(confidence=confidence, ids=ids)
        self._ids = _checked_ids(ids, len(scores))
        self._target = None if target is None else probability("target", target)
        self._delta = probability("delta", delta)
        self._seed = secrets.randbits(53) if seed is None else whole_number("seed", seed, minimum=0)
        self._known = self._by_position("known", {} if known is None else known)
        self._losses: dict[int, float | None] = {}  # by position; None cannot be labelled
        self._table: dict[str, Any] | None = None  # what `hcnb audit` keeps beside them

        pool = np.delete(np.arange(len(scores), dtype=np.uint32), [*self._known])
        ranks = _ranks(scores[pool])
        self._rank_weights = rank_weights(self._target)
        self._bet_weights = bet_weights(self._target)
        # Keyed on what is audited: with a reused seed, a retrained model would otherwise be tested
        # beside the very items that it was trained on.
        key = bytes.fromhex(array_digest(pool, ranks))
        stream = np.random.SeedSequence(self._seed, spawn_key=tuple(key))
        keys = np.random.default_rng(stream).exponential(size=len(pool))
        keys /= self._rank_weights[ranks]
        order = keys.argsort()
        self._start(pool[order], ranks[order])

    def _start(self, order: np.ndarray, ranks: np.ndarray) -> None:
        self._order, self._ranks, self._complete = order, ranks, 0
        self._weights = self._rank_weights / self._rank_weights[ranks.max(initial=0)]
        self._weight_left = self._weights[ranks[::-1]].cumsum()[::-1]
        self._update({})

    def next(self, count: int) -> list[Any]:
        """The next `count` ids to label, or all that are left. They stay next until recorded."""
        count = whole_number("count", count)
        ahead = self._order[self._complete : len(self._losses) + count]
        return self._ids[ahead[~np.isin(ahead, [*self._losses])][:count]].tolist()

    def record(self, losses: Mapping[Any, Any] | pd.Series) -> None:
        """Take losses by id, in any order: booleans for "is wrong", or numbers in [0, 1].

        One that arrives before those ahead of it waits for them. A batch with an unknown id, or
        with a loss that contradicts an earlier one, is refused whole.
        """
        index = index_of(losses)
        if index is not None and 2 < len(index) < len(self._order) and _is_default(index):
            raise ValueError(
                "losses has pandas's default index, which would be taken for ids: pass "
                "pd.Series(losses, index=ids), or .to_dict() if those are the ids"
            )
        batch = self._by_position("losses", losses)
        for position, loss in batch.items():
            if (earlier := self._known.get(position, self._losses.get(position))) not in (
                None,
                loss,
            ):
                raise ValueError(
                    f"id {self._id(position)} already has the loss {earlier:g}, and now {loss:g}: "
                    "a recorded loss cannot be changed"
                )
        self._update({position: batch[position] for position in batch.keys() - self._known.keys()})

    def skip(self, ids: Iterable[Any]) -> None:
        """Mark items that cannot be labelled: each counts as 1 in `upper` and as 0 in `lower`."""
        positions = self._positions("ids", [ids] if np.isscalar(ids) else list(ids))
        self._update(dict.fromkeys(set(positions) - self._known.keys() - self._losses.keys()))

    def _update(self, losses: Mapping[int, float | None]) -> None:
        self._losses |= losses
        ahead = self._order[self._complete : len(self._losses)].tolist()
        waiting = (place for place, position in enumerate(ahead) if position not in self._losses)
        self._complete += next(waiting, len(ahead))
        vars(self).pop("_bounds", None)

    def _draws(self, if_skipped: float) -> sequential.Draws:
        losses = [self._losses[position] for position in self._order[: self._complete].tolist()]
        filled = np.nan_to_num(np.array(losses, float), nan=if_skipped)
        return sequential.Draws(
            filled, self._weights[self._ranks[: len(filled)]], self._weight_left, self._bet_weights
        )

    @cached_property
    def _bounds(self) -> tuple[float, float]:
        known, points = math.fsum(self._known.values()), len(self._ids)
        lower = sequential.lower_total(self._draws(if_skipped=0), self._delta)
        upper = sequential.upper_total(self._draws(if_skipped=1), self._delta)
        return (known + lower) / points, (known + upper) / points

    @property
    def lower(self) -> float:
        """At most the mean loss on all N items."""
        return self._bounds[0]

    @property
    def upper(self) -> float:
        """At least the mean loss on all N items."""
        return self._bounds[1]

    @property
    def labels(self) -> int:
        """How many were recorded, without those known beforehand or skipped."""
        return sum(loss is not None for loss in self._losses.values())

    @property
    def seed(self) -> int:
        return self._seed

    @property
    def verdict(self) -> str:
        """Against the target: "certified", "refuted" or "open"."""
        if self._target is None or self.lower <= self._target < self.upper:
            return "open"
        return "refuted" if self.lower > self._target else "certified"

    @property
    def labels_needed(self) -> int | None:
        """Roughly how many more would certify the target; None if it looks out of reach."""
        return self._forecast()[1] if self.verdict == "open" else {"certified": 0}.get(self.verdict)

    def holdout_bound(self, *, independent_sample: bool = False) -> HoldoutBound:
        """Bound the expected loss on unseen data, whenever the audit stops.

        Parameters
        ----------
        independent_sample : bool
            True declares that the items other than the `known` ones are independent draws from the
            distribution in question, and that they played no part in training or choosing the
            model, even unlabelled. Nothing can check that.
        """
        if independent_sample is not True:
            raise ValueError(
                "an audit speaks of unseen data only if its pool is an independent sample that "
                "played no part in training or selection: if so, pass independent_sample=True"
            )
        if not (points := len(self._order)):
            raise ValueError("every item was known beforehand: use hcnb.holdout_bound")
        draws = self._draws(if_skipped=1)
        # Half of delta is for the audit's order, and half for the drawing of the pool.
        in_pool = sequential.upper_total(draws, self._delta / 2) / points
        upper = kl_upper(min(1.0, in_pool), math.log(2 / self._delta) / points)
        items = f"the {points:,} items" + " that were not known beforehand" * bool(self._known)
        sentence = (
            f"With probability at least {percent(self._delta)}% over the pool and the audit's "
            f"random order, the expected loss on unseen data is at most {rounded(upper)}, whenever "
            f"the audit stops. This reads {self.labels:,} fresh labels. {assumption(items)}"
        )
        return HoldoutBound(upper, sequential.estimate_total(draws) / points, sentence)

    def _forecast(self, forgiven: float = 0.0) -> tuple[float, int | None]:
        """The estimated mean loss, and the labels needed; as if `forgiven` errors had not been."""
        draws, known = self._draws(if_skipped=1), math.fsum(self._known.values())
        total, points = sequential.estimate_total(draws), len(self._ids)
        total *= 1 - forgiven / max(forgiven, draws.losses.sum(), 1)
        if self._target is None:
            return (known + total) / points, None
        needed = sequential.labels_to_certify(
            draws, total, self._target * points - known, self._delta
        )
        waiting = len(self._losses) - self._complete
        return (known + total) / points, needed and max(1, needed - waiting)

    def __repr__(self) -> str:
        is_error = {*self._losses.values(), *self._known.values()} <= {0, 1, None}
        known = f" and {len(self._known):,} known beforehand" if self._known else ""
        lines = [
            f"With probability at least {percent(self._delta)}% over the audit's random order, the "
            f"{'error' if is_error else 'mean loss'} on these {len(self._ids):,} items is at most "
            f"{rounded(self.upper)}, whenever the audit stops. This reads "
            f"{self.labels:,} fresh labels{known}, and says nothing about unseen data.",
            f"With the same probability, it is at least {rounded(self.lower, ROUND_FLOOR)}.",
        ]
        if skipped := len(self._losses) - self.labels:
            lines.append(
                f"Items that cannot be labelled count as errors in the first: {skipped:,}."
            )
        if waiting := len(self._losses) - self._complete:
            first = self._id(self._order[self._complete])
            lines.append(
                f"Labels that wait for earlier items, starting with id {first}: {waiting:,}."
            )
        return "\n".join(lines + self._outlook())

    def _outlook(self) -> list[str]:
        if self._target is None:
            return []
        (estimate, needed), left = self._forecast(), len(self._order) - len(self._losses)
        if self.verdict != "open":
            advice = "No more labels are needed."
        elif needed is None:
            advice = f"It looks out of reach: the labels so far point to about {estimate:.2g}."
        elif not self._complete:
            advice = f"Even with no errors, certifying it takes about {needed:,} labels."
        else:
            advice = f"Certifying it should take roughly {float(f'{needed:.2g}'):,.0f} more labels"
            advice += ", which is most of the pool." if needed > left / 2 else "."
        return [f"The target {self._target:g} is {self.verdict}. {advice}"]

    def _id(self, position: int) -> str:
        return brief(repr(self._ids[[position]].tolist()[0]))

    def _positions(self, name: str, ids: list[Any]) -> list[int]:
        positions = self._ids.get_indexer(pd.Index(ids, dtype=None if ids else self._ids.dtype))
        if (positions < 0).any():
            unknown = brief(repr(ids[positions.argmin()]))
            raise ValueError(f"{name} has the unknown id {unknown}: ids are like {self._id(0)}")
        return positions.tolist()

    def _by_position(self, name: str, losses: Any) -> dict[int, float]:
        if not isinstance(losses, Mapping | pd.Series):
            raise ValueError(f"{name} is a {type(losses).__name__}: it must map ids to losses")
        items = list(losses.items())
        positions = self._positions(name, [key for key, _ in items])
        values = as_array(name, [value for _, value in items])
        if values.ndim != 1 or values.dtype.kind not in "biuf":
            raise ValueError(f"{name} must have one boolean or number for each id")
        if (outside := ~((values >= 0) & (values <= 1))).any():
            given = f"{values[outside][0]} for id {self._id(positions[outside.argmax()])}"
            raise ValueError(f"{name} has {given}: a loss must be from 0 to 1")
        if (repeated := pd.Index(positions).duplicated()).any():
            raise ValueError(f"{name} repeats the id {self._id(positions[repeated.argmax()])}")
        return dict(zip(positions, values.astype(float).tolist(), strict=True))

    def to_json(self, path: Location | None = None) -> str:
        """The audit as text for `hcnb.load`. A `path` is replaced only if nothing in it is lost."""
        fixed = {
            "points": len(self._ids),
            "target": self._target,
            "delta": self._delta,
            "seed": str(self._seed),  # a JSON tool may round a long number
            "known": [[*pair] for pair in sorted(self._known.items())],
            "rank_weights": self._rank_weights.tolist(),
            "bet_weights": [*self._bet_weights],
            "ids": None if _is_default(self._ids) else self._ids.tolist(),
            "order": encode(self._order),
            "ranks": encode(self._ranks, "u1"),
        }
        if path is not None:
            self._check_replaces(Path(path).expanduser(), fixed)
        progress = {"losses": sorted(self._losses.items()), "table": self._table}
        return dump_document(FORMAT, VERSION, fixed | progress, path)

    def _check_replaces(self, file: Path, fixed: dict[str, Any]) -> None:
        if not (file.is_file() and file.stat().st_size):
            return
        try:
            saved = parse_document(file, {FORMAT: VERSION})
        except ValueError:
            saved = {}
        if not fixed.items() <= saved.items():
            raise ValueError(f"{file} already holds something else: choose a new name")
        for position, loss in saved["losses"]:
            if position not in self._losses or loss not in (None, self._losses[position]):
                raise ValueError(f"{file} has labels that this audit lacks: load it, and go on")

    @classmethod
    def _from_content(cls, content: dict[str, Any]) -> Self:
        audit = cls.__new__(cls)
        audit._ids = _checked_ids(content["ids"], content["points"])
        audit._target, audit._delta = content["target"], content["delta"]
        audit._seed, audit._table = int(content["seed"]), content["table"]
        audit._known, audit._losses = dict(content["known"]), dict(content["losses"])
        audit._rank_weights = np.array(content["rank_weights"], float)
        audit._bet_weights = tuple(content["bet_weights"])
        audit._start(decode(content["order"]), decode(content["ranks"], "u1"))
        return audit


def _is_default(index: pd.Index) -> bool:
    return index.equals(pd.RangeIndex(len(index)))


def rank_weights(target: float | None) -> np.ndarray:
    """Doubtful items are drawn sooner. That pays only while errors are rare."""
    extra = _EXTRA_WEIGHT * max(0.0, 1 - (target or 0.1) / _EQUAL_WEIGHTS_FROM)
    return 1 + extra * np.exp(-np.arange(_RANKS) / _RANKS / _DOUBTFUL_SHARE)


def bet_weights(target: float | None) -> tuple[float, ...]:
    """The best bet is 1 - error / target, which tends to be small where errors are common."""
    return (0.3, 0.3, 0.3, 0.1) if (target or 0) < _EQUAL_WEIGHTS_FROM else (0.1, 0.2, 0.3, 0.4)


def _ranks(scores: np.ndarray) -> np.ndarray:
    """From 0, the least confident. Ties share a rank."""
    if not len(scores):
        return np.empty(0, np.uint8)
    cuts = np.sort(scores)[np.arange(1, _RANKS) * len(scores) // _RANKS]
    return np.searchsorted(cuts, scores).astype(np.uint8)


def _checked_ids(ids: Any, points: int) -> pd.Index:
    if ids is None:
        return pd.RangeIndex(points)
    allowed = f"{points:,} distinct integers or strings, one for each confidence, in that order"
    if isinstance(ids, str | Mapping | set | frozenset) or not isinstance(ids, Iterable):
        raise refuse("ids", ids, allowed)
    index = pd.Index(as_array("ids", ids) if hasattr(ids, "detach") else ids).infer_objects()
    if len(index) != points or index.inferred_type not in ("integer", "string") or index.hasnans:
        raise ValueError(f"ids has {len(index):,} {index.inferred_type} values: it needs {allowed}")
    if not index.is_unique:
        raise ValueError(
            f"ids repeats {brief(str(index[index.duplicated()][0]))}: it needs {allowed}"
        )
    return index


def encode(numbers: np.ndarray, dtype: str = "<u4") -> str:
    return base64.b64encode(numbers.astype(dtype).tobytes()).decode()


def decode(text: str, dtype: str = "<u4") -> np.ndarray:
    return np.frombuffer(base64.b64decode(text), dtype)
