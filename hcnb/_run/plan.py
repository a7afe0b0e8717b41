"""From a parameter file to the checked parameters of each notebook that it runs."""

import os
import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from hcnb import _files
from hcnb._checks import one_of
from hcnb._run.grids import Combination, combinations
from hcnb._run.notebooks import FOLDERS, NotebookFacts, UserNotebook, check_user_notebook, defaults
from hcnb._run.yaml_file import as_mapping, read_yaml
from hcnb.experiments._parameters import OWN_DEFAULTS, SHIPPED, Parameters, read
from hcnb.experiments._spelling import check_names, expand_variables, items

Plan = dict[str | UserNotebook | Combination, Parameters]
# A list is one value of these parameters, and no axis. Other notebooks take checkpoints and seeds.
_TAKE_SEVERAL = {"theory": (), "ablations": ("checkpoints", "seed", "study")}


def read_plan(params: str, overrides: Mapping[str, Any]) -> Plan:
    """`params` is a file or a shipped name. `overrides` take precedence over all that it says."""
    file = Path(params)
    if file.suffix == ".ipynb":
        raise ValueError(f"{params} is a notebook: name it under `notebooks:` in a parameter file")
    if not file.is_file():
        if params not in _files.shipped_names():
            known = ", ".join(_files.shipped_names())
            raise ValueError(f"{params} is neither a parameter file nor a shipped name ({known})")
        file = _files.PARAMS / f"{params}.yaml"
    try:
        return _resolve(read_yaml(file), overrides, file.parent)
    except ValueError as error:
        raise ValueError(f"{params}: {error}") from None


def _resolve(content: dict[str, Any], overrides: Mapping[str, Any], folder: Path) -> Plan:
    listed = _listed_notebooks(content)
    sources = {notebook: _locate(notebook, folder) for notebook in listed}
    if len(set(sources.values())) < len(sources):
        raise ValueError("`notebooks` names one file twice")
    declared = {notebook: defaults(source) for notebook, source in sources.items()}
    sections = {name: as_mapping(f"`{name}`", section or {}) for name, section in listed.items()}
    has_users_notebook = any(isinstance(source, Path) for source in sources.values())
    _check_declared(content, sections, declared, has_users_notebook)

    plan: Plan = {}
    for notebook, section in sections.items():
        takes = {*declared[notebook], *FOLDERS}
        given = {name: value for name, value in (content | section).items() if name in takes}
        try:
            for name in FOLDERS:
                if name not in overrides and isinstance(given.get(name), str):
                    given[name] = expand_variables(name, given[name])
            plan |= _grid_of(sources[notebook], declared[notebook], given | dict(overrides))
        except ValueError as error:
            raise ValueError(f"for the {notebook} notebook, {error}") from None
    return plan


def _listed_notebooks(content: dict[str, Any]) -> dict[str, Any]:
    """Each notebook that the file runs, with its own section of values, which may be None."""
    if "notebooks" not in content:
        if "study" in content:
            return {"ablations": None}
        return {"cifar100" if content.get("dataset") == "cifar100" else "mnist": None}
    listed = content["notebooks"]
    if isinstance(listed, str) and ".ipynb" in listed:  # a path may hold spaces
        listed = re.split(r"\s*,\s*", listed)
    if not isinstance(listed, dict):  # just their names
        listed = dict.fromkeys(map(str, items(listed)))
    if not listed:
        raise ValueError(f"`notebooks` is empty: name at least one of {', '.join(SHIPPED)}")
    return listed


def _check_declared(
    content: dict[str, Any],
    sections: dict[str, dict[str, Any]],
    declared: dict[str, dict[str, Any]],
    has_users_notebook: bool,
) -> None:
    """A name in a notebook's section must be its own, and one at the top must be any notebook's."""
    always_known = dict.fromkeys((*FOLDERS, "notebooks"))
    for notebook, section in sections.items():
        meant_for_it = content | section if len(sections) == 1 else section
        if meant_for_it.keys() - always_known and not declared[notebook]:
            raise ValueError(
                f"{notebook} takes no values, because none of its cells is tagged `parameters`"
            )
    known = dict.fromkeys(name for names in declared.values() for name in names) | always_known
    if has_users_notebook:  # it may have left out one of hcnb's parameters
        given = set(content).union(*sections.values())
        for name in OWN_DEFAULTS:
            if name in given and name not in known:
                raise ValueError(
                    f"unknown parameter {name!r}: declare it in the cell tagged `parameters`"
                )
    check_names("parameter", content, known)
    for notebook, section in sections.items():
        check_names("parameter", section, declared[notebook] | {"output_dir": None})


def _grid_of(source: str | Path, default_of: dict[str, Any], given: dict[str, Any]) -> Plan:
    """One notebook's checked parameters, for each combination of the lists that are axes."""
    facts = NotebookFacts.read(source, default_of) if isinstance(source, Path) else None
    called = facts.called if facts else source
    take_several = _TAKE_SEVERAL.get(str(called), ("checkpoints", "seed"))
    plan: Plan = {}
    for label, values in combinations(given, default_of, take_several):
        notebook: str | UserNotebook
        if facts:
            notebook, params = check_user_notebook(facts, values)
        else:
            notebook = str(source)
            params = read(notebook, default_of | values)
        if label:
            home = params.output_dir
            plan[Combination(notebook, label, home)] = replace(params, output_dir=home / label)
        else:
            plan[notebook] = params
    return plan


def _locate(notebook: object, folder: Path) -> str | Path:
    """A shipped name as it is, or a file beside the parameter file or in the working folder."""
    if not str(notebook).endswith(".ipynb"):
        check_names("notebook", [notebook], [*SHIPPED, "or a path that ends in .ipynb"])
        return one_of("notebook", notebook, SHIPPED)
    file = Path(os.path.expanduser(expand_variables("notebook", str(notebook))))  # noqa: PTH111
    # A shipped parameter file must not pick up a notebook from the working folder.
    bases = [folder] if folder == _files.PARAMS else [folder, Path.cwd()]
    places = dict.fromkeys((base / file).resolve() for base in bases)
    found = [place for place in places if place.is_file()]
    if len(found) != 1:
        problem = "could be either of" if found else "is not at"
        raise ValueError(f"the notebook {notebook!r} {problem} {' or '.join(map(str, places))}")
    return found[0]
