import math
import subprocess
import sys
import tracemalloc
import warnings
from fractions import Fraction

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

import hcnb
from hcnb._bounds import tiny as module

pytestmark = pytest.mark.filterwarnings("ignore:The estimate", "ignore:losses is read as")
NO_MODELS = np.array([], int)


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


@pytest.fixture
def fits(monkeypatch):
    """The held-out models and the order for ties, of each fit from now on."""
    calls = []
    fit = module._fit

    def watched(values, held_out, size, tie_order):
        calls.append((held_out, tie_order))
        return fit(values, held_out, size, tie_order)

    monkeypatch.setattr(module, "_fit", watched)
    return calls


# The fit


@pytest.mark.parametrize("size", [1, 2, 15, 55])
@pytest.mark.parametrize("models", [12, 40])
def test_it_is_algorithm_1_on_the_augmented_rows(size, models, fits):
    losses = family(60, models)
    tiny = hcnb.tiny_test_set(losses, size)
    held_out, order = fits[0]
    seen = np.delete(losses, held_out, axis=1)[order]
    penalty = math.sqrt(2 * seen.shape[1]) * np.eye(60)
    rows = np.hstack([seen, ~seen, penalty]) / penalty.max()
    coresets = (hcnb.frank_wolfe(rows, m) for m in range(size, 10 * size + 1))
    coreset = next(coreset for coreset in coresets if coreset.size == size)
    expected = coreset.weights[np.argsort(order)]
    assert tiny.indices.tolist() == np.flatnonzero(expected).tolist()
    assert tiny.weights == pytest.approx(expected[tiny.indices], abs=1e-10)


def test_fractional_losses_get_plain_frank_wolfe_on_the_objective():
    losses = np.random.default_rng(0).random((30, 8))
    curvature = losses @ losses.T / 8 + np.eye(30)
    towards_items = np.eye(30) - 1 / 30
    offset = min(towards_items, key=lambda vertex: vertex @ curvature @ vertex)
    while np.count_nonzero(offset + 1 / 30 > 1e-12) < 12:
        gradient = curvature @ offset
        direction = towards_items[gradient.argmin()] - offset
        offset = offset - (gradient @ direction) / (direction @ curvature @ direction) * direction
    weights = module._fit(losses, NO_MODELS, 12, np.arange(30))
    assert weights == pytest.approx(offset + 1 / 30, abs=1e-6)


def test_it_predicts_new_models_better_than_random_items_do():
    known, new = np.hsplit(family(1000, 400), 2)
    tiny = hcnb.tiny_test_set(known, 30)
    scores = new.mean(axis=0)
    samples = np.random.default_rng(0).integers(1000, size=(50, 30))
    random_error = abs(new[samples].mean(axis=1) - scores).mean()
    assert abs(tiny.estimate(new[tiny.indices]) - scores).mean() < 0.9 * random_error


def test_ties_do_not_favour_the_first_items():
    tiny = hcnb.tiny_test_set(np.zeros((1000, 10)), 50)
    assert 350 < tiny.indices.mean() < 650
    assert tiny.weights == pytest.approx(np.full(50, 1 / 50))


def test_a_fit_that_keeps_returning_to_its_items_ends_with_fewer(monkeypatch):
    skewed = np.random.default_rng(0).random((1000, 1)) ** 8 * np.ones(30)
    assert len(hcnb.tiny_test_set(skewed, 999).indices) == 999
    monkeypatch.setattr(module, "_STEPS_PER_ITEM", 1)
    tiny = hcnb.tiny_test_set(skewed, 999)
    assert len(tiny.indices) < 999
    assert f"from these {len(tiny.indices)}." in repr(tiny)
    assert tiny.weights.sum() == pytest.approx(1)


@pytest.mark.parametrize("size", [200, 201, 10**9])
def test_a_size_that_fits_every_item_gives_the_exact_score(size):
    losses = family()
    tiny = hcnb.tiny_test_set(losses, size)
    assert tiny.indices.tolist() == list(range(200))
    assert abs(tiny.estimate(losses) - losses.mean(axis=0)).max() <= tiny.half_width < 1e-8


def test_the_seed_decides_the_result(table):
    first, again, other = (hcnb.tiny_test_set(table, 20, seed=seed) for seed in (1, 1, 2))
    assert first.indices.equals(again.indices) and first.half_width == again.half_width
    assert not first.indices.equals(other.indices)


# The interval


def test_the_half_width_is_the_conformal_error_of_models_that_the_fit_never_saw(fits):
    losses = np.random.default_rng(0).random((200, 60))
    tiny = hcnb.tiny_test_set(losses, 20)
    held_out = fits[0][0]
    errors = abs(tiny.estimate(losses[tiny.indices]) - losses.mean(axis=0))[held_out]
    assert len(set(held_out)) == 19
    assert 0 < tiny.half_width - sorted(errors)[17] < 1e-8

    losses[:, held_out] **= 4
    assert np.array_equal(hcnb.tiny_test_set(losses, 20).weights, tiny.weights)


@given(st.integers(1, 5000), st.integers(1, 999))
def test_the_rank_is_the_conformal_one(models, thousandths):
    delta = Fraction(thousandths, 1000)
    if models < 1 / delta:
        with pytest.raises(ValueError, match=f"at least {math.ceil(1 / delta):,} models"):
            module._held_out_and_rank(models, float(delta))
        return
    count, rank = module._held_out_and_rank(models, float(delta))
    assert 1 <= rank == math.ceil((count + 1) * (1 - delta)) <= count < models


def test_it_covers_new_models_in_repeated_trials_and_two_controls_do_not(fits):
    covered = []
    by_fitted_models = []
    of_unlike_models = []
    for seed in range(300):
        known, new = np.hsplit(family(80, 70, seed), [20])
        tiny = hcnb.tiny_test_set(known, 12, seed=seed)
        errors = abs(tiny.estimate(new[tiny.indices]) - new.mean(axis=0))
        covered.append(errors <= tiny.half_width)

        fitted = np.delete(known, fits[-1][0], axis=1)
        fitted_errors = abs(tiny.estimate(fitted[tiny.indices]) - fitted.mean(axis=0))
        by_fitted_models.append(errors <= fitted_errors.max())

        new[tiny.indices] = False  # as if each had been trained on the tiny set
        of_unlike_models.append(new.mean(axis=0) <= tiny.half_width)
    assert 0.88 < np.mean(covered) < 0.92
    assert np.mean(by_fitted_models) < 0.8
    assert np.mean(of_unlike_models) < 0.5


def test_the_sentence_rounds_up_and_names_its_assumption():
    for seed in range(10):
        tiny = hcnb.tiny_test_set(family(), 20, delta=0.05, seed=seed)
        printed = float(repr(tiny).split("within ")[1].split()[0])
        assert tiny.half_width <= printed < tiny.half_width + 1e-4
    for words in "at least 95%", "all 200 items", "these 20.", "a model like the 40 given":
        assert words in repr(tiny) and words in tiny._repr_html_()


def test_it_warns_at_the_callers_line_of_an_estimate_outside_the_scores():
    losses = np.tile(np.linspace(0.2, 0.6, 10), (50, 1))
    tiny = hcnb.tiny_test_set(losses, 7)
    with warnings.catch_warnings(action="error"):
        tiny.estimate(losses[tiny.indices])
    for loss in 0.19, 0.61:
        with pytest.warns(UserWarning, match=rf"{loss}00 is outside .* 0.2000 to 0.6000") as caught:
            tiny.estimate(np.full(7, loss))
        assert caught[0].filename == __file__
    with pytest.warns(UserWarning, match=r"0.1000 \(like 1 more\)"):
        tiny.estimate(np.tile([0.3, 0.1, 0.9], (7, 1)))


@given(
    arrays(
        float,
        st.tuples(st.integers(1, 12), st.integers(2, 8)),
        elements=st.sampled_from([0, 1]) | st.floats(0, 1),
    ),
    st.integers(1, 14),
)
def test_any_table_gives_weights_on_the_simplex_and_a_mirror_image(losses, size):
    tiny = hcnb.tiny_test_set(losses, size, delta=0.5)
    assert 1 <= len(tiny.indices) <= size and (np.diff(tiny.indices) > 0).all()
    assert tiny.weights.min() > 0 and tiny.weights.sum() == pytest.approx(1)
    rows = losses[tiny.indices]
    assert tiny.estimate(1 - rows) == pytest.approx(1 - tiny.estimate(rows))
    assert abs(tiny.estimate(rows) - losses.mean(axis=0)).min() <= tiny.half_width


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
    assert peak < 5 * original.size
    assert np.array_equal(losses, original)


def test_it_does_not_load_torch():
    code = "import sys, hcnb; hcnb.tiny_test_set; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_the_result_offers_four_names_and_cannot_be_edited():
    tiny = hcnb.tiny_test_set(family().tolist(), 20)
    offered = [name for name in dir(tiny) if not name.startswith("_")]
    assert offered == ["estimate", "half_width", "indices", "weights"]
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
    with pytest.raises(ValueError, match="default index"):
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
        ({"losses": family(models=9)}, "delta=0.1 needs at least 10 models, and losses has 9"),
        ({"delta": 0.01}, "at least 100 models"),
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


def test_a_table_that_may_be_the_wrong_way_round_gets_a_warning(table):
    with pytest.warns(UserWarning, match=r"40 items \(rows\) and 200 models .* pass losses.T"):
        hcnb.tiny_test_set(table.T, 20)
    with warnings.catch_warnings(action="error"):
        hcnb.tiny_test_set(table, 20)
