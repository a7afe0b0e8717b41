"""An audit's findings as JSON, for another program. docs/formats.md lists the keys."""

import math
from collections.abc import Mapping
from typing import Any

from hcnb.labels import sentences
from hcnb.labels.findings import Findings
from hcnb.labels.requirements import SIGNS


def summary(findings: Findings) -> dict[str, Any]:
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
        "assumptions": sentences.ASSUMPTIONS,
        "corrections": [
            {"id": change["id"], "before": change["before"], "after": change["after"]}
            for change in ledger.corrections
        ],
        "model": setup.model_name,
        "file": setup.source.get("file"),
        "score": setup.source.get("score"),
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
