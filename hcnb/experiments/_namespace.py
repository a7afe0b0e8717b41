"""Read the parameters of a notebook that is running, from its globals and its history of cells."""

import ast
import json
import os
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

from hcnb import _files
from hcnb._progress import IN_JOB
from hcnb.experiments._parameters import Parameters, is_own, read, readers, required_names
from hcnb.experiments._spelling import check_names
from hcnb.experiments._studies.table import RECORDED_NOTEBOOKS

_HEADING = "# Parameters\n"  # starts both the notebook's own cell and the one papermill injects
# By notebook. They are kept apart from its parameters, which are part of a user's fingerprint.
_own_values: dict[str, dict[str, Any]] = {}


def parameters(notebook: str, namespace: Mapping[str, Any]) -> Parameters:
    """A running notebook's parameters, converted and checked.

    papermill passes `1e-4` and `false` as text, which this converts. It only warns of a misspelt
    name, which this refuses.

    Parameters
    ----------
    notebook : str
        "theory", "mnist", "cifar100", "ablations", or the name of an experiment of your own.
        Yours may declare any of the MNIST notebook's parameters, apart from `dataset`, `epochs`
        and `sweep_only`.
    namespace : mapping
        The notebook's `globals()`. Any global with a parameter's name is that parameter.

    Returns
    -------
    A frozen dataclass with a field for each parameter.

    Examples
    --------
    >>> parameters("theory", {"delta": "1e-2", "trials": 9, "seed": 0, "output_dir": ""}).delta
    0.01
    """
    # Names come from the history, so that a reader's own variables and a corrected typo do no harm.
    cells = {
        place: list(assignments(source))
        for place, source in enumerate(namespace.get("In", ()))
        if source.startswith(_HEADING)
    }
    # papermill puts its cell right after the notebook's, which may lack the heading.
    newest = max(cells, default=0)
    last = cells.get(newest, [])
    previous = cells.get(newest - 1, [])

    known = list(readers(notebook))
    if not is_own(notebook):
        # An edited copy may add names, in the cell that declares all of ours.
        required = set(required_names(notebook))
        added = [name for cell in cells.values() if required <= set(cell) for name in cell]
        check_names("parameter", last, dict.fromkeys(known + added))
    elif not set(previous) <= set(last):  # otherwise the user has only run their cell again
        check_names("parameter", last, dict.fromkeys(previous + known))
    params = read(notebook, namespace)

    declared = os.environ.get(_files.OWN_PARAMETERS, "").split() + previous + last
    own_names = [name for name in declared if name not in known]
    _own_values[notebook] = _plain_values(namespace, own_names)

    if not namespace.get("output_dir") and _would_overwrite_ours(params):
        return replace(params, output_dir=params.output_dir / "own" / notebook)
    return params


def _would_overwrite_ours(params: Parameters) -> bool:
    """In a clone, the default folder holds the project's figures, under names like "figure1"."""
    if IN_JOB in os.environ:  # `hcnb run` has given it a folder already
        return False
    is_users = is_own(params.NOTEBOOK) and params.NOTEBOOK not in RECORDED_NOTEBOOKS
    return is_users and params.output_dir == _files.RECORDS.parent


def assignments(source: str) -> dict[str, ast.expr]:
    """The names that a cell assigns, each with its expression."""
    found = {}
    for statement in ast.parse(source).body:
        if isinstance(statement, ast.Assign):
            found[ast.unparse(statement.targets[0])] = statement.value
        elif isinstance(statement, ast.AnnAssign) and statement.value:
            found[ast.unparse(statement.target)] = statement.value
    return found


def _plain_values(namespace: Mapping[str, Any], names: list[str]) -> dict[str, Any]:
    """Those of the named values that JSON can hold."""
    values = {}
    for name in names:
        with suppress(KeyError, TypeError, ValueError):
            values[name] = json.loads(json.dumps(namespace[name], allow_nan=False))
    return values


def own_values(params: Parameters) -> dict[str, Any]:
    """The parameters that the running notebook declares beyond hcnb's."""
    return _own_values.get(params.NOTEBOOK, {})
