import itertools
import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.distance import cdist
from scipy.stats import binom

from hcnb import uniform

GRID_POINTS = st.lists(st.tuples(st.integers(0, 4), st.integers(0, 4)), min_size=1, max_size=7)


def subsets(count):
    return (list(s) for k in range(1, count + 1) for s in itertools.combinations(range(count), k))


@given(GRID_POINTS, st.sampled_from([0, 1, 1.5, 2, 3]))
def test_covering_and_packing_match_brute_force(points, eps):
    close = cdist(points, points) <= eps
    covers = [s for s in subsets(len(points)) if close[s].any(axis=0).all()]
    packings = [s for s in subsets(len(points)) if close[np.ix_(s, s)].sum() == len(s)]
    covering, packing = uniform.covering_number(points, eps), uniform.packing_number(points, eps)
    assert (covering, packing) == (len(covers[0]), len(packings[-1]))
    assert uniform.packing_number(points, 2 * eps) <= covering <= packing
    greedy = uniform.greedy_cover(points, eps).tolist()
    assert greedy in covers and greedy in packings


def test_the_finite_class_bound_holds_for_fair_coins():
    gaps = abs(np.arange(201) / 200 - 0.5)
    one_fails = binom.pmf(np.arange(201), 200, 0.5)[gaps > uniform.finite_class_bound(1000, 200)]
    assert 1 - (1 - one_fails.sum()) ** 1000 == pytest.approx(0.0035, abs=1e-4)


def test_a_class_may_be_larger_than_any_float():
    assert uniform.finite_class_bound(2**10**6, 10**6) == pytest.approx(0.5887, abs=1e-4)


def test_each_covering_argument_wins_somewhere():
    assert uniform.maurey_log_cover(100, 0.5) == pytest.approx(4 * math.log(201))
    assert uniform.volume_log_cover(100, 0.5) == pytest.approx(100 * math.log(5))
    assert uniform.maurey_log_cover(100, 0.05) > uniform.volume_log_cover(100, 0.05)


def test_reference_values_for_two_functions():
    assert uniform.discretization_bound(lambda _: math.log(2), 100, 10) == pytest.approx(1.17741)
    assert uniform.dudley_bound(lambda _: math.log(2), 1000, 1) == pytest.approx(0.315932, abs=1e-6)


@pytest.mark.parametrize("n", [100, 10**4, 10**8])
def test_monotone_functions_get_their_closed_forms_from_above(n):
    def log_cover(scale):
        return math.log(n) / scale

    ratio = math.log(n) / n
    assert 1 <= uniform.discretization_bound(log_cover, n, 1) / (3 * (ratio / 2) ** (1 / 3)) < 1.001
    at_the_best_cut = 24 * math.sqrt(ratio) - 36 * ratio
    assert 1 <= uniform.dudley_bound(log_cover, n, 1) / at_the_best_cut < 1.001


@pytest.mark.parametrize("seed", range(5))
def test_both_bounds_exceed_the_exact_rademacher_complexity(seed):
    rng, n = np.random.default_rng(seed), 10
    functions = rng.normal(size=(12, n)) * 10 ** rng.uniform(-1, 1)
    signs = np.array(list(itertools.product([-1, 1], repeat=n)))
    exact = (signs @ functions.T).max(axis=1).mean() / n
    radius = np.sqrt((functions**2).mean(axis=1)).max()
    for bound in (uniform.discretization_bound, uniform.dudley_bound):
        assert bound(lambda _: math.log(12), n, radius) >= exact


@pytest.mark.parametrize("dimension, n", [(1, 3), (20, 200), (30, 10)])
def test_covariance_concentration_in_repeated_trials(dimension, n):
    a = np.random.default_rng(0).normal(size=(300, dimension, n))
    errors = np.linalg.norm(a @ a.transpose(0, 2, 1) / n - np.eye(dimension), 2, axis=(1, 2))
    assert np.mean(errors > uniform.covariance_bound(dimension, n, s=2)) <= 2 * math.exp(-4)
    assert np.mean(errors > uniform.covariance_bound(dimension, n, 2, constant=0.3)) > 0.1


@pytest.mark.parametrize(
    "function, arguments, message",
    [
        (uniform.finite_class_bound, (0, 10), "size=0"),
        (uniform.finite_class_bound, (5, 10, 1.5), "delta=1.5"),
        (uniform.covering_number, ([], 1), "non-empty"),
        (uniform.covering_number, (range(201), 1), "at most 200"),
        (uniform.packing_number, ([0, np.nan], 1), "finite"),
        (uniform.greedy_cover, ([0, 1], -1), "eps=-1"),
        (uniform.volume_log_cover, (3, 0), "eps=0"),
        (uniform.dudley_bound, (lambda _: -1, 10, 1), "log_cover returns -1"),
        (uniform.discretization_bound, (lambda _: np.nan, 10, 1), "log_cover returns nan"),
    ],
)
def test_bad_input_is_named(function, arguments, message):
    with pytest.raises(ValueError, match=message):
        function(*arguments)
