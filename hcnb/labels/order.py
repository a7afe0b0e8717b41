"""The weighted random order in which an audit asks for labels, and any subset of it."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np

from hcnb.labels.items import pack, unpack
from hcnb.labels.sequential import Bets, Sample
from hcnb.plumbing.files import array_digest
from hcnb.plumbing.groups import indices_by_part

_EXTRA_REACH = 1000  # a sample has at most this many steps more than twice its labels


class Weights(NamedTuple):
    """Each item's weight is one of up to 256 values, so that a file keeps it in one byte."""

    levels: np.ndarray  # for each item, its place in `values`
    values: np.ndarray


def draw_order(
    positions: np.ndarray,
    weights: Weights,
    bets: Bets,
    seed: int,
    predictions: np.ndarray | None = None,
) -> dict[str, Any]:
    """Sample those items without replacement, in proportion to their weights.

    The result is stored, and never drawn again: NumPy may change its random streams.
    """
    positions = positions.astype(np.uint32)
    # The stream depends on what is audited. With a reused seed, a retrained model would otherwise
    # be tested beside the very items that it was trained on.
    audited = [positions, weights.levels]
    if predictions is not None:
        audited.append(predictions.astype("<u4"))
    key = bytes.fromhex(array_digest(*audited))
    stream = np.random.SeedSequence(seed, spawn_key=tuple(key))
    arrivals = np.random.default_rng(stream).exponential(size=len(positions))
    arrivals /= weights.values[weights.levels]
    order = arrivals.argsort()
    return {
        "positions": pack(positions[order]),
        "levels": pack(weights.levels[order]),
        "level_weights": weights.values.tolist(),
        "stakes": list(bets.stakes),
        "bet_weights": list(bets.weights),
    }


@dataclass(frozen=True)
class Order:
    """Some of the pool's items. Those that were not labelled beforehand are in a random order.

    Keep only a subset that is chosen without the labels, and it is still in such an order.
    """

    positions: np.ndarray  # in the order drawn
    weights: np.ndarray  # in the same order
    known: np.ndarray  # the positions of the items that were labelled beforehand
    bets: Bets

    @classmethod
    def from_content(cls, content: dict[str, Any], known: list[int]) -> Self:
        weights = np.array(content["level_weights"], float)[unpack(content["levels"])]
        bets = Bets(content["stakes"], content["bet_weights"])
        return cls(unpack(content["positions"]), weights, np.array(known, np.int64), bets)

    def __len__(self) -> int:
        return len(self.positions) + len(self.known)

    def split(self, parts: np.ndarray, count: int) -> list["Order"]:
        """Give each of `count` parts its own order. `parts` numbers every item's part, from 0."""
        steps = indices_by_part(parts[self.positions], count)
        known = indices_by_part(parts[self.known], count)
        return [
            Order(self.positions[some], self.weights[some], self.known[its_known], self.bets)
            for some, its_known in zip(steps, known, strict=True)
        ]

    def item_at(self, step: int | None) -> int | None:
        """Steps count from 1."""
        return int(self.positions[step - 1]) if step else None

    @cached_property
    def least_weight(self) -> float:
        return float(self.weights.min(initial=math.inf))

    @cached_property
    def _weight_left(self) -> np.ndarray:
        """Before each step, the weight of the items not yet drawn, in units of the least."""
        return (self.weights[::-1] / self.least_weight).cumsum()[::-1]

    def sample(self, losses: np.ndarray) -> Sample:
        """`losses` has a value for every item of the pool, which is NaN where there is no label."""
        in_order = losses[self.positions]
        labelled = np.flatnonzero(~np.isnan(in_order))
        # Any start of the order gives a valid bound. A label beyond this reach comes after so many
        # gaps that betting on it would gain nothing, and would take long in a large pool.
        within_reach = labelled[labelled < 2 * len(labelled) + _EXTRA_REACH]
        steps = within_reach.max(initial=-1) + 1
        return Sample(
            losses=in_order[:steps].copy(),
            weights=self.weights[:steps] / self.least_weight,
            weight_left=self._weight_left,
            order_range=_range_of_total(in_order),
            known_range=_range_of_total(losses[self.known]),
            bets=self.bets,
        )


def _range_of_total(losses: np.ndarray) -> np.ndarray:
    """The least and the most that the losses can add up to, where each NaN is from 0 to 1."""
    missing = np.isnan(losses)
    found = math.fsum(losses[~missing].tolist())
    return np.array([found, found + np.count_nonzero(missing)])
