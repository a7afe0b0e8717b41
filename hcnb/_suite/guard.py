"""The cell after a notebook's parameters. Left alone, papermill only warns of a misspelt name."""

import ast
from collections.abc import Mapping
from dataclasses import fields
from typing import Any

from hcnb._suite import index
from hcnb._suite.parameters import OF_NOTEBOOK, Parameters
from hcnb._suite.spelling import check_names

_HEADING = "# Parameters"  # starts both the notebook's own cell and the one papermill injects


def assignments(source: str) -> dict[str, ast.expr]:
    """The names that a cell assigns, each with its expression."""
    found = {}
    for statement in ast.parse(source).body:
        if isinstance(statement, ast.Assign | ast.AnnAssign) and statement.value:
            target = statement.targets[0] if isinstance(statement, ast.Assign) else statement.target
            found[ast.unparse(target)] = statement.value
    return found


def checked_parameters(notebook: str, namespace: Mapping[str, Any]) -> Parameters:
    """Read a running notebook's `globals()`.

    Names come from the latest parameters cell in IPython's history, not from the globals, so
    that the reader's own variables and a corrected typo do no harm.
    """
    schema = OF_NOTEBOOK[notebook]
    cells = [cell for cell in namespace.get("In", ()) if cell.startswith(_HEADING)]
    if cells:
        check_names("parameter", assignments(cells[-1]), [field.name for field in fields(schema)])
    params = schema.read(namespace)
    index.credit(notebook, params)
    return params
