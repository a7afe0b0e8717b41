"""The present rules. Unlike the first, they see patches, and skip docstrings and unused helpers."""

import copyreg
import dis
import inspect
import io
import re
import sys
import threading
import warnings
import weakref
from collections.abc import Iterable, Iterator, Mapping, MappingView
from dataclasses import dataclass, field
from functools import cached_property
from types import CodeType, FunctionType, ModuleType, UnionType
from typing import Any

from hcnb.experiments._fingerprint.libraries import (
    HCNB_IN_DIGESTS,
    library_of,
    package_of,
    patches_at,
    patches_of,
)
from hcnb.experiments._fingerprint.walk import Named, Walk
from hcnb.experiments._parameters import Parameters

# A class's docstring, and its annotations as Python 3.14 keeps them.
_DESCRIPTIONS = {"__doc__", "__annotate__", "__annotate_func__", "__annotations_cache__"}
_DOCSTRING_READERS = {"__doc__", "getdoc"}
# Code that uses one of these names may read a file.
_FILE_READER = re.compile(
    r"open(_.*)?|(im)?read(_.*)?|load(s|txt|mat|_(?!state_dict).*)?|from_?file|from_pretrained"
    r"|genfromtxt|memmap|hub"
)
# Code that uses one of these may reach a definition without naming it.
_SEARCHING_BUILTINS = {"globals", "eval", "exec", "input", "__import__"}
_SEARCHING_ATTRIBUTES = {"__globals__", "__subclasses__"}
# These compute on what they are given. Any other library may read a file or find a definition.
_PLAIN_LIBRARY = re.compile(
    "einops|hcnb|numpy|scipy|sklearn|torch|torchvision|tqdm"
    "|abc|argparse|builtins|collections|contextlib|copy|copyreg|dataclasses|enum|functools"
    "|itertools|math|operator|random|reprlib|thread|types|typing|warnings"
)
_LOCKS = (type(threading.Lock()), type(threading.RLock()))


@dataclass
class Findings:
    """What `fingerprint` met on its way."""

    unreadable: dict[str, str] = field(default_factory=dict)  # each name, with the reason
    is_beyond_first_rules: bool = False  # it digested something that `first_fingerprint` misses
    may_read_files: bool = False
    may_look_outside: bool = False  # at files, the environment, or definitions found by name

    def warn(self) -> None:
        for name, reason in self.unreadable.items():
            warnings.warn(
                f"a change to `{name}` would not be noticed, because {reason}. Use plain data in "
                "its place, such as a list, or delete the output folder after you change it",
                stacklevel=3,
            )


class PresentWalk(Walk):
    def __init__(self, findings: Findings, labels: Mapping[int, str]) -> None:
        super().__init__()
        self._findings = findings
        self._labels = labels
        self._may_look_outside = False  # in this walk; the findings may span several
        # These count only if the code may read them, which is known at the end.
        self._docstrings: list[str | None] = []
        self._helper_modules: list[ModuleType] = []

    def _add(self, value: Any) -> None:
        if id(value) in self._labels:
            value = "labelled", self._labels[id(value)]
        super()._add(value)

    def _finish(self) -> None:
        if self._may_look_outside:
            self._findings.may_look_outside = True
            for module in self._helper_modules:  # the list grows as they are walked
                self._add(module)
        if self._names & _DOCSTRING_READERS:
            self._add(tuple(self._docstrings))
        super()._finish()

    def _note_use(self, names: Iterable[str]) -> None:
        for name in names:
            if _FILE_READER.fullmatch(name):
                self._findings.may_read_files = True
                self._may_look_outside = True
            elif name in _SEARCHING_ATTRIBUTES:
                self._may_look_outside = True

    def _of_function(self, function: FunctionType) -> tuple:
        if not library_of(function.__globals__.get("__name__")):
            self._docstrings.append(function.__doc__)
        return super()._of_function(function)

    def _of_code(self, code: CodeType) -> tuple:
        """Its instructions. None of them loads a function's docstring, so that is left out."""
        self._note_use(code.co_names)
        instructions: list[tuple] = []
        previous = None
        for step in dis.get_instructions(code):
            if step.opname == "STORE_NAME" and step.argval in ("__doc__", "__firstlineno__"):
                # This is the body of a class. The previous instruction loaded the value.
                instructions.pop()
                if step.argval == "__doc__":
                    self._docstrings.append(str(previous))
                continue
            self._note_name(step.argval, previous)
            previous = step.argval
            if step.opcode in dis.hasconst:
                instructions.append((step.opname, code.co_consts[step.arg or 0]))
            else:
                instructions.append((step.opname, step.arg))
        starred = code.co_flags & (inspect.CO_VARARGS | inspect.CO_VARKEYWORDS)
        arguments = code.co_argcount, code.co_kwonlyargcount, code.co_varnames, starred
        return tuple(instructions), code.co_exceptiontable, code.co_names, arguments

    def _global(self, name: str, namespace: dict[str, Any], attributes: Iterator[str]) -> Any:
        """For `helpers.build`, that function alone, and not the rest of its module."""
        if name in _SEARCHING_BUILTINS and name not in namespace:
            self._may_look_outside = True
        value = namespace.get(name)
        for attribute in attributes:
            if not isinstance(value, ModuleType) or attribute not in vars(value):
                break
            if library_of(value.__name__):
                patches = patches_at(value, [attribute, *attributes])
                if patches:
                    self._findings.is_beyond_first_rules = True
                    value = (value, *patches)
                break
            self._helper_modules.append(value)
            value = vars(value)[attribute]
            name = f"{name}.{attribute}"
        return Named(name, value)

    def _of_class(self, kind: type) -> tuple:
        if not library_of(kind.__module__):
            self._docstrings.append(kind.__doc__)
            return super()._of_class(kind)
        if package_of(kind.__module__) == "hcnb":
            return super()._of_class(kind)  # its bases are private
        patches = tuple(patches_of(kind))
        if patches:
            self._findings.is_beyond_first_rules = True
        return super()._of_class(kind), kind.__bases__, patches

    def _attributes(self, kind: type) -> dict[str, Any]:
        attributes = super()._attributes(kind)
        return {name: value for name, value in attributes.items() if name not in _DESCRIPTIONS}

    def _of_instance(self, value: Any) -> tuple:
        if isinstance(value, cached_property):
            return (value.func,)  # it also has a copy of the docstring
        if isinstance(value, weakref.ref) and id(value()) in self._labels:
            return (value(),)  # as a recurrent layer refers to its weights
        if inspect.isbuiltin(value):
            return self._origin(value.__module__, value.__name__), super()._of_instance(value)
        return super()._of_instance(value)

    def _of_uncopyable(self, value: Any) -> tuple:
        if _decides_nothing(value):
            return (type(value).__name__,)
        contents = _contents(value)
        if contents is not None:
            # The first rules did tell apart the ufuncs that keep their name in their dict.
            if "__qualname__" not in getattr(value, "__dict__", ()):
                self._findings.is_beyond_first_rules = True
            return (contents,)
        is_plain_class = type(value).__new__ is object.__new__
        if not (is_plain_class and hasattr(value, "__dict__")):  # its dict is not all of its state
            reason = f"it holds an object of type {type(value).__name__}, which has no digest"
            self._findings.unreadable.setdefault(self._variable, reason)
        return super()._of_uncopyable(value)

    def _origin(self, module: str | None, name: str) -> str | None:
        package = package_of(module)
        if package == "hcnb":
            return f"hcnb {HCNB_IN_DIGESTS}"  # with no module, so that our code can move
        library = library_of(module)
        if library:
            self._note_use([name])
            if not _PLAIN_LIBRARY.fullmatch(package.lstrip("_")):
                self._may_look_outside = True
        return library

    def _kind(self, value: Any) -> str:
        return "parameters" if isinstance(value, Parameters) else type(value).__name__

    def _digest_alone(self, value: Any) -> str:
        walk = PresentWalk(self._findings, self._labels)
        digest = walk.digest((Named(self._variable, value),))
        self._may_look_outside |= walk._may_look_outside
        return digest


def _decides_nothing(value: Any) -> bool:
    """Whether it is a lock, an annotation, or a file that is only written to."""
    if isinstance(value, io.IOBase):
        return value.closed or value in (sys.stdout, sys.stderr) or not value.readable()
    return isinstance(value, (*_LOCKS, UnionType))


def _contents(value: Any) -> Any:
    """Of the few kinds of object that we can read without their help; None for any other."""
    if type(value) in copyreg.dispatch_table:  # such as a compiled pattern, or `np.tanh`
        return copyreg.dispatch_table[type(value)](value)
    if isinstance(value, MappingView):
        return tuple(value)  # type: ignore[arg-type]
    if isinstance(value, memoryview):
        return value.format, value.shape, value.tobytes()
    return None
