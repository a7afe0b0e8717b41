import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import optimize, special, stats
from scipy.special import rel_entr

import hcnb
from tests.notebooks.cells import definitions

baselines = definitions(
    "ablations",
    "baselines",
    hcnb=hcnb,
    np=np,
    optimize=optimize,
    special=special,
    uniform=hcnb.uniform,
)


def kl(q, x):
    return rel_entr(q, x) + rel_entr(1 - q, 1 - x)


@given(st.floats(0, 1), st.floats(0, 300), st.integers(20, 480))
def test_begins_bound_is_the_last_point_of_a_grid_within_its_budget(q, divergence, m):
    b = m / 500
    x = np.linspace(q, 1 - b * (1 - q), 20_001)
    distance = kl(q, x) + (1 - b) / b * kl(((x - b * q) / (1 - b)).clip(0, 1), x)
    budget = (divergence + math.log(3 * math.log(m) * math.sqrt(m * (1 - b)) / 0.05)) / m
    expected = x[distance <= budget].max(initial=q)
    assert -1e-9 <= baselines.begin_transductive(q, divergence, m, 500, 0.05) - expected <= 1e-4


def test_outside_its_range_begins_bound_counts_every_unlabelled_point_as_wrong():
    assert baselines.begin_transductive(0.0, 0, 10, 100, 0.05) == pytest.approx(0.9)
    assert baselines.begin_transductive(0.25, 0, 100, 100, 0.05) == 0.25


def test_the_pac_bayes_bounds_hold_for_the_best_of_many_coins_and_need_their_divergence():
    rng, (coins, points, m), delta = np.random.default_rng(0), (2000, 200, 50), 0.2
    losses = rng.random((coins, points)) < 0.5
    failures = np.zeros((2, 2))
    for _ in range(200):
        seen = losses[:, rng.choice(points, m, replace=False)].mean(axis=1)
        q, risk = seen.min(), losses[seen.argmin()].mean()
        for row, divergence in enumerate((math.log(coins), 0)):
            failures[row, 0] += baselines.pac_bayes_kl(q, divergence, m, delta) < risk
            failures[row, 1] += baselines.begin_transductive(q, divergence, m, points, delta) < risk
    assert (failures[0] <= delta * 200).all() and (failures[1] > delta * 200).all()


@pytest.mark.parametrize("risk", [0.01, 0.2, 0.7])
def test_the_held_out_bound_fails_with_probability_at_most_delta(risk):
    too_low = [k for k in range(301) if baselines.held_out(k, 300, 0.05) < risk]
    assert 0.02 < stats.binom.pmf(too_low, 300, risk).sum() <= 0.05


def test_the_divergence_is_the_sum_of_integrals():
    means, stds, prior = np.array([0.3, -1.0]), np.array([0.5, 2.0]), stats.norm(0, 1.5)
    expected = sum(-q.entropy() - q.expect(prior.logpdf) for q in map(stats.norm, means, stds))
    sums = np.sum(stds**2), np.log(stds**2).sum(), np.sum(means**2)
    assert baselines.gaussian_divergence(2, *sums, 1.5) == pytest.approx(expected)


def test_a_finite_class_has_32_bits_a_weight():
    gap = math.sqrt((32_000_001 * math.log(2) - math.log(0.05)) / 2e4)
    assert baselines.finite_class(0.1, 10**6, 10**4, 0.05) == pytest.approx(0.1 + gap)


@given(st.integers(0, 10**6), st.floats(0.1, 10))
def test_the_lipschitz_constant_holds_on_aligned_networks(seed, radius):
    """Positive weights and one unit a layer come closest to it."""
    rng, x = np.random.default_rng(seed), 3.0

    def logit(weights):
        value = x
        for weight, bias in weights:
            value = max(value, 0) * weight + bias
        return value

    a, b = (radius * w / np.linalg.norm(w) for w in rng.random((2, 3, 2)))
    limit = baselines.lipschitz_constant(radius, 3, x) * np.linalg.norm(a - b)
    assert abs(logit(a) - logit(b)) <= limit


def test_the_covering_bound_exceeds_the_complexity_of_a_class_that_it_can_bound():
    """Ramp losses of x -> w x with |w| <= 1, whose complexity is simulated on a grid of w."""
    rng, m = np.random.default_rng(0), 2000
    values = np.clip(1 - np.outer(np.linspace(-1, 1, 41), rng.uniform(-1, 1, m)), 0, 1)
    complexity = (values @ rng.choice([-1, 1], (m, 200))).max(axis=0).mean() / m
    confidence = math.sqrt(math.log(20) / (2 * m))
    assert 2 * complexity + confidence < baselines.covering(0, 1, 1, m, 0.05) < 0.3


def test_the_random_subsets_residuals_are_the_notebooks_formulas():
    rng = np.random.default_rng(0)
    losses = rng.random((60, 40)) < rng.random((60, 1)) ** 4
    bounds, norms, k = hcnb.risk_bounds(losses, 5), np.sqrt(losses.mean(axis=1)), 7
    c = bounds.constants
    exact = (bounds.eer - c.sigma**2 * (1 - c.eta**2)) / k, (c.sigma * c.eta) ** 2 / k
    for chances, expected in zip((np.full(60, 1 / 60), norms / norms.sum()), exact, strict=True):
        picked = rng.choice(60, (4000, k), p=chances)
        fitted = (losses[picked] / (60 * chances[picked, None])).mean(axis=1)
        assert np.mean((fitted - losses.mean(axis=0)) ** 2) == pytest.approx(expected, rel=0.05)


def test_the_reference_values():
    assert baselines.pac_bayes_kl(0.2, 5, 250, 0.05) == pytest.approx(0.336808, abs=1e-6)
    assert baselines.begin_transductive(0.2, 5, 250, 500, 0.05) == pytest.approx(0.305051, abs=1e-6)
