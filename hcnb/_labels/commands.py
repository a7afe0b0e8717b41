"""`hcnb audit`: a shell around `ClassifierAudit`, for labels that travel in spreadsheets."""

import re
import unicodedata
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from hcnb._checks import brief
from hcnb._labels import sheets
from hcnb._labels.audit import Audit, counted
from hcnb._labels.classes import Classes, as_number, is_cannot_label, loose_spelling, spelling
from hcnb._labels.classifier import ClassifierAudit, audit_of
from hcnb._labels.items import Items
from hcnb._labels.ledger import AUDIT_FORMAT, Ledger, RefusedItems, shown
from hcnb._labels.sheets import Columns, Table

_LABEL_COLUMNS: Columns = {"id": None, "label": None}


def start(
    predictions: Path,
    state: Path,
    columns: Columns,
    by: Sequence[str],
    known: Path | None,
    label_column: str | None,
    classes: Sequence[str],
    **settings: Any,
) -> str:
    """Returns what was read, and the status."""
    if state.exists():
        raise ValueError(f"{state} already exists: go on with it, or choose a new name")
    group_columns = {f"by {name}": name for name in by}
    table = _read_predictions(predictions, {**columns, **group_columns})
    # Sorted by id, so that a seed gives one audit whatever the order of the rows. Python sorts
    # texts several times faster than pandas does.
    texts = table.cells.id.tolist()
    rows = table.cells.iloc[sorted(range(len(texts)), key=texts.__getitem__)]
    predicted = list(dict.fromkeys(map(spelling, rows.prediction.unique())))
    classes = [name.strip() for name in classes]
    _refuse_merged_classes([*predicted, *classes])

    ids = pd.Index(rows.id)
    groups = rows[list(group_columns)].rename(columns=group_columns).reset_index(drop=True)
    given = _no_labels()
    if known is not None:
        ledger = Ledger(AUDIT_FORMAT, Items(len(ids), ids))
        try:
            given = _read_labels([known], {"id": columns["id"], "label": label_column}, ledger)
        except sheets.MissingColumns:  # --id may be meant for the predictions alone
            given = _read_labels([known], {"id": None, "label": label_column}, ledger)
    with _naming_rows(given):
        audit = ClassifierAudit(
            rows.prediction.array,
            rows.confidence.to_numpy(float),
            ids,
            groups=groups if by else None,
            known=_by_id(given),
            classes=classes,
            path=state,
            _source={
                "separator": table.separator,
                "is_reordered": not rows.index.is_monotonic_increasing,
            },
            **settings,
        )
    listed = brief(repr(sorted(predicted)))
    lines = [f"Read {len(rows):,} predictions, of {len(predicted):,} classes: {listed}."]
    names = pd.Index(predicted)
    alike = names[names.str.casefold().duplicated(keep=False)]
    if len(alike):
        lines.append(f"These count as different classes: {brief(repr(alike.tolist()))}.")
    return "\n".join([*lines, str(audit)])


def _read_predictions(file: Path, columns: Columns) -> Table:
    def looks_like_row(row: dict[str, str]) -> bool:
        return bool(re.fullmatch(r"[-+]?[\d.,]*\d([eE][-+]?\d+)?\s*%?", row["confidence"]))

    table = sheets.read_table(file, columns, looks_like_row)
    cells = table.cells
    if cells.empty:
        raise ValueError(f"{file} has no rows below its header")
    ids = cells.id
    table.refuse(ids[ids == ""], "it has no id")
    table.refuse(ids[ids.duplicated()], "the id {} is repeated")
    escaped = "'" + ids[ids.str.startswith(sheets.FORMULA_STARTS)]
    table.refuse(ids[ids.isin(escaped)], "the id {} appears twice, once with a leading apostrophe")
    table.refuse(ids[cells.prediction == ""], "the id {} has no prediction")
    for column in cells.columns.difference(["id", "prediction", "confidence"]):
        table.refuse(ids[cells[column] == ""], f"the id {{}} has no {columns[column]}")

    digits = cells.confidence.str.replace(",", ".").str.removesuffix("%").str.strip()
    confidence = pd.to_numeric(digits, errors="coerce")
    table.refuse(cells.confidence[confidence.isna()], "the confidence {} is no number")
    is_percent = cells.confidence.str.endswith("%")
    table.cells = cells.assign(confidence=confidence.mask(is_percent, confidence / 100))
    return table


def write_batch(state: Path, count: int, batch: Path) -> str:
    """The labellers never see a prediction, which would sway them."""
    audit = ClassifierAudit.open(state)
    ledger = audit._ledger
    sheets.check_batch_file(batch, min(count, ledger.items.size))
    if batch.is_file() and batch.stat().st_size and not _is_spent(batch, ledger):
        raise ValueError(
            f"{batch} holds labels that were not added, or something else: add it, or choose a "
            "new name"
        )
    ids = [str(name) for name in audit.next(count)]
    classes = [str(name) for name in ledger.classes]
    source = ledger.settings["model"]["source"] or {}
    sheets.write_batch(batch, ids, source.get("separator", ","), classes)
    lines = [f"Wrote {len(ids):,} ids to {batch}."]
    at_risk = [name for name in [*ids, *classes] if sheets.may_be_rewritten(name)]
    if at_risk and not sheets.is_workbook(batch):
        lines.append(
            "Warning: a spreadsheet that opens this CSV file may take an id or a class such as "
            f"{shown(at_risk[0])} for a number or a date, and change it. Ask for "
            f"{batch.with_suffix('.xlsx')} instead, whose cells are text."
        )
    return "\n".join(lines)


def _is_spent(batch: Path, ledger: Ledger) -> bool:
    """Whether the file is an earlier batch that holds nothing which the ledger lacks."""
    try:
        table = sheets.read_table(batch, _LABEL_COLUMNS, lambda _: False)
        positions = _positions(table, ledger)
    except ValueError:
        return False
    classes = Classes(ledger.classes)
    taken = {*ledger.answers.items()}
    taken |= {(change["position"], change["before"]) for change in ledger.corrections}
    for position, label in zip(positions, table.cells.label, strict=True):
        number = classes.number_of(label)
        meant = label if number is None else str(classes.names[number])
        is_skip_taken = is_cannot_label(label) and position in ledger.answers
        if label and not is_skip_taken and (position, meant) not in taken:
            return False
    return not table.has_more


def add(
    state: Path,
    files: Sequence[Path],
    columns: Columns,
    classes: Sequence[str],
    correct: bool,
    unasked: bool,
) -> str:
    """Takes all the files' labels, or none. Returns what was read, and the status."""
    audit = ClassifierAudit.open(state)
    ledger = audit._ledger
    classes = [name.strip() for name in classes]
    if classes:
        _refuse_merged_classes([*map(str, ledger.classes), *classes])
    given = _read_labels(files, columns, ledger)
    labels_before = audit.labels
    corrections_before = len(ledger.corrections)
    with _naming_rows(given):
        if not unasked:
            _refuse_rewritten_ids(given, audit)
        audit.add(_by_id(given), correct, unasked=unasked, classes=classes)

    counts = f"{max(0, audit.labels - labels_before):,} new labels"
    if correct:
        counts += f", {counted(len(ledger.corrections) - corrections_before, 'correction')}"
    lines = [f"Read {len(given):,} rows: {counts}, and {(given.label == '').sum():,} empty."]
    names = Classes(ledger.classes)
    for text in given.label.unique():
        number = names.number_of(text)
        name = text if number is None else names.names[number]
        if as_number(spelling(text)) != as_number(spelling(name)):
            lines.append(f"Read the label {shown(text)} as the class {shown(name)}.")
    return "\n".join([*lines, str(audit)])


def _no_labels() -> pd.DataFrame:
    return pd.DataFrame(columns=["file", "row", "id", "label"])


def _read_labels(files: Sequence[Path], columns: Columns, ledger: Ledger) -> pd.DataFrame:
    """The rows of all the files, with each id as the ledger spells it."""
    parts = []
    for file in files:
        table = sheets.read_table(file, columns, lambda row: ledger.find([row["id"]]) != [-1])
        ids = pd.Series(ledger.ids(_positions(table, ledger)), table.cells.index, dtype=object)
        parts.append(table.cells.assign(id=ids, file=file, row=table.cells.index))
    given = pd.concat(parts, ignore_index=True)

    labelled = given[given.label != ""]
    meanings = labelled.assign(label=labelled.label.map(loose_spelling))
    different = meanings.drop_duplicates(["id", "label"])
    for repeat in different[different.id.duplicated()].itertuples():
        first = labelled[labelled.id == repeat.id].iloc[0]
        problem = (
            f"the id {shown(repeat.id)} is repeated, and has another label in {first.file}, "
            f"row {first.row}"
        )
        raise ValueError(sheets.about_rows(repeat.file, [repeat.row], problem))
    return given


def _by_id(given: pd.DataFrame) -> pd.Series:
    return given.set_index("id").label


def _positions(table: Table, ledger: Ledger) -> list[int]:
    """An id may come back with or without the apostrophe that guards a formula, for instance."""
    texts = table.cells.id
    table.refuse(texts[texts == ""], "it has no id")
    padded = {str(name).strip(): name for name in ledger.asked.values()}
    readings: list[Callable[[str], Any]] = [
        _without_apostrophe,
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
    return text.removeprefix("'") if text[1:].startswith(sheets.FORMULA_STARTS) else text


def _as_integer(text: str) -> int | str:
    return int(text.removeprefix("'")) if re.fullmatch(r"'?-?\d{1,30}", text) else text


@contextmanager
def _naming_rows(given: pd.DataFrame) -> Iterator[None]:
    """The audit refuses items by id, and a labeller looks for them by file and row."""
    try:
        yield
    except RefusedItems as error:
        rows = given[given.id.isin(error.ids) & (given.label != "")]
        if rows.empty:
            raise
        first = rows[rows.id == error.ids[0]].iloc[0]
        others = rows[(rows.file == first.file) & (rows.row != first.row)].row.tolist()
        raise ValueError(sheets.about_rows(first.file, [first.row, *others], str(error))) from None


def _refuse_merged_classes(classes: Sequence[str]) -> None:
    seen: dict[object, str] = {}
    for name in classes:
        other = seen.setdefault(as_number(name), name)
        if other != name:
            raise ValueError(
                f"a spreadsheet cannot tell the classes {brief(other)} and {brief(name)} apart: "
                "spell them alike if they are one, or else put a letter before each"
            )


def _refuse_rewritten_ids(given: pd.DataFrame, audit: Audit) -> None:
    """A spreadsheet turns 007 into 7, which may be an id too. Then 007 is missing from the file."""
    ledger = audit._ledger
    labelled = given[given.label != ""].id.tolist()
    numbers = {as_number(str(name)): name for name in labelled}
    numbers = {number: name for number, name in numbers.items() if not isinstance(number, str)}
    if not numbers:
        return
    if ledger.asked:
        awaited = [
            name for position, name in ledger.asked.items() if position not in ledger.answers
        ]
    else:  # no batch is on record, so we take it to have been the start of the order
        start = audit._unanswered(steps=len(ledger.answers) + len(given))
        awaited = ledger.ids(start.tolist())
    listed = set(given.id)
    for missing in awaited:
        twin = numbers.get(as_number(str(missing)))
        if twin is not None and missing not in listed and sheets.may_be_rewritten(str(missing)):
            raise RefusedItems(
                f"a spreadsheet may have made the id {twin} from {missing}, which has no label "
                f"yet. Use .xlsx, or add a row for {missing}, or pass --unasked if {twin} is right",
                [twin],
            )


def load(state: Path) -> Audit:
    """An audit that was started in Python has a status and a report too."""
    return audit_of(Ledger.open(state, AUDIT_FORMAT))
