"""What the rows of labellers' files mean, under ids that a spreadsheet may have mangled."""

import re
import unicodedata
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from hcnb.labels.classes import Classes, as_number, is_cannot_label, loose_spelling
from hcnb.labels.csv_files import FORMULA_STARTS, guarded, may_be_rewritten
from hcnb.labels.findings import Setup
from hcnb.labels.ledger import Ledger, RefusedItems, shown
from hcnb.labels.sheets import read_table
from hcnb.labels.table import Columns, Table


class LabelRows:
    """The rows of some files of labels, with each id spelt as in the ledger."""

    def __init__(self, files: Sequence[Path], columns: Columns, ledger: Ledger) -> None:
        def looks_like_row(row: dict[str, str]) -> bool:
            return bool(row["id"]) and ledger.find([row["id"]]) != [-1]

        self.table = read_table(files, columns, looks_like_row)
        self.rows = self.table.cells()
        self.positions = _positions(self.table, self.rows.id, ledger)
        self.rows["id"] = pd.Series(ledger.ids(self.positions), dtype=object)
        self.labelled = self.rows[self.rows.label != ""]
        self._ledger = ledger
        self._refuse_disagreement()

    def by_id(self) -> pd.Series:
        return self.rows.set_index("id").label

    def _first_row(self, name: Any) -> int:
        return self.labelled.index[self.labelled.id == name][0]

    def _refuse_disagreement(self) -> None:
        """The audit would refuse this too, but could not name both rows."""
        meanings = self.labelled.assign(label=self.labelled.label.map(loose_spelling))
        different = meanings.drop_duplicates(["id", "label"])
        repeats = different.id[different.id.duplicated()]
        if repeats.empty:
            return
        name = repeats.iloc[0]
        source, row = self.table.where(self._first_row(name))
        problem = f"the id {shown(name)} is repeated, and has another label in {source}, row {row}"
        raise self.table.fault(repeats.index[:1], problem)

    @contextmanager
    def naming_rows(self) -> Iterator[None]:
        """The audit refuses items by id, but a labeller looks for them by file and row."""
        try:
            yield
        except RefusedItems as error:
            refused = self.labelled.index[self.labelled.id.isin(error.ids)]
            if refused.empty:
                raise
            first = self._first_row(error.ids[0])
            raise self.table.fault([first, *refused.drop(first)], str(error)) from None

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
            if twin is not None and missing not in listed and may_be_rewritten(str(missing)):
                raise RefusedItems(
                    f"a spreadsheet may have made the id {twin} from {missing}, which has no "
                    f"label yet. Use .xlsx, or add a row for {missing}, or pass --unasked if "
                    f"{twin} is right",
                    [twin],
                )


def is_spent(batch: Path, ledger: Ledger) -> bool:
    """Whether the file is an earlier batch, and the ledger already has everything in it."""
    try:
        read = LabelRows([batch], {"id": None, "label": None}, ledger)
    except ValueError:
        return False
    classes = Classes(ledger.classes)
    taken = set(ledger.answers.items())
    taken |= {(change["position"], change["before"]) for change in ledger.corrections}
    for position, label in zip(read.positions, read.rows.label, strict=True):
        meant = str(classes.name_of(label, otherwise=label))
        is_skip_taken = is_cannot_label(label) and position in ledger.answers
        if label and not is_skip_taken and (position, meant) not in taken:
            return False
    return not read.table.has_more


def _positions(table: Table, texts: pd.Series, ledger: Ledger) -> list[int]:
    """Find each row's item. If its id is unknown, try in turn what else it may stand for."""
    table.refuse(texts[texts == ""], "it has no id")
    padded = {guarded(str(name)).strip(): name for name in ledger.asked.values()}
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
    return text.removeprefix("'") if text[1:].startswith(FORMULA_STARTS) else text


def _as_integer(text: str) -> int | str:
    return int(text.removeprefix("'")) if re.fullmatch(r"'?-?\d{1,30}", text) else text
