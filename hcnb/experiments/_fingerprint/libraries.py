"""Tell a user's own code from a library's, and find what a user has patched in a library.

A library's version stands for all of its code, apart from those patches.
"""

import sys
from collections.abc import Iterator
from functools import cache, partialmethod
from importlib.metadata import distributions
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any

# This stands for hcnb in every digest. If it followed our releases, each would make users retrain.
HCNB_IN_DIGESTS = "0.1.0"


def package_of(module: str | None) -> str:
    return (module or "").partition(".")[0]


@cache
def library_of(module: str | None) -> str | None:
    """The module's name and version, if it is installed; None for the user's own code."""
    name = package_of(module)
    package = sys.modules.get(name)
    if name == "__main__" or package is None:
        return None
    folders = getattr(package, "__path__", ())  # a namespace package has no file
    place = getattr(package, "__file__", None) or next(iter(folders), "")
    if name == "hcnb":
        return f"{module} {HCNB_IN_DIGESTS}"
    if _is_installed(name, Path(place)):
        return f"{module} {getattr(package, '__version__', '')}"
    return None


def _is_installed(name: str, file: Path) -> bool:
    """This goes by where it is: a user's helper may be named like a library, or lie beside one."""
    if name in sys.stdlib_module_names and (not file.name or file.is_relative_to(sys.base_prefix)):
        return True
    if "site-packages" in file.parts or "dist-packages" in file.parts:
        return True
    folder = file.parent.parent if file.stem == "__init__" else file.parent
    for distribution in distributions(path=[str(folder)]):
        # An editable project has metadata beside it too, but no RECORD of installed files.
        installed = distribution.files if distribution.read_text("RECORD") else None
        if any(each.parts[0].partition(".")[0] == name for each in installed or ()):
            return True
    return False


def definitions(owner: ModuleType | type) -> dict[str, Any]:
    members = dict(vars(owner))  # a copy, since another thread may be importing into it
    return {name: value for name, value in members.items() if not name.startswith("__")}


def patches_at(library: ModuleType, attributes: list[str]) -> list[Any]:
    """The user's own code behind an expression such as `torch.optim.SGD`."""
    value: Any = library
    for attribute in attributes:
        if isinstance(value, ModuleType):
            value = vars(value).get(attribute)
    if _is_users_code(value):
        return [value]
    if isinstance(value, type):
        return [patch for kind in value.__mro__ for patch in patches_of(kind)]
    return []


def patches_of(kind: type) -> Iterator[tuple[str, Any]]:
    """The attributes of a library's class that have been replaced."""
    torch = sys.modules.get("torch")
    is_layer = torch is not None and issubclass(kind, torch.nn.Module)
    for name, value in list(vars(kind).items()):
        if _is_users_code(value) or (is_layer and _is_borrowed(kind, name, value)):
            yield name, value
    if torch is not None and kind is torch.nn.Module:
        yield from _patches_of_torch(torch)  # any layer may call these


def _patches_of_torch(torch: ModuleType) -> Iterator[tuple[str, Any]]:
    for owner in (torch, torch.Tensor):
        for name, value in definitions(owner).items():
            if _is_users_code(value):
                yield name, value
    for module in (torch.nn, torch.nn.functional):
        for name, value in definitions(module).items():
            if _is_users_code(value) or _is_misnamed(name, value):
                yield name, value


def _is_borrowed(layer: type, name: str, value: Any) -> bool:
    """Whether a layer has other code of torch's, as after `nn.ReLU.forward = nn.Tanh.forward`."""
    if isinstance(value, partialmethod):
        return True
    if name != "forward" or layer.__name__ == "Module":
        return False
    return getattr(value, "__qualname__", "") != f"{layer.__qualname__}.forward"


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
    return module in sys.modules and not library_of(module)
