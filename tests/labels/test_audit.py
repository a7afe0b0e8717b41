import numpy as np
import pandas as pd
import pytest

import hcnb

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


@pytest.mark.parametrize("size", [1, 7, 33, 60])
def test_batches_order_repeats_and_saving_change_nothing(size):
    audit, whole = (hcnb.Audit(CONFIDENCE, target=0.1, seed=1) for _ in range(2))
    ids = audit.next(100)
    assert ids == audit.next(100)
    np.random.default_rng(size).shuffle(ids)
    for start in range(0, 100, size):
        audit.record(pd.Series(WRONG)[ids[max(0, start - 3) : start + size]])
        audit = hcnb.load(audit.to_json())
    assert state(audit) == state(label(whole, 100))


def test_holding_back_the_errors_gains_nothing():
    audit = hcnb.Audit(CONFIDENCE, seed=0)
    ids = audit.next(300)
    gaps = [key for key in ids if WRONG[key]]
    audit.record({key: False for key in ids if not WRONG[key]})
    assert audit.upper == pytest.approx(label(hcnb.Audit(CONFIDENCE, seed=0), 300).upper)
    assert audit.next(len(gaps)) == gaps and f"starting with id {gaps[0]}" in str(audit)


def test_one_pending_label_holds_up_no_other():
    audit = hcnb.Audit(CONFIDENCE, target=0.08, seed=0)
    first, *others = audit.next(400)
    audit.record({key: WRONG[key] for key in others})
    assert audit.verdict == "certified" and audit.next(1) == [first]
    assert audit.estimate == pytest.approx(WRONG.mean(), abs=0.015)


def test_labels_that_ignore_the_order_are_said_to_help_little():
    audit = hcnb.Audit(CONFIDENCE, seed=0)
    audit.record(dict(enumerate(WRONG[:100])))
    assert audit.upper > 0.5 and "far ahead in the audit's random order" in str(audit)
    assert "far ahead" not in str(label(audit, 300))


def test_a_label_changes_only_on_purpose_and_the_bounds_follow():
    audit, clean = (label(hcnb.Audit(CONFIDENCE, target=0.1, seed=0), 100) for _ in range(2))
    item = next(key for key in hcnb.Audit(CONFIDENCE, target=0.1, seed=0).next(9) if not WRONG[key])
    with pytest.raises(ValueError, match=r"already has the loss 0.*correct=True"):
        audit.record({item: True})
    audit.record({item: True}, correct=True)
    assert audit.upper > clean.upper and "after 1 correction," in str(audit)
    audit.record({item: False}, correct=True)
    assert audit.upper == clean.upper and "after 2 corrections" in str(hcnb.load(audit.to_json()))


def test_a_retraction_is_a_contradiction_like_any_other():
    audit = hcnb.Audit(np.ones(1000), target=0.05, seed=0)
    batch = dict.fromkeys(audit.next(100), False)
    audit.record(batch)
    with pytest.raises(ValueError, match="is now given cannot-label"):
        audit.skip(list(batch)[:20])
    assert audit.verdict == "certified"
    audit.skip(list(batch)[:20], correct=True)
    assert (audit.verdict, audit.labels) == ("open", 80)
    with pytest.raises(ValueError, match="had its label withdrawn"):
        audit.record(batch)


def test_a_known_label_can_be_corrected_and_withdrawn():
    audit = hcnb.Audit([1, 2], known={0: 1, 1: 0})
    audit.record({0: 0}, correct=True)
    assert (audit.lower, audit.upper) == (0, 0)
    audit.skip([1], correct=True)
    assert (audit.lower, audit.upper) == (0, 0.5)


ROW_NUMBERS = {
    "default": pd.Series([0, 1, 0, 0]),
    "two rows": pd.Series([0, 1]),
    "after dropna": pd.Series([0, None, 1, 0]).dropna(),
    "sampled": pd.Series(np.zeros(1900)).sample(1500, random_state=0),
    "sorted": pd.Series([1, 0, 1, 0]).sort_values(),
}


@pytest.mark.parametrize("kind", ROW_NUMBERS)
@pytest.mark.parametrize(
    "take",
    [
        lambda series: hcnb.Audit(CONFIDENCE, known=series),
        lambda series: hcnb.ClassifierAudit(WRONG, CONFIDENCE, known=series),
        lambda series: hcnb.ClassifierAudit(WRONG, CONFIDENCE).add(series),
        lambda series: hcnb.Pool(None, 2000, 1600, known=series),
        lambda series: hcnb.Pool(None, 2000, 100).add(series),
    ],
)
def test_every_series_that_may_only_number_its_rows_is_refused(take, kind):
    take(ROW_NUMBERS[kind].rename_axis("id"))
    with pytest.raises(ValueError, match="may only number the rows"):
        take(ROW_NUMBERS[kind])


def test_a_series_of_what_was_asked_or_of_the_whole_pool_is_taken():
    audit = hcnb.Audit(CONFIDENCE, seed=0)
    audit.record(pd.Series(WRONG)[sorted(audit.next(50))])
    audit.record(pd.Series(WRONG))
    assert audit.upper == WRONG.mean()


def test_confidences_with_an_index_that_is_not_used_are_refused():
    with pytest.raises(ValueError, match="ids=confidence"):
        hcnb.Audit(pd.Series(CONFIDENCE)[CONFIDENCE > 0.5])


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
        sample = audit._now().overall.sample
        forecasts.append(sample._further_steps(wrong.sum(), 0.045 * 20_000, 0.05))
        while audit.upper > 0.045:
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
        (pd.Series([0, 1], pd.Index([5, 5], name="id")), "repeats the id 5"),
        (pd.Series([0, 1, 0]), "may only number the rows"),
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
    for other, cause in (
        (stale, "has labels that"),
        (hcnb.Audit(CONFIDENCE), "something other than"),
    ):
        with pytest.raises(ValueError, match=cause):
            other.to_json(file)
    assert file.read_text() == saved and hcnb.load(file).seed == 2**70
    with pytest.raises(ValueError, match="checksum differs"):
        hcnb.load(saved.replace('"delta": 0.05', '"delta": 0.5'))


def test_saving_never_undoes_a_correction(tmp_path):
    audit = hcnb.Audit([1, 2], known={0: 1})
    audit.to_json(file := tmp_path / "audit.json")
    stale = hcnb.load(file)
    audit.record({0: 0}, correct=True)
    audit.to_json(file)
    with pytest.raises(ValueError, match="has labels that"):
        stale.to_json(file)
    assert hcnb.load(file).lower == 0
