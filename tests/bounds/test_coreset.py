import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import hcnb
from hcnb import coreset as coreset_module
from hcnb import matrix as matrix_module
from hcnb.coreset import plain_frank_wolfe
from hcnb.matrix import LossMatrix
from tests.bounds.strategies import problems

pytestmark = pytest.mark.filterwarnings("error")


def test_identical_and_zero_rows_give_one_weight():
    coreset = hcnb.frank_wolfe([[1, 1], [1, 1], [0, 0], [0, 0]], 50)
    assert coreset.weights.tolist() == [0.5, 0, 0, 0]
    assert coreset.residual == 0


def test_no_errors_give_an_empty_coreset():
    coreset = hcnb.frank_wolfe(np.zeros((5, 3)), 10)
    assert (coreset.size, coreset.residual, coreset.weights.tolist()) == (0, 0, [0] * 5)


def test_an_exact_fit_stops_early():
    coreset = hcnb.frank_wolfe([[0, 0], [1, 0], [0, 1]], 1000)
    assert coreset.weights == pytest.approx([0, 1 / 3, 1 / 3])
    assert (coreset.size, len(coreset.residuals)) == (2, 2)
    assert len(hcnb.frank_wolfe(np.eye(3), 1000).residuals) == 3


def test_ties_go_to_the_lowest_index_that_has_mass():
    assert np.flatnonzero(hcnb.frank_wolfe(np.eye(5)[::-1], 2).weights).tolist() == [0, 1]
    assert hcnb.frank_wolfe(np.ones((3, 2)), 5, [0, 0.5, 0.5]).weights.tolist() == [0, 1, 0]


def test_the_norm_alone_is_below_the_risk():
    losses = [[0, 0, 1], [0, 1, 1], [1, 1, 0], [1, 1, 0], [1, 1, 0]]
    coreset = hcnb.frank_wolfe(losses, 2)
    assert (coreset.norm, coreset.residual) == pytest.approx((0.594501, 0.085080), abs=1e-6)


@given(problems(), st.integers(1, 40))
def test_agrees_with_dense_algorithm_1(problem, m):
    losses, p = problem
    coreset = hcnb.frank_wolfe(losses, m, p)
    weights, residuals = plain_frank_wolfe(losses, m, p)
    assert coreset.residuals == pytest.approx(residuals, abs=1e-10)
    assert coreset.weights == pytest.approx(weights, abs=1e-8)
    assert coreset.residual == pytest.approx(np.sqrt(np.mean(((weights - p) @ losses) ** 2)))
    assert abs(p @ losses.mean(axis=1)) <= coreset.norm + coreset.residual + 1e-12


@pytest.mark.parametrize("cramped", [False, True])
def test_a_long_run_does_not_drift(cramped, monkeypatch):
    if cramped:
        monkeypatch.setattr(matrix_module, "_BLOCK_ENTRIES", 1000)
        monkeypatch.setattr(coreset_module, "_CACHED_FLOATS", 100)
    rng = np.random.default_rng(0)
    losses = np.vstack([np.ones((200, 301)), rng.random((30, 301)) < rng.random((30, 1))])
    fast = hcnb.frank_wolfe(losses, 10000)
    _, slow = plain_frank_wolfe(losses, 10000, np.full(230, 1 / 230))
    assert fast.residuals == pytest.approx(slow, rel=1e-4, abs=1e-13)
    assert fast.residual < 1e-3 * fast.residuals[0]


def test_a_paper_scale_matrix_stays_packed():
    columns = np.random.default_rng(0).integers(256, size=(7000, 10), dtype=np.uint8)
    wrong = np.arange(70000) % 9 == 0
    matrix = LossMatrix._from_columns(wrong, np.arange(80), columns, 0, np.zeros(7000, int))
    tracemalloc.start()
    hcnb.risk_bounds(matrix, 100)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 70000 * 7000 / 8


def test_a_hull_is_refused():
    with pytest.raises(ValueError, match="p holds 2 distributions"):
        hcnb.frank_wolfe(np.eye(2), 1, np.eye(2))
