"""From records to the rows of a table. docs/experiments.md lists the columns."""

import math
from dataclasses import asdict
from functools import cache
from typing import Any, NamedTuple

from hcnb.certificate import rounded
from hcnb.experiments.records import Measurements
from hcnb.labels.strata import Stratum, max_errors

Row = dict[str, Any]
_NO_SELECTION = {"picked": math.nan, "pseudo_risk": math.nan, "disputed": math.nan}
_max_errors = cache(max_errors)  # a notebook reads the same audits several times


class Found(NamedTuple):
    record: Any  # a `Record` of a loss matrix, or `Measurements`
    source: str  # "recorded", "cached" or "computed"


def table_rows(found: list[Found], delta: float) -> list[Row]:
    """A row for each loss matrix, or the rows that a study's function returned.

    The `baselines` study has both for each network, and its measurements join the matrix's row.
    """
    table: list[Row] = []
    has_matrices = not isinstance(found[0].record, Measurements)
    for record, source in found:
        if not isinstance(record, Measurements):
            table.append(_matrix_row(record, source))
        elif has_matrices:
            (measured,) = measured_rows(record)
            table[-1].update(measured, baseline_source=source)
        else:
            run = {"labels": record.settings.labels, "seed": record.settings.seed}
            for row in measured_rows(record):
                if record.study.startswith("active") and "strata" in row:
                    row = _with_audit_bound(row, delta)
                table.append({**run, **row, "source": source})
    return table


def _matrix_row(record: Any, source: str) -> Row:
    settings = asdict(record.settings)
    shape = settings.pop("variant") or {}
    shape.pop("points", None)  # the column of that name counts them
    matrix = record.matrix
    return {
        **settings,
        **shape,
        **({"key": record.key} if record.key else {}),
        "points": matrix.shape[0],
        "varying": len(matrix._varying),
        "misses": int(matrix.misses.sum()),
        **record.network,
        "source": source,
        "matrix": matrix,
    }


def measured_rows(record: Measurements) -> list[Row]:
    """The rows that a study's function returned.

    In version 1 of the format, three studies had layouts of their own. See docs/formats.md.
    """
    values = record.values
    if "rows" in values:
        return values["rows"]
    settings = {name: value for name, value in vars(record.settings).items() if value is not None}
    if "rounds" in values:
        rows = []
        for strategy, rounds in values["rounds"].items():
            for outcome in map(dict, rounds):
                selection = outcome.pop("selection", _NO_SELECTION)
                run = {"points": values["points"], "strategy": strategy}
                rows.append(settings | run | outcome | selection)
        return rows
    if "rules" in values:
        run = {"points": values["points"], "delta": values["delta"]}
        rows = []
        for rule, outcomes in values["rules"].items():
            for outcome in outcomes:
                bound = round_up(outcome["bound"])
                rows.append({**settings, **run, "rule": rule, **outcome, "bound": bound})
        return rows
    return [values]


def _with_audit_bound(row: Row, delta: float) -> Row:
    """A round of the `active` study keeps its audit's counts, so that any delta can bound it."""
    row = dict(row)
    strata = tuple(Stratum(**stratum) for stratum in row.pop("strata"))
    errors = row.pop("known_errors") + _max_errors(strata, delta)
    audit_labels = sum(stratum.labels for stratum in strata)
    return row | {"audit_labels": audit_labels, "bound": round_up(errors / row["points"])}


def round_up(bound: float) -> float:
    """So that the bound holds as it is printed."""
    return float(rounded(bound)) if math.isfinite(bound) else bound
