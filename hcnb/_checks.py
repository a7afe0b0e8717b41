"""Argument checks. Each error names the argument, its value and what is allowed."""

import math
from collections.abc import Collection
from numbers import Integral, Real

MOST_POINTS = 10_000_000  # for `certify` and `plan_audit`


def refuse(name: str, value: object, allowed: str) -> ValueError:
    shown = value if isinstance(value, Real) else repr(value)
    return ValueError(f"{name}={shown} is not allowed: {name} must be {allowed}")


def _finite(value: object) -> float:
    """NaN, which fails every comparison, unless `value` is a finite number."""
    if isinstance(value, Real) and not isinstance(value, bool) and math.isfinite(value):
        return float(value)
    return math.nan


def whole_number(name: str, value: object, least: int = 1, most: float = math.inf) -> int:
    # An integer never goes through a float, which could round it or overflow.
    number = int(value) if isinstance(value, Integral) else _finite(value)
    if isinstance(value, bool) or not (number >= least and number % 1 == 0):
        raise refuse(name, value, f"a whole number, at least {least}")
    if number > most:
        raise refuse(name, value, f"at most {most:,}")
    return int(number)


def non_negative(name: str, value: object) -> float:
    if not _finite(value) >= 0:
        raise refuse(name, value, "a finite number, at least 0")
    return _finite(value)


def positive(name: str, value: object) -> float:
    if not _finite(value) > 0:
        raise refuse(name, value, "a finite number above 0")
    return _finite(value)


def probability(name: str, value: object) -> float:
    if not 0 < _finite(value) < 1:
        raise refuse(name, value, "a number strictly between 0 and 1")
    return _finite(value)


def one_of(name: str, value: object, choices: Collection[str]) -> str:
    if not (isinstance(value, str) and value in choices):
        raise refuse(name, value, "one of " + ", ".join(map(repr, choices)))
    return value
