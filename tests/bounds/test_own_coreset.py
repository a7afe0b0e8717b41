import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.optimize import nnls

import hcnb
from tests.bounds.strategies import problems
from tests.bounds.test_matrix import packed


@given(problems(kinds=["binary", "unit"]), st.integers(0, 100))
def test_bound_1_matches_its_formula_for_any_weights(problem, seed):
    losses, p = problem
    rng = np.random.default_rng(seed)
    w = rng.random(len(losses)) * (rng.random(len(losses)) < 0.5)
    bounds = hcnb.risk_bounds(losses, 3, p, loss_range=(0, 1), weights=w)
    first = np.sqrt(np.mean((w @ losses) ** 2) + w.sum() ** 2 * bounds.epsilon)
    second = np.sqrt(np.mean(((w - p) @ losses) ** 2) + abs(w - p).sum() ** 2 * bounds.epsilon)
    assert bounds.bound_1 == pytest.approx(first + second)
    assert bounds.bound_2 == bounds.split == np.inf
    assert bounds.coreset.size == np.count_nonzero(w)


@pytest.mark.parametrize("p", [None, hcnb.Ellipsoid(0.1)])
def test_frank_wolfes_own_weights_give_its_bound_with_the_allowance(p):
    matrix = packed(np.random.default_rng(0).random((30, 500)) < 0.1, audit_size=16)
    ours = hcnb.risk_bounds(matrix, 5, p)
    own = hcnb.risk_bounds(matrix, p=p, weights=ours.coreset.weights)
    assert (own.bound_1, own.direct, own.eer) == pytest.approx(
        (ours.bound_1, ours.direct, ours.eer)
    )
    assert own.allowance == ours.allowance > 0 and own.bound_2 == own.split == np.inf


def test_the_bound_covers_every_corner_of_a_hull():
    losses = np.repeat([[0], [1]], 10_000, axis=1)
    assert hcnb.risk_bounds(losses, p=[[1, 0], [0.2, 0.8]], weights=[1, 0]).bound_1 > 0.8


def test_weights_that_were_fitted_to_the_draws_cover_the_risk():
    """Point 0 is always wrong, and a rare draw gets every point wrong."""
    rng = np.random.default_rng(0)
    risk = 0.001 + 0.999 / 20
    found = []
    for _ in range(100):
        losses = (np.arange(20)[:, None] == 0) | (rng.random(700) < 0.001)
        weights, _ = nnls(losses.T.astype(float), losses.mean(axis=0))
        found.append(hcnb.risk_bounds(losses, weights=weights))
    assert all(risk <= bounds.bound_1 < 1 for bounds in found)
    assert np.mean([each.coreset.norm + each.coreset.residual < risk for each in found]) > 0.3


@pytest.mark.parametrize(
    "weights, message",
    [
        ([1, 0], r"shape \(2,\).* each of the 3 points"),
        ([[1, 0, 0]], r"shape \(1, 3\)"),
        ([True, False, False], "type bool"),
        (["1", "0", "0"], "a number for each"),
        ([1, -0.5, 0], "contains -0.5"),
        ([1, np.nan, 0], "contains nan"),
        ([1, np.inf, 0], "contains inf"),
        (None, "m=None"),
    ],
)
def test_bad_weights_are_named(weights, message):
    with pytest.raises(ValueError, match=message):
        hcnb.risk_bounds(np.eye(3), weights=weights)
