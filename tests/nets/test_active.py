import numpy as np
from hypothesis import given
from hypothesis import strategies as st

import hcnb
from hcnb._nets import active


@given(st.integers(0, 10**6), st.integers(1, 6))
def test_a_coreset_batch_is_the_first_points_that_frank_wolfe_picks(seed, count):
    rng = np.random.default_rng(seed)
    losses = rng.random((15, 12)) < rng.random((15, 1)) ** 3
    for m in range(1, 20 * count + 1):
        expected = np.flatnonzero((fit := hcnb.frank_wolfe(losses, m)).weights)
        if len(expected) == count or fit.residual < 1e-13:
            break
    assert active.by_coreset(losses, count).tolist() == expected.tolist()


@given(st.sets(st.integers(0, 30), max_size=8))
def test_a_short_batch_is_filled_without_repeats(picked):
    batch = active.filled(np.array([*picked], int), 8).tolist()
    assert picked <= {*batch} and len({*batch}) == len(batch) == 8


def test_draws_that_never_disagree_pick_nothing():
    assert active.by_coreset(np.zeros((5, 3)), 2).size == 0


def test_the_smallest_margins_come_first():
    assert active.by_margin(np.array([3, 0.1, 2, 0.2]), 2).tolist() == [1, 3]
