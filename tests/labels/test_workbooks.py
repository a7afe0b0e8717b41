import re
import zipfile
from pathlib import Path

import openpyxl
import pandas as pd
import pytest

import hcnb
from hcnb.labels import workbooks
from tests.labels.samples import AWKWARD, LABELS, status


def test_a_workbook_keeps_every_id_as_text_both_ways(audit):
    book = openpyxl.Workbook()
    book.active.append(["Notes only"])
    sheet = book.create_sheet("model")
    sheet.append(["Confidence", "ID", None, "Prediction"])
    for row, name in enumerate(AWKWARD, start=3):
        sheet.cell(row, 1, row / 100)
        sheet.cell(row, 2, name).data_type = "s"
        sheet.cell(row, 4, 3)
    book.save("predictions.xlsx")
    audit("start predictions.xlsx other")
    assert "Warning" not in audit("next other 99 batch.xlsx")

    batch = openpyxl.load_workbook("batch.xlsx")
    header, *rows = batch.active.rows
    assert [cell.value for cell in header] == ["id", "label"]
    assert {(name.value, name.data_type) for name, _ in rows} == {(id_, "s") for id_ in AWKWARD}
    batch.active["C2"] = 3  # beside the column of labels
    batch.save("batch.xlsx")
    assert "all added" in audit("next other 99 batch.xlsx", fails=True)
    batch.active["C2"] = None
    for _, label in rows:
        assert label.number_format == "@"
        label.value = 3.0
    batch.save("batch.xlsx")
    assert "all added" in audit("next other 99 batch.xlsx", fails=True)
    audit("add other batch.xlsx")
    assert hcnb.load("other").answers == dict.fromkeys(AWKWARD, "3")
    assert "Wrote 0 ids" in audit("next other 99 batch.xlsx")


def test_a_bad_workbook_is_refused_with_its_cause(audit, monkeypatch):
    def error(*tables):
        with pd.ExcelWriter("labels.xlsx") as writer:
            for number, table in enumerate(tables):
                pd.DataFrame(table).to_excel(writer, sheet_name=f"day {number}", index=False)
        return audit("add state labels.xlsx", fails=True)

    conflict = error({"id": ["7"], "label": ["cat"]}, {"id": ["7"], "label": ["dog"]})
    assert "sheet 'day 1', row 2" in conflict and "sheet 'day 0', row 2" in conflict
    assert "row 2: the id 1234567890123456 is stored as a number" in error(
        {"id": [1234567890123456], "label": ["cat"]}
    )
    assert "must name the columns id, label" in error({"id": ["7"]})
    with zipfile.ZipFile("labels.xlsx", "a", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("xl/worksheets/sheet9.xml", bytes(workbooks.MAX_MB * 10**6))
    assert "the limit for a workbook is 50 MB" in audit("add state labels.xlsx", fails=True)
    Path("labels.xlsx").write_text(LABELS)
    assert "not a readable .xlsx" in audit("add state labels.xlsx", fails=True)
    assert "use .xlsx" in audit("next state 3 batch.ods", fails=True)
    assert "use .xlsx or .csv" in audit("next state 3 batch.csv.gz", fails=True)
    monkeypatch.setattr(workbooks, "MAX_BATCH", 2)
    assert "ask for fewer" in audit("next state 3 batch.xlsx", fails=True)
    assert status(audit)["pending"] == 0


def save(name, hidden=(), **sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        sheet.sheet_state = "hidden" if title in hidden else "visible"
        for row in rows:
            sheet.append(row)
    book.save(name)


def test_every_visible_sheet_is_read_and_the_others_are_named(audit):
    save(
        "labels.xlsx",
        hidden=["old"],
        first=[["id", "label"], ["7", "dog"]],
        second=[["Labels of day 2"], [], [None, "ID", "Label"], [None, "007", "cat"]],
        notes=[["id", "remark"], ["7", "blurred"]],
        old=[["id", "label"], ["7", "cat"]],
    )
    printed = audit("add state labels.xlsx")
    assert hcnb.load("state").answers == {"7": "dog", "007": "cat"}
    assert "'notes', which lacks" in printed and "'old', which is hidden" in printed


def test_predictions_may_span_sheets_but_an_id_may_not(audit):
    header = ["id", "prediction", "confidence"]
    save("model.xlsx", north=[header, ["a", 1, 0.5]], south=[["Title"], header, ["b", 0, 0.7]])
    assert "Read 2 predictions" in audit("start model.xlsx other")
    save("model.xlsx", north=[header, ["a", 1, 0.5]], south=[["Title"], header, ["a", 0, 0.7]])
    assert "'south', row 3: the id 'a' is repeated" in audit("start model.xlsx third", fails=True)


def with_stored_value(name, cell, is_computed):
    """Gives each formula a stored value, which openpyxl cannot write."""
    with zipfile.ZipFile(name) as archive:
        parts = {part: archive.read(part) for part in archive.namelist()}
    with zipfile.ZipFile(name, "w") as archive:
        for part, content in parts.items():
            if is_computed:
                content = content.replace(b'fullCalcOnLoad="1"', b"")
            archive.writestr(part, re.sub(rb"><f>.*?</c>", cell, content))


@pytest.mark.parametrize("stored", [b"><f>C2</f><v/></c>", b"><f>C2</f><v>0</v></c>"])
def test_a_formula_that_was_never_computed_is_named_and_its_file_kept(stored, audit):
    audit("start IN other", "id,prediction,confidence\na,0,1\nb,1,1\n")
    save("batch.xlsx", labels=[["id", "label"], ["a", "=C2"]])
    with_stored_value("batch.xlsx", stored, is_computed=False)
    before = Path("batch.xlsx").read_bytes()
    error = audit("add other batch.xlsx", fails=True)
    assert "row 2: the label is a formula with no stored value" in error
    audit("next other 2 batch.xlsx", fails=True)
    assert Path("batch.xlsx").read_bytes() == before and status(audit, "other")["labels"] == 0


@pytest.mark.parametrize(
    "stored, answers",
    [(b"><f>C2</f><v>0</v></c>", {"b": "0"}), (b' t="str"><f>C2</f><v></v></c>', {})],
)
def test_a_computed_formula_gives_its_value(stored, answers, audit):
    audit("start IN other", "id,prediction,confidence\na,0,1\nb,1,1\n")
    save("batch.xlsx", labels=[["id", "label"], ["a", 1], [], ["b", "=C2"]])
    with_stored_value("batch.xlsx", stored, is_computed=True)
    audit("add other batch.xlsx")
    assert hcnb.load("other").answers == {"a": "1"} | answers
