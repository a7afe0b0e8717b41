"""The method of a study whose loop is in a notebook, which passes it to `study` as `measure`."""

import json
from operator import methodcaller
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from hcnb.experiments.readers import Parameters
from hcnb.experiments.studies.rows import Found, Row
from hcnb.plumbing.files import Arrays

if TYPE_CHECKING:
    from hcnb.experiments.studies.workspace import Workspace


def measure(work: "Workspace") -> dict[str, Any]:
    from hcnb.models.runtime import isolated  # torch, which `rows` does not need

    call = work.study.call
    assert call is not None
    (function,) = call.functions

    def compute() -> Arrays:
        work.has_computed = True
        with isolated():
            return {"json": np.array(_as_json(function(work.settings)))}

    saved = call.stage("study", work.settings, work.device.type).load_or(compute)
    return {"rows": json.loads(saved["json"].item())}


def _as_json(returned: Any) -> str:
    """One dict or several, with arrays and tensors as lists, and missing values as None."""
    table = pd.DataFrame([returned] if isinstance(returned, dict) else returned)
    table = table.astype(object).where(table.notna(), None)
    return json.dumps(table.to_dict("records"), allow_nan=False, default=methodcaller("tolist"))


def rows(found: list[Found], _params: Parameters) -> list[Row]:
    table = []
    for record, source in found:
        run = {"labels": record.settings.labels, "seed": record.settings.seed}
        for row in record.values["rows"]:
            table.append({**run, **row, "source": source})
    return table
