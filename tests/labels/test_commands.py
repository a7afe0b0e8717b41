import subprocess
import sys
import unicodedata
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pandas as pd
import pytest

import hcnb
from hcnb import cli
from tests.labels.samples import AWKWARD, LABELS, POOL, status


def test_from_a_file_of_predictions_to_a_verdict(audit):
    audit("next state 99 batch")
    header, *rows = Path("batch").read_text("utf-8-sig").splitlines()
    assert header == "id,label"
    assert sorted(rows) == ["'-5,", "'=1+1,", "007,", "1e5,", "7,", "é,"]
    assert "0.2 is certified" in audit("add state IN", LABELS)
    expected = {"upper": 1 / 6, "lower": 1 / 6, "labels": 6, "verdict": "certified"}
    assert status(audit).items() > (expected | {"labels_needed": 0}).items()
    assert hcnb.load("state").upper == 1 / 6
    before = Path("state").read_bytes()
    audit("add state IN", LABELS)
    assert Path("state").read_bytes() == before


def test_labels_are_matched_however_they_are_typed_and_an_empty_one_is_pending(audit):
    audit("add state IN", "id,label\n007, Cat\n=1+1,3.0\n1e5,na\n7,\n-5,Cannot-Label\né,DOG\n")
    assert hcnb.load("state").next(9) == ["7"]
    audit("add state IN --class bird", "id,label\n7,bird\n")
    assert (status(audit)["lower"], status(audit)["upper"]) == (1 / 6, 2 / 6)


def test_an_id_or_a_class_that_a_spreadsheet_would_merge_is_refused(audit):
    error = audit("start IN other", "id,prediction,confidence\n1,1.1,1\n2,1.10,1\n", fails=True)
    assert "cannot tell the classes 1.1 and 1.10 apart" in error
    for seed in range(6):
        audit(f"start IN s{seed} --seed {seed}", "id,prediction,confidence\n007,a,1\n7,b,1\n")
        is_rewritten = hcnb.load(f"s{seed}").next(1) == ["007"]
        printed = audit(f"add s{seed} IN", "id,label\n7,B\n", fails=is_rewritten)
        assert ("made the id 7 from 007" if is_rewritten else "'B' as the class 'b'") in printed


def test_classes_that_differ_only_in_case_stay_apart(audit):
    printed = audit("start IN letters", "id,prediction,confidence\n1,Ab,1\n2,aB,1\n")
    assert "These count as different classes: ['Ab', 'aB']" in printed
    assert "row 2: the label 'ab'" in audit("add letters IN", "id,label\n1,ab\n", fails=True)
    audit("add letters IN", "id,label\n1,Ab\n2,Ab\n")
    assert status(audit, "letters")["upper"] == 0.5


@pytest.mark.parametrize(
    "content, message",
    [
        ("id,label\n7,dog\n\n8,cat\n", "row 4: the id '8' is not in the pool"),
        ("id,label\n7,dog\n7,cat\n", "row 3: the id '7' is repeated"),
        ("id,label\n-5,dog\n'-5,cat\n", "row 3: the id '-5' is repeated"),
        ("id,label\n7,dog\n007,NA\n", "row 3: the id '007' already has another label"),
        ("id,label\n7,dog\n-5,cta\n", "row 3: the label 'cta' is not exactly one of the classes"),
        ("id,label\n,dog\n", "row 2: it has no id"),
        ("id,class\n7,dog\n", "must name the columns id, label, but the likeliest header has"),
        ("7,dog\nid,label\n-5,cat\n", "row 1: it looks like data, but the header is in row 2"),
        ("Batch 2\n\nid,label\n7,cta\n", "row 4: the label 'cta'"),
        ("id,label,Label\n7,dog,cat\n", "two columns are named label"),
        ("id,label\n7,dog,cat\n", "row 2: it has 3 cells"),
        (b"id,label\n\x81\x8d,dog\n", "not all in UTF-8, UTF-16 or Windows-1252"),
        ("", "it is empty"),
    ],
)
def test_a_bad_batch_is_named_by_its_row_and_changes_nothing(content, message, audit):
    audit("add state IN", "id,label\n007,dog\n")
    before = Path("state").read_bytes()
    error = audit("add state IN", content, fails=True)
    assert message in error and error.count("\n") == 1 and Path("state").read_bytes() == before


@pytest.mark.parametrize(
    "row, message",
    [
        ("8,,1", "no prediction"),
        ("8,cat,high", "not a number"),
        ("8,cat,nan", "not a number"),
        ("8,cat,", "no confidence"),
        ("'-5,cat,1", "apostrophe"),
        ("8,#N/A,1", "a formula has failed"),
        ("8,#DIV/0!,1", "a formula has failed"),
    ],
)
def test_bad_predictions_are_named_by_their_row(row, message, audit):
    error = audit("start IN other", POOL + row, fails=True)
    assert "row 8" in error and message in error and not Path("other").exists()


def test_no_file_with_labels_is_overwritten(audit):
    assert "already exists" in audit("start IN state", POOL, fails=True)
    for content in LABELS, POOL:
        assert "labels were all added" in audit("next state 3 IN", content, fails=True)
    assert "something other than" in audit("next state 3 state", fails=True)
    audit("add state IN", "id,label\n7,dog\n")
    assert "Wrote 3 ids" in audit("next state 3 IN", "id,label\n7,dog\n")


def test_known_labels_are_not_asked_again(audit):
    Path("known").write_text("id,label\n7,cat\n007,cat\n")
    assert "2 known beforehand" in audit("start IN other --known known", POOL)
    assert status(audit, "other")["lower"] == 1 / 6 and len(hcnb.load("other").next(9)) == 4


def test_batches_added_at_once_are_all_kept(audit):
    files = [Path(f"batch{n}") for n in range(6)]
    for file, row in zip(files, LABELS.splitlines()[1:], strict=True):
        file.write_text(f"id,label\n{row}", "utf-8")
    with ThreadPoolExecutor(6) as threads:
        list(threads.map(lambda file: cli.main(["audit", "add", "state", str(file)]), files))
    assert hcnb.load("state").labels == 6


def test_it_loads_neither_torch_nor_dask(audit):
    program = "import sys, hcnb; from hcnb import cli; cli.main(['audit', 'status', 'state'])"
    program += "; hcnb.label_pool; print({'torch', 'dask'} & sys.modules.keys())"
    assert subprocess.check_output([sys.executable, "-c", program], text=True).endswith("set()\n")


def big_pool(ids, classes=("cat", "dog"), separator=","):
    rows = [(name, classes[n % 2], str(n)) for n, name in enumerate(ids)]
    return "".join(
        separator.join(row) + "\n" for row in [("id", "prediction", "confidence"), *rows]
    )


def test_two_rows_that_agree_and_several_files_are_one_batch(audit):
    Path("first").write_text("id,label\n7,cat\n7,Cat\n007,cat\n")
    assert "Read 5 rows: 3 new labels" in audit("add state first IN", "id;label\n7;cat\n-5;cat\n")
    Path("first").write_text("id,label\n1e5,dog\n")
    error = audit("add state first IN", "id,label\n1e5,cat\n", fails=True)
    assert "IN, row 2: the id '1e5' is repeated, and has another label in first, row 2" in error
    error = audit("add state first IN", "id,label\n\n7,dog\n", fails=True)
    assert "IN, row 3: the id '7' already has" in error and status(audit)["labels"] == 3


def test_a_label_is_corrected_or_withdrawn_only_with_the_flag(audit):
    audit("add state IN", LABELS)
    assert "--correct" in audit("add state IN", "id,label\n007,cannot-label\n", fails=True)
    printed = audit("add state IN --correct", "id,label\n007,cannot-label\n7,dog\n")
    assert "0 new labels, 2 corrections" in printed and "after 2 corrections" in printed
    found = status(audit)
    assert (found["lower"], found["upper"], found["labels"]) == (0, 1 / 6, 5)
    assert found["corrections"][1] == {"id": "7", "before": "cat", "after": "dog"}
    assert "withdrawn" in audit("add state IN", LABELS, fails=True)
    assert "Wrote 0 ids" in audit("next state 5 IN", LABELS)  # that file has nothing new


@pytest.mark.parametrize("first", [0, 4 * 10**15])
def test_labels_under_ids_that_were_never_handed_out_are_refused(first, audit):
    audit("start IN big --seed 0", big_pool([str(first + n) for n in range(2000)]))
    audit("next big 20 batch")
    asked = pd.read_csv("batch").id
    spoilt = asked // 10 * 10 if first else range(1, 21)  # cut to 15 digits, or task numbers
    wrong = pd.DataFrame({"id": spoilt, "label": "cat"}).to_csv(index=False)
    assert "never handed out" in audit("add big IN", wrong, fails=True)
    audit("add big IN", pd.DataFrame({"id": asked, "label": "dog"}).to_csv(index=False))
    assert status(audit, "big")["labels"] == 20
    unasked = min(set(range(first, first + 2000)) - set(asked))
    audit("add big IN --unasked", f"id,label\n{unasked},dog\n")
    whole = pd.DataFrame({"id": range(first, first + 2000), "label": "dog"}).to_csv(index=False)
    audit("add big IN", whole)
    assert status(audit, "big")["upper"] == 0.5


def test_options_name_the_columns(audit):
    renamed = POOL.replace("id,prediction,confidence", "file,y_pred,y_pred_proba")
    assert "--prediction" in audit("start IN other", renamed, fails=True)
    Path("known").write_text("id,label\n007,cat\n")
    options = "--id file --prediction y_pred --confidence y_pred_proba --known known"
    audit(f"start IN other {options}", renamed)
    export = "ID,id,choice\n1,7,cat\n"
    assert "two columns are named id" in audit("add other IN --label choice", export, fails=True)
    audit("add other IN --id id --label choice", export)
    assert hcnb.load("other").answers == {"007": "cat", "7": "cat"}


def test_a_csv_batch_suits_the_spreadsheet_that_made_the_predictions(audit):
    audit("start IN other", big_pool(["a", "b"], ["café", "thé"], ";"))
    assert "Warning" not in audit("next other 2 batch.csv")
    assert Path("batch.csv").read_bytes().startswith("\ufeffid;label".encode())
    audit("add other IN", unicodedata.normalize("NFD", "id,label\na,café\nb,café\n"))
    assert status(audit, "other")["upper"] == 0.5
    for number, name in enumerate(AWKWARD[:3]):
        audit(f"start IN s{number}", big_pool([name]))
        assert f"such as '{name}'" in audit(f"next s{number} 1 b{number}.csv")


def test_a_line_break_in_an_id_starts_no_formula(audit):
    audit("start IN other", 'id,prediction,confidence\n"a\r=1+1",cat,1\n')
    audit("next other 1 batch.csv")
    assert b'"a\r=1+1"' in Path("batch.csv").read_bytes()
    audit("add other IN", Path("batch.csv").read_bytes().replace(b'""', b"cat"))
    assert status(audit, "other")["labels"] == 1


def test_an_audit_from_python_goes_on_from_the_command_line(audit):
    python = hcnb.ClassifierAudit([0, 1, 1], [1, 2, 3], ids=[-4, 5, 6], path="shared")
    audit("next shared 3 batch")
    audit("add shared IN", Path("batch").read_text().replace(",\n", ",1\n"))
    assert python.answers == {-4: 1, 5: 1, 6: 1} and python.upper == 1 / 3
    hcnb.Audit([1, 2]).to_json("bare")
    assert status(audit, "bare")["upper"] == 1
    assert "has no predictions" in audit("next bare 1 batch", fails=True)


def test_ids_with_spaces_that_look_like_formulas_come_back(audit):
    ids = [" =a", "-b ", "c "]
    python = hcnb.ClassifierAudit([0, 1, 1], [1, 2, 3], ids=ids, path="shared")
    audit("next shared 3 batch")
    audit("add shared IN", Path("batch").read_text().replace(",\n", ",1\n"))
    assert python.answers == dict.fromkeys(ids, 1)
