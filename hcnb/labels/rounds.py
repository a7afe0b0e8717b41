"""What a pool does next: choose more items to train on, or freeze the classifier and audit it."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike

from hcnb.labels import weights
from hcnb.labels.items import pack, unpack
from hcnb.labels.learner import Learner
from hcnb.labels.ledger import Ledger
from hcnb.labels.order import Order, draw_order
from hcnb.labels.plan import MAX_LABELS, AuditPlan, plan_audit
from hcnb.labels.sequential import Bets
from hcnb.plumbing.checks import SEED_BITS, as_array, one_of, probability, refuse, whole_number
from hcnb.plumbing.files import array_digest

Rule = Callable[[np.ndarray, np.ndarray, int, np.random.Generator], ArrayLike]

_AUDIT_SHARE = 0.35  # of a budget
_FIRST_LABELS = 100  # they are drawn at random, before any training
_GROWTH = 0.2  # of the labels so far, in each round
_FIRST_WAIT = 3  # over the target: the labels before the first audit, about half of the shortest
_DELTA_SHARE = 0.15  # of what is left of delta, for each sequential audit
_LEAST_AUDIT_BATCH = 10
# An audit goes on while it needs no more than these multiples of the training labels and of the
# shortest possible audit, added together.
_AFFORDABLE_TRAININGS = 0.5
_AFFORDABLE_AUDITS = 3
# After an abandoned audit, the labels must grow by one of these factors before the next.
_WAIT_IF_NEAR = 1.3
_WAIT_IF_FAR = 2
_FAR = 3  # times the target

# These designs are mild, because active learning leaves few errors among the doubtful items.
_STRATA = (0.25, 0.4)
_EXTRA_WEIGHT = 5.0
_DOUBTFUL_SHARE = 0.05
_BETS = Bets((0.9, 0.6, 0.3, 0.1), (0.3, 0.3, 0.3, 0.1))


class Goal(NamedTuple):
    limit: int  # on all the labels
    reserve: int  # the labels that are kept for the last audit
    target: float | None
    target_of: str  # "classifier" or "labels"
    delta: float

    @classmethod
    def checked(
        cls, size: int, budget: Any, audit_labels: Any, target: Any, target_of: str, delta: float
    ) -> Self:
        if budget is None and target is None:
            raise ValueError("a pool needs a budget, a target or both")
        limit = size
        reserve = 0
        if budget is not None:
            limit = min(size, whole_number("budget", budget, minimum=2))
            most = min(MAX_LABELS, limit - 1)
            reserve = min(most, math.ceil(_AUDIT_SHARE * limit))
            if audit_labels is not None:
                reserve = whole_number("audit_labels", audit_labels, maximum=most)
        elif audit_labels is not None:
            raise refuse("audit_labels", audit_labels, "left out where there is no budget")
        one_of("target_of", target_of, ("classifier", "labels"))
        if target is None:
            target_of = "classifier"  # it means nothing, so it must not make this another goal
        else:
            target = probability("target", target)
        return cls(limit, reserve, target, target_of, probability("delta", delta))

    @property
    def training(self) -> int:
        """The most labels to train on."""
        return self.limit - self.reserve


class Outcome(NamedTuple):
    bound: float  # on the frozen classifier's error over the whole pool
    label_bound: float  # on the share of wrong labels, once the bought ones are filled in
    meets_target: bool | None  # None with no target


def margins_of(scores: np.ndarray) -> np.ndarray:
    """The gap between each item's two best scores."""
    top = np.partition(scores, -2, axis=1)[:, -2:]
    return top[:, 1] - top[:, 0]


def fixed_audit(margins: np.ndarray, count: int, labelled: np.ndarray, seed: int) -> AuditPlan:
    return plan_audit(margins, count, labelled, seed, design=_STRATA)


@dataclass
class PoolRun:
    """A pool's work towards one goal. A ledger stores these fields as they are.

    The `audit` has one key. "order" holds a sequential audit's order. "plan" holds a fixed audit,
    or None if no label was left for one. "margins" comes from a file of version 1, which kept only
    what its audit was drawn from.
    """

    goal: dict[str, Any]
    seed: str  # a JSON tool may round a long number
    names: dict[str, str]  # of the `fit` and the rule that began it
    delta_left: float
    audit_at: float  # how many labels the next sequential audit waits for
    chosen: list[int]  # every item that this run has picked, in that order
    classifier: dict[str, Any] | None = None  # the latest; it is frozen while there is an audit
    audit: dict[str, Any] | None = None

    @property
    def trained_on(self) -> list[int]:
        return self.chosen[: self.classifier["trained_on"]] if self.classifier else []

    def predictions(self) -> np.ndarray:
        assert self.classifier is not None
        return np.array(self.classifier["classes"], object)[unpack(self.classifier["predictions"])]


class Rounds:
    """A copy of one stored run, with the answers so far.

    Changes go to the copy, so a failing `fit` leaves the stored run as it was.
    """

    def __init__(self, stored: dict[str, Any], ledger: Ledger) -> None:
        self.run = PoolRun(**stored)
        self.run.chosen = list(self.run.chosen)
        self._goal = Goal(**self.run.goal)
        self._size = ledger.items.size
        self._answers = ledger.answers

    @classmethod
    def begin(cls, goal: Goal, seed: int, names: dict[str, str], ledger: Ledger) -> Self:
        """A new run takes over the items that the ledger has already had answered or handed out."""
        count = len(ledger.answers)
        if count > goal.limit:
            raise refuse("budget", goal.limit, f"at least the {count:,} labels already known")
        if ledger.runs and count == goal.limit < ledger.items.size:
            raise ValueError(
                f"{ledger.file} already has {count:,} labels, which leaves none of the budget for "
                "a new audit: raise the budget, or repeat the earlier call for its result"
            )
        run = PoolRun(
            goal=goal._asdict(),
            seed=str(seed),
            names=names,
            delta_left=goal.delta,
            audit_at=_FIRST_WAIT / (goal.target or 1),
            chosen=list(ledger.answers),
        )
        rounds = cls(vars(run), ledger)
        rounds._adopt(ledger.asked)
        return rounds

    @property
    def pending(self) -> list[int]:
        return sorted(item for item in self.run.chosen if item not in self._answers)

    def labels(self, items: Iterable[int]) -> dict[int, Any]:
        """The labels of those items, without the items that cannot be labelled."""
        return {item: self._answers[item] for item in items if self._answers[item] is not None}

    @property
    def is_finished(self) -> bool:
        """It is worked out from the answers each time, so a correction may reopen an audit."""
        audit = self.run.audit
        if audit is None or "margins" in audit or self.pending:
            return False
        if "plan" in audit:
            return True
        is_budget_spent = len(self.run.chosen) == self._goal.limit < self._size
        return is_budget_spent or bool(self.outcome().meets_target)

    # The bounds, once there is an audit with no label pending

    def _errors(self) -> np.ndarray:
        """An item has 1 if it is misclassified or cannot be labelled, and NaN if not chosen."""
        chosen = self.run.chosen
        errors = np.full(self._size, math.nan)
        labels = np.array([self._answers[item] for item in chosen], object)
        errors[chosen] = self.run.predictions()[chosen] != labels
        return errors

    def _order(self) -> Order:
        assert self.run.audit is not None
        return Order.from_content(self.run.audit["order"], self.run.trained_on)

    @property
    def _sequential_delta(self) -> float:
        return _DELTA_SHARE * self.run.delta_left

    def _bound(self, errors: np.ndarray) -> float:
        assert self.run.audit is not None
        if "order" in self.run.audit:
            return self._order().sample(errors).upper(self._sequential_delta) / self._size
        known_errors = int(errors[self.run.trained_on].sum())
        if self.run.audit["plan"] is None:  # no label was left for the audit
            return (known_errors + self._size - len(self.run.chosen)) / self._size
        plan = AuditPlan._from_content(self.run.audit["plan"])
        return plan.bound(errors[plan.indices], known_errors, self.run.delta_left)

    def _mended(self, errors: np.ndarray) -> int:
        """How many of the classifier's errors a bought label replaces."""
        return int(errors[list(self.labels(self.run.chosen))].sum())

    def outcome(self) -> Outcome:
        errors = self._errors()
        bound = self._bound(errors)
        label_bound = max(0.0, bound - self._mended(errors) / self._size)
        if self._goal.target is None:
            return Outcome(bound, label_bound, None)
        judged = label_bound if self._goal.target_of == "labels" else bound
        return Outcome(bound, label_bound, judged <= self._goal.target)

    # The next step, when no label is pending and the run is not finished

    def advance(self, learner: Learner, rule: str | Rule, batch: int) -> None:
        """Train or audit. `batch` is the fewest labels that are worth asking for."""
        if self.run.audit is None:
            self._train(learner, rule, batch)
        else:
            self._step_audit(self.run.audit, batch)

    def catch_up(self, batch: int) -> None:
        """Take an audit as far as the answers go."""
        while self.run.audit and not (self.pending or self.is_finished):
            self._step_audit(self.run.audit, batch)

    def _train(self, learner: Learner, rule: str | Rule, batch: int) -> None:
        goal = self._goal
        run = self.run
        self._adopt(self._answers)
        count = len(run.chosen)
        room = goal.training - count
        growth = min(max(math.ceil(_GROWTH * count), batch), room)

        first = min(_FIRST_LABELS, math.ceil(goal.training / 3))
        if rule == "random" and goal.target is None:  # nothing depends on an early classifier
            first = goal.training
        labels = self.labels(run.chosen)
        if count < first:
            self._choose(min(max(first - count, batch), room))
            return
        if room > 0 and len(set(labels.values())) < 2:  # no model can learn from one class
            self._choose(growth)
            return

        scores, classes = learner.scores(labels)
        predictions = pack(scores.argmax(axis=1))
        run.classifier = {"trained_on": count, "classes": classes, "predictions": predictions}
        if room <= 0 or (goal.target is not None and count >= run.audit_at):
            self._begin_audit(margins_of(scores))
        else:
            self._choose(growth, rule, scores)

    def _adopt(self, items: Iterable[int]) -> None:
        """Train on items that were handed out or labelled apart from this run, if there is room."""
        chosen = set(self.run.chosen)
        room = max(0, self._goal.training - len(chosen))
        self.run.chosen += [item for item in items if item not in chosen][:room]

    def _stream(self, purpose: bytes) -> np.random.Generator:
        """The stream depends on the items so far, so no audit reuses one that chose them."""
        digest = array_digest(np.array(self.run.chosen, np.int64))
        key = tuple(purpose + bytes.fromhex(digest))
        return np.random.default_rng(np.random.SeedSequence(int(self.run.seed), spawn_key=key))

    def _unchosen(self) -> np.ndarray:
        return np.delete(np.arange(self._size), self.run.chosen)

    def _choose(self, count: int, rule: str | Rule = "random", scores: Any = None) -> None:
        """Choose `count` more items to train on. Any that the rule leaves open are random."""
        rng = self._stream(b"selection")
        unlabelled = rng.permutation(self._unchosen())
        picked = unlabelled[:count]
        if rule == "margin":  # a random half of the most doubtful items, for variety
            nearest = np.argsort(margins_of(scores[unlabelled]), kind="stable")[: 2 * count]
            picked = unlabelled[np.sort(nearest)[:count]]
        elif callable(rule):
            picked = as_array("the rule's result", rule(scores, unlabelled.copy(), count, rng))
            usable = len(np.intersect1d(picked, unlabelled))
            if picked.shape != (usable,) or usable > count:
                raise ValueError(f"rule must return at most {count} distinct unlabelled indices")
        others = unlabelled[~np.isin(unlabelled, picked)]
        self.run.chosen += picked.astype(np.int64).tolist()
        self.run.chosen += others[: count - len(picked)].tolist()

    def _begin_audit(self, margins: np.ndarray) -> None:
        """An audit is sequential if more training could follow it. The last one is fixed."""
        run = self.run
        target = self._goal.target
        seed = int(self._stream(b"audit").integers(2**SEED_BITS))
        if target is not None and len(run.chosen) < self._goal.training:
            fresh = self._unchosen()
            extra = _EXTRA_WEIGHT * max(0.0, 1 - target / weights.COMMON_ERRORS)
            item_weights = weights.by_doubt(margins[fresh], extra, _DOUBTFUL_SHARE)
            bets = _BETS if target < weights.COMMON_ERRORS else weights.CAUTIOUS_BETS
            run.audit = {"order": draw_order(fresh, item_weights, bets, seed)}
            return
        count = min(MAX_LABELS, self._goal.limit - len(run.chosen))
        if count <= 0:
            run.audit = {"plan": None}
            return
        plan = fixed_audit(margins, count, np.array(run.chosen, np.int64), seed)
        run.audit = {"plan": plan._content()}
        run.chosen += plan.indices.tolist()

    def _step_audit(self, audit: dict[str, Any], batch: int) -> None:
        """Ask for more labels, or give up if more training and a new audit look cheaper."""
        if "margins" in audit:
            self._begin_audit(unpack(audit["margins"]))
            return
        goal = self._goal
        run = self.run
        assert goal.target is not None
        order = self._order()
        errors = self._errors()
        sample = order.sample(errors)
        done = len(run.chosen) - len(order.known)
        allowed = goal.target * self._size
        if goal.target_of == "labels":
            allowed += self._mended(errors)

        errors[order.positions] = math.nan  # as when the audit began
        shortest = order.sample(errors).forecast(allowed, self._sequential_delta) or 0
        affordable = _AFFORDABLE_TRAININGS * len(order.known) + _AFFORDABLE_AUDITS * shortest
        # One early error should not end an audit, so the forecast forgives one.
        last_step = sample.forecast(allowed, self._sequential_delta, forgiven=1)
        needed = 0 if last_step is None else last_step - done
        is_refuted = sample.shows_above(allowed, self._sequential_delta)
        is_dear = is_refuted or last_step is None or needed > affordable
        if len(run.chosen) == self._size or (is_dear and len(run.chosen) <= goal.training):
            # Its share of delta is spent, and its labels become training labels.
            error = np.fmax(sample.estimate(), sample.least) / self._size
            wait = _WAIT_IF_FAR if error > _FAR * goal.target else _WAIT_IF_NEAR
            run.audit_at = wait * len(run.chosen)
            run.delta_left *= 1 - _DELTA_SHARE
            run.audit = None
            return
        # Batches grow with the audit, and shrink again as its end comes near.
        count = max(_LEAST_AUDIT_BATCH, batch, shortest // 20, min(done // 4, needed // 2))
        count = min(count, goal.limit - len(run.chosen))
        run.chosen += order.positions[done : done + count].tolist()
