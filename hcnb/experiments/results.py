"""results.csv: a row for each network that a run was asked for, with all its parameters."""

import csv
import json
import os
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from hcnb.experiments.readers import Parameters, literals
from hcnb.plumbing.files import JOB_ROWS, write_text

FILE_NAME = "results.csv"
OWN_COLUMNS = "parameters"  # the entry of a table's `attrs` that lists a user's own
_FIRST_COLUMN = "notebook"
_NOT_OF_A_NETWORK = ("checkpoints", "study", "recompute", "data_dir", "output_dir", "sweep_only")
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")
_LONGEST_CELL = 32_767  # in Excel
_rows: dict[Path, dict[str, dict[str, Any]]] = {}  # for each file, what this process has put there


def with_own_parameters(table: pd.DataFrame, own: Mapping[str, Any]) -> pd.DataFrame:
    """A column for each of a user's parameters. One whose name is taken gets the prefix "own_"."""
    columns = {}
    for name, value in own.items():
        # hcnb does not know the epochs of a user's training, so that name is the user's.
        is_free = name not in table or (name == "epochs" and not table.epochs.any())
        columns[name if is_free else f"own_{name}"] = [value] * len(table)
    table = table.assign(**columns)
    table.attrs[OWN_COLUMNS] = list(columns)
    return table


def add_rows(table: pd.DataFrame, params: Parameters, **constants: Any) -> None:
    """Writes the table's networks to the file, after those that this process wrote before."""
    file = Path(os.environ.get(JOB_ROWS) or params.output_dir / FILE_NAME)
    shared = {_FIRST_COLUMN: params.NOTEBOOK, **constants}
    for name, value in literals(params).items():
        if name not in _NOT_OF_A_NETWORK:
            shared[name] = value
    rows = _rows.setdefault(file, {})
    for network in table.drop(columns=["matrix", "bounds"], errors="ignore").to_dict("records"):
        row = {name: _as_cell(value) for name, value in (shared | network).items()}
        # A cell that is run again gives the same row with another `source`, which replaces it.
        rows[repr(row | {"source": None})] = row
    write_table(file, list(rows.values()))


def _as_cell(value: Any) -> Any:
    """A user's text stays text in a spreadsheet. A list or a mapping becomes JSON."""
    if isinstance(value, list | tuple | dict):
        text = json.dumps(value, default=lambda part: np.asarray(part).tolist())
        return text if len(text) <= _LONGEST_CELL else "too long for a cell"
    if isinstance(value, str) and value.startswith(_FORMULA_STARTS):
        return f"'{value}"
    return value


def gather(file: Path, parts: Sequence[Path]) -> None:
    """Join the rows that the jobs of `hcnb run` have written."""
    rows: list[dict[str, str]] = []
    for part in filter(Path.is_file, parts):
        with part.open(newline="", encoding="utf-8") as content:
            rows += csv.DictReader(content)
    write_table(file, rows)


def write_table(file: Path, rows: Sequence[Mapping[str, Any]]) -> None:
    if file.is_file() and not _is_ours(file):
        warnings.warn(f"{file} is not hcnb's, so the results are not written there", stacklevel=2)
        return
    columns = dict.fromkeys([_FIRST_COLUMN, "seed", *(name for row in rows for name in row)])
    table = pd.DataFrame(list(rows), columns=list(columns), dtype=object)  # so that 3 stays 3
    write_text(file, table.to_csv(index=False))


def _is_ours(file: Path) -> bool:
    with file.open("rb") as content:
        return content.readline().startswith(f"{_FIRST_COLUMN},seed".encode())
