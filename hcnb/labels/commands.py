"""`hcnb audit`: a shell around `ClassifierAudit`, for labels that travel in spreadsheets.

Each step takes the arguments that cli.py defines, prints what it did, and returns the exit status.
"""

import json
from argparse import Namespace
from collections.abc import Sequence
from contextlib import nullcontext

import pandas as pd

from hcnb.labels import report, sheets, status
from hcnb.labels.audit import findings_of, ledger_of
from hcnb.labels.classes import Classes, as_number, spelling
from hcnb.labels.classifier import ClassifierAudit, audit_of
from hcnb.labels.copies import join
from hcnb.labels.csv_files import may_be_rewritten
from hcnb.labels.items import Items
from hcnb.labels.label_rows import LabelRows, is_spent
from hcnb.labels.ledger import AUDIT_FORMAT, Ledger, shown
from hcnb.labels.model_rows import ModelRows, Scoring
from hcnb.labels.sentences import counted
from hcnb.labels.table import MissingColumns
from hcnb.labels.workbooks import is_workbook
from hcnb.plumbing.checks import brief, probability
from hcnb.plumbing.files import check_replaceable


def start(given: Namespace) -> int:
    """Start an audit in a new file."""
    require = list(given.require)
    if given.target is not None:
        require.append(f"error<={probability('target', given.target)}")
    if given.state.exists():
        raise ValueError(f"{given.state} already exists: go on with it, or choose a new name")
    classes = [name.strip() for name in given.classes]
    model = _read_model(given, classes)
    scoring = model.scoring
    if scoring:
        classes = [scoring.positive, scoring.negative]
    # Sorted by id, so that a seed gives one audit whatever the order of the rows. Python sorts
    # texts several times faster than pandas does.
    texts = model.cells.id.tolist()
    rows = model.cells.iloc[sorted(range(len(texts)), key=texts.__getitem__)]
    predicted = list(dict.fromkeys(map(spelling, rows.prediction.unique())))
    _refuse_merged_classes([*predicted, *classes])

    ids = pd.Index(rows.id)
    known = _read_known(given, ids) if given.known else None
    with known.naming_rows() if known else nullcontext():
        audit = ClassifierAudit(
            rows.prediction.array,
            rows.confidence.to_numpy(float),
            ids,
            require=require,
            positive=scoring.positive if scoring else given.positive,
            groups=model.groups.loc[rows.index].reset_index(drop=True) if given.by else None,
            known=known.by_id() if known else None,
            classes=classes,
            delta=given.delta,
            seed=given.seed,
            path=given.state,
            _source={
                "file": given.predictions.name,
                "name": given.name,
                "score": {"column": scoring.column, "threshold": scoring.threshold}
                if scoring
                else None,
                "separator": model.table.sheets[0].separator,
                "is_reordered": not rows.index.is_monotonic_increasing,
            },
        )
    _print_lines(model.notes)
    _print_lines(known.table.skipped if known else [])
    if scoring:
        flagged = (rows.prediction == scoring.positive).sum()
        print(
            f"Read {len(rows):,} scores. The {flagged:,} that are at least {scoring.threshold:g} "
            f"predict {shown(scoring.positive)}, and the others {shown(scoring.negative)}."
        )
    else:
        listed = brief(repr(sorted(predicted)))
        print(f"Read {len(rows):,} predictions, of {len(predicted):,} classes: {listed}.")
    names = pd.Index(predicted)
    alike = names[names.str.casefold().duplicated(keep=False)]
    if len(alike):
        print(f"These count as different classes: {brief(repr(alike.tolist()))}.")
    print(audit)
    return 0


def _read_model(given: Namespace, classes: list[str]) -> ModelRows:
    if given.score is None:
        if given.threshold is not None:
            raise ValueError("--threshold needs --score, which names the column of scores")
        columns = {"id": given.id, "prediction": given.prediction, "confidence": given.confidence}
        return ModelRows(given.predictions, columns, given.by, scoring=None)
    if given.prediction or given.confidence:
        raise ValueError("--score replaces --prediction and --confidence: leave those out")
    scoring = Scoring.checked(given.score, given.threshold, given.positive, classes)
    return ModelRows(given.predictions, {"id": given.id, "score": given.score}, given.by, scoring)


def _read_known(given: Namespace, ids: pd.Index) -> LabelRows:
    ledger = Ledger(AUDIT_FORMAT, Items(len(ids), ids))  # only to look up the items' ids
    try:
        return LabelRows([given.known], {"id": given.id, "label": given.label}, ledger)
    except MissingColumns:  # --id may be meant for the predictions alone
        return LabelRows([given.known], {"id": None, "label": given.label}, ledger)


def _print_lines(lines: Sequence[str]) -> None:
    for line in lines:
        print(line)


def write_batch(given: Namespace) -> int:
    """Write the next ids to label. The file has no predictions, which would sway the labellers."""
    audit = ClassifierAudit.open(given.state)
    ledger = ledger_of(audit)
    batch = given.batch
    sheets.check_batch_file(batch, min(given.count, ledger.items.size))
    kind = "batch whose labels were all added"
    check_replaceable(batch, kind, lambda: is_spent(batch, ledger))
    ids = [str(name) for name in audit.next(given.count)]
    classes = [str(name) for name in ledger.classes]
    source = ledger.settings["model"]["source"]
    sheets.write_batch(batch, ids, source["separator"] if source else ",", classes)
    print(f"Wrote {len(ids):,} ids to {batch}.")
    at_risk = [name for name in [*ids, *classes] if may_be_rewritten(name)]
    if at_risk and not is_workbook(batch):
        print(
            "Warning: a spreadsheet that opens this CSV file may take an id or a class such as "
            f"{shown(at_risk[0])} for a number or a date, and change it. Ask for "
            f"{batch.with_suffix('.xlsx')} instead, whose cells are text."
        )
    return 0


def add(given: Namespace) -> int:
    """Take all the files' labels, or none."""
    if any(file.suffix.lower() == ".json" for file in given.batches):
        return _add_copy(given)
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

    _print_lines(batch.table.skipped)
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


def _add_copy(given: Namespace) -> int:
    """Take the labels of another copy of the audit. That copy is left as it is."""
    if len(given.batches) > 1:
        raise ValueError("a .json file is read as a copy of the audit: add it on its own")
    ledger = Ledger.open(given.state, AUDIT_FORMAT)
    audit = audit_of(ledger)
    labels_before = audit.labels
    corrections_before = len(ledger.corrections)
    join(ledger, Ledger.open(given.batches[0], AUDIT_FORMAT), given.correct)
    labels = counted(max(0, audit.labels - labels_before), "new label")
    corrections = counted(len(ledger.corrections) - corrections_before, "correction")
    print(f"Read the copy {given.batches[0]}: {labels}, and {corrections}.")
    print(audit)
    return 0


def print_status(given: Namespace) -> int:
    """Print the bounds. This step and the next also open an audit that has no predictions."""
    audit = audit_of(Ledger.open(given.state, AUDIT_FORMAT))
    unseen = audit.holdout_bound(independent_sample=True) if given.independent_sample else None
    if given.json:
        facts = status.summary(findings_of(audit))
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
    report.write_page(findings_of(audit), given.page, given.name)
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
