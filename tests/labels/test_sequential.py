import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from hcnb.labels.order import Order
from hcnb.labels.sequential import Bets, Sample

BETS = Bets((0.9, 0.6, 0.3, 0.1), (0.3, 0.3, 0.3, 0.1))


def drawn(losses, weights):
    """`weights` are the whole pool's, in the order drawn. `losses` are those of the first items."""
    order = Order(np.arange(len(weights)), np.array(weights, float), np.empty(0, int), BETS)
    return order.sample(np.append(losses, [np.nan] * (len(weights) - len(losses))))


def orders(weights):
    """Every order of the items, with its probability."""
    for order in map(list, itertools.permutations(range(len(weights)))):
        yield order, np.prod(weights[order] / weights[order][::-1].cumsum()[::-1])


def chances_of_ever_failing(losses, weights, delta, withheld=()):
    """For the upper and the lower bound. The `withheld` items never get a label."""
    total = sum(losses)
    weights = np.array(weights, float)
    given = np.array(losses, float)
    given[list(withheld)] = np.nan
    failing = np.zeros(2)
    for order, chance in orders(weights):
        samples = [drawn(given[order][:t], weights[order]) for t in range(1, len(order))]
        failing[0] += chance * any(sample.upper(delta) < total - 1e-9 for sample in samples)
        failing[1] += chance * any(sample.lower(delta) > total + 1e-9 for sample in samples)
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
    sample = drawn(losses, weights)
    assert [sample.lower(0.05), sample.upper(0.05)] == pytest.approx([lower, upper], rel=2e-5)


@pytest.mark.parametrize("losses", [[1, 0, 0, 0, 0], [1, 1, 1, 0, 0], [0, 0.3, 1, 1, 1]])
@pytest.mark.parametrize("weights", [[1] * 5, [1, 1, 1, 6, 6], [6, 2, 1, 1, 1]])
def test_over_every_order_a_bound_ever_fails_with_probability_at_most_delta(losses, weights):
    assert (chances_of_ever_failing(losses, weights, 0.5) <= 0.5).all()


@pytest.mark.parametrize("withheld", [[0, 1], [3, 4], [0, 4]])
def test_so_it_does_whichever_labels_are_withheld(withheld):
    assert (chances_of_ever_failing([1, 1, 0, 0, 0], [1, 1, 1, 6, 6], 0.5, withheld) <= 0.5).all()


def test_that_enumeration_catches_a_bound_that_forgets_the_weights(monkeypatch):
    monkeypatch.setattr(Sample, "_means", lambda _, losses, total: np.full(len(losses), total / 5))
    assert chances_of_ever_failing([1, 1, 1, 0, 0], [1, 1, 1, 6, 6], 0.5)[0] > 0.5


@given(st.integers(0, 10**6), st.integers(1, 29), st.sampled_from([0, 0.3]))
def test_each_bound_is_the_first_total_on_a_grid_that_the_plain_products_reject(seed, count, gaps):
    rng = np.random.default_rng(seed)
    weights = np.append(1 + 3 * rng.random(29), 1)
    losses = np.where(rng.random(count) < gaps, np.nan, rng.random(count) ** 3)
    found = np.nansum(losses)
    totals = np.linspace(found, found + 30 - np.isfinite(losses).sum(), 3001)
    stakes = np.array(BETS.stakes)[:, None]
    last_label = np.flatnonzero(np.isfinite(losses)).max(initial=-1)

    def rejected(gap_loss, payoff):
        filled = np.nan_to_num(losses, nan=gap_loss)
        wealth = np.ones((len(stakes), len(totals)))
        ever = np.zeros(len(totals), bool)
        for t in range(last_label + 1):
            u = ((totals - filled[:t].sum()) / weights[t:].sum()).clip(0, 1 - 1e-9)
            wealth *= 1 + stakes * payoff(filled[t] / weights[t], u)
            ever |= np.array(BETS.weights) @ wealth >= 1 / 0.2
        return totals[ever]

    upper = rejected(1, lambda x, u: (u - x) / (1 - u)).min(initial=totals[-1])
    lower = rejected(0, lambda x, u: x - u).max(initial=totals[0])
    assert drawn(losses, weights).upper(0.2) == pytest.approx(upper, abs=0.011)
    assert drawn(losses, weights).lower(0.2) == pytest.approx(lower, abs=0.011)


def test_the_early_looks_agree_with_the_bounds():
    sample = drawn(np.random.default_rng(0).random(5000) < 0.2, np.ones(50_000))
    upper = sample.upper(0.05)
    lower = sample.lower(0.05)
    for gap in 1, 5000:
        assert sample.shows_below(upper + gap, 0.05) and not sample.shows_below(upper - gap, 0.05)
        assert sample.shows_above(lower - gap, 0.05) and not sample.shows_above(lower + gap, 0.05)


def test_the_estimate_is_unbiased():
    losses = np.array([0.2, 0.6, 0.4, 0.5, 0.3])
    weights = np.array([1, 1.5, 1, 1.2, 1])
    mean = sum(p * drawn(losses[o][:2], weights[o]).estimate() for o, p in orders(weights))
    assert mean == pytest.approx(losses.sum())


def test_the_estimate_ignores_stray_labels_far_ahead():
    losses = np.full(1000, np.nan)
    losses[:100] = np.arange(100) % 10 == 0
    plain = drawn(losses, np.ones(10_000)).estimate()
    losses[150::20] = 1
    assert drawn(losses, np.ones(10_000)).estimate() == plain == pytest.approx(1000, rel=0.01)


@given(st.lists(st.integers(0, 3), min_size=2, max_size=30), st.randoms())
def test_the_parts_of_an_order_keep_its_sequence_and_its_weights(parts, random):
    parts = np.array(parts)
    known, *positions = random.sample(range(len(parts)), len(parts))
    order = Order(np.array(positions), np.array(positions) + 1.0, np.array([known]), BETS)
    for part, own in enumerate(order.split(parts, 4)):
        assert own.positions.tolist() == [at for at in positions if parts[at] == part]
        assert own.weights.tolist() == (own.positions + 1).tolist()
        assert len(own) == np.count_nonzero(parts == part)
