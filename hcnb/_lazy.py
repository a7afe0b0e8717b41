"""A package's exports, loaded on first use: torch, pandas and Matplotlib take seconds to load."""

import ast
import inspect
import sys
from importlib import import_module


class Exports:
    """The names that a package imports under `if TYPE_CHECKING:`, which is their only list."""

    def __init__(self, package: str) -> None:
        self._package = sys.modules[package]
        self.modules: dict[str, str] = {}  # each name, with the module that defines it
        statements = ast.parse(inspect.getsource(self._package)).body
        (block,) = (statement for statement in statements if isinstance(statement, ast.If))
        for line in block.body:
            assert isinstance(line, ast.ImportFrom) and line.module
            for imported in line.names:
                self.modules[imported.name] = line.module

    def load(self, name: str) -> object:
        package = self._package.__name__
        if name not in self.modules:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        if self.modules[name] == package:
            return import_module(f"{package}.{name}")
        return getattr(import_module(self.modules[name]), name)

    def listing(self) -> list[str]:
        return sorted({*vars(self._package), *self._package.__all__})
