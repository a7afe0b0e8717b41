"""A digest of a user's function and of all that it refers to, to name what it computes.

It reads the code that is loaded, not the files, which may have been edited since.
There are two digests. `fingerprint` names new results. `first_fingerprint` follows hcnb's first
rules, and serves only to find what was stored under them.
"""

import copyreg
import dis
import hashlib
import inspect
import io
import re
import sys
import threading
import warnings
import weakref
from collections.abc import Iterable, Iterator, Mapping, MappingView
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache, cached_property, partialmethod
from importlib.metadata import distributions
from itertools import pairwise
from pathlib import Path
from types import CodeType, FunctionType, MappingProxyType, MethodType, ModuleType, UnionType
from typing import Any, NamedTuple

import numpy as np

from hcnb import __version__
from hcnb._files import array_digest
from hcnb.experiments._parameters import Parameters, is_own

# Python fills these in, some of them only on first use.
_BOOKKEEPING = {"__dict__", "__weakref__", "__slotnames__", "__annotations__", "__firstlineno__"}
_BOOKKEEPING |= {"_abc_impl"}
_ANNOTATIONS = {"__annotate__", "__annotate_func__", "__annotations_cache__"}  # of Python 3.14
# A job gets one checkpoint and its notebook all of them, so these count only if code names them.
_OF_THE_SWEEP = {"checkpoints", "seed", "study", "sigma", "draws", "delta", "recompute", "device"}
_OF_THE_SWEEP |= {"data_dir", "output_dir", "sweep_only"}

_GLOBAL_LOADS = ("LOAD_GLOBAL", "LOAD_NAME")
_ATTRIBUTE_LOADS = ("LOAD_ATTR", "LOAD_METHOD")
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
_PLAIN_LIBRARIES = {"torch", "torchvision", "einops", "numpy", "scipy", "sklearn", "hcnb", "tqdm"}
_PLAIN_LIBRARIES |= {"abc", "builtins", "collections", "copy", "copyreg", "dataclasses", "enum"}
_PLAIN_LIBRARIES |= {"argparse", "functools", "itertools", "math", "operator", "random", "types"}
_PLAIN_LIBRARIES |= {"contextlib", "reprlib", "thread", "typing", "warnings"}
_DECIDE_NOTHING = (type(threading.Lock()), type(threading.RLock()), UnionType)

# The first rules named our own objects by their modules. These are the modules of that time.
_FIRST_MODULES = {
    "hcnb._bounds.bounds": ("risk_bounds",),
    "hcnb._bounds.coreset": ("frank_wolfe",),
    "hcnb._bounds.distributions": ("Ellipsoid",),
    "hcnb._bounds.holdout": ("holdout_bound",),
    "hcnb._bounds.rate": ("rate_constants",),
    "hcnb._labels.audit": ("Audit",),
    "hcnb._labels.plan": ("plan_audit",),
    "hcnb._labels.pool": ("label_pool",),
    "hcnb._posterior.certify": ("certify",),
    "hcnb._posterior.hessian": ("diagonal_hessian",),
    "hcnb._posterior.losses": ("loss_matrix",),
    "hcnb._posterior.posterior": ("fit_posterior",),
    "hcnb.experiments._cache": ("map_chunks",),
    "hcnb.experiments._data": ("load_data", "Images"),
    "hcnb.experiments._parameters": ("parameters",),
    "hcnb.experiments._pipeline": ("train_mlp", "train_muscle"),
    "hcnb.experiments._replays": ("replay_audits",),
    "hcnb.experiments._runs": ("add_bounds", "paper_scale", "risks", "study", "sweep"),
}
# At that time, each notebook's parameters had a class of their own.
_FIRST_CLASSES = {
    "theory": "TheoryParameters",
    "mnist": "ExperimentParameters",
    "cifar100": "CifarParameters",
    "ablations": "AblationParameters",
}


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


class Named(NamedTuple):
    """A value, with the name that a warning gives it. The name does not enter the digest."""

    name: str
    value: Any


def fingerprint(
    *values: object, findings: Findings | None = None, labels: Mapping[int, str] | None = None
) -> str:
    """Follows globals, closures, defaults, imports and classes, up to installed libraries.

    An object whose id is in `labels` is not followed: its label stands for it.
    """
    return _Walk(findings or Findings(), labels or {}).digest(values)


def first_fingerprint(*values: object) -> str:
    """The digest by the first rules. Stored results have it in their names, so it never changes."""
    return _FirstWalk().digest(values)


class _FirstWalk:
    """The first rules. An improvement belongs in `_Walk`."""

    def __init__(self) -> None:
        self.content = hashlib.sha256()
        self.names: set[str] = set()  # all that any of the code names, but `random.seed`
        self.parameters: list[Parameters] = []
        self._seen: dict[int, tuple[int, object]] = {}  # the objects too, so that no id is reused

    def digest(self, values: tuple) -> str:
        self.add(values)
        self._finish()
        return self.content.hexdigest()

    def _finish(self) -> None:
        """Adds what depends on the names in all of the code."""
        unread = _OF_THE_SWEEP - self.names
        for params in self.parameters:
            values = [(name, value) for name, value in vars(params).items() if name not in unread]
            if is_own(params.NOTEBOOK):
                values.append(("_name", params.NOTEBOOK))
            self.add(values)

    def add(self, value: Any) -> None:
        if value is None or type(value) in (bool, int, float, complex, str, bytes):
            self.content.update(f"{value!r};".encode(errors="backslashreplace"))
        elif type(value) is tuple:
            self.add(f"{len(value)} parts")
            for part in value:
                self.add(part)
        elif type(value) in (set, frozenset):  # their order differs between processes
            self.add(("set", *sorted(map(self._digest_alone, value))))
        elif id(value) in self._seen:
            place, _ = self._seen[id(value)]
            self.add(("seen", place))
        else:
            self._seen[id(value)] = (len(self._seen), value)
            self.add((self._kind(value), self._parts(value)))

    def _digest_alone(self, value: Any) -> str:
        return first_fingerprint(value)

    def _kind(self, value: Any) -> str:
        if isinstance(value, Parameters):
            return _FIRST_CLASSES.get(value.NOTEBOOK, "OwnParameters")
        return type(value).__name__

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
            self.parameters.append(value)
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

    def _origin(self, module: str | None, name: str) -> str | None:
        """The library that defines `name`, with its version; None for the user's own code."""
        if _package(module) == "hcnb":
            for first_module, names in _FIRST_MODULES.items():
                if name.partition(".")[0] in names:
                    return _library(first_module)
        return _library(module)

    def _of_function(self, function: FunctionType) -> tuple:
        code = function.__code__
        closure = []
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            with suppress(ValueError):  # not assigned yet
                closure.append(Named(name, cell.cell_contents))
        library = self._origin(function.__globals__.get("__name__"), function.__qualname__)
        if library:  # a library's decorator keeps the user's function in its closure
            is_wrapper = "<locals>" in code.co_qualname
            kept = tuple(each.value for each in closure) if is_wrapper else ()
            return library, function.__qualname__, kept
        defaults = function.__defaults__, function.__kwdefaults__, vars(function)
        referenced = self._referenced(code, function.__globals__)
        return code, defaults, self._variables(closure), referenced

    def _variables(self, variables: Iterable[Named]) -> tuple:
        return tuple(variable.value for variable in variables)

    def _of_code(self, code: CodeType) -> tuple:
        for before, step in pairwise(dis.get_instructions(code)):
            if before.argval != "random":
                self.names.add(str(step.argval))
        arguments = code.co_argcount, code.co_kwonlyargcount, code.co_varnames
        return code.co_code, code.co_exceptiontable, code.co_consts, code.co_names, arguments

    def _of_module(self, module: ModuleType) -> tuple:
        return module.__name__, self._origin(module.__name__, "") or _definitions(vars(module))

    def _of_class(self, kind: type) -> tuple:
        library = self._origin(kind.__module__, kind.__qualname__)
        return kind.__qualname__, library or (kind.__bases__, *self._attributes(kind))

    def _attributes(self, kind: type) -> list[tuple[str, Any]]:
        return [(name, value) for name, value in vars(kind).items() if name not in _BOOKKEEPING]

    def _of_instance(self, value: Any) -> tuple:
        """What a copy of it would be made from."""
        try:
            reduced = value.__reduce_ex__(4)
        except Exception:  # each library raises a kind of its own
            return self._of_uncopyable(value)
        if isinstance(reduced, str):
            return reduced, getattr(value, "__wrapped__", None)
        contents = (items and tuple(items) for items in reduced[3:5])  # of a list or a dict
        return *reduced[:3], *contents

    def _of_uncopyable(self, value: Any) -> tuple:
        return type(value), getattr(value, "__dict__", None)

    def _referenced(self, code: CodeType, namespace: dict[str, Any]) -> tuple:
        """The globals that it reads and the modules that it imports, in nested code too."""
        found = []
        constants = []
        steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
        for place, step in enumerate(steps):
            if step.opname in _GLOBAL_LOADS:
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

    def _global(self, name: str, namespace: dict[str, Any], attributes: Iterator[str]) -> Any:
        return namespace.get(name)


class _Walk(_FirstWalk):
    """The present rules. They see more of what decides a result, and less of what does not."""

    def __init__(self, findings: Findings, labels: Mapping[int, str]) -> None:
        super().__init__()
        self._findings = findings
        self._labels = labels
        self._variable = "an argument"  # the name of what is being walked, for a warning
        self._may_look_outside = False
        # These count only if the code may read them, which is known at the end.
        self._docstrings: list[str | None] = []
        self._helper_modules: list[ModuleType] = []

    def _finish(self) -> None:
        if self._may_look_outside:
            self._findings.may_look_outside = True
            for module in self._helper_modules:  # the list grows as they are walked
                self.add(module)
        if self.names & _DOCSTRING_READERS:
            self.add(tuple(self._docstrings))
        super()._finish()

    def add(self, value: Any) -> None:
        if type(value) is Named:
            outer = self._variable
            self._variable = value.name
            self.add(value.value)
            self._variable = outer
        elif id(value) in self._labels:
            super().add(("labelled", self._labels[id(value)]))
        else:
            super().add(value)

    def _digest_alone(self, value: Any) -> str:
        walk = _Walk(self._findings, self._labels)
        digest = walk.digest((Named(self._variable, value),))
        self._may_look_outside |= walk._may_look_outside
        return digest

    def _kind(self, value: Any) -> str:
        return "parameters" if isinstance(value, Parameters) else type(value).__name__

    def _origin(self, module: str | None, name: str) -> str | None:
        if _package(module) == "hcnb":
            return f"hcnb {__version__}"  # with no module, so that our code can move
        library = _library(module)
        if library:
            self._note_use([name])
            self._may_look_outside |= _package(module).lstrip("_") not in _PLAIN_LIBRARIES
        return library

    def _note_use(self, names: Iterable[str]) -> None:
        for name in names:
            if _FILE_READER.fullmatch(name):
                self._findings.may_read_files = True
                self._may_look_outside = True
            elif name in _SEARCHING_ATTRIBUTES:
                self._may_look_outside = True

    def _of_function(self, function: FunctionType) -> tuple:
        if not _library(function.__globals__.get("__name__")):
            self._docstrings.append(function.__doc__)
        return super()._of_function(function)

    def _variables(self, variables: Iterable[Named]) -> tuple:
        return tuple(variables)

    def _of_code(self, code: CodeType) -> tuple:
        """Its instructions. None of them loads a function's docstring, so that is left out."""
        self._note_use(code.co_names)
        instructions: list[tuple] = []
        previous = None
        for step in dis.get_instructions(code):
            if step.opname == "STORE_NAME" and step.argval in ("__doc__", "__firstlineno__"):
                instructions.pop()  # it loaded that value, for a class within a function
                if step.argval == "__doc__":
                    self._docstrings.append(str(previous))
                continue
            if previous != "random":
                self.names.add(str(step.argval))
            previous = step.argval
            if step.opcode in dis.hasconst:
                instructions.append((step.opname, code.co_consts[step.arg or 0]))
            else:
                instructions.append((step.opname, step.arg))
        starred = code.co_flags & (inspect.CO_VARARGS | inspect.CO_VARKEYWORDS)
        arguments = code.co_argcount, code.co_kwonlyargcount, code.co_varnames, starred
        return tuple(instructions), code.co_exceptiontable, code.co_names, arguments

    def _of_module(self, module: ModuleType) -> tuple:
        library = self._origin(module.__name__, "")
        if library:
            return module.__name__, library
        definitions = _definitions(vars(module))
        named = [(name, Named(f"{module.__name__}.{name}", value)) for name, value in definitions]
        return module.__name__, tuple(named)

    def _of_class(self, kind: type) -> tuple:
        if not _library(kind.__module__):
            self._docstrings.append(kind.__doc__)
            return super()._of_class(kind)
        if _package(kind.__module__) == "hcnb":
            return super()._of_class(kind)  # its bases are private
        patches = tuple(_patches(kind))
        if patches:
            self._findings.is_beyond_first_rules = True
        return super()._of_class(kind), kind.__bases__, patches

    def _attributes(self, kind: type) -> list[tuple[str, Any]]:
        return [
            (name, Named(f"{kind.__name__}.{name}", value))
            for name, value in super()._attributes(kind)
            if name != "__doc__" and name not in _ANNOTATIONS
        ]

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
        if type(value) in copyreg.dispatch_table:  # such as a compiled pattern, or `np.tanh`
            contents: Any = copyreg.dispatch_table[type(value)](value)
        elif isinstance(value, MappingView):
            contents = tuple(value)  # type: ignore[arg-type]
        elif isinstance(value, memoryview):
            contents = value.format, value.shape, value.tobytes()
        else:
            is_all_in_its_dict = type(value).__new__ is object.__new__ and hasattr(
                value, "__dict__"
            )
            if not is_all_in_its_dict:
                reason = f"it holds an object of type {type(value).__name__}, which has no digest"
                self._findings.unreadable.setdefault(self._variable, reason)
            return super()._of_uncopyable(value)
        # The first rules did tell apart the ufuncs that keep their name in their dict.
        if "__qualname__" not in getattr(value, "__dict__", ()):
            self._findings.is_beyond_first_rules = True
        return (contents,)

    def _global(self, name: str, namespace: dict[str, Any], attributes: Iterator[str]) -> Any:
        """For `helpers.build`, that function alone, and not the rest of its module."""
        if name in _SEARCHING_BUILTINS and name not in namespace:
            self._may_look_outside = True
        value = namespace.get(name)
        for attribute in attributes:
            if not isinstance(value, ModuleType) or attribute not in vars(value):
                break
            if _library(value.__name__):
                patches = _patches_at(value, [attribute, *attributes])
                self._findings.is_beyond_first_rules |= bool(patches)
                return Named(name, (value, *patches)) if patches else Named(name, value)
            self._helper_modules.append(value)
            value = vars(value)[attribute]
            name = f"{name}.{attribute}"
        return Named(name, value)


def _definitions(namespace: dict[str, Any]) -> tuple[tuple[str, Any], ...]:
    return tuple((name, value) for name, value in namespace.items() if not name.startswith("__"))


def _attributes_read(steps: list[dis.Instruction], place: int) -> Iterator[str]:
    """Gives "b" and "c", if the step at `place` starts the expression `a.b.c`."""
    for step in steps[place + 1 :]:
        if step.opname not in _ATTRIBUTE_LOADS:
            return
        yield step.argval


def _decides_nothing(value: Any) -> bool:
    """Whether it is a lock, an annotation, or a file that is only written to."""
    if isinstance(value, io.IOBase):
        return value.closed or value in (sys.stdout, sys.stderr) or not value.readable()
    return isinstance(value, _DECIDE_NOTHING)


def _patches(kind: type) -> Iterator[tuple[str, Any]]:
    """What has been replaced in a library's class, of which the library's version says nothing."""
    torch = sys.modules.get("torch")
    is_layer = torch is not None and issubclass(kind, torch.nn.Module)
    for name, value in list(vars(kind).items()):
        is_replaced = _is_users_code(value) or (is_layer and isinstance(value, partialmethod))
        if is_layer and name == "forward" and kind.__name__ != "Module":
            is_replaced |= getattr(value, "__qualname__", "") != f"{kind.__qualname__}.forward"
        if is_replaced:
            yield name, value
    if torch is None or kind is not torch.nn.Module:
        return
    # Any layer may call these.
    for owner in (torch, torch.Tensor):
        yield from (pair for pair in _definitions(dict(vars(owner))) if _is_users_code(pair[1]))
    for module in (torch.nn, torch.nn.functional):
        for name, value in _definitions(vars(module)):
            if _is_users_code(value) or _is_misnamed(name, value):
                yield name, value


def _patches_at(library: ModuleType, attributes: list[str]) -> list[Any]:
    """The user's own code behind an expression such as `torch.optim.SGD`."""
    value: Any = library
    for attribute in attributes:
        if isinstance(value, ModuleType):
            value = vars(value).get(attribute)
    if _is_users_code(value):
        return [value]
    if isinstance(value, type):
        return [patch for kind in value.__mro__ for patch in _patches(kind)]
    return []


def _is_misnamed(name: str, value: Any) -> bool:
    """Whether one of torch's functions or layers stands in for another, as in `F.relu = F.elu`."""
    is_function = callable(value) and name.islower() and not name.startswith("_")
    is_layer = isinstance(value, type) and issubclass(value, sys.modules["torch"].nn.Module)
    own_name = getattr(value, "__name__", "")
    return (is_function or is_layer) and own_name.replace("_", "") != name.replace("_", "")


def _is_users_code(value: Any) -> bool:
    """Whether it is a function or a class of the user's, perhaps within a decorator."""
    if issubclass(type(value), staticmethod | classmethod):
        return _is_users_code(value.__func__)
    if type(value) is FunctionType:
        if _is_users_code(vars(value).get("__wrapped__")):
            return True
        module = value.__globals__.get("__name__")  # `functools.wraps` overwrites `__module__`
    elif issubclass(type(value), type):
        module = value.__module__
    else:
        return False
    # Code that a library generates, as for a named tuple, is in no module.
    return module in sys.modules and not _library(module)


def _package(module: str | None) -> str:
    return (module or "").partition(".")[0]


@cache
def _library(module: str | None) -> str | None:
    """Its name and version, if it is installed; None for the user's own code."""
    name = _package(module)
    package = sys.modules.get(name)
    if name == "__main__" or package is None:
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
