"""CSV files as people save them. Every cell is read and written as text."""

import csv
import io
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import IO, Any

import pandas as pd
from pandas.io.common import get_handle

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
from hcnb.plumbing.checks import MAX_POINTS, one_line
from hcnb.plumbing.files import write_text
from hcnb.plumbing.text import encoding_of

FORMULA_STARTS = ("=", "+", "-", "@")
_SEPARATORS = ",;\t|"
_BLOCK_BYTES = 2**20
_LONGEST_CELL = 10**7  # characters; the csv module's own limit is too low for a document
_MONTH = "(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]{0,6}"
_NUMBER_OR_DATE = re.compile(
    rf"[\d.]+(e[-+]?\d+|[-/:., \d]*%?)|{_MONTH}[- ]?\d+|\d+[- ]?{_MONTH}|true|false", re.IGNORECASE
)


def read(file: Path, columns: Columns, looks_like_row: RowTest) -> Table:
    """The file is streamed, so its other columns take no memory."""
    with _opened(file) as text:
        heads = []
        for separator in _SEPARATORS:
            head = list(islice(_rows(text, separator), HEAD_ROWS))
            header = find_header(str(file), head, columns, looks_like_row)
            if header:
                break
            heads += head
        else:
            raise missing_columns(file, heads, columns)
        _check_length(file, text, separator, header)
        rows = _checked_rows(file, text, separator, header, looks_like_row)
        sheet = Sheet.below(str(file), header, rows)
    sheet.separator = separator
    return Table([sheet], has_more=header.has_more or header.width > len(columns))


@contextmanager
def _opened(file: Path) -> Iterator[IO[str]]:
    # A pipe can be read only once. pandas unpacks a compressed file by its suffix.
    source = file if file.is_file() else io.BytesIO(file.read_bytes())
    csv.field_size_limit(_LONGEST_CELL)
    try:
        with get_handle(source, "rb", compression="infer", is_text=False) as opened:
            encoding = encoding_of(_sample(opened.handle))
            yield io.TextIOWrapper(opened.handle, encoding, newline="")
    except (BadTable, MemoryError, PermissionError):
        raise
    except UnicodeError:
        raise BadTable(
            f'{file} is not all in UTF-8, UTF-16 or Windows-1252: save it as .xlsx or "CSV UTF-8"'
        ) from None
    except csv.Error:
        raise BadTable(f'{file} has a cell that starts with " and never ends') from None
    except Exception as error:  # each kind of compression raises its own
        raise BadTable(f"{file} is cut short or damaged: {one_line(error)}") from None


def _sample(stream: IO[bytes]) -> bytes:
    """The first block that is not plain ASCII. Decoding a whole file at once may take gigabytes."""
    while block := stream.read(_BLOCK_BYTES):
        if not block.isascii():
            while not block[-2:].isascii() and (more := stream.read(2)):  # end between characters
                block += more
            return block
    return b""


def _rows(text: IO[str], separator: str) -> Any:
    """A `csv.reader` from the start of the file."""
    text.seek(0)
    return csv.reader(text, delimiter=separator, skipinitialspace=True)


def _check_length(file: Path, text: IO[str], separator: str, header: Header) -> None:
    """Count the rows before any is kept. Counting lines is faster, and usually settles it."""
    most = header.row + MAX_POINTS
    text.seek(0)
    has_more_lines = next(islice(text, most, None), None) is not None
    if has_more_lines and any(map(any, islice(_rows(text, separator), most, None))):
        raise BadTable(f"{file} has too many rows: the limit is {MAX_POINTS:,}")


def _checked_rows(
    file: Path, text: IO[str], separator: str, header: Header, looks_like_row: RowTest
) -> Iterator[list[str]]:
    """The rows below the header, each at least as wide as it."""
    reader = _rows(text, separator)
    width = header.width
    lines_before = 0
    for number, cells in enumerate(reader, start=1):
        lines = reader.line_num - lines_before
        lines_before += lines
        if lines > 1 and _has_swallowed_rows(cells, separator, header, looks_like_row):
            problem = (
                'a cell starts with ", and seems to swallow the rows below it. Remove that quote, '
                "or the whole column, or save the table as .xlsx"
            )
            raise bad_row(file, number, problem)
        if number <= header.row:
            continue
        if len(cells) < width:
            cells += [""] * (width - len(cells))
        elif len(cells) > width and "".join(cells[width:]).strip():
            problem = (
                f"it has {len(cells)} cells, and the header has {width}. A cell that holds "
                f"{separator!r} must be in quotes"
            )
            raise bad_row(file, number, problem)
        yield cells


def _has_swallowed_rows(
    cells: list[str], separator: str, header: Header, looks_like_row: RowTest
) -> bool:
    """A quote at the start of one cell and another far below make one cell of the rows between."""
    lines = re.split("[\r\n]+", separator.join(cells))
    split = [line.split(separator) for line in lines]
    candidates = [header.pick(line) for line in split if len(line) > max(header.places.values())]
    if len(candidates) < 2:
        return False
    return len(list(islice(filter(looks_like_row, candidates), 2))) == 2


def write_batch(file: Path, ids: Sequence[str], separator: str, classes: Sequence[str]) -> None:
    """Write a table of ids, with an empty column for their labels."""
    if separator == "|":  # no spreadsheet splits there by itself
        separator = ","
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


def may_be_rewritten(name: str) -> bool:
    """Whether a spreadsheet that opens a CSV file may change this text.

    >>> [may_be_rewritten(name) for name in ("007", "5-3", "4006381333941", "SEPT2", "7", "a-1")]
    [True, True, True, True, False, False]
    """
    is_short_number = re.fullmatch(r"0|[1-9]\d{0,10}", name)
    return bool(_NUMBER_OR_DATE.fullmatch(name)) and not is_short_number
