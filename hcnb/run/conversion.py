"""A parameter file holds text. A user's own parameter takes the type of its default."""

import re
from typing import Any

from hcnb.experiments.spelling import (
    check_decimal_comma,
    check_separators,
    check_thousands,
    flag,
    items,
    number,
)
from hcnb.plumbing.checks import refuse
from hcnb.run.yaml_file import Quoted


def like_default(name: str, value: Any, default: Any) -> Any:
    if value is None:
        return default
    if isinstance(default, bool):
        return flag(name, value)
    if isinstance(default, int | float):
        return _as_number(name, value, default)
    if isinstance(default, str):
        if not isinstance(value, str):
            raise refuse(name, value, "text, like its default")
        return str(value)
    if isinstance(default, list | tuple):
        return type(default)(_as_list(name, value, default))

    # From here on, the value itself decides the type.
    if isinstance(value, list):
        return _as_list(name, value, ())
    if isinstance(value, dict):
        return _as_mapping(name, value, default if isinstance(default, dict) else {})
    if not isinstance(value, str | int | float):
        raise refuse(name, value, "a number, text, a list or a mapping")
    if isinstance(value, Quoted):
        return str(value)
    check_decimal_comma(name, value)
    if str(value).lower() in ("true", "false"):
        return flag(name, value)
    return number(value)


def _as_number(name: str, value: Any, default: int | float) -> int | float:
    found = number(value)
    if isinstance(default, float):
        check_decimal_comma(name, value)
        if not isinstance(found, int | float):
            raise refuse(name, value, f"a number, like its default {default}")
        return float(found)
    check_separators(name, value)
    if not isinstance(found, int | float) or found % 1 != 0:
        raise refuse(name, value, f"a whole number, like its default {default}")
    return int(found)


def _as_list(name: str, value: Any, default: list | tuple) -> list:
    """The items take the type of the default's items, if those all have the same."""
    kinds = set(map(type, default))
    if isinstance(value, str) and kinds == {str}:
        value = re.split(r"\s*,\s*", value)  # a text may hold spaces
    elif isinstance(value, str):
        check_thousands(name, value)
        if kinds == {float}:
            check_decimal_comma(name, value)
    example = default[0] if len(kinds) == 1 else None
    return [None if item is None else like_default(name, item, example) for item in items(value)]


def _as_mapping(name: str, value: dict, default: dict) -> dict[str, Any]:
    if not all(isinstance(key, str) for key in default):
        raise refuse(name, value, "left to the notebook: a parameter file has only text as keys")
    return {str(key): like_default(name, item, default.get(key)) for key, item in value.items()}
