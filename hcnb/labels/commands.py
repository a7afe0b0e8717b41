"""`hcnb audit`: a shell around `ClassifierAudit`, for labels that travel in spreadsheets."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, cast

import pandas as pd

from hcnb.labels import sheet_rows, sheets
from hcnb.labels.audit import SequentialAudit
from hcnb.labels.classes import Classes, as_number, spelling
from hcnb.labels.classifier import ClassifierAudit, audit_of, open_classifier_ledger
from hcnb.labels.items import Items
from hcnb.labels.ledger import AUDIT_FORMAT, Ledger, shown
from hcnb.labels.sentences import counted
from hcnb.labels.sheet_rows import LabelRows
from hcnb.labels.sheets import Columns
from hcnb.plumbing.checks import brief
from hcnb.plumbing.files import check_replaceable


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
    """Start an audit in the file `state`. Return a text on what was read, and the status."""
    if state.exists():
        raise ValueError(f"{state} already exists: go on with it, or choose a new name")
    group_columns = {f"by {name}": name for name in by}
    table = sheet_rows.read_predictions(predictions, {**columns, **group_columns})
    # Sorted by id, so that a seed gives one audit whatever the order of the rows. Python sorts
    # texts several times faster than pandas does.
    texts = table.cells.id.tolist()
    rows = table.cells.iloc[sorted(range(len(texts)), key=texts.__getitem__)]
    predicted = list(dict.fromkeys(map(spelling, rows.prediction.unique())))
    classes = [name.strip() for name in classes]
    _refuse_merged_classes([*predicted, *classes])

    ids = pd.Index(rows.id)
    groups = rows[list(group_columns)].rename(columns=group_columns).reset_index(drop=True)
    ledger = Ledger(AUDIT_FORMAT, Items(len(ids), ids))  # only to look up the known items' ids
    files = [known] if known else []
    try:
        given = LabelRows(files, {"id": columns["id"], "label": label_column}, ledger)
    except sheets.MissingColumns:  # --id may be meant for the predictions alone
        given = LabelRows(files, {"id": None, "label": label_column}, ledger)
    with given.naming_rows():
        audit = ClassifierAudit(
            rows.prediction.array,
            rows.confidence.to_numpy(float),
            ids,
            groups=groups if by else None,
            known=given.by_id(),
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


def write_batch(state: Path, count: int, batch: Path) -> str:
    """Write the next ids to label. The file has no predictions, which would sway the labellers."""
    ledger = open_classifier_ledger(state)
    sheets.check_batch_file(batch, min(count, ledger.items.size))
    kind = "batch whose labels were all added"
    check_replaceable(batch, kind, lambda: sheet_rows.is_spent(batch, ledger))
    ids = [str(name) for name in audit_of(ledger).next(count)]
    classes = [str(name) for name in ledger.classes]
    source = ledger.settings["model"]["source"]
    sheets.write_batch(batch, ids, source["separator"] if source else ",", classes)
    lines = [f"Wrote {len(ids):,} ids to {batch}."]
    at_risk = [name for name in [*ids, *classes] if sheets.may_be_rewritten(name)]
    if at_risk and not sheets.is_workbook(batch):
        lines.append(
            "Warning: a spreadsheet that opens this CSV file may take an id or a class such as "
            f"{shown(at_risk[0])} for a number or a date, and change it. Ask for "
            f"{batch.with_suffix('.xlsx')} instead, whose cells are text."
        )
    return "\n".join(lines)


def add(
    state: Path,
    files: Sequence[Path],
    columns: Columns,
    classes: Sequence[str],
    correct: bool,
    unasked: bool,
) -> str:
    """Take all the files' labels, or none. Return a text on what was read, and the status."""
    ledger = open_classifier_ledger(state)
    audit = cast(ClassifierAudit, audit_of(ledger))
    classes = [name.strip() for name in classes]
    if classes:
        _refuse_merged_classes([*map(str, ledger.classes), *classes])
    given = LabelRows(files, columns, ledger)
    labels_before = audit.labels
    corrections_before = len(ledger.corrections)
    with given.naming_rows():
        if not unasked:
            given.refuse_rewritten_ids()
        audit.add(given.by_id(), correct, unasked=unasked, classes=classes)

    counts = f"{max(0, audit.labels - labels_before):,} new labels"
    if correct:
        counts += f", {counted(len(ledger.corrections) - corrections_before, 'correction')}"
    empty = len(given.rows) - len(given.labelled)
    lines = [f"Read {len(given.rows):,} rows: {counts}, and {empty:,} empty."]
    names = Classes(ledger.classes)
    for text in given.labelled.label.unique():
        name = names.name_of(text, otherwise=text)
        if as_number(spelling(text)) != as_number(spelling(name)):
            lines.append(f"Read the label {shown(text)} as the class {shown(name)}.")
    return "\n".join([*lines, str(audit)])


def _refuse_merged_classes(classes: Sequence[str]) -> None:
    seen: dict[object, str] = {}
    for name in classes:
        other = seen.setdefault(as_number(name), name)
        if other != name:
            raise ValueError(
                f"a spreadsheet cannot tell the classes {brief(other)} and {brief(name)} apart: "
                "spell them alike if they are one, or else put a letter before each"
            )


def load(state: Path) -> SequentialAudit:
    """Open an audit of either kind. One without predictions has a status and a report too."""
    return audit_of(Ledger.open(state, AUDIT_FORMAT))
