"""The usual method: each run is a trained network and its loss matrix.

It has no `measure` of its own, because `_pipeline.compute_record` makes every loss matrix.
"""

from dataclasses import asdict

from hcnb.experiments.readers import Parameters
from hcnb.experiments.studies.rows import Found, Row


def rows(found: list[Found], _params: Parameters | None = None) -> list[Row]:
    table = []
    for record, source in found:
        settings = asdict(record.settings)
        shape = settings.pop("variant") or {}
        shape.pop("points", None)  # the column of that name counts them
        matrix = record.matrix
        table.append(
            {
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
        )
    return table
