"""Two copies of one audit, labelled apart and then joined."""

import shutil
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import hcnb
from tests.labels.samples import POOL, status

ANSWERS = st.dictionaries(
    st.sampled_from(["007", "7", "-5"]), st.sampled_from(["cat", "dog", "cannot-label"])
)


def copied():
    shutil.copy("state", "copy.json")
    return map(hcnb.ClassifierAudit.open, ["state", "copy.json"])


def test_the_joined_audit_is_as_if_it_had_all_the_batches(audit):
    shutil.copy("state", "whole")
    audit("add whole IN --class bird", "id,label\n7,dog\n007,bird\n")
    ours, theirs = copied()
    ours.add({"7": "dog"})
    theirs.add({"007": "bird"}, classes=["bird"])
    before = Path("copy.json").read_bytes()
    assert "1 new label, and 0 corrections" in audit("add state copy.json")
    assert status(audit) == status(audit, "whole") and Path("copy.json").read_bytes() == before
    assert "0 new labels" in audit("add state copy.json")


def test_a_batch_that_the_copy_handed_out_can_come_back_here(audit):
    ours, theirs = copied()
    ours.next(1)
    last = theirs.next(6)[-1]
    audit("add state copy.json")
    ours.add({last: "cat"})
    assert ours.labels == 1


@pytest.mark.parametrize("corrector", [0, 1])
@pytest.mark.parametrize("label, answer", [("dog", "dog"), ("cannot-label", None)])
def test_a_correction_in_either_copy_stands(corrector, label, answer, audit):
    audit("add state IN", "id,label\n7,cat\n")
    list(copied())[corrector].add({"7": label}, correct=True)
    audit("add state copy.json")
    assert hcnb.load("state").answers == {"7": answer} and len(status(audit)["corrections"]) == 1


def test_a_contradiction_changes_nothing_without_the_flag(audit):
    ours, theirs = copied()
    ours.add({"7": "cat"})
    theirs.add({"7": "dog", "007": "cat"})
    before = Path("state").read_bytes()
    assert "the id '7' already has another label" in audit("add state copy.json", fails=True)
    assert Path("state").read_bytes() == before
    assert "1 correction" in audit("add state copy.json --correct")
    assert ours.answers == {"7": "dog", "007": "cat"}


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=25)
@given(first=ANSWERS, second=ANSWERS)
def test_no_label_is_ever_lost(first, second, started, audit):
    Path("state").write_bytes(started)
    ours, theirs = copied()
    ours.add(first)
    theirs.add(second)
    labels = {pair for pair in [*first.items(), *second.items()] if pair[1] != "cannot-label"}
    is_contradictory = len(dict(labels)) < len(labels)
    audit("add state copy.json", fails=is_contradictory)
    if not is_contradictory:
        assert ours.answers == dict.fromkeys(first | second) | dict(labels)


def test_another_audit_is_no_copy(audit):
    audit("start IN other.json --target 0.2 --seed 2", POOL)
    assert "not a copy of this audit" in audit("add state other.json", fails=True)
    assert "on its own" in audit("add state other.json IN", fails=True)


def test_a_pools_file_is_named_for_what_it_is_and_loads(audit):
    hcnb.Pool(print, 3, budget=3, known={1: "cat"}, ids=["a", "b", "c"], path="pool.json")
    assert "holds the labels of a Pool, and not an audit" in audit("status pool.json", fails=True)
    stored = hcnb.load("pool.json")
    assert stored.answers == {1: "cat"} and stored.ids[1] == "b"
