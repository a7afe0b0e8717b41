"""Versioned JSON files that users keep. A checksum catches one that was edited or damaged."""

import hashlib
import json
import os
from pathlib import Path
from typing import Any

from hcnb._files import write_text

Location = str | os.PathLike[str]


def dump(
    kind: str, version: int, content: dict[str, Any], path: Location | None, replace: bool = True
) -> str:
    document = {"format": kind, "version": version, **content}
    fields = document | {"checksum": _checksum(document)}
    lines = [f"  {json.dumps(k)}: {json.dumps(v, allow_nan=False)}" for k, v in fields.items()]
    text = "{\n" + ",\n".join(lines) + "\n}\n"
    if path is not None:
        file = Path(path).expanduser()
        if not replace and file.is_file() and file.read_bytes() not in (b"", text.encode()):
            raise ValueError(f"{file} already holds something else: load it, or choose a new name")
        write_text(file, text)
    return text


def parse(source: Location, newest: dict[str, int]) -> dict[str, Any]:
    """`source` is a path or the text itself. `newest` is the latest version of each format."""
    text = source.removeprefix("\ufeff") if isinstance(source, str) else ""  # a byte-order mark
    is_text = text.lstrip().startswith("{")
    name = "the text" if is_text else os.fspath(source)
    content = text if is_text else Path(source).expanduser().read_bytes()
    try:
        document = json.loads(content)
        kind, version = document["format"], document["version"]
        is_too_new = version > newest[kind]
    except (ValueError, TypeError, KeyError, RecursionError):
        raise ValueError(f"{name} is damaged, or is not one of: {', '.join(newest)}") from None
    if is_too_new:
        raise ValueError(
            f"{name} is {kind} version {version}, and this release reads up to version "
            f"{newest[kind]}: upgrade hcnb"
        )
    if document.pop("checksum", None) != _checksum(document):
        raise ValueError(f"{name} was edited or damaged after it was saved: its checksum differs")
    return dict(document)


def _checksum(document: dict[str, Any]) -> str:
    # A formatter may reorder keys or write 1.0 as 1, and neither changes the content.
    numbers_alike = json.loads(json.dumps(document), parse_int=float)
    return hashlib.sha256(json.dumps(numbers_alike, sort_keys=True).encode()).hexdigest()
