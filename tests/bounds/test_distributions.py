import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import hcnb
from hcnb.distributions import widen_to_ellipsoid, worst_case_mean
from tests.bounds.test_bounds import UNIT, guarantees
from tests.bounds.test_matrix import packed

STEPS = 400
SIMPLEX = (
    np.array([(a, b, STEPS - a - b) for a in range(STEPS + 1) for b in range(STEPS + 1 - a)])
    / STEPS
)


def inside(rho):
    return SIMPLEX[3 * ((SIMPLEX - 1 / 3) ** 2).sum(axis=1) <= rho]


def test_reference_values():
    assert worst_case_mean(np.array([0, 0.5, 1]), 1) == pytest.approx(0.894338, abs=1e-6)
    assert worst_case_mean(np.array([0, 0.5, 1]) * 1e-200, 1) * 1e200 == pytest.approx(0.894338)
    assert widen_to_ellipsoid(0.02, 0.1) == pytest.approx(0.06427, abs=1e-5)
    assert widen_to_ellipsoid(0.02, 1) == pytest.approx(0.16)
    assert widen_to_ellipsoid(1.3, 1) == 1


@given(st.lists(st.floats(0, 1), min_size=3, max_size=3), st.floats(0.001, 3))
def test_the_worst_case_matches_brute_force(risks, rho):
    risks = np.array(risks)
    brute = (inside(rho) @ risks).max()
    assert brute - 1e-12 <= worst_case_mean(risks, rho) <= brute + 2 / STEPS
    assert widen_to_ellipsoid(risks.mean(), rho) >= brute - 1e-12


@given(st.integers(0, 20), st.floats(0, 30))
def test_widening_is_exact_for_a_deterministic_classifier(errors, rho):
    risks = (np.arange(20) < errors).astype(float)
    assert widen_to_ellipsoid(errors / 20, rho) == pytest.approx(worst_case_mean(risks, rho))


@given(UNIT)
def test_an_ellipsoid_of_size_0_is_the_uniform_distribution(problem):
    losses, _ = problem
    uniform, point = (
        hcnb.risk_bounds(losses, 3, p, 0.05, (0, 1)) for p in (None, hcnb.Ellipsoid(0))
    )
    assert guarantees(point) == pytest.approx(np.minimum(guarantees(uniform), 1))
    assert (point.eer, point.first_term) == pytest.approx((uniform.eer, uniform.first_term))


def test_the_allowance_is_added_before_widening():
    matrix = packed(np.random.default_rng(0).random((9, 500)) < 0.05, audit_size=16)
    uniform = guarantees(hcnb.risk_bounds(matrix, 5))
    widened = guarantees(hcnb.risk_bounds(matrix, 5, hcnb.Ellipsoid(0.2)))
    assert widened == pytest.approx(uniform + np.sqrt(0.2 * uniform * (1 - uniform)))


@pytest.mark.parametrize("audit_size", [0, 16])
def test_a_hull_takes_the_largest_whole_bound(audit_size):
    losses = packed(np.tile([[1, 1], [1, 0], [0, 1], [0, 0]], 2000), audit_size)
    vertices = [[0.7, 0.1, 0.1, 0.1], [0.1, 0.2, 0.2, 0.5]]
    hull = hcnb.risk_bounds(losses, 1, vertices)
    risky, safe = (hcnb.risk_bounds(losses, 1, p) for p in vertices)
    assert safe.coreset.residual > risky.coreset.residual  # the printed rule would pick `safe`
    assert (hull.eer, hull.bound_1, hull.bound_2) == (risky.eer, risky.bound_1, risky.bound_2)
    assert hull.coreset.norm + hull.coreset.residual == pytest.approx(0.882843, abs=1e-6)
    assert hull.allowance == risky.allowance
    shared = hcnb.risk_bounds(
        np.asarray(losses), 1, vertices[0], (0.045 if audit_size else 0.05) / 2
    )
    assert hull.split == pytest.approx(shared.split + hull.allowance)
    assert hull.direct == pytest.approx(shared.direct + hull.allowance)


@pytest.mark.parametrize("kind", ["hull", "ellipsoid"])
def test_a_class_is_covered_in_repeated_trials(kind):
    rng, risks, delta = np.random.default_rng(0), np.array([0.1, 0.3, 0.35]), 0.2
    vertices = np.array([[0.1, 0.9, 0], [0.2, 0, 0.8], [0, 0.5, 0.5]])
    p, members = (vertices, SIMPLEX @ vertices)
    if kind == "ellipsoid":
        p, members = hcnb.Ellipsoid(0.1), inside(0.1)
    worst = (members @ risks).max()
    trials = (rng.random((3, 200)) < risks[:, None] for _ in range(100))
    failed = [guarantees(hcnb.risk_bounds(losses, 3, p, delta)) < worst for losses in trials]
    assert (np.mean(failed, axis=0) <= delta).all()


@pytest.mark.parametrize("rho", [-1, np.nan, np.inf, "1"])
def test_a_bad_rho_is_refused(rho):
    with pytest.raises(ValueError, match=r"rho=.* at least 0"):
        hcnb.Ellipsoid(rho)
