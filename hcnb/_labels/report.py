"""An audit for someone who runs no Python: as one HTML page, or as JSON for another program."""

import base64
import html
import io
import json
import math
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from string import Template
from typing import Any

import numpy as np

from hcnb import __version__
from hcnb._files import write_text
from hcnb._labels.audit import Audit
from hcnb._labels.classifier import ClassifierAudit
from hcnb._labels.ledger import CANNOT_LABEL
from hcnb._labels.requirements import SIGNS, Row

_MAX_PLOTS = 12
_PLOT_POINTS = 25
_BOUND_COLOUR = "#0072B2"
_TARGET_COLOUR = "#D55E00"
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


def status(audit: Audit, as_json: bool, independent_sample: bool) -> str:
    unseen = audit.holdout_bound(independent_sample=True) if independent_sample else None
    if not as_json:
        return str(audit) if unseen is None else f"{audit}\nAs a separate claim: {unseen}"
    facts = summary(audit)
    if unseen is not None:
        facts["unseen_upper"] = unseen.upper
    return json.dumps(facts)


def summary(audit: Audit) -> dict[str, Any]:
    """Everything that the page says, as JSON can hold it."""
    ledger = audit._ledger
    findings = audit._now()
    targets = ledger.settings["targets"]
    model = audit if isinstance(audit, ClassifierAudit) else None
    groups = model._model["groups"] if model else None
    numbers = {"upper": audit.upper, "lower": audit.lower, "estimate": audit.estimate}
    return {
        **_without_nan(numbers),
        "labels": audit.labels,
        "verdict": audit.verdict,
        "labels_needed": audit.labels_needed,
        "table": [_without_nan(row.as_dict()) for row in findings.rows],
        "guarantee": audit._guarantee(),
        "notes": audit._notes(),
        "assumptions": _ASSUMPTIONS,
        "corrections": [
            {name: change[name] for name in ("id", "before", "after")}
            for change in ledger.corrections
        ],
        "require": [f"{metric}{SIGNS[metric]}{target}" for metric, target in targets.items()],
        "positive": model._positive if model else None,
        "by": groups["columns"] if groups else [],
        "classes": ledger.classes,
        "delta": ledger.settings["delta"],
        "seed": audit.seed,
        "items": ledger.items.size,
        "known": len(ledger.settings["known"]),
        "cannot_label": len(findings.overall.losses.skipped),
        "pending": len(ledger.asked.keys() - ledger.answers.keys()),
        "ids_digest": ledger.items.digest,
        "predictions_digest": model._predictions_digest if model else None,
    }


def _without_nan(values: Mapping[str, Any]) -> dict[str, Any]:
    return {
        name: None if isinstance(value, float) and math.isnan(value) else value
        for name, value in values.items()
    }


def write_page(audit: Audit, page: Path) -> None:
    is_html = page.suffix.lower() in (".html", ".htm")
    if page.is_file() and (not is_html or page.samefile(audit._ledger.file or page)):
        raise ValueError(f"{page} already holds something else than a report: choose a new name")
    facts = summary(audit)
    rows = audit._now().rows
    template = Template(Path(__file__).with_name("report.html").read_text("utf-8"))
    verdict = _VERDICTS[facts["verdict"]] if facts["require"] else "No requirement was set."
    advice = [audit._advice()] if facts["require"] and facts["verdict"] == "open" else []
    text = template.substitute(
        verdict=facts["verdict"],
        meaning=html.escape(" ".join([verdict, *advice])),
        table=_table([row.as_texts() for row in rows]),
        definitions=_paragraphs([_definitions(rows, facts["positive"])]),
        guarantee=_paragraphs([facts["guarantee"], *facts["notes"]]),
        plots=_plots(audit),
        assumptions="".join(f"<li>{html.escape(text)}</li>" for text in _ASSUMPTIONS),
        corrections=_corrections(facts["corrections"]),
        identity=_identity(facts),
    )
    write_text(page, text)


def _paragraphs(texts: Iterable[str]) -> str:
    return "".join(f"<p>{html.escape(text)}</p>" for text in texts)


def _table(rows: Sequence[Mapping[str, Any]]) -> str:
    head = "".join(f"<th>{html.escape(name.capitalize())}</th>" for name in rows[0])
    body = ""
    for row in rows:
        cells = "".join(f"<td>{html.escape(str(value))}</td>" for value in row.values())
        body += f'<tr class="{row.get("verdict", "")}">{cells}</tr>\n'
    return f"<table><thead><tr>{head}</tr></thead><tbody>\n{body}</tbody></table>"


def _definitions(rows: Sequence[Row], positive: Any) -> str:
    metrics = dict.fromkeys(row.metric for row in rows)
    sentences = [_METRICS[metric] for metric in metrics]
    if metrics.keys() != {"error"}:
        sentences.insert(0, f"An item is flagged if it is predicted as {positive!r}.")
    return " ".join([*sentences, "An estimate is a best guess, and carries no guarantee."])


def _corrections(changes: Sequence[Mapping[str, Any]]) -> str:
    if not changes:
        return _paragraphs(["No label was corrected or withdrawn."])
    return _table(
        [
            {name: CANNOT_LABEL if value is None else value for name, value in change.items()}
            for change in changes
        ]
    )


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
        f"<dt>{name}</dt><dd>{html.escape(str(value))}</dd>\n"
        for name, value in values.items()
        if value is not None
    )


def _plots(audit: Audit) -> str:
    """Each row's bounds, replayed as the labels come in the audit's order."""
    rows = audit._now().rows
    defined = [place for place, row in enumerate(rows) if not row.is_undefined]
    if not (audit.labels and defined):
        return _paragraphs(["There is nothing to plot yet."])
    shown = sorted(sorted(defined, key=lambda at: rows[at].verdict == "certified")[:_MAX_PLOTS])

    answers = audit._ledger.answers
    order = audit._order
    answered = order.positions[np.isin(order.positions, list(answers))].tolist()
    labels = []
    bounds = []
    passed: dict[int, set[tuple[str, float]]] = {place: set() for place in shown}
    for count in np.unique(np.linspace(0, len(answered), _PLOT_POINTS).astype(int)):
        early = {at: answers[at] for at in [*order.known.tolist(), *answered[:count]]}
        then = audit._find(early).rows
        for place in shown:
            then[place].passed = passed[place]
        labels.append(sum(answers[at] is not None for at in answered[:count]))
        bounds.append([(then[place].lower, then[place].upper) for place in shown])

    figures = []
    for place, curves in zip(shown, np.transpose(bounds, (1, 2, 0)), strict=True):
        row = rows[place]
        # Users' names go into the caption, where they are plain text, and never into the picture.
        caption = html.escape(f"{row.metric}, in the group {row.group.name}")
        if len({each.group for each in rows}) == 1:
            caption = row.metric
        image = base64.b64encode(_svg(labels, curves, row)).decode()
        figures.append(
            f'<figure><figcaption>{caption}</figcaption><img alt="The bounds on {caption}" '
            f'src="data:image/svg+xml;base64,{image}"></figure>\n'
        )
    text = f'<div class="plots">{"".join(figures)}</div>'
    if len(shown) < len(defined):
        text += _paragraphs(
            [f"These are {len(shown)} of the rows, with any that are not certified first."]
        )
    return text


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
    margin = 0.1 * (max(later) - min(later)) or 0.01
    axes.set(xlabel="Fresh labels", ylabel=row.metric, xlim=(0, labels[-1]))
    axes.set_ylim(max(-0.002, min(later) - margin), min(1.002, max(later) + margin))
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper right", ncols=2, frameon=False)
    picture = io.BytesIO()
    with matplotlib.rc_context({"svg.hashsalt": "hcnb"}):  # the same audit gives the same page
        figure.savefig(picture, format="svg", metadata={"Date": None})
    return picture.getvalue()
