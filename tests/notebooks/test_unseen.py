"""Pick-to-Learn, as the ablations notebook writes it."""

import math
from functools import cache

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import optimize, special

from tests.notebooks.cells import definitions


def margins_of(network, x, y):
    return ((2 * y - 1) * network(x)[:, 0]).numpy()


@cache
def notebook():
    baselines = definitions("ablations", "baselines", np=np, optimize=optimize, special=special)
    return definitions("ablations", "unseen", torch=torch, margins_of=margins_of, **vars(baselines))


@pytest.mark.parametrize(
    "k, n, delta, expected",
    [
        (0, 1000, 0.01, 0.006450),
        (100, 1000, 0.035, 0.132898),
        (1000, 60000, 0.05, 0.018483),
        (9, 9, 0.05, 1),
    ],
)
def test_reference_values(k, n, delta, expected):
    assert notebook().compression_bound(k, n, delta) == pytest.approx(expected, abs=1e-6)


@given(st.integers(0, 20), st.integers(1, 20))
def test_the_bound_solves_its_equation(k, more):
    n = k + more
    t = notebook().compression_bound(k, n, 0.1)
    terms = (math.comb(i, k) / math.comb(n, k) / (1 - t) ** (n - i) for i in range(k, n))
    assert 0.1 / n * sum(terms) == pytest.approx(1) and t > k / n


class Nearest:
    """The label of the nearest picked point. Its margins are all 1 or -1, so ties are common."""

    x, y = torch.zeros(1, 1), torch.zeros(1)

    def __call__(self, x):
        return 2 * self.y[(x - self.x.T).abs().argmin(dim=1), None] - 1

    def retrain(self, x, y):
        self.x, self.y = x, y.float()


def learn(x, max_rounds):
    x, network = torch.tensor(x).float()[:, None], Nearest()
    found = notebook().pick_to_learn(
        network, x, (5 * x[:, 0]).long() % 2, Nearest.retrain, 2, max_rounds
    )
    return network, *found


@given(st.integers(0, 10**6), st.sampled_from([0, 2, 30]))
def test_removing_points_that_were_not_picked_changes_nothing(seed, max_rounds):
    x = (rng := np.random.default_rng(seed)).random(40)
    _, picked, left = learn(x, max_rounds)
    kept = rng.permutation(np.union1d(picked + left, rng.choice(40, 15)).astype(int))
    _, again, left_again = learn(x[kept], max_rounds)
    assert kept[again].tolist() == picked and kept[left_again].tolist() == left


@pytest.mark.parametrize("max_rounds", [1, 30])
def test_the_guarantee_holds_in_repeated_trials(max_rounds):
    rng, grid = np.random.default_rng(0), torch.linspace(0, 0.9999, 5000)[:, None]
    failures = naive = 0
    for _ in range(100):
        network, picked, left = learn(rng.random(100), max_rounds)
        risk = ((network(grid) > 0) != (5 * grid).long() % 2).float().mean()
        failures += risk > notebook().compression_bound(len(picked + left), 100, 0.1)
        naive += risk > len(left) / 100
    assert failures <= 10 < naive


def test_k_counts_the_mistakes_that_remain_after_the_last_round(monkeypatch):
    """This learner never improves, so each of its mistakes is either picked or left over."""
    true_error = 0.6
    # A point's only feature is its margin.
    x = torch.from_numpy(np.random.default_rng(0).random((2000, 1)) - true_error)
    points = x, torch.ones(2000)
    try_both_ways = notebook().try_both_ways
    monkeypatch.setitem(try_both_ways.__globals__, "fit", lambda *_, **__: None)
    held_out, coreset = try_both_ways(torch.nn.Identity(), points, points, points)
    most_picked = 16 * 30
    assert coreset["count"] == held_out["count"] > 2 * most_picked
    assert notebook().compression_bound(coreset["count"], coreset["kept"], 0.05) > true_error
