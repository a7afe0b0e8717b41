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
from decimal import ROUND_FLOOR
from functools import cached_property
from itertools import product
from typing import Any, NamedTuple

import numpy as np

from hcnb.certificate import rounded
from hcnb.labels.order import Order
from hcnb.labels.sequential import Sample
from hcnb.plumbing.checks import probability, refuse
from hcnb.plumbing.text import read_number

SIGNS = {"error": "<=", "precision": ">=", "recall": ">=", "f1": ">=", "fpr": "<="}
_GRID = np.arange(1, 1000) / 1000
_FINE_GRID = 0.01 * 0.98 ** np.arange(1, 700)  # for false-positive rates, down to 1e-8


def read_requirements(texts: str | Iterable[str]) -> dict[str, float]:
    """Return the target for each metric.

    >>> read_requirements(["error <= 5%", "F1>=0.75"])
    {'error': 0.05, 'f1': 0.75}
    """
    forms = ", ".join(f"'{metric}{sign}T'" for metric, sign in SIGNS.items())
    allowed = f"texts of the forms {forms}, where T is the target, such as 0.05"
    if isinstance(texts, dict) or not isinstance(texts, Iterable):
        raise refuse("require", texts, allowed)
    if isinstance(texts, str):
        texts = [texts]
    targets: dict[str, float] = {}
    for text in texts:
        compact = "".join(str(text).lower().replace("≤", "<=").replace("≥", ">=").split())
        parts = re.fullmatch(r"(\w+)([<>]=)(.+)", compact)
        value = read_number(parts[3]) if parts else None
        if not parts or value is None or SIGNS.get(parts[1]) != parts[2]:
            raise refuse("require", text, allowed)
        metric = parts[1]
        target = probability(f"the target of {metric}", float(value))
        if targets.setdefault(metric, target) != target:
            raise ValueError(f"{metric} has two targets, {targets[metric]:g} and {target:g}")
    return targets


def fraction_of(metric: str, fp: float, fn: float, flagged: int, items: int) -> tuple[float, float]:
    """A metric's numerator and denominator, at `fp` false positives and `fn` false negatives."""
    true_positives = flagged - fp
    true_negatives = items - flagged - fn
    return {
        "precision": (true_positives, flagged),
        "recall": (true_positives, true_positives + fn),
        "f1": (2 * true_positives, 2 * true_positives + (fp + fn)),
        "fpr": (fp, fp + true_negatives),
    }[metric]


class Costs(NamedTuple):
    """A requirement is met if the mistakes' costs add up to at most `allowed`."""

    false_positive: float
    false_negative: float
    allowed: float


def costs_of(metric: str, rate: float, flagged: int, items: int) -> Costs:
    """The costs that test the target `rate`, where `flagged` of the `items` are flagged."""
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
        """The losses for a forecast. An item that cannot be labelled will always count as 1."""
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
    # The tests that each rate has passed. More labels undo none, so a replay hands them on.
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
        """Whether the metric has no denominator, whatever the missing labels are."""
        return False

    @property
    def is_lower_better(self) -> bool:
        return SIGNS[self.metric] == "<="

    def misses(self, value: float) -> bool:
        """Whether the metric would miss its target at that value."""
        if self.target is None:
            return False
        return value > self.target if self.is_lower_better else value < self.target

    @property
    def verdict(self) -> str:
        if self.target is None:
            return "open"
        if self.is_lower_better:
            is_met = self.upper <= self.target
            is_missed = self.misses(self.lower)
        else:
            is_met = self.lower >= self.target
            is_missed = self.misses(self.upper)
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
        """The row for people to read. Each bound is rounded outwards, so that it still holds."""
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
        return order.item_at(step)


class _Mistakes:
    """One group's false positives and false negatives."""

    def __init__(self, group: Group, losses: np.ndarray) -> None:
        self._unflagged, self._flagged = group.halves
        self.false_positives = self._flagged.sample(losses)
        self.false_negatives = self._unflagged.sample(losses)
        self._both = group.order.sample(losses)
        drawn = group.order.positions[: len(self._both.losses)]
        self._step_is_flagged = np.asarray(group.is_flagged)[drawn]
        self._unit = group.order.least_weight  # a sample's weights are multiples of it
        self._size = len(group.order)

    def fraction(self, metric: str, fp: float, fn: float) -> tuple[float, float]:
        return fraction_of(metric, fp, fn, len(self._flagged), self._size)

    def costs(self, metric: str, rate: float) -> Costs:
        return costs_of(metric, rate, len(self._flagged), self._size)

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

    def _value(self, fp: float, fn: float) -> float:
        """The metric at those false positives and false negatives.

        With no denominator, it takes its worst value, and so is never certified.
        """
        numerator, denominator = self._mistakes.fraction(self.metric, fp, fn)
        if denominator == 0:
            return 1.0 if self.is_lower_better else 0.0
        return numerator / denominator

    @property
    def is_undefined(self) -> bool:
        fp = self._mistakes.false_positives
        fn = self._mistakes.false_negatives
        for extremes in product([fp.least, fp.most], [fn.least, fn.most]):
            _, denominator = self._mistakes.fraction(self.metric, *extremes)
            if denominator:
                return False
        return True

    @property
    def estimate(self) -> float:
        mistakes = self._mistakes
        fp = mistakes.false_positives.estimate()
        fn = mistakes.false_negatives.estimate()
        numerator, denominator = mistakes.fraction(self.metric, fp, fn)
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
        return flagged.item_at(step)


class ScannedRow(_PositiveClassRow):
    """Recall, F1 or the false-positive rate, whose costs depend on the rate that is tested.

    The evidence is not monotone in that rate. So a bound comes from testing the rates of a grid in
    turn, from the easy end, until the first one fails. That needs no correction for the grid.
    """

    @property
    def lower(self) -> float:
        return self._refuting_bound if self.is_lower_better else self._certifying_bound

    @property
    def upper(self) -> float:
        return self._certifying_bound if self.is_lower_better else self._refuting_bound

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
        """Test the rates from `start` towards `end`, and return the last before one fails."""
        rates = np.union1d(_GRID, [] if self.target is None else [self.target])
        if self.metric == "fpr":
            rates = np.union1d(rates, _FINE_GRID)
        rates = rates[(rates > min(start, end)) & (rates < max(start, end))]
        if start > end:
            rates = rates[::-1]
        reached = start
        for rate in rates.tolist():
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
        # If the target itself fails both tests, neither scan can get past it, and we skip them.
        target = self.target
        low, high = sorted([self._worst, self._best])
        if (
            target
            and low < target < high
            and not (self._certifies(target) or self._refutes(target))
        ):
            return "open"
        return super().verdict

    def last_needed(self, target: float) -> int | None:
        mistakes = _Mistakes(self.group, self.losses.at_worst)
        costs = mistakes.costs(self.metric, target)
        step = mistakes.weighted(costs).forecast(costs.allowed, self.delta)
        return self.group.order.item_at(step)


ROW_TYPES: dict[str, Callable[..., Row]] = {
    "error": ErrorRow,
    "precision": PrecisionRow,
    "recall": ScannedRow,
    "f1": ScannedRow,
    "fpr": ScannedRow,
}
