"""`read_runs`: the records of an output folder, as one table."""

import glob
import json
from pathlib import Path
from typing import Any

import pandas as pd

from hcnb.experiments.records import Record, read_record
from hcnb.experiments.results import OWN_COLUMNS, with_own_parameters
from hcnb.experiments.rows import Found, table_rows
from hcnb.experiments.tables import add_bounds
from hcnb.plumbing.checks import probability
from hcnb.plumbing.files import Location

_ORDER = ["folder", "dataset", "data_digest", "sigma", "draws", "seed", "labels"]


def read_runs(folder: Location, delta: float = 0.05) -> pd.DataFrame:
    """The table of `sweep`, for every run in an output folder and in the folders below it.

    Parameters
    ----------
    folder : path
        The `output_dir` of any number of runs, by Jupyter, papermill or `hcnb run`.
    delta : float
        Each bound is computed afresh, and fails with at most this probability.

    Returns
    -------
    DataFrame
        A row for each loss matrix. If any is in a folder below, the column `folder` says which.

    Examples
    --------
    >>> _ = sweep(params)
    >>> read_runs(params.output_dir)[["labels", "draws"]]
       labels  draws
    0      50      5
    """
    delta = probability("delta", delta)
    top = Path(folder).expanduser()
    # A run that is in both places was copied to runs/ once, and has since been made again.
    files = {
        (file.parents[1], file.name): file
        for kind in ("runs", "records")
        for file in top.glob(f"**/{kind}/*_labels*_seed*.npz")
        if not file.name.startswith(".")  # as macOS adds to a copied folder
    }
    if not files:
        raise ValueError(f"{top} holds no run: name the output folder, which holds records/")

    rows = []
    for (output_dir, _), file in sorted(files.items()):
        record = read_record(file)
        row = add_bounds(pd.DataFrame(table_rows([Found(record, "recorded")], delta)), delta)
        row["folder"] = output_dir.relative_to(top).as_posix()
        own = record.parameters or _parameters_in_result(record, output_dir)
        rows.append(with_own_parameters(row, own))
    table = pd.concat(rows).sort_values(_ORDER, ignore_index=True)
    table.attrs[OWN_COLUMNS] = sorted({name for row in rows for name in row.attrs[OWN_COLUMNS]})
    return table.drop(columns="folder") if set(table.folder) == {"."} else table


def _parameters_in_result(record: Record, output_dir: Path) -> dict[str, Any]:
    """Before records had version 5, only a run's result held the user's own parameters."""
    for file in sorted(output_dir.glob(f"results/{glob.escape(record.settings.stem)}_delta*.json")):
        return json.loads(file.read_bytes()).get("parameters", {})
    return {}
