"""Grids: a list is an axis, and each combination of the axes gets a job and a folder."""

import hashlib
import math
import os
import re
from collections.abc import Iterator, Mapping
from itertools import product
from typing import Any

from hcnb.experiments.namespace import NOT_A_LITERAL
from hcnb.experiments.spelling import check_commas
from hcnb.plumbing import files
from hcnb.plumbing.checks import refuse
from hcnb.run.conversion import like_default
from hcnb.run.jobs import MAX_JOBS, Job, checked
from hcnb.run.notebooks import FOLDERS, SHARED_OUT, Notebook

_LONGEST_LABEL = 80


def grid(notebook: Notebook, given: Mapping[str, Any], remake: bool) -> Iterator[Job]:
    choices = {name: _choices(notebook, name, given[name]) for name in sorted(given)}
    count = math.prod(map(len, choices.values()))
    if count > MAX_JOBS:
        raise ValueError(f"its grid has {count:,} combinations: the limit is {MAX_JOBS:,} jobs")
    axes = [name for name in choices if len(choices[name]) > 1]
    for combination in product(*choices.values()):
        typed = dict(zip(choices, combination, strict=True))
        values = {name: choices[name][typed[name]] for name in choices}
        top = checked(notebook, values).output_dir
        if remake and (top / "records").resolve() == files.RECORDS.resolve():
            raise ValueError(f"{top} holds the committed records: pass another folder as --out")
        name, home = notebook.name, top
        if notebook.file:
            # The path is relative, so that a project which is moved as a whole keeps its outputs.
            place = os.fsencode(os.path.relpath(notebook.file, top.resolve()))
            name += f"-{hashlib.sha256(place).hexdigest()[:6]}"
            home = top / name
        label = _label({axis: typed[axis] for axis in axes})
        yield Job(name, label, notebook, values | {"output_dir": home / label}, top, home, remake)


def _choices(notebook: Notebook, name: str, given: Any) -> dict[str, Any]:
    """The parameter's different values, converted, each under the text that it was typed as."""
    default = notebook.defaults.get(name)
    takes_a_list = isinstance(default, list | tuple | None) or default is NOT_A_LITERAL
    is_shared_out = notebook.has_parts and name in SHARED_OUT and name in notebook.standard
    is_axis = isinstance(given, list) and not (takes_a_list or is_shared_out or name in FOLDERS)
    if is_axis and not given:
        raise refuse(name, given, "one value, or a list of values")
    check_commas(name, getattr(given, "text", ""), default, is_axis)
    different: dict[str, tuple[str, Any]] = {}
    for typed in given if is_axis else [given]:
        if name in notebook.standard:
            value = notebook.standard[name](name, default if typed is None else typed)
        else:
            value = like_default(name, typed, default)
        different.setdefault(repr(value), (typed if isinstance(typed, str) else repr(value), value))
    return dict(different.values())


def _label(typed: Mapping[str, str]) -> str:
    """Safe as a folder's name, and different for different values on any file system.

    >>> _label({"rate": "0.1", "steps": "5"})
    'rate=0.1,steps=5'
    """
    text = ",".join(f"{name}={value}" for name, value in typed.items())
    safe = re.sub(r"[^a-z0-9_=,.+-]", "_", text.lower())[:_LONGEST_LABEL].rstrip(".")
    if safe == text and not any("," in value for value in typed.values()):
        return text
    return f"{safe}-{hashlib.sha256(repr(typed).encode()).hexdigest()[:8]}"
