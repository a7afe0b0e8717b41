"""Requirements such as "recall>=0.7", and what the labels say about each.

An item is flagged if it is predicted to be of the positive class. Every requirement says that a
weighted count of false positives and false negatives is at most a number that is known without
labels. So the martingale of `sequential` tests them all. See docs/audit-guarantees.md.
"""

import math
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field, replace
from decimal import ROUND_FLOOR, Decimal
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from hcnb._bounds.certificate import rounded
from hcnb._checks import probability, refuse
from hcnb._labels.order import Order
from hcnb._labels.sequential import Sample

SIGNS = {"error": "<=", "precision": ">=", "recall": ">=", "f1": ">=", "fpr": "<="}
_GRID = np.arange(1, 1000) / 1000
_FINE_GRID = 0.01 * 0.98 ** np.arange(1, 700)  # for false-positive rates, down to 1e-8


def read_requirements(texts: str | Iterable[str]) -> dict[str, float]:
    """Each metric's target.

    >>> read_requirements(["error <= 5%", "F1>=0.75"])
    {'error': 0.05, 'f1': 0.75}
    """
    forms = ", ".join(f"'{metric}{sign}T'" for metric, sign in SIGNS.items())
    allowed = f"texts of the forms {forms}, where T is the target, such as 0.05"
    if isinstance(texts, dict) or not isinstance(texts, Iterable):
        raise refuse("require", texts, allowed)
    targets: dict[str, float] = {}
    for text in [texts] if isinstance(texts, str) else texts:
        compact = "".join(str(text).lower().replace("≤", "<=").replace("≥", ">=").split())
        parts = re.fullmatch(r"(\w+)([<>]=)(\d*\.?\d+(?:e-\d{1,3})?)(%?)", compact)
        if not parts or SIGNS.get(parts[1]) != parts[2]:
            raise refuse("require", text, allowed)
        metric, _, number, percent_sign = parts.groups()
        value = Decimal(number) / 100 if percent_sign else Decimal(number)
        target = probability(f"the target of {metric}", float(value))
        if targets.setdefault(metric, target) != target:
            raise ValueError(f"{metric} has two targets, {targets[metric]:g} and {target:g}")
    return targets


class Counts(NamedTuple):
    false_positives: float
    false_negatives: float
    flagged: int
    items: int

    def fraction(self, metric: str) -> tuple[float, float]:
        """The metric's numerator and denominator."""
        true_positives = self.flagged - self.false_positives
        true_negatives = self.items - self.flagged - self.false_negatives
        mistakes = self.false_positives + self.false_negatives
        return {
            "precision": (true_positives, self.flagged),
            "recall": (true_positives, true_positives + self.false_negatives),
            "f1": (2 * true_positives, 2 * true_positives + mistakes),
            "fpr": (self.false_positives, self.false_positives + true_negatives),
        }[metric]


class Costs(NamedTuple):
    """A requirement is met if the mistakes' costs add up to at most `allowed`."""

    false_positive: float
    false_negative: float
    allowed: float


def costs_of(metric: str, rate: float, flagged: int, items: int) -> Costs:
    return {
        "precision": Costs(1, 0, (1 - rate) * flagged),
        "recall": Costs(1 - rate, rate, (1 - rate) * flagged),
        "f1": Costs(2 - rate, rate, 2 * (1 - rate) * flagged),
        "fpr": Costs(1 - rate, rate, rate * (items - flagged)),
    }[metric]


@dataclass(eq=False)
class Group:
    """The items on which a requirement must hold."""

    name: Hashable
    order: Order
    is_flagged: np.ndarray | None = None  # for every item of the pool

    @cached_property
    def halves(self) -> list[Order]:
        """The items that are not flagged, and those that are."""
        return self.order.split(np.asarray(self.is_flagged).view(np.uint8), 2)


@dataclass(eq=False)
class Losses:
    """A loss for every item of the pool, which is NaN where there is no label."""

    values: np.ndarray
    skipped: list[int]

    @cached_property
    def at_worst(self) -> np.ndarray:
        """For a forecast: an item that cannot be labelled will count as a mistake for good."""
        if not self.skipped:
            return self.values
        values = self.values.copy()
        values[self.skipped] = 1
        return values


@dataclass(eq=False)
class Row(ABC):
    """One metric in one group, given the labels so far."""

    group: Group
    metric: str
    target: float | None
    losses: Losses
    delta: float  # for the bound that can certify the target
    refuting_delta: float  # for the other bound
    # A rate that passes a test keeps passing it as more labels come, so a replay may share these.
    passed: set[tuple[str, float]] = field(default_factory=set)

    @property
    @abstractmethod
    def lower(self) -> float: ...

    @property
    @abstractmethod
    def upper(self) -> float: ...

    @property
    @abstractmethod
    def estimate(self) -> float: ...

    @abstractmethod
    def last_needed(self, target: float) -> int | None:
        """Roughly the last item to label before the target is certified, if it looks in reach."""

    @property
    def is_undefined(self) -> bool:
        return False

    @property
    def looks_missed(self) -> bool:
        """Whether the estimate is on the wrong side of the target."""
        if self.target is None:
            return False
        if SIGNS[self.metric] == "<=":
            return self.estimate > self.target
        return self.estimate < self.target

    @property
    def verdict(self) -> str:
        if self.target is None:
            return "open"
        if SIGNS[self.metric] == "<=":
            is_met = self.upper <= self.target
            is_missed = self.lower > self.target
        else:
            is_met = self.lower >= self.target
            is_missed = self.upper < self.target
        if is_missed:
            return "refuted"
        return "certified" if is_met else "open"

    def as_dict(self) -> dict[str, Any]:
        numbers = {"estimate": self.estimate, "lower": self.lower, "upper": self.upper}
        if self.is_undefined:
            numbers = dict.fromkeys(numbers, math.nan)
        target = math.nan if self.target is None else self.target
        names = {"group": self.group.name, "metric": self.metric}
        return {**names, **numbers, "target": target, "verdict": self.verdict}

    def as_texts(self) -> dict[str, str]:
        """The same for people. Each bound is rounded outwards, so that it still holds."""
        numbers = {
            "estimate": "none yet" if math.isnan(self.estimate) else f"{self.estimate:.4f}",
            "lower": str(rounded(self.lower, ROUND_FLOOR)),
            "upper": str(rounded(self.upper)),
        }
        if self.is_undefined:
            numbers = dict.fromkeys(numbers, "undefined")
        target = f"{SIGNS[self.metric]} {self.target:g}" if self.target else "none"
        names = {"group": str(self.group.name), "metric": self.metric}
        return {**names, **numbers, "target": target, "verdict": self.verdict}


class ErrorRow(Row):
    """The mean loss, where every item costs the same."""

    @cached_property
    def sample(self) -> Sample:
        return self.group.order.sample(self.losses.values)

    @cached_property
    def lower(self) -> float:
        return self.sample.lower(self.refuting_delta) / len(self.group.order)

    @cached_property
    def upper(self) -> float:
        return self.sample.upper(self.delta) / len(self.group.order)

    @property
    def estimate(self) -> float:
        return self.sample.estimate() / len(self.group.order)

    def last_needed(self, target: float) -> int | None:
        order = self.group.order
        step = order.sample(self.losses.at_worst).forecast(target * len(order), self.delta)
        return _item_at(order, step)


class _Mistakes:
    """One group's false positives and false negatives."""

    def __init__(self, group: Group, losses: np.ndarray) -> None:
        self._unflagged, self._flagged = group.halves
        self.false_positives = self._flagged.sample(losses)
        self.false_negatives = self._unflagged.sample(losses)
        self._both = group.order.sample(losses)
        drawn = group.order.positions[: len(self._both.losses)]
        self._step_is_flagged = np.asarray(group.is_flagged)[drawn]
        self._unit = group.order.least_weight

    def counts(self, false_positives: float, false_negatives: float) -> Counts:
        flagged = len(self._flagged)
        return Counts(false_positives, false_negatives, flagged, flagged + len(self._unflagged))

    def costs(self, metric: str, rate: float) -> Costs:
        flagged = len(self._flagged)
        return costs_of(metric, rate, flagged, flagged + len(self._unflagged))

    def weighted(self, costs: Costs) -> Sample:
        """The sample whose total loss is the cost of the mistakes."""
        fp_cost, fn_cost, _ = costs
        fp = self.false_positives
        fn = self.false_negatives
        step_costs = np.where(self._step_is_flagged, fp_cost, fn_cost)
        top = max(fp_cost / self._flagged.least_weight, fn_cost / self._unflagged.least_weight)
        return replace(
            self._both,
            losses=step_costs * self._both.losses,
            costs=step_costs,
            top=top * self._unit,
            order_range=fp_cost * fp.order_range + fn_cost * fn.order_range,
            known_range=fp_cost * fp.known_range + fn_cost * fn.known_range,
        )


class _PositiveClassRow(Row):
    """A metric of the positive class. Its losses are 1 for a false positive or a false negative."""

    @cached_property
    def _mistakes(self) -> _Mistakes:
        return _Mistakes(self.group, self.losses.values)

    def _value(self, false_positives: float, false_negatives: float) -> float:
        """With no denominator, a metric takes its worst value. So it is never certified."""
        counts = self._mistakes.counts(false_positives, false_negatives)
        numerator, denominator = counts.fraction(self.metric)
        if denominator == 0:
            return float(SIGNS[self.metric] == "<=")
        return numerator / denominator

    @property
    def is_undefined(self) -> bool:
        """Whether there is no denominator, whatever the missing labels are."""
        fp = self._mistakes.false_positives
        fn = self._mistakes.false_negatives
        return not any(
            self._mistakes.counts(false_positives, false_negatives).fraction(self.metric)[1]
            for false_positives in (fp.least, fp.most)
            for false_negatives in (fn.least, fn.most)
        )

    @property
    def estimate(self) -> float:
        mistakes = self._mistakes
        fp = mistakes.false_positives.estimate()
        fn = mistakes.false_negatives.estimate()
        numerator, denominator = mistakes.counts(fp, fn).fraction(self.metric)
        return numerator / denominator if denominator else math.nan


class PrecisionRow(_PositiveClassRow):
    """Only the flagged items matter, and they all cost the same."""

    @cached_property
    def lower(self) -> float:
        return self._value(self._mistakes.false_positives.upper(self.delta), 0)

    @cached_property
    def upper(self) -> float:
        return self._value(self._mistakes.false_positives.lower(self.refuting_delta), 0)

    def last_needed(self, target: float) -> int | None:
        _, flagged = self.group.halves
        allowed = self._mistakes.costs(self.metric, target).allowed
        step = flagged.sample(self.losses.at_worst).forecast(allowed, self.delta)
        return _item_at(flagged, step)


class ScannedRow(_PositiveClassRow):
    """Recall, F1 or the false-positive rate, whose costs depend on the rate that is tested.

    The evidence is not monotone in that rate. So a bound comes from testing the rates of a grid in
    turn, from the easy end, until the first one fails. That needs no correction for the grid.
    """

    @property
    def lower(self) -> float:
        return self._refuting_bound if SIGNS[self.metric] == "<=" else self._certifying_bound

    @property
    def upper(self) -> float:
        return self._certifying_bound if SIGNS[self.metric] == "<=" else self._refuting_bound

    @cached_property
    def _worst(self) -> float:
        return self._value(self._mistakes.false_positives.most, self._mistakes.false_negatives.most)

    @cached_property
    def _best(self) -> float:
        mistakes = self._mistakes
        return self._value(mistakes.false_positives.least, mistakes.false_negatives.least)

    @cached_property
    def _certifying_bound(self) -> float:
        return self._scan(self._worst, self._best, self._certifies)

    @cached_property
    def _refuting_bound(self) -> float:
        rate = self._scan(self._best, self._worst, self._refutes)
        # A rate that is refuted is itself ruled out, so the bound lies just beyond it.
        return rate if rate == self._best else math.nextafter(rate, self._worst)

    def _scan(self, start: float, end: float, passes: Callable[[float], bool]) -> float:
        """The last rate that passes, between the two values that the labels still allow."""
        rates = np.union1d(_GRID, [] if self.target is None else [self.target])
        if self.metric == "fpr":
            rates = np.union1d(rates, _FINE_GRID)
        rates = rates[(rates > min(start, end)) & (rates < max(start, end))]
        reached = start
        for rate in (rates if start < end else rates[::-1]).tolist():
            test = passes.__name__, rate
            if test not in self.passed and not passes(rate):
                break
            self.passed.add(test)
            reached = rate
        return reached

    def _certifies(self, rate: float) -> bool:
        costs = self._mistakes.costs(self.metric, rate)
        return self._mistakes.weighted(costs).shows_below(costs.allowed, self.delta)

    def _refutes(self, rate: float) -> bool:
        costs = self._mistakes.costs(self.metric, rate)
        return self._mistakes.weighted(costs).shows_above(costs.allowed, self.refuting_delta)

    @cached_property
    def verdict(self) -> str:
        # A scan stops before any rate that fails. So two tests often save both scans.
        target = self.target
        low, high = sorted([self._worst, self._best])
        is_unsettled = target is not None and low < target < high
        if target and is_unsettled and not (self._certifies(target) or self._refutes(target)):
            return "open"
        return super().verdict

    def last_needed(self, target: float) -> int | None:
        mistakes = _Mistakes(self.group, self.losses.at_worst)
        costs = mistakes.costs(self.metric, target)
        step = mistakes.weighted(costs).forecast(costs.allowed, self.delta)
        return _item_at(self.group.order, step)


ROW_TYPES: dict[str, Callable[..., Row]] = {
    "error": ErrorRow,
    "precision": PrecisionRow,
    "recall": ScannedRow,
    "f1": ScannedRow,
    "fpr": ScannedRow,
}


def _item_at(order: Order, step: int | None) -> int | None:
    return int(order.positions[step - 1]) if step else None
