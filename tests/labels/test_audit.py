import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import hcnb
from hcnb._labels.sequential import labels_to_certify

CONFIDENCE = np.random.default_rng(0).random(2000)
WRONG = CONFIDENCE < 0.03


def label(audit, count, wrong=WRONG):
    audit.record({key: wrong[key] for key in audit.next(count)})
    return audit


def state(audit):
    return audit.lower, audit.upper, audit.labels, audit.verdict, audit.next(5), str(audit)


@pytest.mark.parametrize("confidence", [CONFIDENCE, -CONFIDENCE], ids=["good", "misleading"])
def test_a_user_who_stops_at_the_best_moment_is_misled_with_probability_at_most_delta(confidence):
    wrong, failures = CONFIDENCE < 0.1, np.zeros(2)
    for seed in range(150):
        audit, seen = hcnb.Audit(confidence, target=0.1, delta=0.2, seed=seed), []
        for count in 20, 80, 400:
            seen.append([label(audit, count, wrong).upper, audit.lower])
        failures += min(seen)[0] < wrong.mean(), max(low for _, low in seen) > wrong.mean()
    assert failures.sum() > 0 and (failures <= 0.2 * 150).all()


@settings(max_examples=20)
@given(st.randoms(), st.integers(1, 60))
def test_batches_order_repeats_and_saving_change_nothing(random, size):
    audit, whole = (hcnb.Audit(CONFIDENCE, target=0.1, seed=1) for _ in range(2))
    ids = audit.next(100)
    assert ids == audit.next(100)
    random.shuffle(ids)
    for start in range(0, 100, size):
        audit.record(pd.Series(WRONG)[ids[max(0, start - 3) : start + size]])
        audit = hcnb.load(audit.to_json())
    assert state(audit) == state(label(whole, 100))


def test_labels_wait_for_a_gap_so_holding_back_the_errors_gains_nothing():
    audit = hcnb.Audit(CONFIDENCE, seed=0)
    ids = audit.next(300)
    gaps = [key for key in ids if WRONG[key]]
    audit.record({key: False for key in ids if not WRONG[key]})
    assert audit.upper == label(hcnb.Audit(CONFIDENCE, seed=0), ids.index(gaps[0])).upper
    assert audit.next(len(gaps)) == gaps and f"starting with id {gaps[0]}" in str(audit)


def test_a_skipped_item_counts_against_both_bounds_until_it_is_labelled():
    audit, as_0, as_1 = (hcnb.Audit(CONFIDENCE, seed=0) for _ in range(3))
    first = audit.next(4)
    audit.skip(first), as_0.record(dict.fromkeys(first, 0)), as_1.record(dict.fromkeys(first, 1))
    for each in audit, as_0, as_1:
        label(each, 200)
    assert (audit.lower, audit.upper, audit.labels) == (as_0.lower, as_1.upper, 200)
    audit.record(dict.fromkeys(first, 0))
    assert state(audit) == state(as_0)


def test_known_labels_count_exactly_and_a_whole_pool_gives_its_mean():
    losses = dict(zip("abcde", [1, 0.5, 0, 0.25, 0], strict=True))
    audit = hcnb.Audit(range(5), [*losses], target=0.35, known={"a": 1, "b": 0.5})
    assert (audit.lower, audit.upper, sorted(audit.next(9))) == (0.3, 0.9, [*"cde"])
    audit.record(losses)
    assert state(audit)[:5] == (0.35, 0.35, 3, "certified", []) and "mean loss" in str(audit)
    assert hcnb.Audit([1], known={0: True}, target=0.5).verdict == "refuted"


def test_a_reused_seed_does_not_lead_back_to_the_first_audits_items():
    first = hcnb.Audit(np.ones(20_000), seed=0).next(100)
    wrong = ~np.isin(np.arange(20_000) // 100, np.array(first) // 100)
    second = hcnb.Audit(np.ones(20_000), seed=0, known=dict.fromkeys(first, False))
    assert label(second, 100, wrong).upper > wrong.mean()


def test_a_bad_target_is_said_early():
    audit = label(hcnb.Audit(CONFIDENCE, target=0.02, seed=0), 200, CONFIDENCE < 0.3)
    assert (audit.verdict, audit.labels_needed) == ("refuted", None)
    audit = label(hcnb.Audit(np.ones(2000), target=0.02, seed=0), 10)
    audit.skip(audit.next(3))
    assert (audit.verdict, audit.labels_needed) == ("open", None) and "out of reach" in str(audit)


def test_given_the_true_error_the_forecast_is_about_the_labels_that_it_takes():
    rng, forecasts, taken = np.random.default_rng(0), [], []
    confidence = rng.random(20_000)
    wrong = rng.random(20_000) < 0.1 * (1 - confidence) ** 2
    for seed in range(30):
        audit = label(hcnb.Audit(confidence, target=0.045, seed=seed), 300, wrong)
        forecasts.append(labels_to_certify(audit._draws(1), wrong.sum(), 0.045 * 20_000, 0.05))
        while audit.verdict == "open":
            label(audit, audit.labels // 10, wrong)
        taken.append(audit.labels - 300)
    assert 2 / 3 < np.mean(forecasts) / np.mean(taken) < 3 / 2


@pytest.mark.parametrize(
    "batch, message",
    [
        ({5: 0, 2000: 1}, "unknown id 2000"),
        ({5: 0, "6": 1}, "unknown id '6'"),
        ({5: 0, 6: 1.5}, "1.5 for id 6"),
        ({5: 0, 6: np.nan}, "nan for id 6"),
        ({5: 0, 6: None}, "missing values"),
        ({5: 0, 6: "yes"}, "one boolean or number"),
        ({5: 0, 0: 0}, "id 0 already has the loss 1"),
        (pd.Series([0, 1], [5, 5]), "repeats the id 5"),
        (pd.Series([0, 1, 0]), "default index"),
        ([0, 1], "must map ids to losses"),
    ],
)
def test_a_bad_batch_is_named_and_changes_nothing(batch, message):
    audit = hcnb.Audit(CONFIDENCE, known={0: 1})
    before = audit.to_json()
    with pytest.raises(ValueError, match=message):
        audit.record(batch)
    assert audit.to_json() == before


@pytest.mark.parametrize("ids", ["ab", ["a", "a"], ["a"], [0.5, 1], ["a", None], {"a", "b"}])
def test_bad_ids_are_refused(ids):
    with pytest.raises(ValueError, match="2 distinct integers or strings"):
        hcnb.Audit([0, 1], ids)


def test_saving_never_loses_a_label(tmp_path):
    audit = hcnb.Audit(CONFIDENCE, seed=2**70)
    audit.to_json(file := tmp_path / "audit.json")
    stale, saved = hcnb.load(file), label(audit, 10).to_json(file)
    for other, cause in (stale, "has labels that"), (hcnb.Audit(CONFIDENCE), "something else"):
        with pytest.raises(ValueError, match=cause):
            other.to_json(file)
    assert file.read_text() == saved and hcnb.load(file).seed == 2**70
    with pytest.raises(ValueError, match="checksum differs"):
        hcnb.load(saved.replace('"delta": 0.05', '"delta": 0.5'))


def test_a_version_1_audit_opens_whole():
    file = Path(__file__).parent / "audit-v1.json"  # never regenerated
    audit = hcnb.load(file)
    assert json.loads(audit.to_json()) == json.loads(file.read_text())
    assert (audit.labels, audit.verdict) == (4, "open") and "1 known beforehand" in str(audit)
