"""An audit as one HTML page, for the person who signs it off. Users' texts are always escaped."""

import base64
import html
from collections.abc import Mapping, Sequence
from datetime import date
from itertools import groupby
from pathlib import Path
from string import Template
from typing import Any

from hcnb import __version__
from hcnb.certificate import percent
from hcnb.labels import plots, sentences, status
from hcnb.labels.findings import Findings
from hcnb.labels.ledger import CANNOT_LABEL
from hcnb.labels.requirements import Group, Row
from hcnb.labels.sentences import counted
from hcnb.plumbing.files import check_replaceable, write_text

_MAX_PLOTS = 12
_HEAD_BYTES = 300  # of a page, which hold its title
_METRICS = {
    "error": "The error is the share of the items whose predicted class is wrong.",
    "precision": "The precision is the share of the flagged items that are truly positive.",
    "recall": "The recall is the share of the truly positive items that are flagged.",
    "f1": "F1 is the harmonic mean of the precision and the recall.",
    "fpr": "The false-positive rate (fpr) is the share of truly negative items that are flagged.",
}


def write_page(findings: Findings, page: Path, name: str | None) -> None:
    """`name` replaces the model's stored name."""
    if page.suffix.lower() not in (".html", ".htm", ""):
        raise ValueError(
            f"the report is a web page, so name it {page.with_suffix('.html')}. For a PDF, open "
            "that page in a browser, and print it"
        )
    check_replaceable(page, "report", lambda: _is_report(page))
    facts = status.summary(findings)
    caveats = sentences.caveats(findings.setup)
    has_caveat = findings.verdict == "certified" and bool(caveats)
    template = Template(Path(__file__).with_name("report.html").read_text("utf-8"))
    text = template.substitute(
        verdict="certified, with a caveat" if has_caveat else findings.verdict,
        style="caveat" if has_caveat else findings.verdict,
        model=html.escape(name or facts["model"] or "not named"),
        date=date.today().isoformat(),
        meaning=_tagged("p", *_meaning(findings, caveats)),
        table=_table_of_bounds(findings),
        definitions=_tagged("p", _definitions(findings)),
        guarantee=_tagged("li", *_what_holds(findings), *sentences.cautions(findings)),
        plots=_plots(findings),
        assumptions=_tagged("li", *sentences.ASSUMPTIONS),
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


def _meaning(findings: Findings, caveats: list[str]) -> list[str]:
    """What stands beside the verdict."""
    where = ", in every group" if findings.setup.has_groups else ""
    meaning = {
        "certified": f"The model meets every requirement below{where}.",
        "refuted": "The model misses at least one requirement below.",
        "open": "The labels so far neither certify the model nor refute it.",
    }[findings.verdict]
    if not findings.setup.targets:
        meaning = "No requirement was set."
    elif findings.verdict == "open":
        meaning += f" {sentences.advice(findings)}"
    labels = counted(findings.labels + len(findings.setup.known), "label")
    measured = (
        f"The verdict is measured against the {labels} that this audit was given, and takes them "
        "as true. Even a few wrong labels can change it, above all where a class is rare."
    )
    return [meaning, *caveats, measured]


def _table_of_bounds(findings: Findings) -> str:
    """A group's name has a row to itself, so that a long one leaves room for the numbers."""
    head = _tagged("th", "Requirement", "Estimate", "Lower bound", "Upper bound", "Verdict")
    if findings.setup.has_groups:
        body = ""
        for group, rows in groupby(findings.rows, lambda row: row.group):
            body += _section(findings, _name_of(group), list(rows))
        body += _section(findings, "The whole pool, for information", findings.whole_pool)
    else:
        body = _section(findings, "The whole pool", findings.rows)
    return f'<table class="bounds"><thead><tr>{head}</tr></thead>\n{body}</table>'


def _name_of(group: Group) -> str:
    parts = group.name if isinstance(group.name, tuple) else [group.name]
    return ", ".join(map(str, parts))


def _section(findings: Findings, title: str, rows: Sequence[Row]) -> str:
    group = rows[0].group
    items = counted(len(group.order), "item")
    labels = counted(findings.labels_in(group), "label")
    heading = _tagged("bdi", title) + _tagged("small", f"{items}, {labels}")
    text = f'<tbody><tr><th colspan="5" scope="rowgroup">{heading}</th></tr>\n'
    for row in rows:
        texts = row.as_texts()
        requirement = row.metric
        verdict = ""
        if row.target:
            target = texts["target"].replace("<= ", "≤\N{NBSP}").replace(">= ", "≥\N{NBSP}")
            requirement += f" {target}"
            verdict = row.verdict
        numbers = texts["estimate"], texts["lower"], texts["upper"]
        text += f'<tr class="{verdict}">{_tagged("td", requirement, *numbers, verdict)}</tr>\n'
    return f"{text}</tbody>\n"


def _what_holds(findings: Findings) -> list[str]:
    """Which of the page's statements hold together, and which only one at a time."""
    setup = findings.setup
    sure = f"with probability at least {percent(setup.delta)}%"
    statements = []
    if setup.targets:
        rows = "every requirement in every group" if setup.has_groups else "every requirement"
        statements.append(
            f"The verdict covers {rows} together. A model that misses any of them is certified "
            f"in at most {100 * setup.delta:g}% of audits. A model that meets them all is "
            "refuted just as rarely."
        )
    if setup.targets and setup.has_groups:
        statements.append(
            "A requirement that is met in every group is met on the whole pool too. The whole "
            "pool's own bounds play no part in the verdict."
        )
    statements.append(
        f"Each single bound in the table holds {sure}. The bounds hold one at a time, and not all "
        "at once: the more of them you quote, the likelier it is that one is wrong."
    )
    statements.append(
        "These probabilities come from the random choice of the items to label. They hold "
        "whenever the labelling stops."
    )
    if not setup.model:
        statements.append(
            "The error is a mean loss, and every item's loss is assumed to be from 0 to 1."
        )
    return statements


def _definitions(findings: Findings) -> str:
    texts = [_METRICS[metric] for metric in findings.setup.metrics]
    if not findings.setup.is_only_about_error:
        texts.insert(0, f"An item is flagged if it is predicted as {findings.setup.positive!r}.")
    return " ".join([*texts, "An estimate is a best guess, and carries no guarantee."])


def _corrections(changes: Sequence[Mapping[str, Any]]) -> str:
    if not changes:
        return _tagged("p", "No label was corrected or withdrawn.")
    body = ""
    for change in changes:
        cells = [CANNOT_LABEL if value is None else value for value in change.values()]
        body += f"<tr>{_tagged('td', *cells)}</tr>\n"
    head = _tagged("th", "Id", "Before", "After")
    return f"<table><thead><tr>{head}</tr></thead><tbody>\n{body}</tbody></table>"


def _identity(facts: Mapping[str, Any]) -> str:
    score = facts["score"] or {}
    values = {
        "File of predictions": facts["file"],
        "Column of scores": score.get("column"),
        "Lowest score that is flagged": score.get("threshold"),
        "Items in the pool": f"{facts['items']:,}",
        "Fresh labels, given during the audit": f"{facts['labels']:,}",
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
    rows = findings.rows
    defined = [place for place, row in enumerate(rows) if not row.is_undefined]
    if not findings.labels or not defined:
        return _tagged("p", "There is nothing to plot yet.")
    certified_last = sorted(defined, key=lambda place: rows[place].verdict == "certified")
    shown = sorted(certified_last[:_MAX_PLOTS])

    figures = ""
    for place, picture in zip(shown, plots.draw(findings, shown), strict=True):
        # Users' names go into the caption, where they are plain text, and never into the picture.
        caption = rows[place].metric
        if findings.setup.has_groups:
            caption += html.escape(f", in the group {_name_of(rows[place].group)}")
        image = base64.b64encode(picture).decode()
        figures += (
            f'<figure><figcaption>{caption}</figcaption><img alt="The bounds on {caption}" '
            f'src="data:image/svg+xml;base64,{image}"></figure>\n'
        )
    text = f'<div class="plots">{figures}</div>'
    if len(shown) < len(defined):
        note = f"These are {len(shown)} of the rows, with any that are not certified first."
        text += _tagged("p", note)
    return text
