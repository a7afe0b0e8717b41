"""Read a parameter file's YAML, within limits, and with each value left as it was typed."""

import re
from pathlib import Path
from typing import Any, ClassVar

import yaml

from hcnb.plumbing.checks import brief
from hcnb.plumbing.text import encoding_of

_TAG = "tag:yaml.org,2002:"
_MAX_BYTES = 100_000
_MAX_DEPTH = 10


class TypedList(list[Any]):
    """A list that remembers how it was typed, which tells [1,500] from [1, 500]."""

    text = ""


class Quoted(str):
    """A text in quotes, which tells "007" from 7."""


class Template(dict[str, Any]):
    """A mapping that `<<` merges into another. Its own name need not be a parameter."""


def read_yaml(file: Path) -> dict[str, Any]:
    if file.stat().st_size > _MAX_BYTES:
        raise ValueError(f"it is too large for a parameter file: the limit is {_MAX_BYTES:,} bytes")
    try:
        saved = file.read_bytes()
        # YAML takes neither tabs nor non-breaking spaces as spaces, and editors insert both.
        text = saved.decode(encoding_of(saved)).expandtabs(4).replace("\xa0", " ")
        _check_limits(text)
        content = yaml.load(text, _TextLoader)
    except yaml.MarkedYAMLError as error:
        line = f"line {error.problem_mark.line + 1}: " if error.problem_mark else ""
        raise ValueError(f"{line}{brief(error.problem)}") from None
    except yaml.YAMLError:
        raise ValueError("it has a control character: save it as plain text, in UTF-8") from None
    if not content:
        raise ValueError("the file is empty: it needs at least one line such as `sigma: 1e-4`")
    return as_mapping("the file", content)


def as_mapping(what: str, content: object) -> dict[str, Any]:
    if not isinstance(content, dict):
        raise ValueError(f"{what} must hold `name: value` lines, but holds {brief(repr(content))}")
    return content


class _TextLoader(yaml.SafeLoader):
    """Refuses a repeated key, and leaves scalars as text: YAML reads 010 as 8 and `no` as false."""

    yaml_implicit_resolvers: ClassVar[dict] = {}

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        node = super().compose_mapping_node(anchor)
        names = set()
        for key, value in node.value:
            name = brief(repr(key.value))
            if name in names:
                raise _problem(key, f"the key {name} is repeated")
            names.add(name)
            if key.tag == f"{_TAG}merge":
                for merged in value.value if isinstance(value, yaml.SequenceNode) else [value]:
                    merged.tag = "!template"
        return node

    def construct_text(self, node: yaml.ScalarNode) -> str:
        return Quoted(node.value) if node.style else node.value

    def construct_list(self, node: yaml.SequenceNode) -> TypedList:
        values = TypedList(self.construct_sequence(node, deep=True))
        if node.flow_style:  # parsing forgets the spaces
            typed = node.start_mark.buffer[node.start_mark.index : node.end_mark.index]
            values.text = re.sub("#.*", "", typed)
        return values

    def construct_template(self, node: yaml.MappingNode) -> Template:
        return Template(self.construct_mapping(node, deep=True))


_TextLoader.add_constructor(f"{_TAG}str", _TextLoader.construct_text)
_TextLoader.add_constructor(f"{_TAG}seq", _TextLoader.construct_list)
_TextLoader.add_constructor("!template", _TextLoader.construct_template)
_TextLoader.add_implicit_resolver(f"{_TAG}null", re.compile("(~|null|Null|NULL|None|)$"), None)
_TextLoader.add_implicit_resolver(f"{_TAG}merge", re.compile("<<$"), "<")


def _problem(place: yaml.Node | yaml.Event, text: str) -> yaml.MarkedYAMLError:
    return yaml.MarkedYAMLError(problem=text, problem_mark=place.start_mark)


def _check_limits(text: str) -> None:
    """It reads only the parser's events, so nothing is built from a file past the limits."""
    documents = 0
    size = 0  # so far, with every alias expanded
    opened: list[tuple[str | None, int]] = []  # each open collection's anchor, and `size` before it
    anchored: dict[str | None, int] = {}  # the size of what each anchor names
    for event in yaml.parse(text, _TextLoader):
        if isinstance(event, yaml.DocumentStartEvent):
            documents += 1
        elif isinstance(event, yaml.CollectionStartEvent):
            opened.append((event.anchor, size))
            anchored[event.anchor] = _MAX_BYTES  # an alias to it from inside it would never end
            size += 1
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, before = opened.pop()
            anchored[anchor] = size - before
        elif isinstance(event, yaml.ScalarEvent):
            anchored[event.anchor] = max(1, len(event.value))
            size += anchored[event.anchor]
        elif isinstance(event, yaml.AliasEvent):
            size += anchored.get(event.anchor, 0)
        if documents > 1:
            raise _problem(event, "a second YAML document starts here: remove this `---`")
        if len(opened) > _MAX_DEPTH:
            raise _problem(event, f"it is nested too deeply: the limit is {_MAX_DEPTH} levels")
        if size > _MAX_BYTES:
            raise _problem(event, f"its aliases expand it past the limit of {_MAX_BYTES:,} bytes")
