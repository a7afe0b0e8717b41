"""An audit's findings in words: the guarantee, what weakens it, and what to do next."""

from collections import defaultdict
from decimal import ROUND_FLOOR

import numpy as np
import pandas as pd

from hcnb.certificate import percent, rounded
from hcnb.labels.findings import Findings, Setup
from hcnb.labels.ledger import Ledger, shown
from hcnb.labels.requirements import Row
from hcnb.plumbing.checks import brief

_MAX_ROWS_SHOWN = 30
ASSUMPTIONS = [
    "The labels are true. The bounds do not allow for the labellers' mistakes.",
    "The model, the requirements and the groups were fixed before any fresh label was seen.",
    "This audit was not picked from several because of its result.",
    "Labels were not rechecked only where they disagreed with the model, which would favour it.",
    "The bounds are about these items alone, and say nothing about future data.",
]


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}" if count == 1 else f"{count:,} {noun}s"


def what_was_read(labels: str, ledger: Ledger) -> str:
    """The sentence that ends every guarantee. `labels` says how many labels there were."""
    if ledger.corrections:
        labels += f", after {counted(len(ledger.corrections), 'correction')}"
    return f"This reads {labels}, and says nothing about unseen data."


def describe(findings: Findings) -> str:
    """All that printing an audit shows."""
    setup = findings.setup
    lines = [guarantee(findings), *notes(findings)]
    if not setup.is_about_overall_error:
        table = pd.DataFrame([row.as_texts() for row in findings.rows])
        lines.insert(0, table.to_string(index=False, max_rows=_MAX_ROWS_SHOWN))
    if setup.targets:
        subject = "The audit as a whole"
        if setup.is_about_overall_error:
            subject = f"The target {setup.targets['error']:g}"
        lines.append(f"{subject} is {findings.verdict}. {advice(findings)}")
    return "\n".join(lines)


def guarantee(findings: Findings) -> str:
    setup = findings.setup
    chance = f"probability at least {percent(setup.delta)}% over the audit's random order"
    items = f"these {len(setup.order):,} items"
    labels = f"{findings.labels:,} fresh labels"
    if setup.known:
        labels += f" and {len(setup.known):,} known beforehand"
    ending = what_was_read(labels, setup.ledger)

    if setup.is_about_overall_error:
        overall = findings.overall
        losses = overall.losses.values[list(findings.answers)]
        is_fractional = (losses > 0) & (losses < 1)
        quantity = "mean loss" if is_fractional.any() else "error"
        if is_fractional.any():
            ending += " It assumes that every item's loss is from 0 to 1, even where none was read."
        return (
            f"With {chance}, the {quantity} on {items} is at most {rounded(overall.upper)}, "
            f"whenever the audit stops. {ending}\n"
            f"With the same probability, it is at least {rounded(overall.lower, ROUND_FLOOR)}."
        )
    text = f"Each bound holds on {items} with {chance}, whenever the audit stops."
    if len(findings.rows) > 1:
        text += (
            f" The verdict on the {len(findings.rows):,} rows together, certified or refuted, "
            "holds with the same probability. The bounds themselves hold one at a time, not all "
            "at once."
        )
    return f"{text} {ending}"


def notes(findings: Findings) -> list[str]:
    """The cautions and the caveats, for the person who runs the audit."""
    found = cautions(findings) + caveats(findings.setup)
    if findings.setup.targets.keys() == {"error"} and caveats(findings.setup):
        found[-1] += (
            " Name that class with --positive (positive= in Python), and require a precision "
            "and a recall."
        )
    return found


def cautions(findings: Findings) -> list[str]:
    """What makes the bounds looser than a reader may expect."""
    return _notes_on_missing_labels(findings) + _notes_on_hopeless_rows(findings)


def _notes_on_missing_labels(findings: Findings) -> list[str]:
    ledger = findings.setup.ledger
    skipped = findings.overall.losses.skipped
    sample = findings.overall.sample
    found = []
    if skipped:
        found.append(
            "Items that cannot be labelled count against the model in a bound that can "
            f"certify it: {len(skipped):,}."
        )
    gaps = findings.setup.unanswered(steps=len(sample.losses))
    late = [position for position in gaps if position in ledger.asked]
    if late:
        found.append(
            "Items that were handed out and passed over count against the model until they "
            f"are labelled, starting with id {ledger.name(late[0])}: {len(late):,}."
        )
    in_sequence = np.count_nonzero(~np.isnan(sample.without_stragglers().losses))
    if in_sequence < findings.labels / 2:
        found.append(
            "Most labels are for items far ahead in the audit's random order, and tighten its "
            "bounds only a little. Labels for the items that `next` gives do far more."
        )
    return found


def caveats(setup: Setup) -> list[str]:
    """A model that seldom or always predicts a class can meet some targets and be useless."""
    if not setup.model:
        return []
    targets = setup.targets
    counts = np.bincount(setup.predictions, minlength=len(setup.ledger.classes))
    shares = counts / counts.sum()
    positive = setup.model["positive"]
    if "fpr" in targets and not counts[positive]:
        return [
            f"The model never predicts {shown(setup.positive)}, so its false-positive rate "
            "proves nothing."
        ]
    if targets.keys() == {"recall"} and shares[positive] >= targets["recall"]:
        return [
            f"A high recall proves little here. The model predicts {shown(setup.positive)} for "
            f"{shares[positive]:.2%} of the items, and guessing that often would do as well."
        ]
    if targets.keys() == {"error"} and 1 - shares.max() < targets["error"]:
        commonest = shown(setup.ledger.classes[counts.argmax()])
        return [
            f"A low error proves little here. The model predicts {commonest} for "
            f"{shares.max():.2%} of the items, so it could meet the target and still miss every "
            "item of a rare class."
        ]
    return []


def _notes_on_hopeless_rows(findings: Findings) -> list[str]:
    """Say why some rows can never be certified, whatever is labelled next."""
    positive = shown(findings.setup.positive)
    rows_by_reason: dict[str, list[Row]] = defaultdict(list)
    for row in findings.rows:
        if row.metric in ("precision", "recall", "f1") and not len(row.group.halves[1]):
            reason = f"Nothing is flagged, since no item is predicted as {positive}"
        elif not row.is_undefined:
            continue
        elif row.metric == "fpr":
            reason = f"Every item is of the class {positive}"
        else:
            reason = f"No item is of the class {positive}"
        rows_by_reason[reason].append(row)
    found = []
    for reason, rows in rows_by_reason.items():
        if findings.setup.has_groups:
            names = dict.fromkeys(shown(row.group.name) for row in rows)
            reason += f", in these groups: {brief(', '.join(names))}"
        metrics = " or ".join(dict.fromkeys(row.metric for row in rows))
        found.append(f"{reason}. So no target for {metrics} can be certified there.")
    return found


def advice(findings: Findings) -> str:
    """Say how many more labels the targets need."""
    if findings.verdict != "open":
        return "No more labels are needed."
    needed = findings.labels_needed
    if needed is None:
        return f"Certifying it looks out of reach: {_why_out_of_reach(findings)}."
    if not findings.labels:
        return f"Even with no errors, certifying it takes about {needed:,} labels."
    to_two_digits = float(f"{needed:.2g}")
    text = f"Certifying it should take roughly {to_two_digits:,.0f} more labels"
    unanswered = len(findings.setup.order) - len(findings.answers)
    if needed > unanswered / 2:
        text += ", which is most of the pool"
    return f"{text}."


def _why_out_of_reach(findings: Findings) -> str:
    for row in findings.rows:
        if row.verdict == "open" and row.misses(row.estimate):
            reason = f"the labels so far point to about {row.estimate:.2g}"
            if not findings.setup.is_about_overall_error:
                reason += f" for {row.metric}"
            if findings.setup.has_groups:
                reason += f" in the group {shown(row.group.name)}"
            return reason
    if findings.overall.losses.skipped:
        return "too many items cannot be labelled"
    return "the labels so far point to about the target itself"
