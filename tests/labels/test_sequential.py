import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from hcnb._labels import sequential
from hcnb._labels.sequential import Draws, estimate_total, lower_total, upper_total


def drawn(losses, weights):
    """`weights` are the whole pool's, in the order drawn."""
    weights = np.array(weights, float)
    return Draws(np.array(losses, float), weights[: len(losses)], weights[::-1].cumsum()[::-1])


def orders(weights):
    """Every order of the items, with its probability."""
    for order in map(list, itertools.permutations(range(len(weights)))):
        yield order, np.prod(weights[order] / weights[order][::-1].cumsum()[::-1])


def chances_of_ever_failing(losses, weights, delta):
    losses, failing = np.array(losses, float), np.zeros(2)
    for order, chance in orders(np.array(weights, float)):
        steps = [drawn(losses[order][:t], np.array(weights)[order]) for t in range(1, len(order))]
        failing[0] += chance * any(upper_total(d, delta) < losses.sum() - 1e-9 for d in steps)
        failing[1] += chance * any(lower_total(d, delta) > losses.sum() + 1e-9 for d in steps)
    return failing


@pytest.mark.parametrize(
    "losses, weights, lower, upper",
    [
        ([0] * 100, [1] * 1000, 0, 40.072),
        (([0] * 9 + [1]) * 20, [1] * 10_000, 534.94, 1666.67),
        (([1] + [0] * 9) * 20, [4, 1] * 100 + [4] * 900 + [1] * 8900, 24.576, 629.136),
    ],
)
def test_the_reference_values(losses, weights, lower, upper):
    found = [bound(drawn(losses, weights), 0.05) for bound in (lower_total, upper_total)]
    assert found == pytest.approx([lower, upper], rel=2e-5)


@pytest.mark.parametrize("losses", [[1, 0, 0, 0, 0], [1, 1, 1, 0, 0], [0, 0.3, 1, 1, 1]])
@pytest.mark.parametrize("weights", [[1] * 5, [1, 1, 1, 6, 6], [6, 2, 1, 1, 1]])
def test_over_every_order_a_bound_ever_fails_with_probability_at_most_delta(losses, weights):
    assert (chances_of_ever_failing(losses, weights, 0.5) <= 0.5).all()


def test_that_enumeration_catches_a_bound_that_forgets_the_weights(monkeypatch):
    monkeypatch.setattr(Draws, "means", lambda d, total: np.full(len(d.losses), total / 5))
    assert chances_of_ever_failing([1, 1, 1, 0, 0], [1, 1, 1, 6, 6], 0.5)[0] > 0.5


@given(st.integers(0, 10**6), st.integers(1, 29))
def test_each_bound_is_the_first_total_on_a_grid_that_the_plain_products_reject(seed, count):
    rng = np.random.default_rng(seed)
    weights, losses = np.append(1 + 3 * rng.random(29), 1), rng.random(count) ** 3
    totals = np.linspace(losses.sum(), losses.sum() + 30 - count, 3001)
    bets = sequential._BETS[:, None]
    wealth, rejected = np.ones((2, 4, len(totals))), np.zeros((2, len(totals)), bool)
    for t, x in enumerate(losses / weights[:count]):
        u = ((totals - losses[:t].sum()) / weights[t:].sum()).clip(0, 1 - 1e-9)
        wealth *= [1 + bets * (u - x) / (1 - u), 1 + bets * (x - u)]
        rejected |= np.array([0.3, 0.3, 0.3, 0.1]) @ wealth >= 1 / 0.2
    upper = totals[rejected[0]].min(initial=totals[-1])
    lower = totals[rejected[1]].max(initial=totals[0])
    assert upper_total(drawn(losses, weights), 0.2) == pytest.approx(upper, abs=0.011)
    assert lower_total(drawn(losses, weights), 0.2) == pytest.approx(lower, abs=0.011)


def test_the_estimate_is_unbiased():
    losses, weights = np.array([0.2, 0.6, 0.4, 0.5, 0.3]), np.array([1, 1.5, 1, 1.2, 1])
    mean = sum(p * estimate_total(drawn(losses[o][:2], weights[o])) for o, p in orders(weights))
    assert mean == pytest.approx(losses.sum())
