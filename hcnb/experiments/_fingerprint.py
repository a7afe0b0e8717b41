"""A digest of a user's function and of all that it refers to, to name what it computes.

It reads the code that is loaded, not the files, which may have been edited since.
"""

import dis
import hashlib
import sys
from contextlib import suppress
from functools import cache
from importlib.metadata import distributions
from itertools import pairwise
from pathlib import Path
from types import CodeType, FunctionType, MappingProxyType, MethodType, ModuleType
from typing import Any

import numpy as np

from hcnb._files import array_digest
from hcnb.experiments._parameters import Parameters

# Python fills these in, some of them only on first use.
_BOOKKEEPING = {"__dict__", "__weakref__", "__slotnames__", "__annotations__", "__firstlineno__"}
_BOOKKEEPING |= {"_abc_impl"}
# A job gets one checkpoint and its notebook all of them, so these count only if code names them.
_OF_THE_SWEEP = {"checkpoints", "seed", "study", "sigma", "draws", "delta", "recompute", "device"}
_OF_THE_SWEEP |= {"data_dir", "output_dir"}


def fingerprint(*values: object) -> str:
    """Follows globals, closures, defaults, imports and classes, up to installed libraries."""
    walk = _Walk()
    walk.add(values)
    for params in walk.parameters:
        walk.add([(k, v) for k, v in vars(params).items() if k not in _OF_THE_SWEEP - walk.names])
    return walk.content.hexdigest()


class _Walk:
    def __init__(self) -> None:
        self.content = hashlib.sha256()
        self.names: set[str] = set()  # all that any of the code names, but `random.seed`
        self.parameters: list[Parameters] = []
        self._seen: dict[int, tuple[int, object]] = {}  # the objects too, so that no id is reused

    def add(self, value: Any) -> None:
        if value is None or type(value) in (bool, int, float, complex, str, bytes):
            self.content.update(f"{value!r};".encode(errors="backslashreplace"))
        elif type(value) is tuple:
            self.add(f"{len(value)} parts")
            for part in value:
                self.add(part)
        elif type(value) in (set, frozenset):  # their order differs between processes
            self.add(("set", *sorted(map(fingerprint, value))))
        elif id(value) in self._seen:
            self.add(("seen", self._seen[id(value)][0]))
        else:
            self._seen[id(value)] = len(self._seen), value
            self.add((type(value).__name__, self._parts(value)))

    def _parts(self, value: Any) -> Any:
        if type(value) is list:
            return tuple(value)
        if type(value) in (dict, MappingProxyType):
            return tuple(value.items())
        if type(value) is np.ndarray and not value.dtype.hasobject:
            return array_digest(value)
        if "torch" in sys.modules and isinstance(value, sys.modules["torch"].Tensor):
            from hcnb._posterior.runtime import digest

            return digest([value]), value.requires_grad
        if isinstance(value, Parameters):
            return self.parameters.append(value)
        if isinstance(value, FunctionType):
            return self._of_function(value)
        if isinstance(value, CodeType):
            steps = pairwise(dis.get_instructions(value))
            self.names.update(str(b.argval) for a, b in steps if a.argval != "random")
            arguments = value.co_argcount, value.co_kwonlyargcount, value.co_varnames
            return (
                value.co_code,
                value.co_exceptiontable,
                value.co_consts,
                value.co_names,
                arguments,
            )
        if isinstance(value, ModuleType):
            own = ((k, v) for k, v in vars(value).items() if not k.startswith("__"))
            return value.__name__, _library(value.__name__) or tuple(own)
        if isinstance(value, type):
            own = ((k, v) for k, v in vars(value).items() if k not in _BOOKKEEPING)
            return value.__qualname__, _library(value.__module__) or (value.__bases__, *own)
        if isinstance(value, MethodType | staticmethod | classmethod):
            return value.__func__, getattr(value, "__self__", None)
        if isinstance(value, property):
            return value.fget, value.fset
        if type(value).__module__.startswith("numba.") and hasattr(value, "py_func"):
            return value.py_func  # its own state has a random name
        return _state(value)

    def _of_function(self, function: FunctionType) -> tuple:
        library, closure = _library(function.__globals__.get("__name__")), []
        for cell in function.__closure__ or ():
            with suppress(ValueError):  # not assigned yet
                closure.append(cell.cell_contents)
        if library:  # a library's decorator keeps the user's function in its closure
            is_wrapper = "<locals>" in function.__code__.co_qualname
            return library, function.__qualname__, tuple(closure) if is_wrapper else ()
        defaults = function.__defaults__, function.__kwdefaults__, vars(function)
        referenced = _referenced(function.__code__, function.__globals__)
        return function.__code__, defaults, tuple(closure), referenced


def _referenced(code: CodeType, namespace: dict[str, Any]) -> tuple:
    """The globals that it reads and the modules that it imports, in nested code too."""
    found = []
    constants = []
    for step in dis.get_instructions(code):
        if step.opname in ("LOAD_GLOBAL", "LOAD_NAME"):
            found.append(namespace.get(step.argval))
            if step.argval in ("globals", "eval"):  # it may look up any definition by name
                found += [v for v in namespace.values() if isinstance(v, type | FunctionType)]
        elif step.opname in ("LOAD_CONST", "LOAD_SMALL_INT"):
            constants.append(step.argval)
        elif step.opname == "IMPORT_NAME":
            with suppress(ImportError, ValueError):  # the function itself will report it
                found.append(__import__(step.argval, namespace, None, constants[-1], constants[-2]))
    nested = (_referenced(c, namespace) for c in code.co_consts if isinstance(c, CodeType))
    return *found, *nested


def _state(value: Any) -> tuple:
    """What a copy of it would be made from."""
    try:
        reduced = value.__reduce_ex__(4)
    except Exception:  # a lock or an open file, which decides no result
        return type(value), getattr(value, "__dict__", None)
    if isinstance(reduced, str):
        return reduced, getattr(value, "__wrapped__", None)
    return *reduced[:3], *(items and tuple(items) for items in reduced[3:5])


@cache
def _library(module: str | None) -> str | None:
    """Its name and version, if it is installed; None for the user's own code."""
    name = (module or "").partition(".")[0]
    if name == "__main__" or (package := sys.modules.get(name)) is None:
        return None
    place = getattr(package, "__file__", None) or next(iter(getattr(package, "__path__", ())), "")
    if name == "hcnb" or _is_installed(name, Path(place)):
        return f"{module} {getattr(package, '__version__', '')}"
    return None


def _is_installed(name: str, file: Path) -> bool:
    """By where it is: a user's helper may be named like a library, or lie beside one."""
    if name in sys.stdlib_module_names and (not file.name or file.is_relative_to(sys.base_prefix)):
        return True
    if {"site-packages", "dist-packages"} & {*file.parts}:
        return True
    folder = file.parent.parent if file.stem == "__init__" else file.parent
    # An editable project has metadata beside it too, but no RECORD of installed files.
    installed = [found for found in distributions(path=[str(folder)]) if found.read_text("RECORD")]
    files = (each for found in installed for each in found.files or ())
    return any(each.parts[0].partition(".")[0] == name for each in files)
