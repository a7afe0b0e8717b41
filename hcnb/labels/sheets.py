"""Tables as people save them, in workbooks or CSV files. Every cell is read and written as text."""

import csv
import io
import json
import re
import warnings
import zipfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from hcnb.plumbing.checks import MAX_POINTS, brief, one_line
from hcnb.plumbing.files import atomic_write, write_text

MAX_WORKBOOK_MB = 50  # unpacked; about 300,000 rows of three short cells
MAX_WORKBOOK_BATCH = 100_000
FORMULA_STARTS = ("=", "+", "-", "@")
_WORKBOOKS = (".xlsx", ".xlsm")
_OTHER_WORKBOOKS = (".xls", ".xlsb", ".ods", ".numbers")
_ONLY_READ = (".xlsm", ".gz", ".bz2", ".xz", ".zst", ".zip", ".tar")
_LONGEST_EXACT_NUMBER = 10**15  # a spreadsheet keeps 15 digits
_LONGEST_CELL = 32_767
_WIDEST_ID_COLUMN = 80  # characters
_LABEL_COLUMN_WIDTH = 24
_SPARE_COLUMNS = 30  # to the right of the wanted ones, where a labeller may have typed
_MAX_ROWS_NAMED = 5
_MONTH = "(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]{0,6}"
_NUMBER_OR_DATE = re.compile(
    rf"[\d.]+(e[-+]?\d+|[-/:., \d]*%?)|{_MONTH}[- ]?\d+|\d+[- ]?{_MONTH}|true|false", re.IGNORECASE
)
# A workbook cannot hold a control character, and reads a text such as _x0041_ as an escape.
_UNFIT_FOR_WORKBOOK = re.compile(r"[\0-\b\v-\x1f]|_x[\dA-Fa-f]{4}_")

# For each column that is wanted: its usual name, and the name that the user gave, if any.
Columns = Mapping[str, str | None]
RowTest = Callable[[dict[str, str]], bool]


class BadTable(ValueError):
    """The message names the file, and what is wrong in it."""


class MissingColumns(BadTable):
    pass


@dataclass
class Table:
    file: Path
    cells: pd.DataFrame  # indexed by the row numbers that a spreadsheet shows
    separator: str
    has_more: bool  # whether the file has other columns or sheets too

    def refuse(self, values: pd.Series, problem: str) -> None:
        """Raise an error if there are any `values`. The first of them replaces {} in `problem`."""
        if len(values):
            values = values.sort_index()
            message = problem.replace("{}", brief(repr(values.iloc[0])), 1)
            raise ValueError(about_rows(self.file, values.index.tolist(), message))


def about_rows(file: Path, rows: Sequence[int], problem: str) -> str:
    message = f"{file}, row {rows[0]}: {problem}"
    if len(rows) == 1:
        return message
    others = ", ".join(f"row {row}" for row in rows[1:_MAX_ROWS_NAMED])
    return f"{message}. In all, {len(rows):,} rows have this fault: see also {others}"


def is_workbook(file: Path) -> bool:
    if file.suffix.lower() in _OTHER_WORKBOOKS:
        raise ValueError(f"{file} is a kind of workbook that hcnb does not handle: use .xlsx")
    return file.suffix.lower() in _WORKBOOKS


def read_table(file: Path, columns: Columns, looks_like_row: RowTest) -> Table:
    """Read the wanted columns under their usual names, without the empty rows.

    `looks_like_row` tells a row from a line of free text, where a CSV cell has several lines.
    """
    if is_workbook(file):
        table = _read_workbook(file, columns)
    else:
        table = _read_csv(file, columns, looks_like_row)
    cells = table.cells.apply(lambda column: column.str.strip())
    table.cells = cells[(cells != "").any(axis=1)]
    return table


def _places(file: Path, header: Sequence[str], columns: Columns) -> dict[str, int] | None:
    """Where each wanted column is in this header, or None if one is missing."""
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
                f"{file}, row 1: two columns are named {columns[usual] or usual}. If they differ "
                f"in case, give the exact name with {_option(usual)}; otherwise rename one"
            )
    return {usual: places[0] for usual, places in matches.items()}


def _option(usual: str) -> str:
    """The option that names this column. A group's column is called "by country", for instance."""
    return f"--{usual.split()[0]}"


def _missing_columns(file: Path, header: Sequence[str], columns: Columns) -> MissingColumns:
    wanted = ", ".join(given or usual for usual, given in columns.items())
    options = ", ".join(dict.fromkeys(map(_option, columns)))
    return MissingColumns(
        f"{file}, row 1: it must name the columns {wanted}, with nothing above it, but has "
        f"{brief(repr(' '.join(header)))}. The options {options} choose other columns"
    )


def _read_csv(file: Path, columns: Columns, looks_like_row: RowTest) -> Table:
    # A pipe can be read only once. A path lets pandas unpack a compressed file by its suffix.
    piped = None if file.is_file() else file.read_bytes()
    for separator in ",;\t":
        header = _parse_csv(file, piped, separator, rows=1).iloc[0].tolist()
        places = _places(file, header, columns)
        if places is not None:
            break
    else:
        raise _missing_columns(file, header, columns)
    # The header, and one row more than the limit.
    cells = _parse_csv(file, piped, separator, rows=MAX_POINTS + 2).iloc[1:]
    if len(cells) > MAX_POINTS:
        raise BadTable(f"{file} has too many rows: the limit is {MAX_POINTS:,}")
    cells.index += 1
    _refuse_stray_quotes(file, cells, separator, places, looks_like_row)
    wanted = pd.DataFrame({usual: cells[place] for usual, place in places.items()})
    return Table(file, wanted, separator, has_more=len(header) > len(columns))


def _parse_csv(file: Path, piped: bytes | None, separator: str, rows: int) -> pd.DataFrame:
    with file.open("rb") if piped is None else io.BytesIO(piped) as stream:
        encoding = json.detect_encoding(stream.read(4))
    try:
        return pd.read_csv(
            file if piped is None else io.BytesIO(piped),
            sep=separator,
            header=None,
            nrows=rows,
            encoding=encoding,
            dtype=str,
            na_filter=False,
            skip_blank_lines=False,
        )
    except UnicodeError:
        raise BadTable(f'{file} is not UTF-8 text: save it as .xlsx or "CSV UTF-8"') from None
    except pd.errors.EmptyDataError:
        raise BadTable(f"{file}, row 1: it is empty, and must name the columns") from None
    except pd.errors.ParserError as error:
        unclosed = re.search(r"EOF inside string starting at row (\d+)", str(error))
        if unclosed:
            problem = 'a cell starts with " and never ends: remove that quote'
            raise BadTable(about_rows(file, [int(unclosed[1]) + 1], problem)) from None
        raise BadTable(f"{file} is not a table: {str(error).split('error: ')[-1]}") from None
    except Exception as error:  # each kind of compression raises its own
        raise BadTable(f"{file} is cut short or damaged: {one_line(error)}") from None


def _refuse_stray_quotes(
    file: Path, cells: pd.DataFrame, separator: str, places: dict[str, int], looks_like_row: RowTest
) -> None:
    """A quote at the start of one cell and another far below make one cell of the rows between."""
    has_line_break = np.zeros(len(cells), bool)
    for _, column in cells.items():
        has_line_break |= np.array(["\n" in cell or "\r" in cell for cell in column.tolist()], bool)
    for row, *record in cells[has_line_break].itertuples():
        candidates = []
        for line in re.split("[\r\n]+", separator.join(record)):
            fields = line.split(separator)
            if len(fields) > max(places.values()):
                candidates.append({usual: fields[place].strip() for usual, place in places.items()})
        if len(candidates) > 1 and sum(map(looks_like_row, candidates)) > 1:
            problem = (
                'a cell starts with ", and seems to swallow the rows below it. Remove that quote, '
                "or the whole column, or save the table as .xlsx"
            )
            raise BadTable(about_rows(file, [row], problem))


def _read_workbook(file: Path, columns: Columns) -> Table:
    with _opened_workbook(file) as book:
        headers = {sheet: _header_of(sheet) for sheet in book.worksheets}
        found = {sheet: _places(file, header, columns) for sheet, header in headers.items()}
        usable = {sheet: places for sheet, places in found.items() if places is not None}
        if not usable:
            raise _missing_columns(file, next(iter(headers.values()), []), columns)
        if len(usable) > 1:
            titles = brief(repr([sheet.title for sheet in usable]))
            raise BadTable(f"{file} has the columns on several sheets, {titles}: keep only one")
        sheet, places = usable.popitem()
        rows = {}
        has_more = len(headers) > 1 or len(headers[sheet]) > len(columns)
        width = max(places.values()) + 1
        values = sheet.iter_rows(min_row=2, max_col=width + _SPARE_COLUMNS, values_only=True)
        for row, cells in enumerate(values, start=2):
            if cells.count(None) == len(cells):
                continue
            if cells[width:].count(None) < _SPARE_COLUMNS:
                has_more = True
            _check_id_is_whole(file, row, cells[places["id"]])
            rows[row] = [_text_of(cells[place]) for place in places.values()]
    texts = pd.DataFrame(list(rows.values()), list(rows), list(places), dtype=str)
    return Table(file, texts, ",", has_more)


@contextmanager
def _opened_workbook(file: Path) -> Iterator[Any]:
    import openpyxl  # it takes a while to load

    with file.open("rb") as stream, warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="openpyxl")  # about styles, which we do not read
        try:
            size = sum(part.file_size for part in zipfile.ZipFile(stream).infolist())
            if size > MAX_WORKBOOK_MB * 10**6:
                raise BadTable(
                    f"{file} unpacks to {size / 10**6:,.0f} MB, and the limit for a workbook is "
                    f"{MAX_WORKBOOK_MB} MB: save the table as CSV"
                )
            with closing(openpyxl.load_workbook(stream, read_only=True, data_only=True)) as book:
                yield book
        except BadTable:
            raise
        except Exception as error:  # zipfile, the XML parser and openpyxl raise a dozen kinds
            raise BadTable(
                f"{file} is not a readable .xlsx workbook. It may be damaged, protected by a "
                f"password, or another kind of file under that name: {one_line(error)}"
            ) from None


def _header_of(sheet: Any) -> list[str]:
    sheet.reset_dimensions()  # some programs state a wrong size, which would hide rows
    header = [_text_of(cell) for cell in next(sheet.iter_rows(max_row=1, values_only=True), ())]
    while header and not header[-1]:
        header.pop()
    return header


def _text_of(cell: Any) -> str:
    if isinstance(cell, float) and cell.is_integer():
        return str(int(cell))
    return "" if cell is None else str(cell)


def _check_id_is_whole(file: Path, row: int, cell: Any) -> None:
    if isinstance(cell, int | float) and abs(cell) >= _LONGEST_EXACT_NUMBER:
        problem = (
            f"the id {_text_of(cell)} is stored as a number, of which a spreadsheet keeps only 15 "
            "digits: enter the ids again, in a column that is formatted as text"
        )
        raise BadTable(about_rows(file, [row], problem))


def check_batch_file(file: Path, count: int) -> None:
    """Refuse at once what `write_batch` could not write."""
    if file.suffix.lower() in _ONLY_READ:
        raise ValueError(f"hcnb does not write {file.suffix} files: use .xlsx or .csv")
    if is_workbook(file) and count > MAX_WORKBOOK_BATCH:
        raise ValueError(
            f"{file} would have {count:,} rows, and the limit for a workbook is "
            f"{MAX_WORKBOOK_BATCH:,}: ask for fewer, or use CSV"
        )


def write_batch(file: Path, ids: Sequence[str], separator: str, classes: Sequence[str]) -> None:
    """Write a table of ids, with an empty column for their labels."""
    if is_workbook(file):
        _write_workbook(file, ids)
        return
    # Some spreadsheets split at each of these, whatever the separator is.
    quoting = csv.QUOTE_ALL if re.search("[,;\t\r\n]", "".join(ids)) else csv.QUOTE_MINIMAL
    table = pd.DataFrame({"id": [guarded(name) for name in ids], "label": ""})
    text = table.to_csv(index=False, sep=separator, quoting=quoting)
    # Excel reads a file as UTF-8, and saves it so, only if it starts with a byte-order mark.
    needs_mark = not (text.isascii() and "".join(classes).isascii())
    write_text(file, f"\ufeff{text}" if needs_mark else text)


def guarded(text: str) -> str:
    """An apostrophe stops a spreadsheet from running a CSV cell as a formula."""
    return f"'{text}" if text.lstrip().startswith(FORMULA_STARTS) else text


def _write_workbook(file: Path, ids: Sequence[str]) -> None:
    import openpyxl

    book = openpyxl.Workbook()
    sheet = book.active
    sheet.title = "labels"
    rows: list[tuple[str, str | None]] = [("id", "label")]
    for name in ids:
        if len(name) > _LONGEST_CELL or _UNFIT_FOR_WORKBOOK.search(name):
            raise ValueError(f"a workbook cannot hold the id {brief(repr(name))}: use CSV")
        rows.append((name, None))
    for row, texts in enumerate(rows, start=1):
        for column, text in enumerate(texts, start=1):
            cell = sheet.cell(row, column, text)
            cell.data_type = "s"  # even if it starts with =
            cell.number_format = "@"  # and what a labeller types stays text too
    longest = max(len(name) for name, _ in rows)
    sheet.column_dimensions["A"].width = min(_WIDEST_ID_COLUMN, longest + 4)
    sheet.column_dimensions["B"].width = _LABEL_COLUMN_WIDTH
    sheet.freeze_panes = "A2"
    with atomic_write(file) as stream:
        book.save(stream)


def may_be_rewritten(name: str) -> bool:
    """Whether a spreadsheet that opens a CSV file may change this text.

    >>> [may_be_rewritten(name) for name in ("007", "5-3", "4006381333941", "SEPT2", "7", "a-1")]
    [True, True, True, True, False, False]
    """
    is_short_number = re.fullmatch(r"0|[1-9]\d{0,10}", name)
    return bool(_NUMBER_OR_DATE.fullmatch(name)) and not is_short_number
