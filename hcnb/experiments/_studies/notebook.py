"""The method of a study whose loop is in a notebook, which passes it to `study` as `measure`."""

import json
from collections.abc import Callable
from operator import methodcaller
from typing import TYPE_CHECKING, Any

import pandas as pd

from hcnb.experiments._fingerprint import Findings, Named, fingerprint, first_fingerprint
from hcnb.experiments._parameters import Parameters
from hcnb.experiments._records import has_records
from hcnb.experiments._settings import Settings
from hcnb.experiments._studies.rows import Found, Row
from hcnb.experiments._studies.table import NotebookFunction

if TYPE_CHECKING:
    from hcnb.experiments._studies.workspace import Workspace


def with_digest(function: Callable[[Settings], Any], params: Parameters) -> NotebookFunction:
    """A function that has records by the fingerprint's first rules keeps that digest."""
    first = first_fingerprint(function)
    findings = Findings()
    present = fingerprint(Named("measure", function), findings=findings)
    findings.warn()
    if not findings.is_beyond_first_rules and has_records(first, params.output_dir):
        return NotebookFunction(function, first)
    return NotebookFunction(function, present)


def measure(work: "Workspace") -> dict[str, Any]:
    function = work.study.function
    assert function is not None

    def call(work: "Workspace", _digest: str) -> list[Row]:
        from hcnb._posterior._models.runtime import isolated  # torch, which `rows` does not need

        with isolated():
            return _as_plain_rows(function.call(work.settings))

    return {"rows": work.cached(call, function.digest)}


def _as_plain_rows(returned: Any) -> list[Row]:
    """One dict or several, with arrays and tensors as lists, and missing values as None."""
    table = pd.DataFrame([returned] if isinstance(returned, dict) else returned)
    table = table.astype(object).where(table.notna(), None)
    text = json.dumps(table.to_dict("records"), allow_nan=False, default=methodcaller("tolist"))
    return json.loads(text)


def rows(found: list[Found], _params: Parameters) -> list[Row]:
    table = []
    for record, source in found:
        run = {"labels": record.settings.labels, "seed": record.settings.seed}
        for row in record.values["rows"]:
            table.append({**run, **row, "source": source})
    return table
