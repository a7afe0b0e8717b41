import numba
import numpy as np
import pytest
from scipy import stats

from hcnb.models.noise import LANES, Stream, _box_muller, lane_states, perturb


def normals(count, seed=0, stream=Stream.DRAW, index=0):
    out = np.empty(count, np.float32)
    perturb(lane_states(seed, stream, index), np.zeros_like(out), np.ones_like(out), out)
    return out


def textbook_box_muller(integers):
    first, second = integers.astype(np.float32).reshape(-1, 2, LANES).transpose(1, 0, 2)
    radius = np.sqrt(-2 * np.log((np.abs(first) + np.float32(0.5)).astype(float) / 2**31))
    angle = np.pi * second.astype(float) / 2**31
    return np.stack([radius * np.cos(angle), radius * np.sin(angle)], axis=1).ravel()


def test_it_is_box_muller_on_numpys_sfc64():
    steps, lanes = 50, []
    for state in lane_states(3, Stream.DRAW, 7).T:
        bits = np.random.SFC64()
        bits.state = bits.state | {"state": {"state": np.append(state, np.uint64(0))}}
        lanes.append(bits.random_raw(steps))
    expected = textbook_box_muller(np.ascontiguousarray(np.array(lanes).T).view(np.int32))
    assert normals(len(expected) - 5, seed=3, index=7) == pytest.approx(expected[:-5], abs=4e-6)


def test_extreme_integers_give_finite_normals():
    integers = np.resize(np.array([0, 1, -1, 2**31 - 1, -(2**31)], np.int32), 2 * LANES)
    out = np.empty(2 * LANES, np.float32)
    numba.njit(lambda a, b: _box_muller(a, b))(integers, out)  # Python cannot call it directly
    assert out == pytest.approx(textbook_box_muller(integers), abs=1e-5)


def test_the_law_is_standard_normal_within_and_across_draws():
    within = normals(2_000_000)
    assert stats.kstest(within, "norm").pvalue > 0.01
    assert stats.binomtest((abs(within) > 4).sum(), len(within), 2 * stats.norm.sf(4)).pvalue > 0.01
    across = np.array([normals(2 * LANES + 2, index=j) for j in range(4000)])
    assert stats.kstest(across[:, 0], "norm").pvalue > 0.01
    correlations = np.corrcoef(across.T)[np.triu_indices(across.shape[1], 1)]
    assert abs(correlations).max() < 5.5 / np.sqrt(len(across))


def test_seeds_streams_and_draws_are_unrelated():
    keys = [(0, Stream.DRAW, 0), (1, Stream.DRAW, 0), (0, Stream.PILOT, 0), (0, Stream.DRAW, 1)]
    correlations = np.corrcoef([normals(100_000, *key) for key in keys])
    assert correlations == pytest.approx(np.eye(4), abs=0.015)
