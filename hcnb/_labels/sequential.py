"""Bounds on a pool's total loss that hold after every label at once. See docs/few-labels.md.

Items are drawn without replacement, in proportion to weights whose smallest is 1. With W_t the
weight not yet drawn and S_t the loss found before step t, X_t = loss_t / weight_t has the mean
u_t = (K - S_t) / W_t if the total is K. Betting on that gives martingales, and Ville's inequality.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from hcnb._bounds.concentration import log_growth, upper_root

_BETS = np.array([0.9, 0.6, 0.3, 0.1])
_BELOW_1 = 1 - 1e-12
_FORECAST_STEPS = 300


class Draws(NamedTuple):
    """The first t items of the random order, which are all labelled."""

    losses: np.ndarray
    weights: np.ndarray
    weight_left: np.ndarray  # W, for every item of the pool and not only for these
    bet_weights: tuple[float, ...] = (0.3, 0.3, 0.3, 0.1)

    @property
    def scaled(self) -> np.ndarray:
        return self.losses / self.weights

    def means(self, total: float) -> np.ndarray:
        found = self.losses.cumsum() - self.losses
        return ((total - found) / self.weight_left[: len(found)]).clip(0, 1)

    def growth_if_below(self, total: float) -> np.ndarray:
        """By bet and step. The bets gain where the true total is below this one."""
        return log_growth(_BETS, (1 - self.scaled) / (1 - self.means(total).clip(max=_BELOW_1)))

    def growth_if_above(self, total: float) -> np.ndarray:
        return log_growth(_BETS, 1 + self.scaled - self.means(total))


def upper_total(draws: Draws, delta: float) -> float:
    """At least the pool's total loss, at every step at once, with probability 1 - delta.

    >>> round(upper_total(Draws(np.zeros(100), np.ones(100), np.arange(1000, 0, -1)), 0.05), 3)
    40.072
    """
    found, unseen = math.fsum(draws.losses), len(draws.weight_left) - len(draws.losses)
    return found + unseen * _first_rejected(
        draws, lambda x: draws.growth_if_below(found + unseen * x), delta
    )


def lower_total(draws: Draws, delta: float) -> float:
    """At most that total, likewise."""
    found, unseen = math.fsum(draws.losses), len(draws.weight_left) - len(draws.losses)
    share = _first_rejected(draws, lambda x: draws.growth_if_above(found + unseen * (1 - x)), delta)
    return found + unseen * (1 - share)


def _first_rejected(draws: Draws, growth: Callable[[float], np.ndarray], delta: float) -> float:
    """The least x in [0, 1] at which the bets have ever reached 1 / delta; else 1."""
    return upper_root(lambda x: _log_wealth(draws, growth(x)).max(initial=0) + math.log(delta), 0.0)


def _log_wealth(draws: Draws, growth: np.ndarray) -> np.ndarray:
    each = growth.cumsum(axis=1)
    most = each.max(axis=0)
    return most + np.log(np.array(draws.bet_weights) @ np.exp(np.maximum(each - most, -50)))


def estimate_total(draws: Draws) -> float:
    """Des Raj's unbiased estimate, kept within what the labels allow. It is no bound."""
    if not (count := len(draws.losses)):
        return 0.0
    found = draws.losses.cumsum()
    each = found - draws.losses + draws.scaled * draws.weight_left[:count]
    return float(np.clip(each.mean(), found[-1], found[-1] + len(draws.weight_left) - count))


def labels_to_certify(draws: Draws, estimate: float, allowed: float, delta: float) -> int | None:
    """Roughly how many more labels bring the upper total to `allowed`, if `estimate` is the truth.

    None if it is above `allowed`. The bets are followed forward at their expected growth.
    """
    count, scaled = len(draws.losses), draws.scaled
    unseen = len(draws.weight_left) - count
    if estimate > allowed or not unseen:
        return None
    steps = np.unique(np.geomspace(1, unseen, _FORECAST_STEPS).astype(int))
    mean = max(0.0, estimate - draws.losses.sum()) / draws.weight_left[count]
    size = max(mean, scaled @ scaled / scaled.sum() if scaled.any() else 1.0)  # of a typical loss
    allowed_means = mean + (allowed - estimate) / draws.weight_left[count + steps - 1]
    odds = 1 / (1 - allowed_means.clip(max=_BELOW_1))
    chance = mean / size
    growth = chance * log_growth(_BETS, (1 - size) * odds) + (1 - chance) * log_growth(_BETS, odds)
    growth *= np.diff(steps, prepend=0)
    growth[:, 0] += draws.growth_if_below(allowed).sum(axis=1)
    is_enough = _log_wealth(draws, growth) >= -math.log(delta)
    return int(steps[is_enough.argmax()]) if is_enough.any() else unseen
