import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import hcnb
from hcnb.bounds import GUARANTEES
from hcnb.concentration import kl_upper, mean_upper
from hcnb.coreset import plain_frank_wolfe
from tests.bounds.strategies import problems
from tests.bounds.test_matrix import packed

UNIT = problems(kinds=["binary", "unit"])


def guarantees(bounds):
    return np.array([getattr(bounds, name) for name in GUARANTEES])


@given(UNIT, st.integers(1, 10))
def test_bounds_match_their_formulas(problem, m):
    losses, p = problem
    (points, draws), delta = losses.shape, 0.1
    bounds = hcnb.risk_bounds(losses, m, p, delta, (0, 1))
    w, residuals = plain_frank_wolfe(losses, m, p)
    eps = np.sqrt(2 * 0.5**2 * np.log(2 * points**2 / delta) / draws)
    first = np.sqrt(np.mean((w @ losses) ** 2) + w.sum() ** 2 * eps)
    spread = np.abs(w - p).sum() ** 2 * eps
    rate = bounds.constants.rate(m)
    assert bounds.eer == pytest.approx(p @ losses.mean(axis=1))
    assert bounds.first_term == pytest.approx(first)
    assert bounds.bound_1 == pytest.approx(first + np.sqrt(residuals[-1] ** 2 + spread))
    assert bounds.bound_2 == pytest.approx(first + np.sqrt(rate**2 + spread))
    assert bounds.direct == pytest.approx(mean_upper(p @ losses, delta))
    assert bounds.allowance == 0
    assert bounds.bound_2 >= bounds.bound_1 >= np.sqrt(bounds.eer**2 + eps) - 1e-12


@pytest.mark.parametrize("seed", range(5))
def test_the_split_bound_matches_its_formula(seed):
    rng = np.random.default_rng(seed)
    losses, p = rng.random((15, 203)) < rng.random((15, 1)) ** 2, rng.dirichlet(np.ones(15))
    w, _ = plain_frank_wolfe(losses[:, :101], 4, p)
    held_out, k = losses[:, 101:], np.log(2 / 0.05) / 102
    total, c = w.sum(), max(np.maximum(w - p, 0).sum(), np.maximum(p - w, 0).sum())
    expected = total * np.sqrt(kl_upper(np.mean((w @ held_out) ** 2) / total**2, k))
    expected += c * np.sqrt(kl_upper(np.mean(((w - p) @ held_out) ** 2) / c**2, k))
    assert hcnb.risk_bounds(losses, 4, p).split == pytest.approx(expected)


def test_no_errors_give_finite_positive_bounds():
    bounds = hcnb.risk_bounds(np.zeros((10, 100)), 5)
    assert (bounds.eer, bounds.coreset.size) == (0, 0)
    assert ((guarantees(bounds) > 0) & (guarantees(bounds) < 1)).all()


def test_one_draw_cannot_be_split():
    assert hcnb.risk_bounds([[0], [1]], 1).split == 1


@pytest.mark.parametrize(
    "chances",
    [np.full(50, 0.02), np.array([0.97, 0.03]), np.array([0.6, 0.3, 0.1])],
    ids=["spread", "rare event", "skewed"],
)
def test_coverage_by_repeated_trials(chances):
    """The posterior is a known distribution on columns; the last one gets every point wrong."""
    rng = np.random.default_rng(0)
    columns = rng.random((8, len(chances))) < 0.2
    columns[:, -1] = True
    risk, delta, trials = columns.mean(axis=0) @ chances, 0.2, 200
    drawn = (columns[:, rng.choice(len(chances), 30, p=chances)] for _ in range(trials))
    results = [hcnb.risk_bounds(losses, 3, delta=delta) for losses in drawn]
    assert np.mean([bounds.eer < risk for bounds in results]) > delta
    assert (np.mean([guarantees(bounds) < risk for bounds in results], axis=0) <= delta).all()


def test_the_spot_check_takes_a_tenth_of_delta_and_scales_with_p():
    losses = np.random.default_rng(0).random((4, 7000)) < 0.1
    audited, p = packed(losses, audit_size=16), [0.4, 0.2, 0.2, 0.2]
    assert hcnb.risk_bounds(audited, 3).allowance == pytest.approx(0.00085, abs=5e-6)
    bounds, exact = hcnb.risk_bounds(audited, 3, p), hcnb.risk_bounds(losses, 3, p, delta=0.045)
    assert bounds.allowance == pytest.approx(1.6 * mean_upper(np.zeros(7000), 0.005))
    assert guarantees(bounds) == pytest.approx(guarantees(exact) + bounds.allowance)
    missed = hcnb.risk_bounds(packed(losses, 16, np.full(7000, 4)), 3)
    assert missed.allowance == pytest.approx(0.25, abs=1e-3)


@given(UNIT)
def test_a_declared_range_rescales(problem):
    losses, p = problem
    unit = hcnb.risk_bounds(losses, 4, p, loss_range=(0, 1))
    wide = hcnb.risk_bounds(8 * losses - 2, 4, p, loss_range=(-2, 6))
    assert guarantees(wide) == pytest.approx(8 * guarantees(unit) - 2, abs=1e-6)
    assert wide.eer == pytest.approx(8 * unit.eer - 2)


def test_the_input_is_not_changed():
    losses, p = np.array([[0.5, 1.0], [2.0, 0.0]]), np.array([0.5, 0.5 + 1e-8])
    hcnb.risk_bounds(losses, 2, p, loss_range=(0, 2))
    assert (losses.tolist(), p.tolist()) == ([[0.5, 1], [2, 0]], [0.5, 0.5 + 1e-8])


@pytest.mark.parametrize(
    "change, message",
    [
        ({"m": 0}, "m=0 .* at least 1"),
        ({"m": 2.5}, "m=2.5 .* whole"),
        ({"m": True}, "m=True"),
        ({"delta": 0}, "delta=0 .* between 0 and 1"),
        ({"delta": 1}, "delta=1 .* between 0 and 1"),
        ({"delta": np.nan}, "delta=nan"),
        ({"p": [1.5, -0.5]}, "p contains -0.5.* at least 0"),
        ({"p": [np.nan, 1]}, "p contains nan"),
        ({"p": [0.5, 0.4]}, "p sums to 0.9.* sum to 1"),
        ({"p": [[0.5, 0.5], [1, 1]]}, "p sums to 2"),
        ({"p": [1]}, r"p has shape \(1,\).* 2 probabilities"),
        ({"p": "uniform"}, "p is a str"),
        ({"losses": [[0, np.nan], [0, 0]]}, "losses contains nan.* finite"),
        ({"losses": [[0, np.inf], [0, 0]]}, "losses contains inf"),
        (
            {"losses": [[0, 2], [0, 0]], "loss_range": (0, 1)},
            "losses contains 2.0, outside loss_range",
        ),
        (
            {"losses": [[0, -1], [0, 0]], "loss_range": (0, 1)},
            "losses contains -1.0, outside loss_range",
        ),
        ({"losses": np.zeros((0, 3))}, r"losses has shape \(0, 3\).* at least 1"),
        ({"losses": [0, 1]}, "N x J"),
        ({"losses": [[0, 1], [1]]}, "different lengths"),
        ({"loss_range": (1, 1)}, r"loss_range=\(1, 1\).* low < high"),
        ({"loss_range": (0, np.inf)}, "loss_range=.* finite"),
        ({"losses": packed(np.eye(2)), "loss_range": (0, 2)}, "this matrix has"),
    ],
)
def test_bad_input_is_named_in_one_line(change, message):
    with pytest.raises(ValueError, match=message) as error:
        hcnb.risk_bounds(**{"losses": np.eye(2), "m": 2} | change)
    assert "\n" not in str(error.value)


def test_a_declared_xi_replaces_the_range():
    losses = np.random.default_rng(0).random((6, 50))
    usual = hcnb.risk_bounds(losses, 3, loss_range=(0, 1))
    half = hcnb.risk_bounds(losses, 3, xi=0.5)
    assert (half.bound_1, half.bound_2) == (usual.bound_1, usual.bound_2)
    wide = hcnb.risk_bounds(-10 * losses, 3, xi=50)
    assert wide.epsilon == pytest.approx(np.sqrt(2 * 50**2 * np.log(2 * 36 / 0.05) / 50))
    assert (wide.bound_2, wide.eer) == pytest.approx((10 * usual.bound_2, -10 * usual.eer))
    assert wide.split == wide.direct == np.inf
    with pytest.raises(ValueError, match="the draws contradict xi"):
        hcnb.risk_bounds(losses, 3, xi=0.01)
    for change in {"xi": 0}, {"loss_range": (0, 1)}, {"p": hcnb.Ellipsoid(1)}:
        with pytest.raises(ValueError, match=f"{next(iter(change))}=.* is not allowed"):
            hcnb.risk_bounds(losses, 3, **{"xi": 1} | change)
