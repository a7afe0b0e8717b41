"""What the rows of a model's file mean: ids, predictions or scores, and groups."""

import unicodedata
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from hcnb.labels.csv_files import FORMULA_STARTS
from hcnb.labels.sheets import read_table
from hcnb.labels.table import Columns, MissingColumns, Table
from hcnb.plumbing.text import decimal_mark, read_number

_USUAL_THRESHOLD = 0.5
# What a spreadsheet shows for a formula that failed, in English and in some other languages.
_ERROR_VALUE = r"#(N/A|NV|N/D|N/B|\S+[!?])"


class Scoring(NamedTuple):
    """How a column of scores gives predictions."""

    column: str
    threshold: float | None  # None until the scores show that the usual one applies
    positive: str
    negative: str

    @classmethod
    def checked(
        cls, column: str, threshold: float | None, positive: str | None, classes: Sequence[str]
    ) -> "Scoring":
        if positive in (None, "1") and not classes:
            return cls(column, threshold, "1", "0")
        if positive is None or len(classes) != 1 or positive == classes[0]:
            raise ValueError(
                "a score chooses between two classes: name that of the high scores with "
                "--positive, and the other with one --class. Without both, they are 1 and 0"
            )
        return cls(column, threshold, positive, classes[0])


class ModelRows:
    """`cells` has the columns id, prediction and confidence. `groups` has those named in `by`."""

    def __init__(
        self, file: Path, columns: Columns, by: Sequence[str], scoring: Scoring | None
    ) -> None:
        """`columns` are the id and the score, or else the id, the prediction and the confidence."""
        number = "score" if scoring else "confidence"
        groups = {f"by {name}": name for name in by}
        try:
            table = read_table([file], {**columns, **groups}, lambda row: _is_number(row[number]))
        except MissingColumns as error:
            hint = "" if scoring else ". For one column of scores, use --score"
            raise MissingColumns(f"{error}{hint}") from None
        cells = table.cells()
        if cells.empty:
            raise ValueError(f"{file} has no rows below its header")
        _check_ids(table, cells.id)
        for column in cells.columns.drop(["id", number]):
            _check_names(table, cells[column], groups.get(column, column))
        cells[number] = _numbers(table, cells[number], number)
        self.table = table
        self.notes = list(table.skipped)  # what the user should hear of
        self.groups = pd.DataFrame({groups[key]: self._one_spelling(cells[key]) for key in groups})
        self.scoring = scoring
        if scoring:
            threshold = _threshold(table, cells.score, scoring.threshold)
            names = np.array([scoring.negative, scoring.positive], object)
            cells["prediction"] = names[(cells.score >= threshold).astype(int)]
            cells["confidence"] = (cells.score - threshold).abs()
            self.scoring = scoring._replace(threshold=threshold)
        self.cells = cells

    def _one_spelling(self, names: pd.Series) -> pd.Series:
        """Groups that differ only in case, or in how an accent is encoded, get one name."""
        counts = names.value_counts().sort_index().sort_values(ascending=False, kind="stable")
        commonest: dict[str, str] = {}
        renamed = {}
        for name in counts.index:
            composed = unicodedata.normalize("NFC", name)
            renamed[name] = commonest.setdefault(composed.casefold(), composed)
            if renamed[name] != composed:
                self.notes.append(f"Read the group {name!r} as {renamed[name]!r}.")
        return names.map(renamed)


def _is_number(text: str) -> bool:
    return any(read_number(text, mark) is not None for mark in ".,")


def _check_ids(table: Table, ids: pd.Series) -> None:
    table.refuse(ids[ids == ""], "it has no id")
    table.refuse(ids[ids.duplicated()], "the id {} is repeated")
    escaped = "'" + ids[ids.str.startswith(FORMULA_STARTS)]
    table.refuse(ids[ids.isin(escaped)], "the id {} appears twice, once with a leading apostrophe")


def _check_names(table: Table, names: pd.Series, column: str) -> None:
    table.refuse(names[names == ""], f"it has no {column}")
    distinct = names.drop_duplicates()
    failed = distinct[distinct.str.fullmatch(_ERROR_VALUE)]
    problem = f"the {column} is {{}}, which a spreadsheet shows where a formula has failed"
    table.refuse(names[names.isin(failed)], problem)


def _numbers(table: Table, texts: pd.Series, column: str) -> np.ndarray:
    with suppress(ValueError):  # most files have plain numbers, which NumPy reads far faster
        numbers = texts.to_numpy().astype(float)
        if not np.isnan(numbers).any():
            return numbers
    table.refuse(texts[texts == ""], f"it has no {column}")
    codes, distinct = pd.factorize(texts)
    mark = decimal_mark(distinct)
    numbers = np.array([read_number(text, mark) for text in distinct], float)[codes]
    unread = texts[np.isnan(numbers)]
    if len(unread) and _is_number(unread.iloc[0]):
        problem = "may have a decimal comma, or a comma after the thousands: write it with a point"
        table.refuse(unread, f"the {column} {{}} {problem}")
    table.refuse(unread, f"the {column} {{}} is not a number")
    return numbers


def _threshold(table: Table, scores: pd.Series, given: float | None) -> float:
    if given is not None:
        return given
    outside = scores[(scores < 0) | (scores > 1)].astype(object)
    problem = "the score {} is not a probability, so give the model's own --threshold"
    table.refuse(outside, problem)
    return _USUAL_THRESHOLD
