"""The walk that both sets of rules share: each object is digested as its kind and its parts."""

import dis
import hashlib
import sys
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import suppress
from types import CodeType, FunctionType, MappingProxyType, MethodType, ModuleType
from typing import Any, NamedTuple

import numpy as np

from hcnb._files import array_digest
from hcnb.experiments._fingerprint.libraries import definitions
from hcnb.experiments._parameters import Parameters, is_own

# Python fills these in on a class, some of them only on first use.
_BOOKKEEPING = {
    "__annotations__",
    "__dict__",
    "__firstlineno__",
    "__slotnames__",
    "__weakref__",
    "_abc_impl",
}
# These parameters count only if the code names them. Otherwise a job, which gets one checkpoint,
# would have another digest than its notebook, which gets them all.
_OF_THE_SWEEP = {
    "checkpoints",
    "data_dir",
    "delta",
    "device",
    "draws",
    "output_dir",
    "recompute",
    "seed",
    "sigma",
    "study",
    "sweep_only",
}


class Named(NamedTuple):
    """A value, with the name that a warning gives it. The name does not enter the digest."""

    name: str
    value: Any


class Walk(ABC):
    """Each `_of_...` method returns the parts of one kind of object, which are then walked too."""

    def __init__(self) -> None:
        self._content = hashlib.sha256()
        self._names: set[str] = set()  # all that any of the code names
        self._parameters: list[Parameters] = []
        self._variable = "an argument"  # the name of what is being walked
        # The place at which each object was first met. It is kept, so that its id is not reused.
        self._seen: dict[int, tuple[int, object]] = {}

    def digest(self, values: tuple) -> str:
        self._add(values)
        self._finish()
        return self._content.hexdigest()

    def _add(self, value: Any) -> None:
        if value is None or type(value) in (bool, int, float, complex, str, bytes):
            self._content.update(f"{value!r};".encode(errors="backslashreplace"))
        elif type(value) is Named:
            outer = self._variable
            self._variable = value.name
            self._add(value.value)
            self._variable = outer
        elif type(value) is tuple:
            self._add(f"{len(value)} parts")
            for part in value:
                self._add(part)
        elif type(value) in (set, frozenset):  # their order differs between processes
            self._add(("set", *sorted(map(self._digest_alone, value))))
        elif id(value) in self._seen:
            place, _ = self._seen[id(value)]
            self._add(("seen", place))
        else:
            self._seen[id(value)] = (len(self._seen), value)
            self._add((self._kind(value), self._parts(value)))

    def _finish(self) -> None:
        """Adds the parameters. Which of them count is known only once all the code is walked."""
        unread = _OF_THE_SWEEP - self._names
        for params in self._parameters:
            values = [(name, value) for name, value in vars(params).items() if name not in unread]
            if is_own(params.NOTEBOOK):
                values.append(("_name", params.NOTEBOOK))
            self._add(values)

    def _note_name(self, name: object, previous: object) -> None:
        if previous != "random":  # `random.seed` does not read the parameter `seed`
            self._names.add(str(name))

    def _parts(self, value: Any) -> Any:
        if type(value) is list:
            return tuple(value)
        if type(value) in (dict, MappingProxyType):
            return tuple(value.items())
        if type(value) is np.ndarray and not value.dtype.hasobject:
            return array_digest(value)
        if "torch" in sys.modules and isinstance(value, sys.modules["torch"].Tensor):
            from hcnb._posterior._models.runtime import digest

            return digest([value]), value.requires_grad
        if isinstance(value, Parameters):
            self._parameters.append(value)
            return None
        if isinstance(value, FunctionType):
            return self._of_function(value)
        if isinstance(value, CodeType):
            return self._of_code(value)
        if isinstance(value, ModuleType):
            return self._of_module(value)
        if isinstance(value, type):
            return self._of_class(value)
        if isinstance(value, MethodType | staticmethod | classmethod):
            return value.__func__, getattr(value, "__self__", None)
        if isinstance(value, property):
            return value.fget, value.fset
        if type(value).__module__.startswith("numba.") and hasattr(value, "py_func"):
            return value.py_func  # its own state has a random name
        return self._of_instance(value)

    def _of_function(self, function: FunctionType) -> tuple:
        code = function.__code__
        closure = []
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            with suppress(ValueError):  # not assigned yet
                closure.append(Named(name, cell.cell_contents))
        library = self._origin(function.__globals__.get("__name__"), function.__qualname__)
        if library:
            # A library's decorator keeps the user's function in its closure.
            is_wrapper = "<locals>" in code.co_qualname
            wrapped = tuple(variable.value for variable in closure) if is_wrapper else ()
            return library, function.__qualname__, wrapped
        defaults = function.__defaults__, function.__kwdefaults__, vars(function)
        return code, defaults, tuple(closure), self._referenced(code, function.__globals__)

    def _referenced(self, code: CodeType, namespace: dict[str, Any]) -> tuple:
        """The globals that the code reads and the modules that it imports, in nested code too."""
        found = []
        constants = []
        steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
        for place, step in enumerate(steps):
            if step.opname in ("LOAD_GLOBAL", "LOAD_NAME"):
                found.append(self._global(step.argval, namespace, _attributes_read(steps, place)))
                if step.argval in ("globals", "eval"):  # it may look up any definition by name
                    found += [v for v in namespace.values() if isinstance(v, type | FunctionType)]
            elif step.opname in ("LOAD_CONST", "LOAD_SMALL_INT"):
                constants.append(step.argval)
            elif step.opname == "IMPORT_NAME":
                level, names = constants[-2:]
                with suppress(ImportError, ValueError):  # the function itself will report it
                    found.append(__import__(step.argval, namespace, None, names, level))
        for constant in code.co_consts:
            if isinstance(constant, CodeType):
                found.append(self._referenced(constant, namespace))
        return tuple(found)

    def _of_module(self, module: ModuleType) -> tuple:
        library = self._origin(module.__name__, "")
        return module.__name__, library or _members(module.__name__, definitions(module))

    def _of_class(self, kind: type) -> tuple:
        library = self._origin(kind.__module__, kind.__qualname__)
        if library:
            return kind.__qualname__, library
        return kind.__qualname__, (kind.__bases__, *_members(kind.__name__, self._attributes(kind)))

    def _attributes(self, kind: type) -> dict[str, Any]:
        return {name: value for name, value in vars(kind).items() if name not in _BOOKKEEPING}

    def _of_instance(self, value: Any) -> tuple:
        """What pickle would make a copy of it from."""
        try:
            reduced = value.__reduce_ex__(4)
        except Exception:  # each library raises a kind of its own
            return self._of_uncopyable(value)
        if isinstance(reduced, str):
            return reduced, getattr(value, "__wrapped__", None)
        # After the maker, its arguments and the state come the items of a list and of a dict.
        contents = (items and tuple(items) for items in reduced[3:5])
        return *reduced[:3], *contents

    def _of_uncopyable(self, value: Any) -> tuple:
        return type(value), getattr(value, "__dict__", None)

    @abstractmethod
    def _of_code(self, code: CodeType) -> tuple:
        """It must also note each name that the code uses."""

    @abstractmethod
    def _global(self, name: str, namespace: dict[str, Any], attributes: Iterator[str]) -> Any:
        """What stands for a global, of which the code goes on to read these attributes."""

    @abstractmethod
    def _origin(self, module: str | None, name: str) -> str | None:
        """The library that defines `name`, with its version; None for the user's own code."""

    @abstractmethod
    def _kind(self, value: Any) -> str:
        """The name of its type."""

    @abstractmethod
    def _digest_alone(self, value: Any) -> str:
        """Its digest in a new walk, which has seen nothing."""


def _members(owner: str, members: dict[str, Any]) -> tuple:
    return tuple((name, Named(f"{owner}.{name}", value)) for name, value in members.items())


def _attributes_read(steps: list[dis.Instruction], place: int) -> Iterator[str]:
    """Gives "b" and "c", if the step at `place` starts the expression `a.b.c`."""
    for step in steps[place + 1 :]:
        if step.opname not in ("LOAD_ATTR", "LOAD_METHOD"):
            return
        yield step.argval
