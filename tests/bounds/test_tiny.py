import tracemalloc
from itertools import product
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from scipy import special

import hcnb
from hcnb import tiny as module


def family(items=200, models=40, seed=0):
    """Whether each model is wrong on each item. Both the models and the items differ."""
    rng = np.random.default_rng(seed)
    ability = rng.normal(size=models)
    difficulty = rng.normal(size=(items, 1))
    return rng.logistic(size=(items, models)) + difficulty > ability


@pytest.fixture
def table():
    return pd.DataFrame(family(), index=[f"q{n}" for n in range(200)]).add_prefix("model ")


@pytest.fixture
def tiny(table):
    return hcnb.tiny_test_set(table, 20)


# The items


def test_it_predicts_new_models_better_than_random_items_do():
    known, new = np.hsplit(family(1000, 400), 2)
    scores = new.mean(axis=0)
    samples = np.random.default_rng(0).integers(1000, size=(50, 30))
    random_error = abs(new[samples].mean(axis=1) - scores).mean()
    sets = [hcnb.tiny_test_set(known, 30, seed=seed) for seed in range(10)]
    errors = [abs(tiny.estimate(new[tiny.indices]) - scores).mean() for tiny in sets]
    assert np.mean(errors) < 0.95 * random_error


def test_the_main_direction_is_that_of_the_singular_value_decomposition():
    rows = family().astype(np.float32)
    centred = rows - rows.mean(axis=0)
    exact = centred @ np.linalg.svd(centred)[2][0]
    assert abs(np.corrcoef(exact, module._along_main_direction(rows))[0, 1]) > 0.999


def test_every_item_has_the_same_expected_weight(monkeypatch):
    """Enumerates every outcome of the draw, for 3 intervals that cut through 7 items."""
    totals = np.zeros(7)
    usual = np.random.default_rng
    for points in product(range(7), repeat=3):
        drawn = SimpleNamespace(integers=lambda *_, at=points, **__: np.array(at))
        monkeypatch.setattr(np.random, "default_rng", lambda s, d=drawn: d if s else usual(s))
        tiny = hcnb.tiny_test_set(family(7, 4), 3)
        totals[tiny.indices] += tiny.weights
    assert totals / 7**3 == pytest.approx(np.full(7, 1 / 7))


@pytest.mark.parametrize("size", [200, 201, 10**9])
def test_a_size_that_fits_every_item_gives_the_exact_score(size):
    losses = family()
    tiny = hcnb.tiny_test_set(losses, size)
    lower, upper = tiny.interval(losses)
    assert tiny.indices.tolist() == list(range(200)) and (upper - lower).max() < 1e-8
    assert (lower <= losses.mean(axis=0)).all() and (losses.mean(axis=0) <= upper).all()


def test_the_seed_decides_the_result(table):
    first, again, other = (hcnb.tiny_test_set(table, 20, seed=seed) for seed in (1, 1, 2))
    assert first.indices.equals(again.indices) and not first.indices.equals(other.indices)


# The interval


def worst_chance_above(lower_ends):
    """Of the lower end being above the mean, over Hoeffding's extreme cases.

    In those, each draw's chance of a loss is 0, 1, or one other value. The chance of a miss is
    largest where the mean is just below one of the ends.
    """
    n = len(lower_ends) - 1
    worst = 0
    for mean, ones, varying in product(lower_ends[1:] - 1e-12, range(n), range(1, n + 1)):
        chance = (n * mean - ones) / varying
        if ones + varying <= n and 0 <= chance <= 1:
            fewest = np.argmax(lower_ends > mean)
            worst = max(worst, special.bdtrc(min(varying, fewest - ones - 1), varying, chance))
    return worst


@pytest.mark.parametrize("delta", [0.01, 0.1, 0.5])
@pytest.mark.parametrize("n", [1, 2, 3, 5, 10, 30])
def test_each_end_misses_at_most_half_of_delta_by_enumeration(n, delta):
    tiny = hcnb.tiny_test_set(family(10 * n, 3), n, delta)
    lower, upper = tiny.interval(np.tri(n + 1, n, -1).T)  # column k has k losses
    assert upper == pytest.approx(1 - lower[::-1])
    assert 0.9 * delta / 2 < worst_chance_above(lower) <= delta / 2
    if n > 1:
        lower[1] = special.betaincinv(1, n, delta / 2)  # Clopper and Pearson's, with no exception
        assert worst_chance_above(lower) > delta / 2


@pytest.mark.parametrize("power", [0, 1])
def test_it_covers_models_unlike_the_known_ones_in_repeated_trials(power):
    rng = np.random.default_rng(0)
    scale = rng.random((300, 1)) ** power  # all 1, or fractions
    known = scale * family(300, 5)
    new = scale * np.column_stack([~family(300, 1), rng.random((300, 3)) < [0.01, 0.1, 0.5]])
    covered = []
    for seed in range(200):
        tiny = hcnb.tiny_test_set(known, 30, seed=seed)
        lower, upper = tiny.interval(new[tiny.indices])
        covered.append((lower <= new.mean(axis=0)) & (new.mean(axis=0) <= upper))
    assert np.mean(covered, axis=0).min() >= 0.88 and (upper - lower).max() < 0.5


def test_the_half_width_has_its_reference_value_and_the_sentence_rounds_it_up():
    tiny = hcnb.tiny_test_set(family(1000), 100)
    assert tiny.half_width == pytest.approx(0.0872, abs=5e-5)
    printed = float(repr(tiny).split("within ")[1].split()[0])
    assert tiny.half_width <= printed < tiny.half_width + 1e-4
    for words in "at least 90%", "all 1,000", "these 100 items", "not tuned":
        assert words in repr(tiny) and words in tiny._repr_html_()


@given(
    arrays(
        float,
        st.tuples(st.integers(1, 12), st.integers(1, 8)),
        elements=st.sampled_from([0, 1]) | st.floats(0, 1),
    ),
    st.integers(1, 14),
)
def test_any_table_gives_weights_on_the_simplex_and_an_interval_within_the_half_width(losses, size):
    tiny = hcnb.tiny_test_set(losses, size, items="rows")
    assert 1 <= len(tiny.indices) <= size and (np.diff(tiny.indices) > 0).all()
    assert tiny.weights.min() > 0 and tiny.weights.sum() == pytest.approx(1)
    estimates = tiny.estimate(losses[tiny.indices])
    lower, upper = tiny.interval(losses[tiny.indices])
    gaps = np.append(estimates - lower, upper - estimates)
    assert gaps.min() >= -1e-12 and gaps.max() <= tiny.half_width + 1e-12


def test_fractional_losses_are_refused_where_the_known_ones_are_0_or_1(tiny):
    with pytest.raises(ValueError, match="all 0 or 1"):
        tiny.interval(np.full(20, 0.5))


# Types and ids


@pytest.mark.parametrize("kind", [bool, "uint8", int, "float16", "float32", "boolean", "Float64"])
def test_the_type_does_not_matter(kind, table, tiny):
    mixed = table.astype({"model 3": float, "model 4": kind})
    for other in table.astype(kind), mixed:
        result = hcnb.tiny_test_set(other, 20)
        assert result.indices.equals(tiny.indices) and result.half_width == tiny.half_width
        assert result.estimate(other).to_numpy() == pytest.approx(tiny.estimate(table).to_numpy())


@pytest.mark.parametrize("kind", [bool, np.float32])
@pytest.mark.parametrize("wrap", [np.asarray, pd.DataFrame])
def test_it_makes_no_float64_copy_and_leaves_the_input_alone(kind, wrap):
    original = family(4000, 200)
    losses = wrap(original.astype(kind))
    tracemalloc.start()
    hcnb.tiny_test_set(losses, 5)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 7 * original.size
    assert np.array_equal(losses, original)


def test_the_result_offers_five_names_and_cannot_be_edited():
    tiny = hcnb.tiny_test_set(family().tolist(), 20)
    offered = [name for name in dir(tiny) if not name.startswith("_")]
    assert offered == ["estimate", "half_width", "indices", "interval", "weights"]
    for array in tiny.indices, tiny.weights:
        with pytest.raises(ValueError, match="read-only"):
            array[0] = 0


@pytest.mark.parametrize(
    "ids",
    [
        pd.Index([f"q{n}" for n in range(200)]),
        pd.Index(np.random.default_rng(0).permutation(200)),
        pd.RangeIndex(200),
        pd.MultiIndex.from_product([["law", "maths"], range(100)]),
    ],
    ids=["text", "shuffled numbers", "default", "two levels"],
)
def test_a_dataframe_is_answered_by_id(ids, table):
    table.index = ids
    plain = hcnb.tiny_test_set(table.to_numpy(), 20)
    expected = plain.estimate(table.to_numpy()[plain.indices])
    tiny = hcnb.tiny_test_set(table, 20)
    assert tiny.indices.equals(ids[plain.indices])

    column = table["model 7"]
    chosen = column.loc[tiny.indices]
    for losses in column, chosen[::-1], chosen[::-1].to_dict(), chosen.tolist():
        estimate = tiny.estimate(losses)
        assert type(estimate) is float and estimate == pytest.approx(expected[7])
    estimates = tiny.estimate(table[::-1])
    assert estimates.index.equals(table.columns)
    assert estimates.to_numpy() == pytest.approx(expected)


def test_only_the_chosen_items_need_a_loss(table, tiny):
    column = table["model 0"].astype(float)
    expected = tiny.estimate(column)
    assert tiny.estimate(column.loc[tiny.indices].reindex(table.index)) == expected
    column[tiny.indices[3]] = np.nan
    for losses in column, column.to_dict():
        with pytest.raises(ValueError, match=f"missing value for item '{tiny.indices[3]}'"):
            tiny.estimate(losses)


def test_missing_and_repeated_ids_are_refused(table, tiny):
    short = table.drop(tiny.indices[[4, 9]])
    for losses in short, short["model 0"], short["model 0"].to_dict():
        with pytest.raises(ValueError, match=f"lacks 2 of the ids .* '{tiny.indices[4]}'"):
            tiny.estimate(losses)
    repeated = pd.concat([table, table.loc[["q5"]]])
    with pytest.raises(ValueError, match="'q5' more than once"):
        tiny.estimate(repeated)
    with pytest.raises(ValueError, match="'q5' more than once"):
        hcnb.tiny_test_set(repeated, 20)


def test_row_numbers_are_never_taken_for_ids(table):
    table.index = np.random.default_rng(0).permutation(200)
    tiny = hcnb.tiny_test_set(table, 20)
    column = table["model 0"]
    with pytest.raises(ValueError, match="may only number its rows"):
        tiny.estimate(column.reset_index(drop=True))
    with pytest.raises(ValueError, match=r"lacks .* pass losses.to_numpy\(\)"):
        tiny.estimate(column.loc[tiny.indices].reset_index(drop=True))
    assert tiny.estimate(column.sort_index().rename_axis("id")) == tiny.estimate(column)


# Bad input


def spoiled(value):
    losses = family().astype(float)
    losses[3, 5] = value
    return losses


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"losses": spoiled(np.nan)}, "missing value for item 3 and model 5"),
        ({"losses": pd.DataFrame(spoiled(np.nan)).astype("Int8")}, "missing value for item 3"),
        ({"losses": np.ma.masked_invalid(spoiled(np.nan))}, "masked entries"),
        ({"losses": spoiled(1 + 1e-12)}, r"for item 3 and model 5: every loss must be in \[0, 1\]"),
        ({"losses": spoiled(-np.inf)}, "is -inf for item 3"),
        ({"losses": pd.DataFrame(family()).reset_index()}, "is 2 for item 2 and model 'index'"),
        ({"losses": pd.DataFrame(family()).assign(id="q")}, "column 'id' .* make it the index"),
        ({"losses": family().astype(str)}, "booleans or numbers"),
        ({"losses": np.zeros(50)}, r"shape \(50,\)"),
        ({"losses": np.zeros((0, 50))}, r"shape \(0, 50\)"),
        ({"delta": 0.6}, "at most 0.5"),
        ({"items": "row"}, "one of 'rows', 'columns'"),
        ({"delta": 1}, "delta=1 is not allowed"),
        ({"size": 0}, "size=0 is not allowed"),
        ({"size": 2.5}, "size=2.5 is not allowed"),
        ({"seed": -1}, "seed=-1 is not allowed"),
        ({"losses": np.broadcast_to(0, (10**6, 10**6))}, "limits are"),
        ({"losses": np.broadcast_to(0, (10**6 + 1, 10))}, "limits are"),
        ({"losses": np.zeros((20_000, 10), bool), "size": 10_001}, "at most 10,000"),
    ],
)
def test_bad_input_is_refused(arguments, message):
    with pytest.raises(ValueError, match=message):
        hcnb.tiny_test_set(**{"losses": family(), "size": 20} | arguments)


@pytest.mark.parametrize(
    ("losses", "message"),
    [
        (np.zeros(200), "each of the 20 items"),
        (np.zeros((3, 20)), "each of the 20 items"),
        (0.5, "each of the 20 items"),
        (np.zeros((20, 0)), "a column for each model"),
        (np.full(20, 2), r"must be in \[0, 1\]"),
        ([None] * 20, "missing values"),
    ],
)
def test_bad_losses_get_no_estimate(losses, message, tiny):
    with pytest.raises(ValueError, match=message):
        tiny.estimate(losses)


def test_a_wide_table_must_say_which_way_its_items_run(table, tiny):
    with pytest.raises(ValueError, match=r'40 rows and 200 columns.* items="columns"'):
        hcnb.tiny_test_set(table.T, 20)
    turned = hcnb.tiny_test_set(table.T, 20, items="columns")
    assert turned.indices.equals(tiny.indices)
    assert all(map(pd.Series.equals, turned.interval(table.T), tiny.interval(table)))
    assert turned.interval(table["model 0"]) == tiny.interval(table["model 0"])
    assert set(hcnb.tiny_test_set(table.T, 20, items="rows").indices) <= set(table.columns)
