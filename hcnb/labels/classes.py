"""Class names, and which of them a label means, however it was typed or saved."""

import unicodedata
from collections.abc import Iterable
from decimal import Decimal
from fractions import Fraction
from typing import Any

import numpy as np
import pandas as pd

from hcnb.labels.items import plain
from hcnb.labels.ledger import CANNOT_LABEL
from hcnb.plumbing.checks import refuse
from hcnb.plumbing.text import read_number

ClassName = str | int | float | bool


def is_blank(label: Any) -> bool:
    if isinstance(label, str):
        return not label.strip()
    return np.ma.is_masked(label) or (np.ndim(label) == 0 and bool(pd.isna(label)))


def is_cannot_label(label: Any) -> bool:
    return isinstance(label, str) and label.strip().casefold() == CANNOT_LABEL


def class_name(value: Any) -> ClassName | None:
    """The value as JSON can keep it, or None if it cannot name a class."""
    value = plain(value)
    if type(value) in (int, bool):  # the commonest case, which needs none of the slow checks
        return value
    if isinstance(value, Decimal | Fraction):  # as from a database
        value = float(value)
    if not isinstance(value, ClassName) or is_blank(value):
        return None
    if isinstance(value, float) and not np.isfinite(value):
        return None
    if isinstance(value, float) and value.is_integer():
        return int(value)
    return value


def as_number(text: str) -> Decimal | str:
    """What a spreadsheet makes of a text: 3, 3.0, 3,0 and 003 are all one number."""
    number = read_number(text)
    return text if number is None else number


def spelling(name: ClassName) -> str:
    """Two names that differ only in how their accents are encoded are one class."""
    return unicodedata.normalize("NFC", str(name))


def loose_spelling(name: ClassName) -> Decimal | str:
    """What is left of a name once case, spaces around it and the form of a number are ignored."""
    text = spelling(name).strip().casefold()
    return as_number({"true": "1", "false": "0"}.get(text, text))


class Classes:
    """A list of class names. Each has a number, which is its place in the list."""

    def __init__(self, names: Iterable[ClassName] = ()) -> None:
        self.names: list[ClassName] = []
        self._by_text: dict[str, int] = {}
        self._by_spelling: dict[str, int] = {}
        self._by_loose_spelling: dict[Decimal | str, list[int]] = {}
        for name in names:
            self._append(name)

    def _append(self, name: ClassName) -> int:
        number = len(self.names)
        self.names.append(name)
        self._by_text[str(name)] = number
        self._by_spelling.setdefault(spelling(name), number)
        self._by_loose_spelling.setdefault(loose_spelling(name), []).append(number)
        return number

    def add(self, name: ClassName) -> int:
        """Add the class unless it is already here, and return its number."""
        if spelling(name) in self._by_spelling:
            return self._by_spelling[spelling(name)]
        return self._append(name)

    def declare(self, classes: Any) -> None:
        """Add the classes that a user has listed in the argument `classes`."""
        allowed = "a list of class names, each a text or a number"
        if isinstance(classes, str):
            classes = [classes]
        if not isinstance(classes, Iterable):
            raise refuse("classes", classes, allowed)
        for value in classes:
            name = class_name(value)
            if name is None:
                raise refuse("classes", classes, allowed)
            self.add(name)

    def number_of(self, label: Any) -> int | None:
        """The number of the class that a label means, or None if that is unclear.

        An exact name wins. Failing that, the label must loosely match one class and no other.
        """
        name = label if type(label) is str else class_name(label)
        if name is None:
            return None
        if str(name) in self._by_text:
            return self._by_text[str(name)]
        if spelling(name) in self._by_spelling:
            return self._by_spelling[spelling(name)]
        alike = self._by_loose_spelling.get(loose_spelling(name), [])
        return alike[0] if len(alike) == 1 else None

    def name_of(self, label: Any, otherwise: Any = None) -> Any:
        """The name of the class that `number_of` finds, or `otherwise` if it finds none."""
        number = self.number_of(label)
        return otherwise if number is None else self.names[number]
