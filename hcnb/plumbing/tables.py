"""Reading the tables of a tiny test set: a row for each item, and a column for each model."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from hcnb.plumbing.checks import as_array, brief, one_of
from hcnb.plumbing.matching import is_default, may_number_rows

MAX_ITEMS = 1_000_000
MAX_ENTRIES = 200_000_000  # choosing the items takes 6 bytes for each
_NUMERIC = "biuf"
_BY_POSITION = "If its rows are in the order of .indices and carry no ids, pass losses.to_numpy()"


def items_in_rows(losses: Any, items: str | None) -> Any:
    """A table whose items are its columns is turned round. Anything else is left as it is."""
    if items != "columns" or isinstance(losses, pd.Series | Mapping):
        return losses
    return losses.T if isinstance(losses, pd.DataFrame) else as_array("losses", losses).T


def read_table(losses: Any, direction: str | None) -> tuple[np.ndarray, pd.Index]:
    """Return the losses in their own type, and the items' ids. An array's items are numbered."""
    if direction is not None:
        losses = items_in_rows(losses, one_of("items", direction, ("rows", "columns")))
    table = losses if isinstance(losses, pd.DataFrame) else as_array("losses", losses)
    if table.ndim != 2 or table.size == 0:
        raise ValueError(
            f"losses has shape {table.shape}: it needs a row for each item and a column for each "
            "model"
        )
    items, models = table.shape
    if items > MAX_ITEMS or table.size > MAX_ENTRIES:
        raise ValueError(
            f"losses has {items:,} items and {models:,} models: the limits are {MAX_ITEMS:,} items "
            f"and {MAX_ENTRIES:,} entries. Pass a random sample of the items or of the models"
        )
    if models > items and direction is None:
        raise ValueError(
            f"losses has {items:,} rows and {models:,} columns, so its rows may be the models. "
            'Say which way the items run: pass items="columns", or items="rows"'
        )
    ids = table.index if isinstance(table, pd.DataFrame) else pd.RangeIndex(items)
    _check_unique(ids)
    return _checked_numbers(table), ids


def read_rows(losses: Any, ids: pd.Index, has_own_ids: bool) -> np.ndarray:
    """Return the losses on these items: by id if they carry ids, and otherwise as they come."""
    if isinstance(losses, pd.Series | pd.DataFrame):
        _check_unique(losses.index)
        rows = losses.index.get_indexer(ids)
        _check_none_missing(ids[rows < 0], f". {_BY_POSITION}")
        # Numbers are ids if the known table had the same kind, unless they are 0, 1, 2 and so on.
        is_doubtful = ids.name is not None or is_default(losses.index)
        if (
            has_own_ids
            and may_number_rows(losses.index)
            and is_doubtful
            and not losses.index.equals(ids)
        ):
            raise ValueError(
                "the index of losses may only number its rows. If it does hold the ids, name it: "
                f'losses.rename_axis("id"). {_BY_POSITION}'
            )
        return _checked_numbers(pd.DataFrame(losses).iloc[rows]).reshape(-1, *losses.shape[1:])
    if isinstance(losses, Mapping):
        _check_none_missing(ids[[name not in losses for name in ids]])
        losses = [losses[name] for name in ids]
    values = as_array("losses", losses)
    if values.ndim not in (1, 2) or len(values) != len(ids):
        raise ValueError(
            f"losses has shape {values.shape}: it needs a row for each of the {len(ids):,} items "
            "in .indices, in that order"
        )
    return _checked_numbers(values, ids)


def _check_unique(ids: pd.Index) -> None:
    if not ids.is_unique:
        repeated = _quoted(ids[ids.duplicated()], 0)
        raise ValueError(f"losses has the id {repeated} more than once: each item needs one row")


def _check_none_missing(missing: pd.Index, advice: str = "") -> None:
    if len(missing):
        raise ValueError(
            f"losses lacks {len(missing):,} of the ids in .indices, such as "
            f"{_quoted(missing, 0)}: the estimate needs them all{advice}"
        )


def _checked_numbers(table: pd.DataFrame | np.ndarray, ids: pd.Index | None = None) -> np.ndarray:
    """Refuse anything but losses in [0, 1], and say where the first offender is."""
    if table.size == 0:
        raise ValueError(f"losses has shape {table.shape}: it needs a column for each model")
    values = _frame_to_array(table) if isinstance(table, pd.DataFrame) else table
    if values.dtype.kind not in _NUMERIC:
        raise ValueError(f"losses has type {values.dtype}: it needs booleans or numbers")
    if values.min() >= 0 and values.max() <= 1:  # a NaN fails both
        return values

    grid = values.reshape(len(values), -1)
    is_valid = (grid >= 0) & (grid <= 1)
    row, column = np.unravel_index(is_valid.argmin(), grid.shape)
    labelled = table if isinstance(table, pd.DataFrame) else pd.DataFrame(grid, ids, copy=False)
    place = f"item {_quoted(labelled.index, row)} and model {_quoted(labelled.columns, column)}"
    if np.isnan(grid[row, column]):
        raise ValueError(f"losses has a missing value for {place}: every loss must be known")
    raise ValueError(f"losses is {grid[row, column]} for {place}: every loss must be in [0, 1]")


def _frame_to_array(table: pd.DataFrame) -> np.ndarray:
    """Left to itself, pandas makes a Python object of each entry of a mixed or nullable table."""
    types = set(table.dtypes)
    if all(isinstance(kind, np.dtype) and kind.kind in _NUMERIC for kind in types):
        return table.to_numpy(np.result_type(*types))
    values = np.empty(table.shape, order="F")
    for position, (_, column) in enumerate(table.items()):
        known = column.notna().to_numpy()
        entries = as_array("losses", column[known])
        if entries.size and entries.dtype.kind not in _NUMERIC:
            raise ValueError(
                f"the column {_quoted(table.columns, position)} of losses has type {column.dtype}: "
                "it needs booleans or numbers. If it holds the ids, make it the index"
            )
        values[:, position] = np.nan
        values[known, position] = entries
    return values


def _quoted(labels: pd.Index, position: int | np.integer) -> str:
    """A label as the user wrote it, and not as a NumPy scalar."""
    return brief(repr(labels[[position]].tolist()[0]))
