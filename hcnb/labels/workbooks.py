"""Workbooks as people save them. Every cell is read and written as text."""

import re
import warnings
import zipfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import IO, Any

from hcnb.labels.table import (
    HEAD_ROWS,
    BadTable,
    Columns,
    Header,
    RowTest,
    Sheet,
    Table,
    bad_row,
    find_header,
    missing_columns,
)
from hcnb.plumbing.checks import brief, one_line
from hcnb.plumbing.files import atomic_write

MAX_MB = 50  # unpacked; about 300,000 rows of three short cells
MAX_BATCH = 100_000
_SUFFIXES = (".xlsx", ".xlsm")
_OTHER_SUFFIXES = (".xls", ".xlsb", ".ods", ".numbers")
_LONGEST_EXACT_NUMBER = 10**15  # a spreadsheet keeps 15 digits
_LONGEST_CELL = 32_767
_WIDEST_ID_COLUMN = 80  # characters
_LABEL_COLUMN_WIDTH = 24
_SPARE_COLUMNS = 30  # to the right of the header, where a labeller may have typed
# A workbook cannot hold a control character, and reads a text such as _x0041_ as an escape.
_UNFIT = re.compile(r"[\0-\b\v-\x1f]|_x[\dA-Fa-f]{4}_")


class _Formula(str):
    """Stands for a formula whose value the file does not hold."""


class _LongNumber(str):
    """A number whose last digits a spreadsheet may have dropped."""


def is_workbook(file: Path) -> bool:
    if file.suffix.lower() in _OTHER_SUFFIXES:
        raise ValueError(f"{file} is a kind of workbook that hcnb does not handle: use .xlsx")
    return file.suffix.lower() in _SUFFIXES


def read(file: Path, columns: Columns, looks_like_row: RowTest) -> Table:
    """Read every visible sheet that has the columns, and name the others."""
    table = Table([])
    heads = []
    with _opened(file) as book:
        for sheet in book.formulas.worksheets:
            source = str(file)
            if len(book.formulas.sheetnames) > 1:
                source += f", sheet {sheet.title!r}"
                table.has_more = True
            if sheet.sheet_state != "visible":
                table.skipped.append(f"Skipped {source}, which is hidden.")
                continue
            head = list(islice(book.rows(sheet.title), HEAD_ROWS))
            heads += head
            header = find_header(source, head, columns, looks_like_row)
            if header is None:
                table.skipped.append(f"Skipped {source}, which lacks one of the columns.")
                continue
            table.has_more |= header.has_more
            rows = book.rows(sheet.title, header.width + _SPARE_COLUMNS)
            checked = _checked_rows(source, rows, header, table)
            table.sheets.append(Sheet.below(source, header, checked))
    if not table.sheets:
        raise missing_columns(file, heads, columns)
    return table


def _checked_rows(
    source: str, rows: Iterator[list[str]], header: Header, table: Table
) -> Iterator[list[str]]:
    """The rows below the header. It also tells the `table` of any text outside their columns."""
    for number, cells in islice(enumerate(rows, start=1), header.row, None):
        wanted = {usual: cells[place] for usual, place in header.places.items()}
        for usual, cell in wanted.items():
            if isinstance(cell, _Formula):
                problem = (
                    f"the {usual.removeprefix('by ')} is a formula with no stored value. Open the "
                    "workbook in a spreadsheet program, which computes it, and save it again"
                )
                raise bad_row(source, number, problem)
        if isinstance(wanted["id"], _LongNumber):
            problem = (
                f"the id {wanted['id']} is stored as a number, of which a spreadsheet keeps only "
                "15 digits: enter the ids again, in a column that is formatted as text"
            )
            raise bad_row(source, number, problem)
        filled = len(cells) - cells.count("")
        table.has_more |= filled > sum(map(bool, wanted.values()))
        yield cells


class _Book:
    """openpyxl gives either a workbook's formulas or their stored values, so we open it twice."""

    def __init__(self, stream: IO[bytes], archive: zipfile.ZipFile) -> None:
        import openpyxl  # it takes a while to load

        self.formulas = openpyxl.load_workbook(stream, read_only=True)
        self._load_values = lambda: openpyxl.load_workbook(stream, read_only=True, data_only=True)
        # A library that cannot compute formulas stores 0 for each, and asks for this on opening.
        parts = [name for name in archive.namelist() if name.endswith("workbook.xml")]
        self._awaits_computing = any(b'fullCalcOnLoad="1"' in archive.read(name) for name in parts)

    def rows(self, title: str, width: int | None = None) -> Iterator[list[str]]:
        stored_rows = self._stored_rows(title, width)
        for number, cells in _numbered_rows(self.formulas[title], width):
            texts = ["" if cell.value is None else _text_of(cell.value) for cell in cells]
            formulas = [place for place, cell in enumerate(cells) if cell.data_type == "f"]
            if formulas:
                stored = next(row for other, row in stored_rows if other == number)
                for place in formulas:
                    texts[place] = self._result_of(stored[place])
            yield texts

    def _stored_rows(self, title: str, width: int | None) -> Iterator[tuple[int, Any]]:
        """As a generator, it loads nothing until the first formula needs it."""
        yield from _numbered_rows(self._load_values()[title], width)

    def _result_of(self, cell: Any) -> str:
        if cell.value is None:
            is_empty_text = cell.data_type == "str"
            return "" if is_empty_text else _Formula("=")
        if cell.value == 0 and self._awaits_computing:
            return _Formula("=")
        return _text_of(cell.value)


def _numbered_rows(sheet: Any, width: int | None) -> Iterator[tuple[int, Any]]:
    sheet.reset_dimensions()  # some programs state a wrong size, which would hide rows
    return enumerate(sheet.iter_rows(max_col=width), start=1)


@contextmanager
def _opened(file: Path) -> Iterator[_Book]:
    with file.open("rb") as stream, warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="openpyxl")  # about styles, which we do not read
        try:
            archive = zipfile.ZipFile(stream)
            size = sum(part.file_size for part in archive.infolist())
            if size > MAX_MB * 10**6:
                raise BadTable(
                    f"{file} unpacks to {size / 10**6:,.0f} MB, and the limit for a workbook is "
                    f"{MAX_MB} MB: save the table as CSV"
                )
            yield _Book(stream, archive)
        except BadTable:
            raise
        except Exception as error:  # zipfile, the XML parser and openpyxl raise a dozen kinds
            raise BadTable(
                f"{file} is not a readable .xlsx workbook. It may be damaged, protected by a "
                f"password, or another kind of file under that name: {one_line(error)}"
            ) from None


def _text_of(value: Any) -> str:
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    if isinstance(value, int) and abs(value) >= _LONGEST_EXACT_NUMBER:
        return _LongNumber(value)
    return str(value)


def write_batch(file: Path, ids: Sequence[str]) -> None:
    """Write a table of ids, with an empty column for their labels."""
    import openpyxl

    book = openpyxl.Workbook()
    sheet = book.active
    sheet.title = "labels"
    rows: list[tuple[str, str | None]] = [("id", "label")]
    for name in ids:
        if len(name) > _LONGEST_CELL or _UNFIT.search(name):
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
