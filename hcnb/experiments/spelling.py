"""Numbers, flags, lists, paths and names, as people spell them in a file or on a command line."""

import math
import os
import re
from collections.abc import Collection, Iterable
from contextlib import suppress
from difflib import get_close_matches
from pathlib import Path

from hcnb.plumbing.checks import brief, refuse, whole_number

_TRUE = ("true", "yes", "on", "1")
_FALSE = ("false", "no", "off", "0")
_GROUPED_DIGITS = re.compile(r"[1-9]\d{0,2}([.,\s]\d{3})+")  # as in 7.000 or 1,000,000
# As in 0,5 or 1,5e-3. In 0,001,0,01 the leading zeros give it away.
_DECIMAL_COMMA = re.compile(r"-?\d+,\d+([eE]-?\d+)?|[\d,]*\d,0\d[\d,]*")
# One digit before three, as in 2 500; or two digits before a round three, as in 10,000 or 12,500.
_LIKELY_THOUSANDS = re.compile(r"(?<![\d.])([1-9]|[1-9]\d(?=.[05]00))[,\s](\d{3})(?!\d)")


def number(value: object) -> object:
    """The number that a text spells. Anything else is returned as it is, for a check to refuse."""
    if isinstance(value, str):
        for convert in (int, float):
            with suppress(ValueError):
                return convert(value)
    return value


def flag(name: str, value: object) -> bool:
    spelled = str(value).strip().lower()
    if spelled not in _TRUE + _FALSE:
        raise refuse(name, value, "true or false")
    return spelled in _TRUE


def check_separators(name: str, value: object) -> None:
    if isinstance(value, str) and _GROUPED_DIGITS.fullmatch(value.strip()):
        digits = re.sub(r"\D", "", value)
        raise refuse(name, value, f"unambiguous: if that separates thousands, write {digits}")


def check_decimal_comma(name: str, value: object) -> None:
    if isinstance(value, str) and _DECIMAL_COMMA.fullmatch(value.strip()):
        with_point = value.replace(",", ".")
        listed = value.replace(",", ", ")
        advice = f"for a decimal comma write {with_point}, and for two numbers [{listed}]"
        raise refuse(name, value, f"unambiguous: {advice}")


def count(name: str, value: object, minimum: int = 1, maximum: float = math.inf) -> int:
    check_separators(name, value)
    return whole_number(name, number(value), minimum, maximum)


def check_thousands(name: str, text: str) -> None:
    """In a list, `2 500` and `1,500` may each be one number or two. `50 100` is surely two."""
    found = _LIKELY_THOUSANDS.search(text)
    lengths = [len(number) for number in re.findall(r"\d+", text)]
    separators = set(re.findall(r"(?<=\d)\D+(?=\d)", text))
    # Three or more numbers that never get shorter, with one kind of separator, are a list.
    is_plain_list = len(lengths) > 2 and len(separators) == 1 and lengths == sorted(lengths)
    if found and not is_plain_list:
        first, second = found.groups()
        raise refuse(name, text, f"unambiguous: write {first}{second} or [{first}, {second}]")


def check_commas(name: str, text: str, default: object, is_axis: bool) -> None:
    """Refuse a list, typed in brackets as `text`, whose commas may be inside its numbers."""
    examples = default if isinstance(default, list | tuple) else [default]
    kinds = set(map(type, examples))
    if name == "checkpoints" or (is_axis and kinds == {int}):
        check_thousands(name, text)
    for piece in re.split(r",\s+", text.strip("[] ")):
        if kinds == {float} or (str not in kinds and re.search(r"\d,0\d", piece)):
            check_decimal_comma(name, piece)


def whole_numbers(name: str, value: object, minimum: int = 1) -> tuple[int, ...]:
    """One number or several, in increasing order and without repeats."""
    if isinstance(value, str) and re.fullmatch(r"\s*[1-9]\d?,\d{3}\s*", value):
        joined = value.replace(",", "")
        listed = value.replace(",", ", ")
        raise refuse(name, value, f"unambiguous: write {joined} or [{listed}]")
    return tuple(sorted({count(name, item, minimum) for item in items(value)}))


def items(value: object) -> list[object]:
    """Nothing, one value, a list, or a list typed as text."""
    if isinstance(value, str):
        return re.findall(r"""[^\s,;\[\]()'"]+""", value)
    if isinstance(value, Iterable) and not isinstance(value, dict):
        return list(value)
    return [] if value is None else [value]


def path(name: str, value: object) -> Path | None:
    if value is None or value == "":
        return None
    if isinstance(value, bool) or not isinstance(value, str | int | Path) or "\0" in str(value):
        raise refuse(name, value, "a path")
    if str(value).startswith("$"):
        value = expand_variables(name, str(value))
    try:
        return Path(str(value)).expanduser().absolute()
    except RuntimeError:
        raise refuse(name, value, "a path whose ~ names a home folder") from None


def expand_variables(name: str, text: str) -> str:
    expanded = os.path.expandvars(text)
    unset = re.search(r"(?:^|/)(\$\{?[A-Za-z_]\w*\}?)", expanded)
    if unset:
        raise refuse(name, text, f"a path whose variables are set, and {unset[1]} is not")
    return expanded


def check_names(kind: str, given: Iterable[object], known: Collection[str]) -> None:
    for name in given:
        if name not in known:
            close = get_close_matches(brief(str(name)).lower(), known, n=1)
            hint = f"did you mean {close[0]!r}? " if close else ""
            raise ValueError(
                f"unknown {kind} {brief(repr(name))}: {hint}(known: {', '.join(known)})"
            )
