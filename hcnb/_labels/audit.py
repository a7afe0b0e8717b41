"""The sequential audit of any loss in [0, 1]: its bounds, its verdict and its sentence."""

import math
import secrets
from collections.abc import Iterable, Mapping
from decimal import ROUND_FLOOR
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from hcnb._bounds.certificate import percent, rounded
from hcnb._bounds.concentration import kl_upper
from hcnb._bounds.holdout import HoldoutBound, assumption
from hcnb._checks import (
    as_array,
    check_same_order,
    index_of,
    probability,
    warn_caller,
    whole_number,
)
from hcnb._files import Location
from hcnb._labels import weights
from hcnb._labels.items import Items, is_default
from hcnb._labels.ledger import AUDIT_FORMAT, Answer, Ledger, Loss
from hcnb._labels.order import Order, Weights, draw_order
from hcnb._labels.plan import checked_confidence
from hcnb._labels.requirements import ErrorRow, Group, Losses, Row


class Findings(NamedTuple):
    """What the labels say at one revision of the ledger. Each row computes its bounds on demand."""

    revision: int
    overall: ErrorRow
    rows: list[Row]  # one for each requirement in each group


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
    (0.0383, 100, 'certified')
    """

    _findings: Findings | None = None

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
        scores = self._start_ledger(confidence, ids)
        targets = {} if target is None else {"error": probability("target", target)}
        if known is not None:
            self._ledger.add(self._read_losses("known", known))
        is_known = self._known_mask()
        item_weights = weights.for_error(scores[~is_known], targets.get("error"))
        self._fix_settings(targets, delta, seed, is_known, item_weights)

    def _start_ledger(self, confidence: ArrayLike, ids: Any) -> np.ndarray:
        """Returns the confidences, as checked numbers."""
        scores = checked_confidence(confidence)
        check_same_order(confidence=confidence, ids=ids)
        if ids is None:
            warn_of_unused_index("confidence", confidence)
        self._ledger = Ledger(AUDIT_FORMAT, Items.checked(ids, len(scores)))
        return scores

    def _known_mask(self) -> np.ndarray:
        is_known = np.zeros(self._ledger.items.size, bool)
        is_known[[at for at, answer in self._ledger.answers.items() if answer is not None]] = True
        return is_known

    def _fix_settings(
        self,
        targets: dict[str, float],
        delta: float,
        seed: int | None,
        is_known: np.ndarray,
        item_weights: Weights,
        predictions: np.ndarray | None = None,
    ) -> None:
        seed = secrets.randbits(53) if seed is None else whole_number("seed", seed, minimum=0)
        bets = weights.bets_for(targets["error"] if targets.keys() == {"error"} else None)
        self._ledger.settings = {
            "targets": targets,
            "delta": probability("delta", delta),
            "seed": str(seed),  # a JSON tool may round a long number
            "known": np.flatnonzero(is_known).tolist(),
            "order": draw_order(np.flatnonzero(~is_known), item_weights, bets, seed, predictions),
            "model": None,
        }

    @classmethod
    def _from_ledger(cls, ledger: Ledger) -> Self:
        audit = cls.__new__(cls)
        audit._ledger = ledger
        return audit

    @property
    def _settings(self) -> dict[str, Any]:
        return self._ledger.settings

    @cached_property
    def _order(self) -> Order:
        return Order.from_content(self._settings["order"], self._settings["known"])

    # Asking and answering

    def next(self, count: int) -> list[Any]:
        """The next `count` ids to label, or all that are left. They stay next until answered."""
        count = whole_number("count", count)
        with self._ledger.editing():
            ahead = self._unanswered(steps=len(self._ledger.answers) + count)
            return self._ledger.hand_out(ahead[:count].tolist())

    def _unanswered(self, steps: int) -> np.ndarray:
        """The items with no answer, among the first `steps` of the order."""
        start = self._order.positions[:steps]
        return start[~np.isin(start, list(self._ledger.answers))]

    def record(self, losses: Mapping[Any, Any] | pd.Series, correct: bool = False) -> None:
        """Take losses by id, in any order: booleans for "is wrong", or numbers in [0, 1].

        A batch with an unknown id is refused whole. So is one that contradicts an earlier loss,
        unless `correct` is True. The new loss then replaces the old one, and the change is logged.
        """
        index = index_of(losses)
        if index is not None and 2 < len(index) < len(self._order.positions) and is_default(index):
            raise ValueError(
                "losses has pandas's default index, which would be taken for ids: pass "
                "pd.Series(losses, index=ids), or .to_dict() if those are the ids"
            )
        with self._ledger.editing():
            batch = self._read_losses("losses", losses)
            news = {at: loss for at, loss in batch.items() if self._recorded_loss(at) != loss}
            self._ledger.add(news, correct)

    def skip(self, ids: Iterable[Any], correct: bool = False) -> None:
        """Mark items that cannot be labelled: each counts as 1 in `upper` and as 0 in `lower`.

        With `correct=True`, this withdraws any label that they have.
        """
        with self._ledger.editing():
            positions = self._ledger.positions("ids", [ids] if np.isscalar(ids) else ids)
            self._ledger.add(dict.fromkeys(positions), correct)

    def _read_losses(self, source: str, losses: Any) -> dict[int, Answer]:
        pairs = self._ledger.read_by_id(source, losses, "losses")
        positions = [position for position, _ in pairs]
        values = as_array(source, [value for _, value in pairs])
        if values.ndim != 1 or values.dtype.kind not in "biuf":
            raise ValueError(f"{source} must have one boolean or number for each id")
        is_outside = ~((values >= 0) & (values <= 1))
        if is_outside.any():
            name = self._ledger.name(positions[is_outside.argmax()])
            raise ValueError(
                f"{source} has {values[is_outside][0]} for id {name}: a loss must be from 0 to 1"
            )
        numbers = values.astype(float).tolist()
        return self._ledger.merged(source, zip(positions, numbers, strict=True))

    # From answers to losses, and from losses to bounds

    def _loss(self, position: int, answer: Answer) -> float:
        return math.nan if answer is None else float(answer)

    def _recorded_loss(self, position: int) -> float:
        return self._loss(position, self._ledger.answers.get(position))

    def _losses(self, answers: Mapping[int, Answer], loss: Loss) -> Losses:
        values = np.full(self._ledger.items.size, math.nan)
        values[list(answers)] = [loss(position, answer) for position, answer in answers.items()]
        return Losses(values, [position for position, answer in answers.items() if answer is None])

    def _find(self, answers: Mapping[int, Answer]) -> Findings:
        delta = self._settings["delta"]
        target = self._settings["targets"].get("error")
        losses = self._losses(answers, self._loss)
        overall = ErrorRow(Group("all", self._order), "error", target, losses, delta, delta)
        return Findings(self._ledger.revision, overall, [overall])

    def _now(self) -> Findings:
        self._ledger.refresh()
        if self._findings is None or self._findings.revision != self._ledger.revision:
            self._findings = self._find(self._ledger.answers)
        return self._findings

    @property
    def lower(self) -> float:
        """At most the mean loss on all N items."""
        return self._now().overall.lower

    @property
    def upper(self) -> float:
        """At least the mean loss on all N items."""
        return self._now().overall.upper

    @property
    def estimate(self) -> float:
        """An estimate of that mean loss, and no bound. It is NaN before the first fresh label."""
        return self._now().overall.estimate

    @property
    def labels(self) -> int:
        """How many items have a label, without those that were known beforehand."""
        self._ledger.refresh()
        answers = self._ledger.answers
        return sum(answers[at] is not None for at in answers.keys() - self._settings["known"])

    @property
    def seed(self) -> int:
        return int(self._settings["seed"])

    @property
    def verdict(self) -> str:
        """It is "certified" once every target is met, "refuted" once one is missed, or "open"."""
        verdicts = {row.verdict for row in self._now().rows}
        if "refuted" in verdicts:
            return "refuted"
        return "open" if "open" in verdicts else "certified"

    @property
    def labels_needed(self) -> int | None:
        """Roughly how many more would certify every target. None if one looks out of reach."""
        verdict = self.verdict
        if verdict == "certified":
            return 0
        if verdict == "refuted" or not self._settings["targets"]:
            return None
        open_rows = [row for row in self._now().rows if row.verdict == "open"]
        last_items = [row.last_needed(row.target) for row in open_rows if row.target]
        if None in last_items:
            return None
        last_step = np.flatnonzero(np.isin(self._order.positions, np.array(last_items)))[-1]
        return len(self._unanswered(steps=int(last_step) + 1)) or None

    def holdout_bound(self, *, independent_sample: bool = False) -> HoldoutBound:
        """Bound the expected loss on unseen data, whenever the audit stops.

        Parameters
        ----------
        independent_sample : bool
            True declares that the items are independent draws from the distribution in question,
            and that they played no part in training or choosing the model, even unlabelled. The
            `known` items may instead all be training data. Nothing can check that.
        """
        if independent_sample is not True:
            raise ValueError(
                "an audit speaks of unseen data only if its pool is an independent sample that "
                "played no part in training or selection: if so, pass independent_sample=True"
            )
        if not len(self._order.positions):
            raise ValueError("every item was known beforehand: use hcnb.holdout_bound")
        sample = self._now().overall.sample
        delta = self._settings["delta"]
        # Half of delta is for the audit's order, and half for the drawing of the pool.
        half = delta / 2
        slack = -math.log(half)
        most = sample.upper(half)
        least = sample.lower(half)
        # The independent sample is the whole pool if the known items were picked from it, and the
        # other items if the known ones were training data. We cannot tell, so we cover both.
        sizes = np.array([len(self._order), len(self._order.positions)])
        highs = (most - np.array([0, sample.known_range[1]])) / sizes
        lows = (least - np.array([0, sample.known_range[0]])) / sizes
        means = (sample.estimate() - np.array([0, sample.known_range.mean()])) / sizes
        uppers = [kl_upper(min(1.0, q), slack / n) for q, n in zip(highs, sizes, strict=True)]
        lowers = [
            1 - kl_upper(1 - max(0.0, q), slack / n) for q, n in zip(lows, sizes, strict=True)
        ]
        upper = max(uppers)
        sentence = (
            f"With probability at least {percent(delta)}% over the pool and the audit's random "
            f"order, the expected loss on unseen data is at most {rounded(upper)}, whenever the "
            f"audit stops. This reads {self.labels:,} fresh labels. {self._independence()}"
        )
        mean = float(np.nan_to_num(means[np.argmax(uppers)]))
        return HoldoutBound(upper, mean, sentence, lower=min(lowers))

    def _independence(self) -> str:
        others = len(self._order.positions)
        if not self._settings["known"]:
            return assumption(f"the {others:,} items")
        return (
            assumption(f"the {others:,} items that were not known beforehand")
            + " The known items may all be training data, or may all have been picked from the "
            "same sample, by confidence for instance. The bound does not hold if they mix the "
            "two, or if they were picked from the sample and then trained on."
        )

    # In words

    def __repr__(self) -> str:
        return "\n".join([self._guarantee(), *self._notes(), *self._outlook()])

    def _guarantee(self) -> str:
        losses = self._now().overall.losses.values[list(self._ledger.answers)]
        quantity = "mean loss" if ((losses > 0) & (losses < 1)).any() else "error"
        return (
            f"With probability at least {percent(self._settings['delta'])}% over the audit's "
            f"random order, the {quantity} on these {len(self._order):,} items is at most "
            f"{rounded(self.upper)}, whenever the audit stops. {self._labels_sentence()}\n"
            f"With the same probability, it is at least {rounded(self.lower, ROUND_FLOOR)}."
        )

    def _labels_sentence(self) -> str:
        labels = f"{self.labels:,} fresh labels"
        if self._settings["known"]:
            labels += f" and {len(self._settings['known']):,} known beforehand"
        if self._ledger.corrections:
            labels += f", after {counted(len(self._ledger.corrections), 'correction')}"
        return f"This reads {labels}, and says nothing about unseen data."

    def _notes(self) -> list[str]:
        overall = self._now().overall
        notes = []
        if overall.losses.skipped:
            notes.append(
                "Items that cannot be labelled count against the model in a bound that can "
                f"certify it: {len(overall.losses.skipped):,}."
            )
        gaps = self._unanswered(steps=len(overall.sample.losses))
        late = [position for position in gaps.tolist() if position in self._ledger.asked]
        if late:
            notes.append(
                "Items that were handed out and passed over count against the model until they "
                f"are labelled, starting with id {self._ledger.name(late[0])}: {len(late):,}."
            )
        in_sequence = np.count_nonzero(~np.isnan(overall.sample.without_stragglers().losses))
        if in_sequence < self.labels / 2:
            notes.append(
                "Most labels are for items far ahead in the audit's random order, and tighten its "
                "bounds only a little. Labels for the items that `next` gives do far more."
            )
        return notes

    def _outlook(self) -> list[str]:
        if not self._settings["targets"]:
            return []
        target = self._settings["targets"]["error"]
        return [f"The target {target:g} is {self.verdict}. {self._advice()}"]

    def _advice(self) -> str:
        if self.verdict != "open":
            return "No more labels are needed."
        needed = self.labels_needed
        if needed is None:
            return f"Certifying it looks out of reach: {self._why_out_of_reach()}."
        if not self.labels:
            return f"Even with no errors, certifying it takes about {needed:,} labels."
        advice = f"Certifying it should take roughly {float(f'{needed:.2g}'):,.0f} more labels"
        if needed > (len(self._order) - len(self._ledger.answers)) / 2:
            return f"{advice}, which is most of the pool."
        return f"{advice}."

    def _why_out_of_reach(self) -> str:
        findings = self._now()
        for row in findings.rows:
            if row.verdict == "open" and row.looks_missed:
                return f"the labels so far point to about {row.estimate:.2g}{self._of(row)}"
        if findings.overall.losses.skipped:
            return "too many items cannot be labelled"
        return "the labels so far point to about the target itself"

    def _of(self, row: Row) -> str:
        """Words that say which row a number belongs to, where there are several."""
        return ""

    def to_json(self, path: Location | None = None) -> str:
        """The audit as text for `hcnb.load`. A `path` is replaced only if nothing in it is lost."""
        self._ledger.refresh()
        if path is not None:
            self._ledger.save_copy(path, self._loss)
        return self._ledger.to_json()


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}" if count == 1 else f"{count:,} {noun}s"


def warn_of_unused_index(name: str, values: Any) -> None:
    """Without `ids`, items are numbered from 0. A user may take those numbers for the index's."""
    index = index_of(values)
    if index is not None and index.inferred_type == "integer" and not is_default(index):
        warn_caller(
            f"{name} has an index of its own, but the audit numbers its items from 0. To use the "
            f"index, pass ids={name}.index. Otherwise pass {name}.to_numpy()."
        )
