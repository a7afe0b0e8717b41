"""Argument checks. Each error names the argument, its value and what is allowed."""

import argparse
import inspect
import math
import re
import secrets
import warnings
from collections.abc import Collection, Sequence
from numbers import Integral, Real
from typing import Any

import numpy as np

MAX_POINTS = 10_000_000  # for `certify` and `plan_audit`
MAX_DRAWS = 1_000_000
_LONGEST_QUOTE = 200  # characters
_CUT_QUOTE = 80
SEED_BITS = 53  # a JSON tool may round a longer number


def brief(text: str) -> str:
    """Shorten a user's text that is too long to quote in a message."""
    return text if len(text) <= _LONGEST_QUOTE else f"{text[:_CUT_QUOTE]}..."


def one_line(cause: object) -> str:
    """An exception's message, without line breaks or an error number."""
    return " ".join(re.sub(r"^\[Errno \d+\] ", "", str(cause)).split())


def refuse(name: str, value: object, allowed: str) -> ValueError:
    shown = brief(str(value) if isinstance(value, Real) else repr(value))
    return ValueError(f"{name}={shown} is not allowed: {name} must be {allowed}")


def warn_caller(message: str) -> None:
    """Warn, and point at the user's own line, however deep inside hcnb we are."""
    frame = inspect.currentframe()
    level = 1
    while frame and frame.f_globals.get("__name__", "").startswith("hcnb."):
        frame = frame.f_back
        level += 1
    warnings.warn(message, stacklevel=level)


def _finite(value: object) -> float:
    """Return a finite number as a float. Anything else becomes NaN, which fails comparisons."""
    if isinstance(value, Real) and not isinstance(value, bool) and math.isfinite(value):
        return float(value)
    return math.nan


def whole_number(name: str, value: object, minimum: int = 1, maximum: float = math.inf) -> int:
    # An integer never goes through a float, which could round it or overflow.
    number = int(value) if isinstance(value, Integral) else _finite(value)
    if isinstance(value, bool) or not (number >= minimum and number % 1 == 0):
        raise refuse(name, value, f"a whole number, at least {minimum}")
    if number > maximum:
        raise refuse(name, value, f"at most {maximum:,}")
    return int(number)


def count_argument(text: str) -> int:
    if not (text.isdecimal() and int(text) >= 1):
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of at least 1")
    return int(text)


def seed_or_fresh(seed: object) -> int:
    if seed is None:
        return secrets.randbits(SEED_BITS)
    return whole_number("seed", seed, minimum=0)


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


def checked_range(loss_range: Any) -> tuple[float, float]:
    try:
        low, high = map(float, loss_range)
    except (TypeError, ValueError):
        low = high = math.nan  # refused below
    if not 0 < high - low < math.inf:
        raise refuse("loss_range", loss_range, "two finite numbers (low, high), with low < high")
    return low, high


def undeclared_range(source: str) -> ValueError:
    """Losses that happen to lie below 1 do not show that every loss must."""
    return ValueError(
        f"{source} a value other than 0 or 1, so the bound needs loss_range=(low, high): give a "
        "range that holds for every possible loss, not only for those observed"
    )


def check_within(source: str, values: np.ndarray, loss_range: tuple[float, float]) -> None:
    """Compare in the values' own precision: a float32 that was clipped at 0.1 is above 0.1."""
    with np.errstate(over="ignore"):
        low, high = np.array(loss_range, values.dtype if values.dtype.kind == "f" else float)
    for extreme in values.min(), values.max():
        if not (low <= extreme <= high and np.isfinite(extreme)):
            raise ValueError(
                f"{source} {float(extreme)}, outside loss_range={loss_range}: declare a range "
                "that holds for every possible loss, not only for those observed"
            )


def one_of(name: str, value: object, choices: Collection[str]) -> str:
    if not (isinstance(value, str) and value in choices):
        raise refuse(name, value, "one of " + ", ".join(map(repr, choices)))
    return value


def as_array(name: str, values: Any) -> np.ndarray:
    """`np.asarray`, which alone would drop a mask, and fail on some tensors and on `pd.NA`."""
    if hasattr(values, "detach"):  # a tensor, perhaps with a gradient, on a GPU or in bfloat16
        if hasattr(values, "get_mask"):
            raise ValueError(f"{name} is a masked tensor: fill or drop its masked entries")
        values = values.detach().cpu()
        is_narrow = values.is_floating_point() and values.element_size() < 4
        return np.asarray(values.float() if is_narrow else values)
    if isinstance(values, list | tuple) and not set(map(type, values)) <= {int, float, bool}:
        entries = [as_array(name, value) for value in values]
        # NumPy would keep an object such as a Path inside its array of no dimensions.
        values = [entry if entry.ndim else entry[()] for entry in entries]
    if isinstance(values, np.ma.MaskedArray) and np.ma.is_masked(values):
        raise ValueError(f"{name} has masked entries: fill or drop them")
    try:
        array = np.asarray(values)
    except ValueError:
        raise ValueError(f"{name} has rows of different lengths") from None
    if array.dtype == object and array.size:  # as from pandas's nullable types
        kinds = {kind.__name__ for kind in set(map(type, array.flat))}
        if kinds & {"NAType", "NoneType", "MaskedConstant"}:
            raise ValueError(f"{name} has missing values: fill or drop them")
        if all(isinstance(value, Real | np.bool_) for value in array.flat):
            return np.array(array.tolist())
    return array


def is_column(shape: Sequence[int]) -> bool:
    """Whether the shape is (N,) or (N, 1)."""
    return len(shape) == 1 or tuple(shape[1:]) == (1,)
