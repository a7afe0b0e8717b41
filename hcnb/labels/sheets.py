"""Reading and writing a table, in whichever kind of file its name asks for."""

from collections.abc import Sequence
from pathlib import Path

from hcnb.labels import csv_files, workbooks
from hcnb.labels.table import Columns, RowTest, Table

_ONLY_READ = (".xlsm", ".gz", ".bz2", ".xz", ".zst", ".zip", ".tar")


def read_table(files: Sequence[Path], columns: Columns, looks_like_row: RowTest) -> Table:
    """Read the wanted columns of all the files under their usual names, without the empty rows."""
    whole = Table([])
    for file in files:
        read = workbooks.read if workbooks.is_workbook(file) else csv_files.read
        part = read(file, columns, looks_like_row)
        whole.sheets += part.sheets
        whole.skipped += part.skipped
        whole.has_more |= part.has_more
    return whole


def check_batch_file(file: Path, count: int) -> None:
    """Refuse at once what `write_batch` could not write."""
    if file.suffix.lower() in _ONLY_READ:
        raise ValueError(f"hcnb does not write {file.suffix} files: use .xlsx or .csv")
    if workbooks.is_workbook(file) and count > workbooks.MAX_BATCH:
        raise ValueError(
            f"{file} would have {count:,} rows, and the limit for a workbook is "
            f"{workbooks.MAX_BATCH:,}: ask for fewer, or use CSV"
        )


def write_batch(file: Path, ids: Sequence[str], separator: str, classes: Sequence[str]) -> None:
    if workbooks.is_workbook(file):
        workbooks.write_batch(file, ids)
    else:
        csv_files.write_batch(file, ids, separator, classes)
