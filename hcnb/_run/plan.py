"""From a parameter file to the checked parameters of each notebook that it runs."""

import ast
import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar

import nbformat
import yaml

from hcnb import _files
from hcnb._checks import brief
from hcnb.experiments._parameters import (
    OF_NOTEBOOK,
    Parameters,
    assignments,
    check_names,
    check_thousands,
    expand_variables,
    items,
)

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
                start, end = value.start_mark, value.end_mark  # parsing forgets the spaces
                check_thousands(key.value, re.sub("#.*", "", start.buffer[start.index : end.index]))
        return super().construct_mapping(node, deep)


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


def read_notebook(name: str) -> nbformat.NotebookNode:
    return nbformat.read(_files.NOTEBOOKS / f"{name}.ipynb", as_version=4)


def defaults(notebook: str) -> dict[str, Any]:
    cells = read_notebook(notebook).cells
    source = next(cell.source for cell in cells if "parameters" in cell.metadata.get("tags", ()))
    return {name: ast.literal_eval(value) for name, value in assignments(source).items()}


def read_plan(params: str, overrides: Mapping[str, Any]) -> dict[str, Parameters]:
    """`params` is a file or a shipped name. `overrides` take precedence over all that it says."""
    file = Path(params)
    if not file.is_file():
        if params not in _files.shipped_names():
            known = ", ".join(_files.shipped_names())
            raise ValueError(f"{params} is neither a parameter file nor a shipped name ({known})")
        file = _files.PARAMS / f"{params}.yaml"
    try:
        return _resolve(_read_yaml(file), overrides)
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


def _resolve(content: dict[str, Any], overrides: Mapping[str, Any]) -> dict[str, Parameters]:
    implied = "cifar100" if content.get("dataset") == "cifar100" else "mnist"
    implied = "ablations" if "study" in content else implied
    sections = content.get("notebooks", {implied: None})
    if not isinstance(sections, dict):  # just their names
        sections = dict.fromkeys(map(str, items(sections)))
    if not sections:
        raise ValueError(f"`notebooks` is empty: name at least one of {', '.join(OF_NOTEBOOK)}")
    check_names("notebook", sections, OF_NOTEBOOK)
    default_of = {notebook: defaults(notebook) for notebook in sections}
    known = dict.fromkeys(name for names in default_of.values() for name in names)
    check_names("parameter", content, [*known, "notebooks"])
    plan = {}
    for notebook, section in sections.items():
        own = _mapping(f"`{notebook}`", section or {})
        check_names("parameter", own, default_of[notebook])
        given = {**default_of[notebook], **content, **own}
        try:
            for name in {"data_dir", "output_dir"} - overrides.keys():
                if isinstance(given.get(name), str):
                    given[name] = expand_variables(name, given[name])
            plan[notebook] = OF_NOTEBOOK[notebook].read({**given, **overrides})
        except ValueError as error:
            raise ValueError(f"for the {notebook} notebook, {error}") from None
    return plan
