import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import binom

import hcnb
from hcnb.concentration import kl_upper, mean_upper
from hcnb.matrix import LossMatrix


@pytest.mark.parametrize("kind", [bool, int])
def test_it_fails_at_most_delta_of_the_time_at_every_risk(kind):
    counts, risks = np.arange(41), np.linspace(0, 1, 1001)[:, None]
    uppers = np.array(
        [hcnb.holdout_bound((counts[:40] < k).astype(kind), 0.1).upper for k in counts]
    )
    worst = (binom.pmf(counts, 40, risks) * (uppers < risks)).sum(axis=1).max()
    assert (0.095 if kind is bool else 0.01) < worst <= 0.1


def test_only_the_type_says_that_a_loss_is_0_or_1():
    errors = np.arange(1000) < 20
    exact = hcnb.holdout_bound(errors).upper
    assert binom.cdf(20, 1000, exact) == pytest.approx(0.05)
    assert hcnb.holdout_bound(errors * 1.0).upper > exact + 0.001
    assert hcnb.holdout_bound(pd.Series(errors, dtype="boolean")).upper == exact


def test_all_groups_hold_at_once_in_repeated_trials():
    rng, risks, failures, unshared = np.random.default_rng(0), np.linspace(0.2, 0.5, 8), 0, 0
    for _ in range(200):
        groups = rng.integers(8, size=800)
        errors = rng.random(800) < risks[groups]
        table = hcnb.holdout_bound(errors, 0.1, groups=groups).by_group.sort_index()
        failures += (table["upper"] < risks).any()
        unshared += any(
            hcnb.holdout_bound(errors[groups == g], 0.1).upper < risks[g] for g in range(8)
        )
    assert failures <= 24 and unshared > 60


def test_a_rare_large_loss_is_covered_in_repeated_trials():
    rng = np.random.default_rng(0)
    samples = np.where(rng.random((300, 100)) < 0.02, 9, rng.uniform(-1, 0, (300, 100)))
    uppers = np.array([hcnb.holdout_bound(row, 0.1, (-1, 9)).upper for row in samples])
    assert np.mean(uppers < 0.02 * 9 - 0.98 / 2) <= 0.1 and uppers.mean() < 0.5


@given(st.lists(st.tuples(st.floats(0, 1), st.sampled_from("abc")), min_size=1, max_size=20))
def test_each_group_gets_its_own_bound_at_its_share_of_delta(pairs):
    losses, groups = map(np.array, zip(*pairs, strict=True))
    found = hcnb.holdout_bound(losses, 0.05, (0, 1), groups)
    alone = {
        g: hcnb.holdout_bound(losses[groups == g], 0.05 / len({*groups}), (0, 1)).upper
        for g in groups
    }
    assert found.by_group["upper"].to_dict() == alone
    assert found.upper == alone[found.worst] == max(alone.values()) >= found.mean


def test_it_names_the_worst_group_as_text():
    found = hcnb.holdout_bound([True, False] * 50, groups=pd.Categorical(["<b>", "a"] * 50))
    assert (found.worst, found.upper, found.mean) == ("<b>", 1, 0.5)
    assert "worst is '<b>'" in str(found) and "<b>" not in found._repr_html_()


@pytest.mark.parametrize(
    "arguments, message",
    [
        ({"losses": []}, "one loss for each point"),
        ({"losses": np.zeros((3, 2))}, "one loss for each point"),
        ({"losses": ["a"]}, "booleans or numbers"),
        ({"losses": [0, np.nan]}, "NaN at position 1"),
        ({"losses": [0, 2], "loss_range": (0, 1)}, "outside loss_range"),
        ({"groups": ["a"]}, "one name for each of the 2"),
        ({"groups": "ab"}, "groups is a str"),
        ({"groups": ["a", None]}, "missing at position 1"),
        ({"losses": pd.Series([0, 1]), "groups": pd.Series(["a", "b"])[::-1]}, "different orders"),
        ({"losses": np.zeros(10_001), "groups": range(10_001)}, "the limit is 10,000"),
    ],
)
def test_bad_input_is_named(arguments, message):
    with pytest.raises(ValueError, match=message):
        hcnb.holdout_bound(**{"losses": [0, 1]} | arguments)


def test_groups_may_come_in_any_holder():
    errors, groups = np.arange(200) < 20, torch.arange(200) % 2
    pairs = pd.MultiIndex.from_arrays([groups.numpy(), ["a"] * 200])
    holders = groups, [*groups], groups[:, None], pd.DataFrame(groups.numpy()), pairs
    assert len({hcnb.holdout_bound(errors, groups=each).upper for each in holders}) == 1


def test_neither_it_nor_the_tiny_test_set_loads_torch():
    code = "import sys, hcnb; hcnb.holdout_bound([True]); hcnb.tiny_test_set\n"
    code += "assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)


def audited(errors, count, **options):
    audit = hcnb.Audit(np.ones(len(errors)), **options)
    audit.record({n: errors[n] for n in audit.next(count)})
    return audit


def test_an_audit_of_an_independent_pool_covers_unseen_data_in_repeated_trials():
    rng = np.random.default_rng(0)
    audits = [audited(rng.random(60) < 0.3, 55, delta=0.1, seed=seed) for seed in range(150)]
    unseen = np.array([audit.holdout_bound(independent_sample=True).upper for audit in audits])
    assert np.mean(unseen < 0.3) <= 0.1 < np.mean([audit.upper < 0.3 for audit in audits])


def test_an_audit_needs_the_declaration_and_leaves_out_known_training_labels():
    errors, known = np.arange(1000) % 10 == 9, dict.fromkeys(range(0, 1000, 2), False)
    audit, halved = (audited(errors, 200, delta=d, seed=0, known=known) for d in (0.1, 0.05))
    expected = kl_upper(2 * halved.upper, np.log(20) / 500)
    assert audit.holdout_bound(independent_sample=True).upper == pytest.approx(expected)
    with pytest.raises(ValueError, match="independent_sample=True"):
        audit.holdout_bound()


def test_known_labels_that_were_picked_by_confidence_do_not_lower_the_unseen_bound():
    rng = np.random.default_rng(0)
    risk = 0.1 * 0.35 + 0.9 * 0.015
    for seed in range(20):
        confidence = rng.random(5000)
        errors = rng.random(5000) < np.where(confidence < 0.1, 0.35, 0.015)
        known = {item: errors[item] for item in np.argsort(confidence)[:500]}
        unseen = audited(errors, 1500, seed=seed, known=known).holdout_bound(
            independent_sample=True
        )
        assert unseen.lower < risk < unseen.upper
    assert "does not hold if they mix the two" in str(unseen)


def test_only_numbers_may_be_looked_at_again_and_the_sentence_says_so():
    errors = np.random.default_rng(0).random((150, 3000)) < 0.1

    def misled(kind):
        looks = range(50, 3001, 150)
        lowest = [
            min(hcnb.holdout_bound(r[:n].astype(kind), 0.1).upper for n in looks) for r in errors
        ]
        return np.mean(np.array(lowest) < 0.1)

    assert misled(float) <= 0.1 < misled(bool)
    assert "number was fixed beforehand" in str(hcnb.holdout_bound(errors[0]))
    assert "fixed beforehand" not in str(hcnb.holdout_bound(errors[0] * 1.0))


def test_the_slack_keeps_falling_with_millions_of_points():
    losses = np.tile([0.0, 1.0], 2_000_000)
    assert hcnb.holdout_bound(losses).upper < 0.5012 < 0.503 < mean_upper(losses, 0.05)


@pytest.mark.parametrize("kind", [bool, int])
def test_the_lower_bound_fails_at_most_delta_of_the_time_at_every_risk(kind):
    counts, risks = np.arange(41), np.linspace(0, 1, 1001)[:, None]
    lowers = [hcnb.holdout_bound((counts[:40] < k).astype(kind), 0.1).lower for k in counts]
    worst = (binom.pmf(counts, 40, risks) * (lowers > risks)).sum(axis=1).max()
    assert (0.095 if kind is bool else 0.01) < worst <= 0.1


def test_both_bounds_follow_the_declared_range():
    losses = np.random.default_rng(0).random(500)
    unit = hcnb.holdout_bound(losses, 0.05, (0, 1))
    wide = hcnb.holdout_bound(10 * losses - 1, 0.05, (-1, 9))
    assert (wide.lower, wide.upper) == pytest.approx((10 * unit.lower - 1, 10 * unit.upper - 1))


def test_several_columns_make_a_group_of_each_combination():
    table = pd.DataFrame({"site": ["a", "b"] * 200, "year": [1, 1, 2, 2] * 100})
    errors = np.arange(400) % 8 == 1
    joined = hcnb.holdout_bound(errors, groups=table.site + table.year.astype(str))
    for groups in table, [table.site, table.year]:
        found = hcnb.holdout_bound(errors, groups=groups)
        assert (found.worst, found.upper, found.lower) == (("b", 1), joined.upper, joined.lower)
        assert found.by_group.index.names == ["site", "year"] and "('b', 1)" in str(found)
    with pytest.raises(ValueError, match="missing at position 0"):
        hcnb.holdout_bound(errors, groups=table.shift())


def test_one_column_names_the_call_that_was_meant():
    with pytest.warns(UserWarning, match="holdout_bound"):
        assert hcnb.risk_bounds((np.arange(200) < 19)[:, None], 10).direct > 0.95


def test_a_small_group_names_the_plain_method(recwarn):
    empty, points = np.zeros((1000, 0), np.uint8), np.arange(10_000)
    matrix = LossMatrix._from_columns(points < 5, points[:0], empty, 16, np.zeros(1000, int))
    assert hcnb.risk_bounds(matrix, 5).allowance < 0.01 and not recwarn
    with pytest.warns(UserWarning, match='method="plain"'):
        assert hcnb.risk_bounds(matrix, 5, (points < 50) / 50).allowance > 0.5


def test_clusters_of_unequal_size_are_covered_and_their_points_alone_are_not():
    rng = np.random.default_rng(0)
    missed = []
    for _ in range(300):
        is_hard = rng.random(40) < 0.2
        video = np.repeat(np.arange(40), np.where(is_hard, 5, rng.integers(5, 200, 40)))
        wrong = rng.random(len(video)) < np.where(is_hard, 0.9, 0.025)[video]
        found = hcnb.holdout_bound(wrong, clusters=video)
        missed.append([found.upper < 0.2, found.lower > 0.2, hcnb.holdout_bound(wrong).upper < 0.2])
    above, below, naive = np.mean(missed, axis=0)
    assert max(above, below) <= 0.05 and naive > 0.5 and found.upper < 0.6
    assert "40 clusters" in repr(found) and "Each cluster counts once" in repr(found)


def test_clusters_are_bounded_as_their_means_are_in_each_group():
    rng = np.random.default_rng(0)
    columns = {"loss": rng.random(500), "site": rng.integers(2, size=500)}
    table = pd.DataFrame(columns | {"patient": rng.integers(60, size=500)})
    found = hcnb.holdout_bound(table.loss, 0.05, (0, 1), table.site, clusters=table.patient)
    means = table.groupby(["site", "patient"], as_index=False).loss.mean()
    expected = hcnb.holdout_bound(means.loss, 0.05, (0, 1), means.site)
    assert found.by_group.to_numpy() == pytest.approx(expected.by_group.to_numpy())
    assert found.mean == pytest.approx(table.groupby("patient").loss.mean().mean())


def test_with_groups_both_bounds_hold_for_every_group_and_so_for_the_whole():
    group = np.arange(2000) < 200
    found = hcnb.holdout_bound(np.arange(2000) % np.where(group, 3, 100) == 0, groups=group)
    assert found.lower == found.by_group.lower.min() < 0.01 < found.mean < 1 / 3 < found.upper


def test_a_loss_other_than_0_or_1_needs_its_range():
    squared_errors = np.linspace(0, 0.9, 50)
    for call in hcnb.holdout_bound, lambda losses, **k: hcnb.risk_bounds([losses], 1, **k):
        with pytest.raises(ValueError, match="needs loss_range"):
            call(squared_errors)
        assert call(squared_errors, loss_range=(0, 4)) and call(squared_errors.round())
