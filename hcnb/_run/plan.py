"""From a parameter file to the checked parameters of each notebook that it runs."""

import json
import os
import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar

import yaml

from hcnb import _files
from hcnb._checks import brief, one_of
from hcnb._run.grids import Combination, TypedList, combinations
from hcnb._run.notebooks import FOLDERS, NotebookFacts, UserNotebook, check_user_notebook, defaults
from hcnb.experiments._parameters import OWN_DEFAULTS, SHIPPED, Parameters, read
from hcnb.experiments._spelling import check_names, check_thousands, expand_variables, items

Plan = dict[str | UserNotebook | Combination, Parameters]
_NULL_TAG = "tag:yaml.org,2002:null"
_MAX_BYTES, _MAX_DEPTH = 100_000, 10


class _TextLoader(yaml.SafeLoader):
    """Refuses a repeated key, and leaves scalars as text: YAML reads 010 as 8 and `no` as false."""

    yaml_implicit_resolvers: ClassVar = {
        first: [(tag, pattern) for tag, pattern in resolvers if tag == _NULL_TAG]
        for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        names = set()
        for key, value in node.value:
            if (name := brief(repr(key.value))) in names:
                raise _problem(key, f"the key {name} is repeated")
            names.add(name)
            if key.value == "checkpoints" and getattr(value, "flow_style", False):
                check_thousands(key.value, _text_of(value))
        return super().construct_mapping(node, deep)

    def construct_list(self, node: yaml.SequenceNode) -> TypedList:
        values = TypedList(self.construct_sequence(node, deep=True))
        values.text = _text_of(node) if node.flow_style else ""
        return values


def _text_of(node: yaml.Node) -> str:
    """As it was typed, without comments. Parsing forgets the spaces."""
    typed = node.start_mark.buffer[node.start_mark.index : node.end_mark.index]
    return re.sub("#.*", "", typed)


_TextLoader.add_constructor("tag:yaml.org,2002:seq", _TextLoader.construct_list)
_TextLoader.add_implicit_resolver(_NULL_TAG, re.compile("None$"), "N")


def _problem(place: yaml.Node | yaml.Event, text: str) -> yaml.MarkedYAMLError:
    return yaml.MarkedYAMLError(problem=text, problem_mark=place.start_mark)


def _check_limits(text: str) -> None:
    """On the parser's events, before anything is built from them."""
    size, documents = 0, 0
    opened: list[tuple[str | None, int]] = []  # each open collection's anchor, and `size` before it
    anchored: dict[str | None, int] = {}
    for event in yaml.parse(text, _TextLoader):
        if isinstance(event, yaml.DocumentStartEvent) and (documents := documents + 1) > 1:
            raise _problem(event, "a second YAML document starts here: remove this `---`")
        if isinstance(event, yaml.CollectionStartEvent):
            opened.append((event.anchor, size))
            anchored[event.anchor], size = _MAX_BYTES, size + 1  # an alias inside it never ends
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, before = opened.pop()
            anchored[anchor] = size - before
        elif isinstance(event, yaml.ScalarEvent):
            anchored[event.anchor] = max(1, len(event.value))
            size += anchored[event.anchor]
        elif isinstance(event, yaml.AliasEvent):
            size += anchored.get(event.anchor, 0)
        if len(opened) > _MAX_DEPTH:
            raise _problem(event, f"it is nested too deeply: the limit is {_MAX_DEPTH} levels")
        if size > _MAX_BYTES:
            raise _problem(event, f"its aliases expand it past the limit of {_MAX_BYTES:,} bytes")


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
        return _resolve(_read_yaml(file), overrides, file.parent)
    except ValueError as error:
        raise ValueError(f"{params}: {error}") from None


def _read_yaml(file: Path) -> dict[str, Any]:
    if file.stat().st_size > _MAX_BYTES:
        raise ValueError(f"it is too large for a parameter file: the limit is {_MAX_BYTES:,} bytes")
    try:
        saved = file.read_bytes()
        # YAML takes neither tabs nor non-breaking spaces as spaces, and editors insert both.
        text = saved.decode(json.detect_encoding(saved)).expandtabs(4).replace("\xa0", " ")
        _check_limits(text)
        content = yaml.load(text, _TextLoader)
    except yaml.MarkedYAMLError as error:
        line = f"line {error.problem_mark.line + 1}: " if error.problem_mark else ""
        raise ValueError(f"{line}{brief(error.problem)}") from None
    except (yaml.YAMLError, UnicodeError):
        raise ValueError("the file is not UTF-8 text; save it as UTF-8") from None
    if not content:
        raise ValueError("the file is empty: it needs at least one line such as `sigma: 1e-4`")
    return _mapping("the file", content)


def _mapping(what: str, content: object) -> dict[str, Any]:
    if not isinstance(content, dict):
        raise ValueError(f"{what} must hold `name: value` lines, but holds {brief(repr(content))}")
    return content


def _resolve(content: dict[str, Any], overrides: Mapping[str, Any], folder: Path) -> Plan:
    implied = "cifar100" if content.get("dataset") == "cifar100" else "mnist"
    implied = "ablations" if "study" in content else implied
    sections = content.get("notebooks", {implied: None})
    if isinstance(sections, str) and ".ipynb" in sections:  # a path may hold spaces
        sections = re.split(r"\s*,\s*", sections)
    if not isinstance(sections, dict):  # just their names
        sections = dict.fromkeys(map(str, items(sections)))
    if not sections:
        raise ValueError(f"`notebooks` is empty: name at least one of {', '.join(SHIPPED)}")
    sources = {notebook: _locate(notebook, folder) for notebook in sections}
    if len({*sources.values()}) < len(sources):
        raise ValueError("`notebooks` names one file twice")
    default_of = {notebook: defaults(source) for notebook, source in sources.items()}
    owns = {name: _mapping(f"`{name}`", section or {}) for name, section in sections.items()}
    for notebook, own in owns.items():
        meant_for_it = {*own, *(content if len(owns) == 1 else ())} - {*FOLDERS, "notebooks"}
        if meant_for_it and not default_of[notebook]:
            raise ValueError(f"{notebook} takes no values: tag a cell of it `parameters`")
    known = dict.fromkeys(name for names in default_of.values() for name in names)
    for name in sorted(
        {*content, *(name for own in owns.values() for name in own)} & {*OWN_DEFAULTS}
    ):
        if name not in (*known, *FOLDERS) and any(isinstance(s, Path) for s in sources.values()):
            raise ValueError(
                f"unknown parameter {name!r}: declare it in the cell tagged `parameters`"
            )
    check_names("parameter", content, known | dict.fromkeys((*FOLDERS, "notebooks")))
    plan: Plan = {}
    for notebook, own in owns.items():
        check_names("parameter", own, default_of[notebook] | {"output_dir": None})
        takes = {*default_of[notebook], *FOLDERS}
        given = {name: value for name, value in (content | own).items() if name in takes}
        try:
            for name in {*FOLDERS} - overrides.keys():
                if isinstance(given.get(name), str):
                    given[name] = expand_variables(name, given[name])
            plan |= _grid_of(sources[notebook], default_of[notebook], given | dict(overrides))
        except ValueError as error:
            raise ValueError(f"for the {notebook} notebook, {error}") from None
    return plan


def _grid_of(source: str | Path, default_of: dict[str, Any], given: dict[str, Any]) -> Plan:
    """One notebook's checked parameters, for each combination of the lists that are axes."""
    facts = NotebookFacts.read(source, default_of) if isinstance(source, Path) else None
    called = facts.called if facts else source
    take_several: tuple[str, ...] = () if called == "theory" else ("checkpoints", "seed")
    if called == "ablations":
        take_several += ("study",)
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
    bases = [folder] if folder == _files.PARAMS else [folder, Path.cwd()]
    places = dict.fromkeys((base / file).resolve() for base in bases)
    found = [place for place in places if place.is_file()]
    if len(found) != 1:
        problem = "could be either of" if found else "is not at"
        raise ValueError(f"the notebook {notebook!r} {problem} {' or '.join(map(str, places))}")
    return found[0]
