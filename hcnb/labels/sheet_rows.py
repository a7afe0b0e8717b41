"""What the rows of people's tables mean: predictions, and labels under ids that may be mangled."""

import re
import unicodedata
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from hcnb.labels import sheets
from hcnb.labels.classes import Classes, as_number, is_cannot_label, loose_spelling
from hcnb.labels.findings import Setup
from hcnb.labels.ledger import Ledger, RefusedItems, shown
from hcnb.labels.sheets import Columns, Table

_NUMBER_OR_PERCENTAGE = re.compile(r"[-+]?[\d.,]*\d([eE][-+]?\d+)?\s*%?")


def read_predictions(file: Path, columns: Columns) -> Table:
    def looks_like_row(row: dict[str, str]) -> bool:
        return bool(_NUMBER_OR_PERCENTAGE.fullmatch(row["confidence"]))

    table = sheets.read_table(file, columns, looks_like_row)
    cells = table.cells
    if cells.empty:
        raise ValueError(f"{file} has no rows below its header")
    ids = cells.id
    table.refuse(ids[ids == ""], "it has no id")
    table.refuse(ids[ids.duplicated()], "the id {} is repeated")
    escaped = "'" + ids[ids.str.startswith(sheets.FORMULA_STARTS)]
    table.refuse(ids[ids.isin(escaped)], "the id {} appears twice, once with a leading apostrophe")
    table.refuse(ids[cells.prediction == ""], "the id {} has no prediction")
    for column in cells.columns.difference(["id", "prediction", "confidence"]):
        table.refuse(ids[cells[column] == ""], f"the id {{}} has no {columns[column]}")

    digits = cells.confidence.str.replace(",", ".").str.removesuffix("%").str.strip()
    confidence = pd.to_numeric(digits, errors="coerce")
    table.refuse(cells.confidence[confidence.isna()], "the confidence {} is not a number")
    is_percent = cells.confidence.str.endswith("%")
    table.cells = cells.assign(confidence=confidence.mask(is_percent, confidence / 100))
    return table


class LabelRows:
    """The rows of some files of labels, with each id spelt as in the ledger."""

    def __init__(self, files: Sequence[Path], columns: Columns, ledger: Ledger) -> None:
        def looks_like_row(row: dict[str, str]) -> bool:
            return ledger.find([row["id"]]) != [-1]

        parts = []
        for file in files:
            table = sheets.read_table(file, columns, looks_like_row)
            numbers = table.cells.index
            ids = pd.Series(ledger.ids(_positions(table, ledger)), numbers, dtype=object)
            parts.append(table.cells.assign(id=ids, file=file, row=numbers))
        self.rows = pd.DataFrame(columns=["file", "row", "id", "label"])
        if parts:
            self.rows = pd.concat(parts, ignore_index=True)
        self.labelled = self.rows[self.rows.label != ""]
        self._ledger = ledger
        self._refuse_disagreement()

    def by_id(self) -> pd.Series:
        return self.rows.set_index("id").label

    def _first_row(self, name: Any) -> pd.Series:
        return self.labelled[self.labelled.id == name].iloc[0]

    def _refuse_disagreement(self) -> None:
        """The audit would refuse this too, but could not name both rows."""
        meanings = self.labelled.assign(label=self.labelled.label.map(loose_spelling))
        different = meanings.drop_duplicates(["id", "label"])
        repeats = different[different.id.duplicated()]
        if repeats.empty:
            return
        repeat = repeats.iloc[0]
        first = self._first_row(repeat.id)
        problem = (
            f"the id {shown(repeat.id)} is repeated, and has another label in {first.file}, "
            f"row {first.row}"
        )
        raise ValueError(sheets.about_rows(repeat.file, [repeat.row], problem))

    @contextmanager
    def naming_rows(self) -> Iterator[None]:
        """The audit refuses items by id, but a labeller looks for them by file and row."""
        try:
            yield
        except RefusedItems as error:
            refused = self.labelled[self.labelled.id.isin(error.ids)]
            if refused.empty:
                raise
            first = self._first_row(error.ids[0])
            others = refused[(refused.file == first.file) & (refused.row != first.row)]
            message = sheets.about_rows(first.file, [first.row, *others.row], str(error))
            raise ValueError(message) from None

    def refuse_rewritten_ids(self) -> None:
        """A spreadsheet turns 007 into 7, which may be an id too. Then no row has the id 007."""
        ledger = self._ledger
        by_number = {as_number(str(name)): name for name in self.labelled.id}
        if all(isinstance(number, str) for number in by_number):
            return
        if ledger.asked:
            awaited = [position for position in ledger.asked if position not in ledger.answers]
        else:  # no batch is on record, so we take it to have been the start of the order
            awaited = Setup(ledger).unanswered(steps=len(ledger.answers) + len(self.rows))
        listed = set(self.rows.id)
        for missing in ledger.ids(awaited):
            twin = by_number.get(as_number(str(missing)))
            if twin is not None and missing not in listed and sheets.may_be_rewritten(str(missing)):
                raise RefusedItems(
                    f"a spreadsheet may have made the id {twin} from {missing}, which has no "
                    f"label yet. Use .xlsx, or add a row for {missing}, or pass --unasked if "
                    f"{twin} is right",
                    [twin],
                )


def is_spent(batch: Path, ledger: Ledger) -> bool:
    """Whether the file is an earlier batch, and the ledger already has everything in it."""
    try:
        table = sheets.read_table(batch, {"id": None, "label": None}, lambda _: False)
        positions = _positions(table, ledger)
    except ValueError:
        return False
    classes = Classes(ledger.classes)
    taken = set(ledger.answers.items())
    taken |= {(change["position"], change["before"]) for change in ledger.corrections}
    for position, label in zip(positions, table.cells.label, strict=True):
        meant = str(classes.name_of(label, otherwise=label))
        is_skip_taken = is_cannot_label(label) and position in ledger.answers
        if label and not is_skip_taken and (position, meant) not in taken:
            return False
    return not table.has_more


def _positions(table: Table, ledger: Ledger) -> list[int]:
    """Find each row's item. If its id is unknown, try in turn what else it may stand for."""
    texts = table.cells.id
    table.refuse(texts[texts == ""], "it has no id")
    padded = {sheets.guarded(str(name)).strip(): name for name in ledger.asked.values()}
    padded |= {str(name).strip(): name for name in ledger.asked.values()}
    readings: list[Callable[[str], Any]] = [
        _without_apostrophe,
        # An accented letter has two encodings.
        lambda text: unicodedata.normalize("NFC", _without_apostrophe(text)),
        lambda text: unicodedata.normalize("NFD", _without_apostrophe(text)),
        # An audit from Python may have integer ids, or ids with spaces around them.
        _as_integer,
        lambda text: padded.get(text, text),
    ]
    found = dict(zip(texts, ledger.find(texts), strict=True))
    for reading in readings:
        others = {text: reading(text) for text, position in found.items() if position < 0}
        others = {text: other for text, other in others.items() if other != text}
        found.update(zip(others, ledger.find(others.values()), strict=True))
    positions = [found[text] for text in texts]
    table.refuse(
        texts[np.array(positions) < 0],
        "the id {} is not in the pool. A spreadsheet turns 007 into 7, unless its cell is text",
    )
    return positions


def _without_apostrophe(text: str) -> str:
    """A batch puts one before an id that looks like a formula. A spreadsheet may keep it or not."""
    return text.removeprefix("'") if text[1:].startswith(sheets.FORMULA_STARTS) else text


def _as_integer(text: str) -> int | str:
    return int(text.removeprefix("'")) if re.fullmatch(r"'?-?\d{1,30}", text) else text
