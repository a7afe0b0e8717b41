"""A user's values and functions, in a form that can name a result and be stored with it."""

import inspect
import math
from functools import partial
from typing import Any

import numpy as np

from hcnb.experiments.readers import Parameters
from hcnb.plumbing import files
from hcnb.plumbing.checks import as_array


def describe(value: Any) -> Any:
    """The value in a form that JSON can hold. A function is described by its name."""
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, bool | int | str | None):
        return value
    if isinstance(value, float):
        return value if math.isfinite(value) else str(value)
    if isinstance(value, dict):
        return {str(name): describe(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [describe(item) for item in value]
    if isinstance(value, set | frozenset):
        return sorted(map(describe, value), key=repr)
    if isinstance(value, Parameters):  # a part and its whole notebook have different ones
        return "params"
    if callable(value):
        return _function_name(value)
    if hasattr(value, "shape"):  # the text of an array leaves out its middle
        return f"array {files.array_digest(as_array('a parameter', value))[:16]}"
    return str(value)


def _function_name(function: Any) -> str:
    if isinstance(function, partial):
        arguments = describe(function.args), describe(function.keywords)
        return f"{_function_name(function.func)}{arguments}"
    if inspect.ismethod(function):
        return f"{function.__qualname__}({_function_name(function.__self__)})"
    if not hasattr(function, "__qualname__"):  # an object, such as a layer, may show its settings
        shown = "" if type(function).__repr__ is object.__repr__ else repr(function)
        weights = describe(function.state_dict()) if hasattr(function, "state_dict") else None
        return f"{type(function).__qualname__}({files.repr_digest((shown, weights))[:8]})"
    if function.__qualname__.endswith("<lambda>"):  # its expression stands in for a name
        code = function.__code__
        constants = [each for each in code.co_consts if not inspect.iscode(each)]
        return f"lambda{code.co_code, code.co_names, constants, describe(function.__defaults__)}"
    return function.__qualname__
