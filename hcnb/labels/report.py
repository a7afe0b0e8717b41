"""An audit for someone who runs no Python: as one HTML page, or as JSON for another program."""

import base64
import html
import io
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from string import Template
from typing import Any

import numpy as np

from hcnb import __version__
from hcnb.labels import sentences
from hcnb.labels.findings import Findings
from hcnb.labels.ledger import CANNOT_LABEL
from hcnb.labels.requirements import SIGNS, Row
from hcnb.plumbing.files import check_replaceable, write_text

_MAX_PLOTS = 12
_PLOT_POINTS = 25
_AXIS_OVERHANG = 0.002  # beyond 0 and 1, so that a curve along either stays in view
_BOUND_COLOUR = "#0072B2"
_TARGET_COLOUR = "#D55E00"
_HEAD_BYTES = 300  # of a page, which hold its title
_VERDICTS = {
    "certified": "The model meets every requirement below.",
    "refuted": "The model misses at least one requirement below.",
    "open": "The labels so far neither certify the model nor refute it.",
}
_METRICS = {
    "error": "The error is the share of the items whose predicted class is wrong.",
    "precision": "The precision is the share of the flagged items that are truly positive.",
    "recall": "The recall is the share of the truly positive items that are flagged.",
    "f1": "F1 is the harmonic mean of the precision and the recall.",
    "fpr": "The false-positive rate (fpr) is the share of truly negative items that are flagged.",
}
_ASSUMPTIONS = [
    "The labels are true. The bounds do not allow for the labellers' mistakes.",
    "The model, the requirements and the groups were fixed before any fresh label was seen.",
    "This audit was not picked from several because of its result.",
    "Labels were not rechecked only where they disagreed with the model, which would favour it.",
    "The bounds are about these items alone, and say nothing about future data.",
]


def summary(findings: Findings) -> dict[str, Any]:
    """Everything that the page says, as JSON can hold it."""
    setup = findings.setup
    ledger = setup.ledger
    overall = findings.overall
    numbers = {"upper": overall.upper, "lower": overall.lower, "estimate": overall.estimate}
    return {
        **_without_nan(numbers),
        "labels": findings.labels,
        "verdict": findings.verdict,
        "labels_needed": findings.labels_needed,
        "table": [_without_nan(row.as_dict()) for row in findings.rows],
        "guarantee": sentences.guarantee(findings),
        "notes": sentences.notes(findings),
        "assumptions": _ASSUMPTIONS,
        "corrections": [
            {"id": change["id"], "before": change["before"], "after": change["after"]}
            for change in ledger.corrections
        ],
        "require": [f"{name}{SIGNS[name]}{target}" for name, target in setup.targets.items()],
        "positive": setup.positive,
        "by": setup.model["groups"]["columns"] if setup.has_groups else [],
        "classes": ledger.classes,
        "delta": setup.delta,
        "seed": setup.seed,
        "items": ledger.items.size,
        "known": len(setup.known),
        "cannot_label": len(overall.losses.skipped),
        "pending": len(ledger.asked.keys() - ledger.answers.keys()),
        "ids_digest": ledger.items.digest,
        "predictions_digest": setup.predictions_digest if setup.model else None,
    }


def _without_nan(values: Mapping[str, Any]) -> dict[str, Any]:
    return {
        name: None if isinstance(value, float) and math.isnan(value) else value
        for name, value in values.items()
    }


def write_page(findings: Findings, page: Path) -> None:
    check_replaceable(page, "report", lambda: _is_report(page))
    facts = summary(findings)
    meaning = _VERDICTS[findings.verdict]
    if not facts["require"]:
        meaning = "No requirement was set."
    elif findings.verdict == "open":
        meaning += f" {sentences.advice(findings)}"
    template = Template(Path(__file__).with_name("report.html").read_text("utf-8"))
    text = template.substitute(
        verdict=findings.verdict,
        meaning=html.escape(meaning),
        table=_table([row.as_texts() for row in findings.rows]),
        definitions=_tagged("p", _definitions(findings)),
        guarantee=_tagged("p", facts["guarantee"], *facts["notes"]),
        plots=_plots(findings),
        assumptions=_tagged("li", *_ASSUMPTIONS),
        corrections=_corrections(facts["corrections"]),
        identity=_identity(facts),
    )
    write_text(page, text)


def _is_report(page: Path) -> bool:
    with page.open("rb") as file:
        start = file.read(_HEAD_BYTES)
    return start.startswith(b"<!DOCTYPE html>") and b"<title>Model audit: " in start


def _tagged(tag: str, *texts: object) -> str:
    """Each text, escaped, in an HTML element of its own."""
    return "".join(f"<{tag}>{html.escape(str(text))}</{tag}>" for text in texts)


def _table(rows: Sequence[Mapping[str, Any]]) -> str:
    """A cell is None only in a correction, where the item cannot be labelled."""
    head = _tagged("th", *map(str.capitalize, rows[0]))
    body = ""
    for row in rows:
        cells = [CANNOT_LABEL if value is None else value for value in row.values()]
        body += f'<tr class="{row.get("verdict", "")}">{_tagged("td", *cells)}</tr>\n'
    return f"<table><thead><tr>{head}</tr></thead><tbody>\n{body}</tbody></table>"


def _definitions(findings: Findings) -> str:
    metrics = dict.fromkeys(row.metric for row in findings.rows)
    texts = [_METRICS[metric] for metric in metrics]
    if not findings.setup.is_only_about_error:
        texts.insert(0, f"An item is flagged if it is predicted as {findings.setup.positive!r}.")
    return " ".join([*texts, "An estimate is a best guess, and carries no guarantee."])


def _corrections(changes: Sequence[Mapping[str, Any]]) -> str:
    return _table(changes) if changes else _tagged("p", "No label was corrected or withdrawn.")


def _identity(facts: Mapping[str, Any]) -> str:
    values = {
        "Items in the pool": f"{facts['items']:,}",
        "Fresh labels": f"{facts['labels']:,}",
        "Labels known beforehand": f"{facts['known']:,}",
        "Items that cannot be labelled": f"{facts['cannot_label']:,}",
        "Labels still awaited": f"{facts['pending']:,}",
        "Classes": ", ".join(map(str, facts["classes"])) or None,
        "Positive class": facts["positive"],
        "Grouped by": ", ".join(facts["by"]) or None,
        "Probability of a wrong verdict (delta)": facts["delta"],
        "Seed of the random order": facts["seed"],
        "The pool: SHA-256 of its ids": facts["ids_digest"],
        "The model: SHA-256 of its predictions": facts["predictions_digest"],
        "Version of hcnb": __version__,
    }
    return "".join(
        f"<dt>{name}</dt>{_tagged('dd', value)}\n"
        for name, value in values.items()
        if value is not None
    )


def _plots(findings: Findings) -> str:
    """A plot for each row, of its bounds against the number of labels."""
    rows = findings.rows
    defined = [place for place, row in enumerate(rows) if not row.is_undefined]
    if not findings.labels or not defined:
        return _tagged("p", "There is nothing to plot yet.")
    certified_last = sorted(defined, key=lambda place: rows[place].verdict == "certified")
    shown = sorted(certified_last[:_MAX_PLOTS])
    labels, bounds = _replay(findings, shown)

    figures = ""
    for place in shown:
        row = rows[place]
        # Users' names go into the caption, where they are plain text, and never into the picture.
        caption = row.metric
        if rows[0].group is not rows[-1].group:
            caption += html.escape(f", in the group {row.group.name}")
        image = base64.b64encode(_svg(labels, np.transpose(bounds[place]), row)).decode()
        figures += (
            f'<figure><figcaption>{caption}</figcaption><img alt="The bounds on {caption}" '
            f'src="data:image/svg+xml;base64,{image}"></figure>\n'
        )
    text = f'<div class="plots">{figures}</div>'
    if len(shown) < len(defined):
        note = f"These are {len(shown)} of the rows, with any that are not certified first."
        text += _tagged("p", note)
    return text


def _replay(findings: Findings, places: list[int]) -> tuple[list[int], dict[int, list[Any]]]:
    """Take the answers again in the audit's order, and stop at intervals.

    Return the number of labels at each stop, and the bounds there of the rows at these `places`.
    """
    setup = findings.setup
    positions = setup.order.positions
    answered = positions[np.isin(positions, list(findings.answers))].tolist()
    labels = []
    bounds: dict[int, list[Any]] = {place: [] for place in places}
    passed: dict[int, set[tuple[str, float]]] = {place: set() for place in places}
    for count in np.unique(np.linspace(0, len(answered), _PLOT_POINTS).astype(int)):
        early = {at: findings.answers[at] for at in setup.known + answered[:count]}
        earlier = Findings(setup, early)
        labels.append(earlier.labels)
        for place in places:
            row = earlier.rows[place]
            row.passed = passed[place]
            bounds[place].append((row.lower, row.upper))
    return labels, bounds


def _svg(labels: Sequence[int], curves: np.ndarray, row: Row) -> bytes:
    import matplotlib  # it takes a while to load, and only the page needs it
    from matplotlib.figure import Figure

    lower, upper = curves
    figure = Figure(figsize=(4.2, 2.7), layout="constrained")
    axes = figure.subplots()
    axes.fill_between(labels, lower, upper, color=_BOUND_COLOUR, alpha=0.15, linewidth=0)
    axes.plot(labels, upper, color=_BOUND_COLOUR, label="Bounds")
    axes.plot(labels, lower, color=_BOUND_COLOUR)
    # The first bounds span everything, and would flatten the part that matters.
    later = list(curves[:, len(labels) // 5 :].flat)
    if row.target:
        axes.axhline(row.target, color=_TARGET_COLOUR, linestyle="--", label="Target")
        later.append(row.target)
    bottom = min(later)
    top = max(later)
    margin = 0.1 * (top - bottom) if top > bottom else 0.01
    axes.set(xlabel="Fresh labels", ylabel=row.metric, xlim=(0, labels[-1]))
    axes.set_ylim(max(-_AXIS_OVERHANG, bottom - margin), min(1 + _AXIS_OVERHANG, top + margin))
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper right", ncols=2, frameon=False)
    picture = io.BytesIO()
    with matplotlib.rc_context({"svg.hashsalt": "hcnb"}):  # the same audit gives the same page
        figure.savefig(picture, format="svg", metadata={"Date": None})
    return picture.getvalue()
