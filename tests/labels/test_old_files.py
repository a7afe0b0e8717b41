"""Files that earlier releases wrote. They are never regenerated.

Each expected.json has what the release that wrote them found, and what it went on to ask.
"""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import hcnb
from hcnb import cli

HERE = Path(__file__).parent
EXPECTED = json.loads((HERE / "version-1" / "expected.json").read_text())
AUDITS = [name for name in EXPECTED if not name.startswith("pool")]
POOLS = [name for name in EXPECTED if name.startswith("pool")]
X = np.random.default_rng(0).normal(size=(600, 5))
TRUTH = (X.sum(axis=1) > 0).astype(int)


def fit(indices, labels):
    return X @ np.linalg.lstsq(X[indices], np.eye(2)[labels] - 0.5)[0]


@pytest.fixture
def copy_of(tmp_path):
    return lambda name: shutil.copy(HERE / name, tmp_path / "copy.json")


@pytest.mark.parametrize("name", AUDITS)
def test_an_audit_goes_on_in_the_same_order_with_bounds_no_looser(name, copy_of):
    file = copy_of(f"version-1/{name}")
    expected = EXPECTED[name]
    for _ in "as it was", "saved again":
        audit = hcnb.load(file)
        assert type(audit) is (hcnb.ClassifierAudit if "commands" in name else hcnb.Audit)
        assert expected["lower"] <= audit.lower < audit.upper <= expected["upper"]
        assert audit.next(12) == expected["next"]
        for field in "labels", "verdict", "seed":
            assert getattr(audit, field) == expected[field]
        audit.to_json(file)


def test_an_audit_without_gaps_keeps_its_bounds():
    audit = hcnb.load(HERE / "version-1" / "commands-certified.json")
    assert audit.upper == pytest.approx(EXPECTED["commands-certified.json"]["upper"], abs=1e-12)


def test_the_commands_go_on_with_their_old_file(copy_of, tmp_path):
    file = copy_of("version-1/commands-open.json")
    expected = EXPECTED["commands-open.json"]
    batch = tmp_path / "batch.csv"
    batch.write_text("id,label\n" + "".join(f"{item},bird\n" for item in expected["next"]))
    assert cli.main(["audit", "next", str(file), "1", str(tmp_path / "newer.csv")]) == 0
    assert cli.main(["audit", "add", str(file), str(batch)]) == 0
    audit = hcnb.ClassifierAudit.open(file)
    assert audit.labels == expected["labels"] + 12


def test_an_audit_keeps_its_labels():
    audit = hcnb.load(HERE / "audit-v1.json")
    labels = {"007": "cat", "b": "cat", "c": None, "d": "dog", "e": "cat", "g": "dog"}
    assert audit.answers == labels
    assert (audit.labels, audit.verdict) == (4, "open") and "1 known beforehand" in str(audit)


@pytest.mark.parametrize("name", POOLS)
def test_a_pool_buys_what_it_would_have_bought_and_nothing_twice(name, copy_of):
    file = copy_of(f"version-1/{name}")
    expected = EXPECTED[name]
    asked = []

    def oracle(indices):
        asked.extend(indices)
        return TRUTH[indices]

    for _ in "going on", "finished":
        result = hcnb.label_pool(
            fit, oracle, 600, path=file, ids=range(1000, 1600), **expected["limits"]
        )
        assert sorted(asked) == sorted(expected["bought"][expected["held"] :])
        assert sorted(result.bought) == sorted(expected["bought"])
        assert result.bound == pytest.approx(expected["bound"], abs=1e-12)


@pytest.mark.parametrize("name", ["pool-budget-finished.json", "pool-target-finished.json"])
def test_a_finished_pool_does_not_pass_for_a_new_result(name, copy_of):
    file = copy_of(f"version-1/{name}")
    result = hcnb.label_pool(
        fit, None, 600, path=file, ids=range(1000, 1600), **EXPECTED[name]["limits"]
    )
    assert "stored result" in str(result)


def test_a_pool_keeps_its_labels_under_other_settings(copy_of):
    pool = hcnb.Pool(None, 3000, 20, path=copy_of("labels-v1.json"), known={9: 1})
    assert list(pool.answers.items()) == [(5, 1), (2, 0), (9, 1)]


def test_a_rescued_pool_of_version_3_opens_without_ids(copy_of):
    pool = hcnb.Pool(fit, 600, 200, path=copy_of("labels-v3.json"))
    assert len(pool.answers) == 44 and all(TRUTH[at] == pool.answers[at] for at in pool.answers)


def test_a_classifiers_audit_that_holds_bare_losses_keeps_its_bounds_and_goes_on(copy_of):
    audit = hcnb.ClassifierAudit.open(copy_of("version-2/audit-with-bare-losses.json"))
    assert (audit.lower, audit.upper) == pytest.approx((0.0075, 0.13833707978764853), abs=1e-12)
    assert (audit.labels, len(audit.answers), audit.verdict) == (60, 30, "certified")
    assert audit.next(5) == [0, 132, 152, 4, 35] and "mean loss" in str(audit)
    other = audit.bound_for(["cat"] * 200)
    assert (other.lower, other.upper) == pytest.approx((0.08, 0.6383370797876485), abs=1e-12)

    with pytest.raises(ValueError, match=r"id 83 already has the loss 1.*correct=True"):
        audit.add({83: "cat"})
    audit.add({83: "cat", 0: "cat"}, correct=True)
    assert (audit.labels, len(audit.answers)) == (61, 32)


def test_version_2_files_open_whole(copy_of):
    expected = json.loads((HERE / "version-2" / "expected.json").read_text())
    audit = hcnb.load(HERE / "version-2" / "audit.json")
    bounds = audit.table()[["lower", "upper"]].to_numpy()
    assert bounds == pytest.approx(np.array(expected["audit"]["table"]))
    assert (audit.next(12), audit.labels) == (
        expected["audit"]["next"],
        expected["audit"]["labels"],
    )
    assert "after 1 correction" in str(audit)

    pool = hcnb.Pool(None, 600, 200, path=copy_of("version-2/labels.json"))
    assert pool.next() == expected["labels"]["next"]
    pool.add({index: TRUTH[index] for index in pool.next()})
    assert pool.result.bound == expected["labels"]["bound"]


def test_a_version_3_file_keeps_its_model_its_groups_and_its_order(copy_of, tmp_path):
    file = copy_of("version-3/audit.json")
    audit = hcnb.load(file)
    assert (audit.labels, audit.next(3)) == (20, ["tx-000022", "tx-000008", "tx-000026"])
    assert audit.table().upper.tolist() == pytest.approx([0.9091, 1], abs=1e-4)
    assert cli.main(["audit", "report", str(file), str(tmp_path / "report.html")]) == 0
    page = (tmp_path / "report.html").read_text("utf-8")
    assert all(text in page for text in ("Model 7", "scores.csv", "p_fraud", "north"))
