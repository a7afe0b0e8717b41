"""`hcnb audit`: the sequential audit from CSV files, as spreadsheets save them."""

import csv
import json
import re
from collections.abc import Iterable, Sequence
from decimal import Decimal
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from filelock import FileLock

from hcnb._checks import MAX_POINTS, brief
from hcnb._files import parse_document, write_text
from hcnb._labels.audit import FORMAT, VERSION, Audit, decode, encode

CANNOT_LABEL = "cannot-label"
_FORMULA_STARTS = ("=", "+", "-", "@")
_MAX_PROBLEMS_SHOWN = 5


def start(
    predictions: Path, state: Path, known: Path | None, classes: Sequence[str], **settings: Any
) -> str:
    """What was read, and the status."""
    table = _read_table(predictions, ("id", "prediction", "confidence"))
    if table.empty:
        raise ValueError(f"{predictions} has no rows below its header")
    table = table.sort_values("id")  # so that a seed gives one audit, whatever the rows' order
    confidence = pd.to_numeric(
        table.confidence.str.replace(",", ".").str.rstrip("% "), errors="coerce"
    )
    is_escaped = table.id.isin("'" + table.id[table.id.str.startswith(_FORMULA_STARTS)])
    _refuse_rows(predictions, table.id[is_escaped], "the id {} is another one with a ' before it")
    _refuse_rows(predictions, table.id[table.prediction == ""], "the id {} has no prediction")
    _refuse_rows(predictions, table.confidence[confidence.isna()], "the confidence {} is no number")

    codes, names = pd.factorize(table.prediction)
    sheet = {"classes": names.tolist(), "predictions": encode(codes), "labels": {}}
    _add_classes(sheet, classes)
    ids = pd.Index(table.id)
    losses = _take_labels(known, _read_labels(known, ids), sheet) if known else {}
    before = {key: loss for key, loss in losses.items() if loss is not None}
    audit = Audit(confidence.to_numpy(float), ids, known=before, **settings)
    audit._table = sheet
    with _lock(state):
        if state.exists():
            raise ValueError(f"{state} already exists: go on with it, or choose a new name")
        audit.to_json(state)
    lines = [f"Read {len(table):,} predictions, of {len(names):,} classes."]
    if len(alike := names[names.str.casefold().duplicated(keep=False)]):
        lines.append(f"These count as different classes: {brief(repr(alike.tolist()))}.")
    return "\n".join([*lines, str(audit)])


def write_batch(state: Path, count: int, batch: Path) -> int:
    """The number of ids written. The labellers never see a prediction, which would sway them."""
    audit, sheet = _open(state)
    if batch.exists() and batch.stat().st_size:
        _check_batch_is_spent(batch, audit, sheet)
    ids = ["'" * key.startswith(_FORMULA_STARTS) + key for key in audit.next(count)]
    # Some spreadsheets split at these too, and Excel reads UTF-8 only after a byte-order mark.
    quoting = csv.QUOTE_ALL if re.search("[;\t]", "".join(ids)) else csv.QUOTE_MINIMAL
    text = pd.DataFrame({"id": ids, "label": ""}).to_csv(index=False, quoting=quoting)
    write_text(batch, text if text.isascii() else f"\ufeff{text}")
    return len(ids)


def add(state: Path, batch: Path, classes: Sequence[str]) -> str:
    """What was read, and the status."""
    with _lock(state):
        audit, sheet = _open(state)
        _add_classes(sheet, classes)
        table, before = _read_labels(batch, audit._ids), len(sheet["labels"])
        _refuse_rewritten_ids(batch, table, audit)
        losses = _take_labels(batch, table, sheet)
        audit.record({key: loss for key, loss in losses.items() if loss is not None})
        audit.skip(key for key, loss in losses.items() if loss is None)
        audit.to_json(state)
    new, empty = len(sheet["labels"]) - before, len(table) - len(losses)
    lines = [f"Read {len(table):,} rows: {new:,} new labels, and {empty:,} empty."]
    for text, name in _match(table.label.unique(), sheet["classes"]).items():
        if name and _as_number(text) != _as_number(name):
            lines.append(f"Read the label {brief(repr(text))} as the class {brief(repr(name))}.")
    return "\n".join([*lines, str(audit)])


def load(state: Path) -> Audit:
    return Audit._from_content(parse_document(state, {FORMAT: VERSION}))


def _open(state: Path) -> tuple[Audit, dict[str, Any]]:
    audit = load(state)
    if audit._table is None:
        raise ValueError(f"{state} was started in Python and has no predictions: use hcnb.load")
    return audit, audit._table


def _lock(state: Path) -> FileLock:
    """Two people who add a batch at once must both keep their labels."""
    return FileLock(state.with_name(f".{state.name}.lock"))


def _check_batch_is_spent(batch: Path, audit: Audit, sheet: dict[str, Any]) -> None:
    trial = sheet | {"labels": dict(sheet["labels"])}
    try:
        _take_labels(batch, _read_labels(batch, audit._ids), trial)
        is_spent = trial == sheet and len(_header(batch, ("id", "label"))[1]) == 2
    except ValueError:
        is_spent = False
    if not is_spent:
        raise ValueError(
            f"{batch} holds labels that were not added, or something else: add it, or choose a "
            "new name"
        )


def _add_classes(sheet: dict[str, Any], classes: Iterable[str]) -> None:
    sheet["classes"] = [*dict.fromkeys([*sheet["classes"], *map(str.strip, classes)])]
    seen: dict[object, str] = {}
    for name in sheet["classes"]:
        if (other := seen.setdefault(_as_number(name), name)) != name:
            raise ValueError(
                f"a spreadsheet cannot tell the classes {brief(other)} and {brief(name)} apart: "
                "spell them alike if they are one, or else put a letter before each"
            )


def _read_labels(file: Path, ids: pd.Index) -> pd.DataFrame:
    table = _read_table(file, ("id", "label"))
    is_escaped = table.id.str[1:].str.startswith(_FORMULA_STARTS) & (ids.get_indexer(table.id) < 0)
    table["id"] = table.id.mask(is_escaped, table.id.str.removeprefix("'"))
    table["position"] = ids.get_indexer(table.id)
    hint = "(a spreadsheet turns 007 into 7, unless the column is imported as text)"
    _refuse_rows(file, table.id[table.position < 0], f"the id {{}} is not in the pool {hint}")
    _refuse_rows(file, table.id[table.id.duplicated()], "the id {} is repeated, but for a '")
    return table


def _take_labels(file: Path, table: pd.DataFrame, sheet: dict[str, Any]) -> dict[str, bool | None]:
    """Add a file's labels to `sheet`, and say by id whether each prediction is wrong."""
    table = table[table.label != ""]
    classes, meant = sheet["classes"], _match(table.label.unique(), sheet["classes"])
    _refuse_rows(
        file,
        table.label[~table.label.isin(meant)],
        "the label {} is not exactly one of the classes: correct it, write "
        f"{CANNOT_LABEL}, or pass --class for a class that the model never predicts",
    )
    earlier = [sheet["labels"].get(str(position)) for position in table.position]
    labels = [meant[text] for text in table.label]
    differs = [
        None not in pair and pair[0] != pair[1] for pair in zip(earlier, labels, strict=True)
    ]
    _refuse_rows(file, table.id[np.array(differs, bool)], "the id {} already has another label")

    predictions, losses = decode(sheet["predictions"]), dict[str, bool | None]()
    for key, position, label in zip(table.id, table.position, labels, strict=True):
        losses[key] = None if label is None else label != classes[predictions[position]]
        if label is not None or str(position) not in sheet["labels"]:
            sheet["labels"][str(position)] = label
    return losses


def _match(texts: Iterable[str], classes: list[str]) -> dict[str, str | None]:
    """Each text's class: its own, or else the only one that is the same number or word."""
    alike: dict[object, list[str | None]] = {CANNOT_LABEL: [None]}
    for name in classes:
        alike.setdefault(_as_number(name.casefold()), []).append(name)
    found: dict[str, str | None] = {}
    for text in texts:
        candidates = alike.get(_as_number(text.casefold()), [])
        if text in candidates or len(candidates) == 1:
            found[text] = text if text in candidates else candidates[0]
    return found


def _as_number(text: str) -> object:
    """What a spreadsheet makes of a text: 3, 3.0, 3,0 and 003 are all one number."""
    is_number = re.fullmatch(r"[-+]?\d+(\.\d+|,\d\d?)?([eE][-+]?\d{1,3})?", text)
    return Decimal(text.replace(",", ".")) if is_number else text


def _refuse_rewritten_ids(file: Path, table: pd.DataFrame, audit: Audit) -> None:
    """A spreadsheet turns 007 into 7. If 007 comes first and is missing, that is what happened."""
    places = pd.Index(audit._order).get_indexer(table.position)
    pending = audit._ids[audit._order[audit._complete : max(0, places.max(initial=0))]]
    odd = pending[pending.str.contains(r"^[0+]|\d[.,eE]") & ~pending.isin(table.id)]
    labelled = audit._ids[[*audit._losses]]
    asked = {_as_number(key): key for key in odd.difference(labelled)}
    for row, key, place in zip(table.index, table.id, places, strict=True):
        other = asked.get(_as_number(key))
        if other and audit._ids.get_loc(other) in audit._order[: max(0, place)]:
            raise ValueError(
                f"{file}, row {row}: a spreadsheet may have made the id {key} from {other}, which "
                f"has no label yet. Import the column as text, or add a row for {other}"
            )


def _read_table(file: Path, columns: tuple[str, ...]) -> pd.DataFrame:
    """Those columns as text, indexed by the row numbers that a spreadsheet shows."""
    separator, names = _header(file, columns)
    cells = _read_csv(file, separator, MAX_POINTS + 2).iloc[1:]
    if len(cells) > MAX_POINTS:
        raise ValueError(f"{file} has too many rows: the limit is {MAX_POINTS:,}")
    table = pd.DataFrame({name: cells[names.index(name)].str.strip() for name in columns})
    table.index += 1
    table = table[(table != "").any(axis=1)]
    _refuse_rows(file, table.id[table.id == ""], "it has no id")
    _refuse_rows(file, table.id[table.id.duplicated()], "the id {} is repeated")
    return table


def _header(file: Path, columns: tuple[str, ...]) -> tuple[str, list[str]]:
    """The separator that gives these columns, and all the columns' names."""
    for separator in ",;\t":
        names = [name.strip().lower() for name in _read_csv(file, separator, 1).iloc[0]]
        if all(name in names for name in columns):
            if twice := [name for name in columns if names.count(name) > 1]:
                raise ValueError(f"{file}, row 1: two columns are named {twice[0]}")
            return separator, names
    raise ValueError(
        f"{file}, row 1: it must name the columns {', '.join(columns)}, with nothing above it, but "
        f"has {brief(repr(' '.join(names)))}"
    )


def _read_csv(file: Path, separator: str, rows: int) -> pd.DataFrame:
    with file.open("rb") as stream:
        encoding = json.detect_encoding(stream.read(4))
    as_typed: dict[str, Any] = {"dtype": str, "na_filter": False, "skip_blank_lines": False}
    try:
        return pd.read_csv(
            file, sep=separator, header=None, nrows=rows, encoding=encoding, **as_typed
        )
    except UnicodeError:
        raise ValueError(f'{file} is not UTF-8 text: save it as "CSV UTF-8"') from None
    except pd.errors.EmptyDataError:
        raise ValueError(f"{file}, row 1: it is empty, and must name the columns") from None
    except pd.errors.ParserError as error:
        raise ValueError(f"{file} is not a table: {str(error).split('error: ')[-1]}") from None


def _refuse_rows(file: Path, values: pd.Series, problem: str) -> None:
    if len(values):
        row, *others = (values := values.sort_index()).index[:_MAX_PROBLEMS_SHOWN]
        more = f". {len(values) - 1:,} more rows are like it, such as {others}" if others else ""
        raise ValueError(f"{file}, row {row}: {problem.format(brief(repr(values.iloc[0])))}{more}")
