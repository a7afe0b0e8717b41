"""From a parameter file to a checked job for each notebook, and each combination of its grid."""

import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from hcnb.experiments.readers import OWN_DEFAULTS, SHIPPED
from hcnb.experiments.spelling import check_names, expand_variables, flag, items
from hcnb.plumbing import files
from hcnb.run.grids import grid
from hcnb.run.jobs import Job
from hcnb.run.notebooks import FOLDERS, Notebook
from hcnb.run.yaml_file import Template, as_mapping, read_yaml


def read_plan(params: str, overrides: Mapping[str, Any]) -> list[Job]:
    """`params` is a file or a shipped name. `overrides` take precedence over all that it says."""
    file = Path(params)
    if file.suffix == ".ipynb":
        raise ValueError(f"{params} is a notebook: name it under `notebooks:` in a parameter file")
    if not file.is_file():
        if params not in files.shipped_names():
            known = ", ".join(files.shipped_names())
            raise ValueError(f"{params} is neither a parameter file nor a shipped name ({known})")
        file = files.PARAMS / f"{params}.yaml"
    try:
        return list(_jobs_in(read_yaml(file), overrides, file.parent))
    except ValueError as error:
        raise ValueError(f"{params}: {error}") from None


def _jobs_in(content: dict[str, Any], overrides: Mapping[str, Any], folder: Path) -> Iterator[Job]:
    remake = flag("remake", content.pop("remake", None) or False)
    sections = _sections(content)
    sources = {name: _locate(name, folder) for name in sections}
    if len(set(sources.values())) < len(sources):
        raise ValueError("`notebooks` names one file twice")
    notebooks = {name: Notebook(source) for name, source in sources.items()}
    shared = [name for name in content if not isinstance(content[name], Template)]
    _check_declared(shared, list(notebooks.values()))

    for name, notebook in notebooks.items():
        _check_declared(list(sections[name]), [notebook])
        written = content | sections[name]
        takes = (*notebook.defaults, *FOLDERS)
        given = {key: written[key] for key in takes if written.get(key) is not None}
        try:
            for key in FOLDERS:
                if key not in overrides and isinstance(given.get(key), str):
                    given[key] = expand_variables(key, given[key])
            if remake:
                given.setdefault("output_dir", str(files.default_output_dir() / "remake"))
            yield from grid(notebook, given | dict(overrides), remake)
        except ValueError as error:
            raise ValueError(f"for the {name} notebook, {error}") from None


def _sections(content: dict[str, Any]) -> dict[str, dict[str, Any]]:
    """Each notebook that the file runs, with the values that are meant for it alone."""
    if "notebooks" not in content:
        by_dataset = "cifar100" if str(content.get("dataset")).lower() == "cifar100" else "mnist"
        return {"ablations" if "study" in content else by_dataset: {}}
    listed = content.pop("notebooks")
    if isinstance(listed, str) and ".ipynb" in listed:  # a path may hold spaces
        listed = re.split(r"\s*,\s*", listed)
    if not isinstance(listed, dict):  # just their names
        listed = dict.fromkeys(map(str, items(listed)))
    if not listed:
        raise ValueError(f"`notebooks` is empty: name at least one of {', '.join(SHIPPED)}")
    return {str(name): as_mapping(f"`{name}`", section or {}) for name, section in listed.items()}


def _locate(name: str, folder: Path) -> str | Path:
    """A shipped name, or a file beside the parameter file or in the working folder."""
    if not name.endswith(".ipynb"):
        check_names("notebook", [name.lower()], [*SHIPPED, "or a path that ends in .ipynb"])
        return name.lower()
    file = Path(os.path.expanduser(expand_variables("notebook", name)))  # noqa: PTH111
    # A shipped parameter file must not pick up a notebook from the working folder.
    bases = [folder] if folder == files.PARAMS else [folder, Path.cwd()]
    places = dict.fromkeys((base / file).resolve() for base in bases)
    found = [place for place in places if place.is_file()]
    if len(found) != 1:
        problem = "could be either of" if found else "is not at"
        raise ValueError(f"the notebook {name!r} {problem} {' or '.join(map(str, places))}")
    return found[0]


def _check_declared(names: list[str], notebooks: list[Notebook]) -> None:
    known = dict.fromkeys([*(name for each in notebooks for name in each.defaults), *FOLDERS])
    for name in names:
        if name not in known and (name in OWN_DEFAULTS or len(known) == len(FOLDERS)):
            raise ValueError(f"unknown parameter {name!r}: declare it in the `parameters` cell")
    check_names("parameter", names, known)
