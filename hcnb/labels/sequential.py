"""Bounds on a pool's total loss that hold after every label at once.

Items are drawn without replacement, in proportion to weights that were fixed beforehand. If the
total loss were K, the next item's scaled loss would have a mean that we can compute. Bets against
that mean form a martingale, and Ville's inequality says that it rarely grows large if K is true.
docs/audit-guarantees.md has the proof, in the same symbols. At each step, W is the weight of the
items not yet drawn, X is the drawn item's loss over its weight, and u is the mean of X if the total
is K. The evidence against K is the logarithm of the most wealth that the bets have ever had.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np

from hcnb.concentration import log_growth, upper_root

_BELOW_1 = 1 - 1e-12
_NEGLIGIBLE = -50  # the logarithm of a share of the wealth; exp is slow where it underflows
_FORECAST_POINTS = 300
_FIRST_LOOK = 500  # steps; a total that is far from the truth is usually rejected within these
_ANSWERED_SHARE = 0.25  # where fewer are answered, labels were probably not chosen at random


class Bets(NamedTuple):
    """Each bet stakes a fixed share of its wealth on every item."""

    stakes: Sequence[float]
    weights: Sequence[float]  # each bet's wealth at the start; they sum to 1

    def log_growth(self, payoffs: np.ndarray) -> np.ndarray:
        """The logarithm of how wealth grows, with a row for each bet and a column for each step."""
        return log_growth(np.array(self.stakes), payoffs)

    def log_wealth(self, growth: np.ndarray) -> np.ndarray:
        """The logarithm of all the bets' wealth together, after each step."""
        each = growth.cumsum(axis=1)
        richest = each.max(axis=0)
        shares = np.exp(np.maximum(each - richest, _NEGLIGIBLE))
        return richest + np.log(np.array(self.weights) @ shares)


@dataclass(frozen=True)
class Sample:
    """The start of the random order, and what the labels say about the total loss.

    A step whose item has no label is a gap. A gap counts as its largest possible loss in an upper
    bound, and as 0 in a lower bound. So the reason why a label is missing does not matter.
    """

    losses: np.ndarray  # for each step; NaN in a gap
    weights: np.ndarray  # for each step
    weight_left: np.ndarray  # W, before each step, up to the end of the whole order
    order_range: np.ndarray  # the least and the most that the items of the order can total
    known_range: np.ndarray  # the same for the items that were labelled beforehand
    bets: Bets
    costs: np.ndarray | float = 1.0  # each step's largest possible loss
    top: float = 1.0  # the largest cost / weight of any item in the order

    @property
    def least(self) -> float:
        """The total if no item without a label has any loss."""
        return float(self.known_range[0] + self.order_range[0])

    @property
    def most(self) -> float:
        """The total if every item without a label has its largest loss."""
        return float(self.known_range[1] + self.order_range[1])

    def upper(self, delta: float) -> float:
        """An upper bound on the total. With probability 1 - delta, it holds at every step."""
        low, high = self.order_range
        # Nearly always, the bound lies above the total that counts every gap at its worst.
        with_gaps = low + self._gaps_at_worst()
        if self._evidence_below(with_gaps) >= -math.log(delta):
            high = with_gaps
        else:
            low = with_gaps
        width = high - low
        share = _first_rejected(lambda x: self._evidence_below(low + width * x), delta)
        return float(self.known_range[1] + (low + width * share))

    def lower(self, delta: float) -> float:
        """A lower bound on the total. With probability 1 - delta, it holds at every step."""
        low, high = self.order_range
        without_gaps = high - self._gaps_at_worst()
        if self._evidence_above(without_gaps) >= -math.log(delta):
            low = without_gaps
        else:
            high = without_gaps
        width = high - low
        share = _first_rejected(lambda x: self._evidence_above(low + width * (1 - x)), delta)
        return float(self.known_range[0] + (low + width * (1 - share)))

    def _gaps_at_worst(self) -> float:
        return float((np.isnan(self.losses) * self.costs).sum())

    def shows_below(self, total: float, delta: float) -> bool:
        """Whether the bets reject every total from this one up."""
        rest = total - self.known_range[1]
        return any(look._evidence_below(rest) >= -math.log(delta) for look in self._looks())

    def shows_above(self, total: float, delta: float) -> bool:
        """Whether the bets reject every total from this one down."""
        rest = total - self.known_range[0]
        return any(look._evidence_above(rest) >= -math.log(delta) for look in self._looks())

    def _looks(self) -> list[Self]:
        """Longer and longer starts of the sample. If a short one has the evidence, we can stop."""
        looks = []
        steps = _FIRST_LOOK
        while 2 * steps < len(self.losses):
            looks.append(self._first(steps))
            steps *= 4
        return [*looks, self]

    def _first(self, steps: int) -> Self:
        costs = np.broadcast_to(self.costs, self.losses.shape)[:steps]
        return replace(self, losses=self.losses[:steps], weights=self.weights[:steps], costs=costs)

    def _scaled(self, losses: np.ndarray) -> np.ndarray:
        """The X of each step, which lies in [0, 1]."""
        return losses / (self.weights * self.top)

    def _means(self, losses: np.ndarray, total: float) -> np.ndarray:
        """The u of each step, if the order's items have this total."""
        found_before = losses.cumsum() - losses
        weight_left = self.weight_left[: len(losses)] * self.top
        return ((total - found_before) / weight_left).clip(0, 1)

    def _growth_below(self, losses: np.ndarray, total: float) -> np.ndarray:
        """These bets gain where the true total is below the given one."""
        means = self._means(losses, total).clip(max=_BELOW_1)
        return self.bets.log_growth((1 - self._scaled(losses)) / (1 - means))

    def _evidence_below(self, total: float) -> float:
        """The evidence that the true total is below the given one."""
        losses = np.where(np.isnan(self.losses), self.costs, self.losses)
        return self.bets.log_wealth(self._growth_below(losses, total)).max(initial=0)

    def _evidence_above(self, total: float) -> float:
        """The evidence that the true total is above the given one."""
        losses = np.where(np.isnan(self.losses), 0, self.losses)
        payoffs = 1 + self._scaled(losses) - self._means(losses, total)
        return self.bets.log_wealth(self.bets.log_growth(payoffs)).max(initial=0)

    def estimate(self) -> float:
        """Des Raj's estimate of the total. It is no bound, and it is NaN before the first label."""
        sample = self.without_stragglers()
        if not len(sample.losses) and self.order_range[0] < self.order_range[1]:
            return math.nan
        return float(self.known_range.mean() + sample._order_estimate())

    def without_stragglers(self) -> Self:
        """Cut the sample where its labels thin out.

        Labels far ahead of the others, such as two models' disagreements, are not typical.
        """
        # The surplus rises wherever more than that share of the steps have a label.
        surplus = np.where(np.isnan(self.losses), -_ANSWERED_SHARE, 1 - _ANSWERED_SHARE).cumsum()
        return self._first(int(np.append(0, surplus).argmax()))

    def _order_estimate(self) -> float:
        losses = np.nan_to_num(self.losses)
        found_before = losses.cumsum() - losses
        each = found_before + losses / self.weights * self.weight_left[: len(losses)]
        answered = each[~np.isnan(self.losses)]
        return float(np.clip(answered.mean() if len(answered) else 0, *self.order_range))

    def forecast(self, allowed: float, delta: float, forgiven: float = 0.0) -> int | None:
        """Roughly the step at which the upper bound will reach `allowed`.

        It is None if the estimated total is above `allowed`. A caller who does not want to give up
        after one early error passes forgiven=1. The estimate then ignores that much of the loss.
        """
        sample = self.without_stragglers()
        found = np.nansum(sample.losses)
        estimate = sample._order_estimate() * (1 - forgiven / max(forgiven, found, 1))
        allowed -= self.known_range[1]
        if estimate > allowed:
            return None
        if len(sample.losses) == len(self.weight_left):
            return len(sample.losses)
        return len(sample.losses) + sample._further_steps(estimate, allowed, delta)

    def _further_steps(self, estimate: float, allowed: float, delta: float) -> int:
        """Follow the bets forward at their expected growth, if `estimate` is the true total."""
        done = len(self.losses)
        ahead = self.weight_left[done:]
        steps = np.unique(np.geomspace(1, len(ahead), _FORECAST_POINTS).astype(int))
        mean = max(0.0, estimate - np.nansum(self.losses)) / (ahead[0] * self.top)
        allowed_means = mean + (allowed - estimate) / (ahead[steps - 1] * self.top)
        odds = 1 / (1 - allowed_means.clip(max=_BELOW_1))

        # Each future X is taken to be either 0 or one typical size.
        seen = self._scaled(np.nan_to_num(self.losses))
        size = max(mean, seen @ seen / seen.sum() if seen.any() else 1.0)
        chance = mean / size
        growth = chance * self.bets.log_growth((1 - size) * odds)
        growth += (1 - chance) * self.bets.log_growth(odds)
        growth *= np.diff(steps, prepend=0)

        expected = np.where(np.isnan(self.losses), mean * self.weights * self.top, self.losses)
        growth[:, 0] += self._growth_below(expected, allowed).sum(axis=1)
        is_enough = self.bets.log_wealth(growth) >= -math.log(delta)
        return int(steps[is_enough.argmax()]) if is_enough.any() else len(ahead)


def _first_rejected(evidence: Callable[[float], float], delta: float) -> float:
    """The least x in [0, 1] at which the bets' wealth has ever reached 1 / delta, or else 1."""
    return upper_root(lambda x: evidence(x) + math.log(delta), 0.0)
