from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from hcnb import experiments


class Scale:
    """It multiplies its rows, and remembers which it was given."""

    def __init__(self, factor=2, fails_at=None):
        self.factor = factor
        self.fails_at = fails_at
        self.seen = []

    def __call__(self, rows):
        self.seen.append(int(rows[0]))
        if rows[0] == self.fails_at:
            raise KeyboardInterrupt
        return self.factor * rows


@pytest.fixture
def params(tmp_path):
    return experiments.parameters("mine", {"output_dir": tmp_path})


def test_chunks_give_what_one_call_would(params):
    @given(st.lists(st.integers(-3, 3), min_size=1, max_size=9), st.integers(1, 4), st.booleans())
    def check(rows, size, has_key):
        found = experiments.map_chunks(Scale(), rows, params, size, key="v1" if has_key else None)
        assert found.tolist() == [2 * row for row in rows]

    check()


def test_with_no_key_a_change_to_any_object_counts_and_nothing_is_kept(params):
    scale = Scale()
    assert experiments.map_chunks(scale, [2], params).tolist() == [4]
    scale.factor = 10
    assert experiments.map_chunks(scale, [2], params).tolist() == [20]
    assert not [*params.output_dir.iterdir()]


def test_with_a_key_chunks_resume_and_are_shared(params):
    scale = Scale(fails_at=20)

    def mapped(seed):
        other = replace(params, seed=(seed,), checkpoints=(seed + 1,), sigma=seed)
        return experiments.map_chunks(scale, np.arange(95), other, 10, key="v1")

    with pytest.raises(KeyboardInterrupt):
        mapped(0)
    scale.fails_at = None
    with ThreadPoolExecutor(3) as pool:
        assert all(np.array_equal(each, 2 * np.arange(95)) for each in pool.map(mapped, range(3)))
    assert sorted(scale.seen) == sorted([20, *range(0, 95, 10)])


def test_a_reuse_is_one_line_and_a_new_key_or_function_computes_again(params, capsys):
    def mapped(function, key):
        return experiments.map_chunks(function, [1, 2], params, 1, key=key).tolist()

    assert mapped(Scale(2), "v1") == mapped(Scale(3), "v1") == [2, 4]
    (line,) = capsys.readouterr().out.splitlines()
    assert "Scale: key='v1'" in line
    assert mapped(Scale(3), "v2") == [3, 6]
    assert mapped(lambda rows: 4 * rows, "v1") == [4, 8]
    assert mapped(lambda rows: 5 * rows, "v1") == [5, 10]


def test_rows_that_are_objects_are_told_apart_by_their_values(params):
    def lengths(paths):
        return [len(path.name) for path in paths]

    for names in ["a", "bb"], ["ccc", "a"]:
        found = experiments.map_chunks(lengths, [*map(Path, names)], params, 1, key="v1")
        assert found.tolist() == [*map(len, names)]
    assert len([*params.output_dir.glob("cache/chunks/*.npz")]) == 3


def test_only_the_argument_recomputes_and_a_failure_loses_nothing(params):
    def mapped(scale, params, **options):
        return experiments.map_chunks(scale, [1], params, key="v1", **options).tolist()

    assert mapped(Scale(2), params) == mapped(Scale(3), replace(params, recompute=True)) == [2]
    with pytest.raises(KeyboardInterrupt):
        mapped(Scale(3, fails_at=1), params, recompute=True)
    assert mapped(Scale(3), params) == [2]
    assert mapped(Scale(3), params, recompute=True) == mapped(Scale(4), params) == [3]


def test_a_result_of_another_length_is_refused(params):
    with pytest.raises(ValueError, match="one row of numbers or text for each"):
        experiments.map_chunks(lambda rows: rows[1:], [1, 2], params)
