from functools import cache
from itertools import product
from unittest.mock import patch

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import hypergeom, norm

from hcnb.labels.strata import Stratum, _hypergeometric, max_errors


@cache
def chances(points, labels):
    """Entry (K, k): the probability of seeing k errors when there are K."""
    return hypergeom.pmf(np.arange(labels + 1), points, np.arange(points + 1)[:, None], labels)


def obvious_bound(first, second, delta):
    """Every outcome's score, and every split's probability."""
    k1, k2 = np.meshgrid(np.arange(first.labels + 1), np.arange(second.labels + 1), indexing="ij")
    c1, c2 = first.points / first.labels, second.points / second.labels
    variance = c1**2 * k1 * (1 - k1 / first.labels) + c2**2 * k2 * (1 - k2 / second.labels)
    score = c1 * k1 + c2 * k2 + norm.isf(delta) * np.sqrt(variance + max(c1, c2) ** 2 / 4)
    score = np.maximum.accumulate(np.maximum.accumulate(score, axis=0), axis=1)
    no_worse = score <= score[first.errors, second.errors] + 1e-9
    p_values = chances(*first[:2]) @ no_worse @ chances(*second[:2]).T
    largest = np.argwhere(p_values > delta * (1 - 1e-6)).sum(axis=1).max()
    return min(largest, sum(s.points - s.labels + s.errors for s in (first, second)))


@st.composite
def strata(draw, maximum=60):
    points = draw(st.integers(1, maximum))
    labels = draw(st.integers(1, points))
    return Stratum(points, labels, draw(st.integers(0, labels)))


@given(strata(), strata(), st.sampled_from([1e-9, 0.01, 0.05, 0.3]))
def test_the_search_matches_trying_every_split(first, second, delta):
    assert max_errors([first, second], delta) == obvious_bound(first, second, delta)


@pytest.mark.parametrize("errors", [(0, 0), (11, 1), (3, 9), (60, 40), (78, 89)])
def test_the_search_matches_on_a_larger_pool(errors):
    first, second = Stratum(200, 80, errors[0]), Stratum(900, 90, errors[1])
    assert max_errors([first, second], 0.05) == obvious_bound(first, second, 0.05)


@given(strata(), strata())
def test_a_coarse_search_only_rounds_up(first, second):
    with patch("hcnb.labels.strata._RESOLUTION", 10):
        excess = max_errors([first, second], 0.05) - obvious_bound(first, second, 0.05)
    assert 0 <= excess <= (first.points + second.points) // 10


@given(strata(3000), st.sampled_from([1e-12, 0.05, 0.9]))
def test_one_stratum_gives_the_hypergeometric_bound(stratum, delta):
    points, labels, errors = stratum
    most = max_errors([stratum], delta)
    assert hypergeom.cdf(errors, points, most, labels) > delta * (1 - 2e-6)
    assert most == points or hypergeom.cdf(errors, points, most + 1, labels) <= delta


@pytest.mark.parametrize("errors, expected", [((0, 0), 11), ((2, 0), 15), ((2, 1), 23)])
def test_reference_values(errors, expected):
    assert max_errors([Stratum(12, 5, errors[0]), Stratum(40, 8, errors[1])], 0.05) == expected


@pytest.mark.parametrize("delta", [0.05, 0.3, 0.7])
@pytest.mark.parametrize("n1, n2, b1, b2", [(12, 40, 5, 8), (3, 30, 3, 2), (25, 9, 7, 1)])
def test_coverage_by_exact_enumeration(n1, n2, b1, b2, delta):
    """Over every way of placing errors in the strata, and every outcome of the audit."""
    bounds = np.zeros((b1 + 1, b2 + 1))
    for k1, k2 in np.ndindex(bounds.shape):
        bounds[k1, k2] = max_errors([Stratum(n1, b1, k1), Stratum(n2, b2, k2)], delta)
    first, second = chances(n1, b1), chances(n2, b2)
    splits = product(range(n1 + 1), range(n2 + 1))
    worst = max(first[K1] @ (bounds < K1 + K2) @ second[K2] for K1, K2 in splits)
    assert delta / 2 < worst <= delta  # and not by being needlessly loose


@pytest.mark.parametrize("wrong", [3, 200_000, 5_000_000])
def test_the_probabilities_hold_their_precision_in_the_largest_pool(wrong):
    (counts,), (ours,) = _hypergeometric(Stratum(10**7, 10**5, 0), np.array([wrong]), 0.05)
    theirs = hypergeom.pmf(counts, 10**7, wrong, 10**5)
    assert 1 - theirs.sum() < 1e-8
    assert ours.cumsum() == pytest.approx(theirs.cumsum(), rel=2e-7, abs=1e-30)
