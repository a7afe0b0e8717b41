from dataclasses import astuple

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import hcnb
from hcnb.matrix import LossMatrix, read_losses
from tests.bounds.strategies import problems


def packed(losses, audit_size=0, misses=None):
    points, draws = losses.shape
    misses = np.zeros(draws, int) if misses is None else misses
    columns = np.packbits(losses.T.astype(bool), axis=1)
    wrong, band = np.zeros(points, bool), np.arange(points)
    return LossMatrix._from_columns(wrong, band, columns, audit_size, misses)


@given(problems(kinds=["binary"]))
def test_packing_changes_nothing(problem):
    losses, p = problem
    assert np.array_equal(packed(losses), losses)
    from_bits, from_array = (hcnb.risk_bounds(x, 5, p) for x in (packed(losses), losses))
    assert astuple(from_bits)[:8] == pytest.approx(astuple(from_array)[:8])


def test_a_band_wider_than_one_block_keeps_its_order():
    losses = np.random.default_rng(0).random((2500, 11)) < np.linspace(0, 1, 2500)[:, None]
    assert np.array_equal(packed(losses), losses)


@given(problems(), st.data())
def test_first_draws_are_the_first_columns(problem, data):
    losses, _ = problem
    count = data.draw(st.integers(1, losses.shape[1]))
    first = read_losses(losses).first_draws(count)
    assert np.array_equal(first.rows.values()[first.row_of], losses[:, :count])
    assert len(first.rows) == len(np.unique(losses[:, :count], axis=0))
    assert first.rows.norms**2 == pytest.approx((first.rows.values() ** 2).mean(axis=1))


@given(problems(kinds=["binary"]), st.data())
def test_a_matrix_cut_to_its_first_draws_has_the_bounds_of_a_shorter_run(problem, data):
    losses, _ = problem
    count, misses = data.draw(st.integers(1, losses.shape[1])), np.arange(losses.shape[1]) % 3
    cut = packed(losses, 16, misses).first_draws(count)
    ours, theirs = (
        hcnb.risk_bounds(x, 5) for x in (cut, packed(losses[:, :count], 16, misses[:count]))
    )
    assert astuple(ours)[:8] == pytest.approx(astuple(theirs)[:8])


@given(problems(kinds=["binary"]))
def test_the_distinct_rows_make_up_the_matrix(problem):
    losses, _ = problem
    rows, row_of = packed(losses).distinct_rows()
    assert np.array_equal(rows[row_of], losses) and len(rows) == len(np.unique(losses, axis=0))
