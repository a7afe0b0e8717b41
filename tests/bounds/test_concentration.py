import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import rel_entr
from scipy.stats import binom

from hcnb.concentration import kl_upper, mean_upper


def test_reference_values():
    assert kl_upper(0, 0.01) == pytest.approx(0.00995017, abs=1e-8)
    assert kl_upper(0.03, 0.01) == pytest.approx(0.06059976, abs=1e-8)
    assert mean_upper(np.full(7000, 0.02), 0.05) == pytest.approx(0.020506, abs=1e-6)
    assert mean_upper(np.repeat([0, 1], 500), 0.05) == pytest.approx(0.553484, abs=1e-6)


@pytest.mark.parametrize("q", [0, 1e-300, 1 - 1e-6, 1 - 1e-15, 1])
@pytest.mark.parametrize("c", [0, 1e-12, 0.01, 1e3])
def test_kl_inversion_at_the_ends(q, c):
    assert q <= kl_upper(q, c) <= 1


@given(st.floats(0, 1), st.floats(1e-6, 5))
def test_kl_inversion_rounds_up_and_no_more(q, c):
    def kl(x):
        return rel_entr(q, x) + rel_entr(1 - q, 1 - x)

    x = kl_upper(q, c)
    assert x == 1 or kl(x) >= c
    assert kl(max(q, x - 1e-9)) <= c


@pytest.mark.parametrize("draws", [1, 7, 60])
@pytest.mark.parametrize("delta", [0.05, 0.5])
def test_exact_coverage_on_coins(draws, delta):
    heads = np.arange(draws + 1)
    bounds = np.array([mean_upper(np.arange(draws) < k, delta) for k in heads])
    for risk in np.clip([*(bounds + 1e-9), *np.linspace(0, 1, 50)], 0, 1):
        assert binom.pmf(heads, draws, risk)[bounds < risk].sum() <= delta


@pytest.mark.parametrize("value", [0, 0.02, 0.9, 1])
def test_constant_draws_are_near_the_least_valid_bound(value):
    least = 1 - 0.05 ** (1 / 7000) * (1 - value)
    assert least <= mean_upper(np.full(7000, value), 0.05) <= least + 1e-4
