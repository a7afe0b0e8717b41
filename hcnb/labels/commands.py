"""`hcnb audit`: a shell around `ClassifierAudit`, for labels that travel in spreadsheets.

Each step takes the arguments that cli.py defines, prints what it did, and returns the exit status.
"""

import json
from argparse import Namespace
from collections.abc import Sequence

import pandas as pd

from hcnb.labels import report, sheet_rows, sheets
from hcnb.labels.audit import findings_of, ledger_of
from hcnb.labels.classes import Classes, as_number, spelling
from hcnb.labels.classifier import ClassifierAudit, audit_of
from hcnb.labels.items import Items
from hcnb.labels.ledger import AUDIT_FORMAT, Ledger, shown
from hcnb.labels.sentences import counted
from hcnb.labels.sheet_rows import LabelRows
from hcnb.plumbing.checks import brief, probability
from hcnb.plumbing.files import check_replaceable


def start(given: Namespace) -> int:
    """Start an audit in a new file."""
    require = list(given.require)
    if given.target is not None:
        require.append(f"error<={probability('target', given.target)}")
    if given.state.exists():
        raise ValueError(f"{given.state} already exists: go on with it, or choose a new name")
    columns = {"id": given.id, "prediction": given.prediction, "confidence": given.confidence}
    group_columns = {f"by {name}": name for name in given.by}
    table = sheet_rows.read_predictions(given.predictions, columns | group_columns)
    # Sorted by id, so that a seed gives one audit whatever the order of the rows. Python sorts
    # texts several times faster than pandas does.
    texts = table.cells.id.tolist()
    rows = table.cells.iloc[sorted(range(len(texts)), key=texts.__getitem__)]
    predicted = list(dict.fromkeys(map(spelling, rows.prediction.unique())))
    classes = [name.strip() for name in given.classes]
    _refuse_merged_classes([*predicted, *classes])

    ids = pd.Index(rows.id)
    groups = rows[list(group_columns)].rename(columns=group_columns).reset_index(drop=True)
    ledger = Ledger(AUDIT_FORMAT, Items(len(ids), ids))  # only to look up the known items' ids
    files = [given.known] if given.known else []
    try:
        known = LabelRows(files, {"id": given.id, "label": given.label}, ledger)
    except sheets.MissingColumns:  # --id may be meant for the predictions alone
        known = LabelRows(files, {"id": None, "label": given.label}, ledger)
    with known.naming_rows():
        audit = ClassifierAudit(
            rows.prediction.array,
            rows.confidence.to_numpy(float),
            ids,
            require=require,
            positive=given.positive,
            groups=groups if given.by else None,
            known=known.by_id(),
            classes=classes,
            delta=given.delta,
            seed=given.seed,
            path=given.state,
            _source={
                "separator": table.separator,
                "is_reordered": not rows.index.is_monotonic_increasing,
            },
        )
    listed = brief(repr(sorted(predicted)))
    print(f"Read {len(rows):,} predictions, of {len(predicted):,} classes: {listed}.")
    names = pd.Index(predicted)
    alike = names[names.str.casefold().duplicated(keep=False)]
    if len(alike):
        print(f"These count as different classes: {brief(repr(alike.tolist()))}.")
    print(audit)
    return 0


def write_batch(given: Namespace) -> int:
    """Write the next ids to label. The file has no predictions, which would sway the labellers."""
    audit = ClassifierAudit.open(given.state)
    ledger = ledger_of(audit)
    batch = given.batch
    sheets.check_batch_file(batch, min(given.count, ledger.items.size))
    kind = "batch whose labels were all added"
    check_replaceable(batch, kind, lambda: sheet_rows.is_spent(batch, ledger))
    ids = [str(name) for name in audit.next(given.count)]
    classes = [str(name) for name in ledger.classes]
    source = ledger.settings["model"]["source"]
    sheets.write_batch(batch, ids, source["separator"] if source else ",", classes)
    print(f"Wrote {len(ids):,} ids to {batch}.")
    at_risk = [name for name in [*ids, *classes] if sheets.may_be_rewritten(name)]
    if at_risk and not sheets.is_workbook(batch):
        print(
            "Warning: a spreadsheet that opens this CSV file may take an id or a class such as "
            f"{shown(at_risk[0])} for a number or a date, and change it. Ask for "
            f"{batch.with_suffix('.xlsx')} instead, whose cells are text."
        )
    return 0


def add(given: Namespace) -> int:
    """Take all the files' labels, or none."""
    audit = ClassifierAudit.open(given.state)
    ledger = ledger_of(audit)
    classes = [name.strip() for name in given.classes]
    if classes:
        _refuse_merged_classes([*map(str, ledger.classes), *classes])
    batch = LabelRows(given.batches, {"id": given.id, "label": given.label}, ledger)
    labels_before = audit.labels
    corrections_before = len(ledger.corrections)
    with batch.naming_rows():
        if not given.unasked:
            batch.refuse_rewritten_ids()
        audit.add(batch.by_id(), given.correct, unasked=given.unasked, classes=classes)

    counts = f"{max(0, audit.labels - labels_before):,} new labels"
    if given.correct:
        counts += f", {counted(len(ledger.corrections) - corrections_before, 'correction')}"
    empty = len(batch.rows) - len(batch.labelled)
    print(f"Read {len(batch.rows):,} rows: {counts}, and {empty:,} empty.")
    names = Classes(ledger.classes)
    for text in batch.labelled.label.unique():
        name = names.name_of(text, otherwise=text)
        if as_number(spelling(text)) != as_number(spelling(name)):
            print(f"Read the label {shown(text)} as the class {shown(name)}.")
    print(audit)
    return 0


def status(given: Namespace) -> int:
    """Print the bounds. This step and the next also open an audit that has no predictions."""
    audit = audit_of(Ledger.open(given.state, AUDIT_FORMAT))
    unseen = audit.holdout_bound(independent_sample=True) if given.independent_sample else None
    if given.json:
        facts = report.summary(findings_of(audit))
        if unseen is not None:
            facts["unseen_upper"] = unseen.upper
        print(json.dumps(facts))
    else:
        print(audit)
        if unseen is not None:
            print(f"As a separate claim: {unseen}")
    return 1 if given.check and audit.verdict != "certified" else 0


def write_report(given: Namespace) -> int:
    audit = audit_of(Ledger.open(given.state, AUDIT_FORMAT))
    report.write_page(findings_of(audit), given.page)
    print(f"Wrote {given.page}.")
    return 0


def _refuse_merged_classes(classes: Sequence[str]) -> None:
    seen: dict[object, str] = {}
    for name in classes:
        other = seen.setdefault(as_number(name), name)
        if other != name:
            raise ValueError(
                f"a spreadsheet cannot tell the classes {brief(other)} and {brief(name)} apart: "
                "spell them alike if they are one, or else put a letter before each"
            )
