import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import hcnb
from hcnb import geometry
from hcnb.experiments.rate import rate_constants as constants
from tests.bounds.strategies import problems

RING = [[1, 1, 0, 0], [0, 1, 1, 0], [0, 0, 1, 1], [1, 0, 0, 1]]


@pytest.mark.parametrize("losses, r", [(np.eye(2), 0.5), (np.eye(3), 0.235702), (RING, 0.25)])
def test_reference_values_of_r(losses, r):
    assert constants(losses).r == pytest.approx(r, abs=1e-6)


@pytest.mark.parametrize("losses, r", [(np.eye(2), 0.5), (np.eye(3), 0.235702), (RING, 0.353553)])
def test_reference_values_of_the_exact_r(losses, r):
    assert constants(losses, exact=True).r == pytest.approx(r, abs=1e-6)


@given(st.integers(0, 2**32), st.integers(2, 9), st.integers(2, 5))
def test_the_certified_r_is_at_most_the_exact_one(seed, points, draws):
    rng = np.random.default_rng(seed)
    losses, p = rng.normal(size=(points, draws)), rng.dirichlet(np.full(points, 3))
    certified, exact = constants(losses, p), constants(losses, p, exact=True)
    assert 0 < certified.r <= exact.r * (1 + 1e-9)
    if points <= draws + 1:  # the directions are affinely independent
        assert certified.r == pytest.approx(exact.r)
    for m, residual in enumerate(hcnb.frank_wolfe(losses, 40, p).residuals, start=1):
        assert residual <= exact.rate(m) + 1e-9


def test_the_rate_has_exponent_m_minus_2_and_a_squared_etabar():
    assert constants(np.eye(2)).rate(1) == pytest.approx(0.5)
    losses = np.hstack([np.ones((201, 2)), np.eye(201)])
    losses[-1, :2] = 0
    assert hcnb.frank_wolfe(losses, 2).residual == pytest.approx(0.063624, abs=1e-6)
    assert constants(losses).rate(2) == pytest.approx(0.065023, abs=1e-6)


@given(problems())
def test_the_rate_bounds_every_residual(problem):
    losses, p = problem
    found = constants(losses, p)
    for m, residual in enumerate(hcnb.frank_wolfe(losses, 60, p).residuals, start=1):
        assert residual <= found.rate(m) + 1e-9


@given(problems())
def test_constants_match_their_definitions(problem):
    losses, p = problem
    norms = np.sqrt((losses**2).mean(axis=1))
    e = (losses / np.where(norms > 0, norms, 1)[:, None])[(norms > 0) & (p > 0)]
    found = constants(losses, p)
    assert found.sigma == pytest.approx(p @ norms)
    if len(e):
        assert found.eta**2 == pytest.approx(1 - np.mean((p @ losses / found.sigma) ** 2))
        assert found.etabar**2 == pytest.approx(((e[:, None] - e) ** 2).mean(axis=2).max())


def test_an_unclear_rank_gives_beta_1():
    found = constants(np.array([[1, 0, 0], [0, 1, 0], [1, 1e-9, 1e-9]]))
    assert (found.r, found.beta) == (0, 1)


def test_a_large_problem_takes_the_safe_constants(monkeypatch):
    losses = np.random.default_rng(0).random((6, 9))
    exact = constants(losses)
    monkeypatch.setattr(geometry, "_MAX_OPERATIONS", 0)
    assert (constants(losses).etabar ** 2, constants(losses).r) == pytest.approx((2, 0))
    assert constants(losses - 0.5).etabar == 2
    assert all(constants(losses).rate(m) >= exact.rate(m) for m in range(2, 50))


def test_a_huge_m_does_not_overflow():
    assert constants(np.eye(2)).rate(10**9) == 0


@pytest.mark.parametrize("shape", [(40, 6), (6, 40), (7, 6)])
def test_the_inradius_bound_is_its_formula_with_a_pseudo_inverse(shape):
    losses = np.random.default_rng(0).random(shape)
    lengths = np.linalg.norm(losses, axis=1)
    e, q = losses / lengths[:, None], lengths / lengths.sum()
    steps = (e - q @ e) @ np.linalg.pinv(np.cov(e.T, aweights=q, bias=True), 1e-10)
    found = constants(losses)
    assert found.r == pytest.approx(found.sigma / np.linalg.norm(steps, axis=1).max(), rel=1e-8)
