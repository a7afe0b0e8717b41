import json

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import hcnb
from hcnb.plumbing import files

RNG = np.random.default_rng(0)
SIZE = 2000
TRUTH = RNG.integers(3, size=SIZE)
CONFIDENCE = RNG.random(SIZE)
PREDICTIONS = np.where(CONFIDENCE < 0.05, (TRUTH + 1) % 3, TRUTH)


def audited(count, **options):
    audit = hcnb.ClassifierAudit(PREDICTIONS, CONFIDENCE, **{"seed": 0} | options)
    audit.add({item: TRUTH[item] for item in audit.next(count)})
    return audit


def test_labels_give_the_same_bounds_as_their_losses():
    ours = audited(300, require="error<=0.1")
    # An audit of losses would draw another order, so it is given this one.
    stored = json.loads(hcnb.Audit(CONFIDENCE, target=0.1, seed=0).to_json())
    stored["settings"]["order"] = json.loads(ours.to_json())["settings"]["order"]
    del stored["checksum"]
    plain = hcnb.load(files.dump_document(stored["format"], stored["version"], stored, None))
    plain.record({item: PREDICTIONS[item] != TRUTH[item] for item in plain.next(300)})
    assert str(ours) == str(plain) == str(hcnb.load(ours.to_json()))
    (row,) = ours.table().itertuples(index=False)
    assert row == ("all", "error", plain.estimate, plain.lower, plain.upper, 0.1, "certified")


def test_a_reused_seed_does_not_test_a_retrained_model_on_its_training_labels():
    first = hcnb.ClassifierAudit(PREDICTIONS, np.ones(SIZE), seed=0).next(300)
    retrained = PREDICTIONS.copy()
    retrained[first] = TRUTH[first]
    second = hcnb.ClassifierAudit(retrained, np.ones(SIZE), seed=0).next(300)
    assert len(set(first) & set(second)) < 100


def test_a_misspelt_positive_class_certifies_no_false_positive_rate():
    with pytest.raises(ValueError, match="positive class 'frad' is not one of"):
        hcnb.ClassifierAudit(["ok", "fraud"], [1, 2], require="fpr<=0.01", positive="frad")
    audit = hcnb.ClassifierAudit(["ok", "ok"], [1, 2], require="fpr<=0.01", positive="fraud")
    assert "never predicts 'fraud'" in str(audit)


@pytest.mark.parametrize("name", ["predictions", "groups"])
def test_a_series_that_has_the_ids_in_another_order_is_matched_by_id(name):
    table = pd.DataFrame({"id": ["a", "b", "c"], "predictions": [0, 1, 1], "groups": [1, 1, 2]})
    given = {"predictions": table.predictions, "confidence": [1, 2, 3], "ids": table.id}
    by_id = table.set_index("id")[name]
    audits = [hcnb.ClassifierAudit(**given | {name: each}, seed=0) for each in (by_id, by_id[::-1])]
    assert audits[0].to_json() == audits[1].to_json()


@pytest.mark.parametrize(
    "predictions",
    [
        [0, 1, 1],
        [False, True, True],
        np.array([[0.0], [1.0], [1.0]]),
        ["0", "1", "1"],
        torch.tensor([0, 1, 1]),
        pd.Categorical([0, 1, 1]),
        pd.Series([0, 1, 1], dtype="Int64"),
    ],
)
@pytest.mark.parametrize("kind", [int, bool, float, str, np.float32, torch.tensor])
def test_classes_are_matched_whatever_holds_them(predictions, kind):
    audit = hcnb.ClassifierAudit(predictions, [1, 2, 3], require="precision>=0.5", positive=1)
    audit.add({0: kind(0), 1: kind(0), np.int64(2): kind(1)})
    assert (audit.upper, audit.verdict) == (1 / 3, "certified")


def test_a_blank_label_is_pending_and_a_strange_one_refuses_the_whole_batch():
    audit = hcnb.ClassifierAudit(["cat", "dog"] * 3, range(6), list("abcdef"))
    audit.add(pd.Series({"a": "cat", "b": None, "c": np.nan, "d": " ", "e": "cannot-label"}))
    assert audit.answers == {"a": "cat", "e": None} and sorted(audit.next(9)) == list("bcdf")
    before = audit.to_json()
    with pytest.raises(ValueError, match=r"the label 'brid' .* for the id 'c'"):
        audit.add({"b": "bird", "c": "brid"}, classes=["bird"])
    assert audit.to_json() == before


def test_the_same_call_goes_on_from_its_file_even_after_a_correction(tmp_path):
    options = {"path": tmp_path / "audit.json", "known": {0: TRUTH[0]}, "seed": None}
    first = audited(100, **options)
    first.add({0: (TRUTH[0] + 1) % 3}, correct=True)
    assert audited(50, **options).labels == first.labels == 150


@pytest.mark.parametrize(
    "change, what",
    [
        ({"predictions": TRUTH}, "predictions"),
        ({"ids": range(1, SIZE + 1)}, "ids or their order"),
        ({"require": "error<=0.2"}, "requirements"),
        ({"groups": TRUTH}, "groups"),
        ({"known": {0: 1}}, "known items"),
        ({"delta": 0.1}, "delta"),
        ({"seed": 1}, "seed"),
    ],
)
def test_a_file_about_another_audit_is_refused(change, what, tmp_path):
    audited(10, path=(path := tmp_path / "audit.json"))
    before = path.read_bytes()
    with pytest.raises(ValueError, match=f"differs from this one in its {what}"):
        hcnb.ClassifierAudit(
            **{"predictions": PREDICTIONS} | change, confidence=CONFIDENCE, path=path
        )
    assert path.read_bytes() == before


def test_a_low_error_on_a_rare_class_is_said_to_prove_little():
    rare = ["fraud"] * 10 + ["ok"] * 990

    def sentence(require):
        return str(hcnb.ClassifierAudit(rare, range(1000), require=require, positive="fraud"))

    assert "proves little" in sentence("error<=0.02") and "--positive" in sentence("error<=0.02")
    assert "proves little" not in sentence("error<=0.005")
    assert "proves little" not in sentence(["error<=0.02", "recall>=0.5"])


@pytest.mark.parametrize(
    "change, message",
    [
        ({"predictions": [0, None]}, "no class at position 1"),
        ({"predictions": np.eye(2)}, "and no scores"),
        ({"predictions": [0]}, "1 predictions and 2 confidences"),
        ({"groups": ["a", None]}, "missing at position 1"),
        ({"positive": [0, 1]}, "one class"),
        ({"classes": [None]}, "a list of class names"),
    ],
)
def test_bad_input_is_named(change, message):
    with pytest.raises(ValueError, match=message):
        hcnb.ClassifierAudit(**{"predictions": [0, 1], "confidence": [1, 2]} | change)


@settings(max_examples=25)
@given(st.integers(0, 10**6), st.sampled_from([0.01, 0.3, 1]))
def test_another_models_bounds_miss_by_no_more_than_the_audits_own(seed, changed):
    rng = np.random.default_rng(seed)
    audit = audited(100, seed=seed, delta=0.9)  # so that its own bounds often do miss
    audit.skip(audit.next(3))
    other = np.where(rng.random(SIZE) < changed, rng.integers(4, size=SIZE), PREDICTIONS)
    labelled = [item for item, label in audit.answers.items() if label is not None]
    other[labelled] = TRUTH[labelled]  # as if it were trained on them
    error, own = np.mean(other != TRUTH), np.mean(PREDICTIONS != TRUTH)
    found = audit.bound_for(other)
    assert error - found.upper <= max(0, own - audit.upper) + 1e-12
    assert found.lower - error <= max(0, audit.lower - own) + 1e-12
    assert set(found.unlabelled) == set(np.flatnonzero(other != PREDICTIONS)) - audit.answers.keys()


def test_labelling_the_disagreements_gives_the_exact_difference(tmp_path):
    audit = audited(300, path=tmp_path / "audit.json")
    other = np.where(np.arange(SIZE) % 2, TRUTH, PREDICTIONS)
    before = audit.bound_for(other)
    audit = hcnb.ClassifierAudit.open(tmp_path / "audit.json")
    audit.add({item: TRUTH[item] for item in before.unlabelled})  # they count as handed out
    after = audit.bound_for(other)
    gain = np.mean(PREDICTIONS != TRUTH) - np.mean(other != TRUTH)
    assert after.upper == pytest.approx(audit.upper - gain) and after.upper < before.upper
    assert not after.unlabelled and "with 0 still to label" in str(after)


def test_another_models_predictions_may_come_by_id():
    ids = [f"item-{n}" for n in range(SIZE)]
    audit = hcnb.ClassifierAudit(PREDICTIONS, CONFIDENCE, ids, seed=0)
    audit.add({name: TRUTH[ids.index(name)] for name in audit.next(200)})
    by_id = pd.Series(TRUTH, ids)[::-1]
    assert audit.bound_for(TRUTH) == audit.bound_for(by_id) == audit.bound_for(by_id.to_dict())
    with pytest.raises(ValueError, match="one class for each of the audit's 2,000 items"):
        audit.bound_for(by_id[1:])
    with pytest.raises(ValueError, match="spell them alike"):
        audit.bound_for(["cat"] * SIZE)
