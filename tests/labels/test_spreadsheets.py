import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import hcnb
from hcnb._labels import spreadsheets
from hcnb._run import cli

POOL = (
    "id,prediction,confidence\n007,cat,0.9\n7,dog,0.55\n1e5,NA,0.7\n=1+1,3,0.8\n-5,cat,0.6\n"
    "é,dog,0.99\n"
)
LABELS = "id,label\n007,cat\n7,cat\n1e5,NA\n'=1+1,3\n-5,cat\né,dog\n"


def reordered(text):
    header, *rows = (line.split(",") for line in text.splitlines())
    lines = [[name.upper() for name in header], *rows[::-1]]
    return "".join(",".join(["note", *line[::-1]]) + "\n" for line in lines)


SAVED_AS = {
    "semicolons": lambda text: text.replace(",", ";").replace("0.", "0,").encode(),
    "tabs in UTF-16": lambda text: text.replace(",", "\t").encode("utf-16"),
    "Excel": lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
    "empty rows": lambda text: (text.replace("\n7,", "\n\n,\n7,") + "\n\n").encode(),
    "spaces": lambda text: text.replace(",", " , ").encode(),
    "reordered": lambda text: reordered(text).encode(),
    "quoted": lambda text: (
        '"' + text[:-1].replace(",", '","').replace("\n", '"\n"') + '"'
    ).encode(),
}


@pytest.fixture
def audit(tmp_path, monkeypatch, capsys):
    """Runs `hcnb audit WORDS`, where IN is a file of `content`; gives its output or its error."""
    monkeypatch.chdir(tmp_path)

    def run(words, content=b"", fails=False):
        Path("IN").write_bytes(content if isinstance(content, bytes) else content.encode())
        code, printed = cli.main(["audit", *words.split()]), capsys.readouterr()
        assert code == fails, printed
        return printed.err if fails else printed.out

    run("start IN state --target 0.2 --seed 1", POOL)
    return run


def status(audit, state="state"):
    return json.loads(audit(f"status {state} --json"))


def test_from_a_file_of_predictions_to_a_verdict(audit):
    audit("next state 99 batch")
    header, *rows = Path("batch").read_text("utf-8-sig").splitlines()
    assert header == "id,label"
    assert sorted(rows) == ["'-5,", "'=1+1,", "007,", "1e5,", "7,", "é,"]
    assert "0.2 is certified" in audit("add state IN", LABELS)
    expected = {"upper": 1 / 6, "lower": 1 / 6, "labels": 6, "verdict": "certified"}
    assert status(audit) == expected | {"labels_needed": 0} and hcnb.load("state").upper == 1 / 6
    before = Path("state").read_bytes()
    audit("add state IN", LABELS)
    assert Path("state").read_bytes() == before


@pytest.mark.parametrize("saved_as", SAVED_AS)
def test_files_as_people_save_them_give_the_clean_result(saved_as, audit):
    audit("start IN other --target 0.2 --seed 1", SAVED_AS[saved_as](POOL))
    assert hcnb.load("other").next(6) == hcnb.load("state").next(6)
    audit("add other IN", SAVED_AS[saved_as](LABELS)), audit("add state IN", LABELS)
    assert status(audit, "other") == status(audit)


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
        ("id,label\n7,dog\n7,dog\n", "row 3: the id '7' is repeated"),
        ("id,label\n-5,dog\n'-5,dog\n", "row 3: the id '-5' is repeated"),
        ("id,label\n7,dog\n007,NA\n", "row 3: the id '007' already has another label"),
        ("id,label\n7,dog\n-5,cta\n", "row 3: the label 'cta' is not exactly one of the classes"),
        ("id,label\n,dog\n", "row 2: it has no id"),
        ("Batch 2\nid,label\n7,dog\n", "row 1: it must name the columns id, label"),
        ("id,label,Label\n7,dog,cat\n", "two columns are named label"),
        ("id,label\n7,dog,cat\n", "line 2"),
        ("id,label\né,dog\n".encode("latin-1"), "not UTF-8"),
        ("", "it is empty"),
    ],
)
def test_a_bad_batch_is_named_by_its_row_and_changes_nothing(content, message, audit):
    audit("add state IN", "id,label\n007,dog\n")
    before = Path("state").read_bytes()
    error = audit("add state IN", content, fails=True)
    assert message in error and error.count("\n") == 1 and Path("state").read_bytes() == before


@pytest.mark.parametrize(
    "row, message", [("8,,1", "no prediction"), ("8,cat,high", "no number"), ("'-5,cat,1", "a '")]
)
def test_bad_predictions_are_named_by_their_row(row, message, audit):
    error = audit("start IN other", POOL + row, fails=True)
    assert "row 8" in error and message in error and not Path("other").exists()


def test_no_file_with_labels_is_overwritten(audit):
    assert "already exists" in audit("start IN state", POOL, fails=True)
    for content in LABELS, POOL:
        assert "labels that were not added" in audit("next state 3 IN", content, fails=True)
    assert "something else" in audit("next state 3 state", fails=True)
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
        list(threads.map(lambda file: spreadsheets.add(Path("state"), file, ()), files))
    assert status(audit)["labels"] == 6


def test_it_loads_neither_torch_nor_dask(audit):
    program = "import sys, hcnb; from hcnb._run import cli; cli.main(['audit', 'status', 'state'])"
    program += "; hcnb.label_pool; print({'torch', 'dask'} & sys.modules.keys())"
    assert subprocess.check_output([sys.executable, "-c", program], text=True).endswith("set()\n")
