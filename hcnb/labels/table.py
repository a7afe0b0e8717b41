"""A table of texts from people's files: finding its header, and naming a row that is at fault."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import islice
from typing import NamedTuple

import numpy as np
import pandas as pd

from hcnb.plumbing.checks import brief

HEAD_ROWS = 100  # the header must be among this many rows
_BLOCK_ROWS = 1000
_SHARED_TEXTS = 2**14  # how many distinct texts the cache of each column remembers
_MAX_ROWS_NAMED = 5

# For each column that is wanted: its usual name, and the name that the user gave, if any.
Columns = Mapping[str, str | None]
# It tells a row of data from a line of free text, by the cells in the wanted columns.
RowTest = Callable[[dict[str, str]], bool]


class BadTable(ValueError):
    """The message names the file, and what is wrong in it."""


class MissingColumns(BadTable):
    pass


def bad_row(source: object, row: int, problem: str) -> BadTable:
    return BadTable(f"{source}, row {row}: {problem}")


class Header(NamedTuple):
    row: int  # its number, as a spreadsheet shows it
    width: int
    places: dict[str, int]  # of the wanted columns, by their usual names
    has_more: bool  # whether other columns have names, or there is a title above

    def pick(self, cells: Sequence[str]) -> dict[str, str]:
        padded = [*cells, *[""] * self.width]
        return {usual: padded[place].strip() for usual, place in self.places.items()}


def find_header(
    source: str, head: Sequence[Sequence[str]], columns: Columns, looks_like_row: RowTest
) -> Header | None:
    """The first of the rows in `head` that names all the wanted columns."""
    for number, names in enumerate(head, start=1):
        places = _places(f"{source}, row {number}", names, columns)
        if places is None:
            continue
        filled = sum(bool(cell.strip()) for cells in head[:number] for cell in cells)
        header = Header(number, len(names), places, has_more=filled > len(places))
        for above, cells in enumerate(head[: number - 1], start=1):
            if looks_like_row(header.pick(cells)):  # as after sorting the header with the data
                problem = f"it looks like data, but the header is in row {number}: move that up"
                raise bad_row(source, above, problem)
        return header
    return None


def _places(where: str, header: Sequence[str], columns: Columns) -> dict[str, int] | None:
    """Where each wanted column is in this row, or None if one is missing."""
    names = [name.strip() for name in header]
    matches = {}  # a name in another case counts only if no column has the exact name
    for usual, given in columns.items():
        exact = [place for place, name in enumerate(names) if name == given]
        wanted = (given or usual).strip().lower()
        matches[usual] = exact or [at for at, name in enumerate(names) if name.lower() == wanted]
    if not all(matches.values()):
        return None
    for usual, places in matches.items():
        if len(places) > 1:
            raise BadTable(
                f"{where}: two columns are named {columns[usual] or usual}. If they differ "
                f"in case, give the exact name with {_option(usual)}; otherwise rename one"
            )
    return {usual: places[0] for usual, places in matches.items()}


def _option(usual: str) -> str:
    """The option that names this column. A group's column is called "by country", for instance."""
    return f"--{usual.split()[0]}"


def missing_columns(file: object, head: Iterable[Sequence[str]], columns: Columns) -> BadTable:
    """`head` has the file's first rows, in each way that it was read."""
    widest = max(([cell for cell in cells if cell.strip()] for cells in head), key=len, default=[])
    if not widest:
        return BadTable(f"{file}: it is empty, and must name the columns")
    wanted = ", ".join(given or usual for usual, given in columns.items())
    options = ", ".join(dict.fromkeys(map(_option, columns)))
    return MissingColumns(
        f"{file}: one row must name the columns {wanted}, but the likeliest header has "
        f"{brief(repr(widest))}. The options {options} choose other columns"
    )


@dataclass
class Sheet:
    """The wanted columns of one CSV file, or of one sheet of a workbook."""

    source: str  # its name in a message
    cells: pd.DataFrame  # indexed by the row numbers that a spreadsheet shows
    separator: str = ","

    @classmethod
    def below(cls, source: str, header: Header, rows: Iterator[Sequence[str]]) -> "Sheet":
        """`rows` are all those below the header. None is narrower than the header."""
        columns: dict[str, list[str]] = {usual: [] for usual in header.places}
        # With the cache, a repeated text such as a class takes its memory once.
        strips = {usual: lru_cache(_SHARED_TEXTS)(str.strip) for usual in header.places}
        while block := list(islice(rows, _BLOCK_ROWS)):
            for usual, place in header.places.items():
                columns[usual] += map(strips[usual], [cells[place] for cells in block])
        arrays = {usual: np.array(texts, object) for usual, texts in columns.items()}
        cells = pd.DataFrame(arrays, dtype=object)
        cells.index += header.row + 1
        is_filled = np.any([texts != "" for texts in arrays.values()], axis=0)
        return cls(source, cells[is_filled])


@dataclass
class Table:
    """The rows of one or more sheets, one after the other."""

    sheets: list[Sheet]
    has_more: bool = False  # whether a file holds anything else, such as notes
    skipped: list[str] = field(default_factory=list)  # a sentence on each sheet that was not read

    def cells(self) -> pd.DataFrame:
        """Indexed from 0, as `where` and `refuse` expect."""
        return pd.concat([sheet.cells for sheet in self.sheets], ignore_index=True)

    def where(self, index: int) -> tuple[str, int]:
        """The sheet that has this row of `cells`, and the row's number there."""
        for sheet in self.sheets:
            if index < len(sheet.cells):
                break
            index -= len(sheet.cells)
        return sheet.source, sheet.cells.index[index]

    def refuse(self, values: pd.Series, problem: str) -> None:
        """Raise an error if there are any `values`. The first of them replaces {} in `problem`."""
        if len(values):
            message = problem.replace("{}", brief(repr(values.iloc[0])), 1)
            raise self.fault(values.index, message)

    def fault(self, indices: Sequence[int], problem: str) -> BadTable:
        """The `problem` is about the first of these rows. The others have the same fault."""
        (source, row), *others = map(self.where, indices[:_MAX_ROWS_NAMED])
        if others:
            named = [
                f"row {at}" if at_source == source else f"{at_source}, row {at}"
                for at_source, at in others
            ]
            problem += (
                f". In all, {len(indices):,} rows have this fault: see also {'; '.join(named)}"
            )
        return bad_row(source, row, problem)
