"""How a pool reads labels: by index, by id, or as an oracle's answer."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import pandas as pd

from hcnb.labels.classes import Classes, class_name, is_cannot_label, spelling
from hcnb.labels.items import Id, plain
from hcnb.labels.ledger import Answer, Ledger, shown
from hcnb.plumbing.checks import brief, refuse, whole_number
from hcnb.plumbing.matching import index_of, is_default, match_rows

_STRAY_NUMBERS = 0.1  # the share of a first batch of names that may be numbers


class Batch(NamedTuple):
    answers: dict[int, Answer]  # the good ones, by position
    problems: list[str]  # a message for each bad one
    listed: list[int]  # the positions of both


def positions_of(ledger: Ledger, source: str, keys: list[Any]) -> list[int]:
    """The items that the keys name. A text is read as an id, and an integer as an index."""
    keys = [plain(key) for key in keys]
    if ledger.items.have_ids and any(isinstance(key, str) for key in keys):
        return ledger.positions(source, keys)
    if not ledger.asked.keys() >= set(keys) and any(_are_others_ids(ledger, keys)):
        raise ValueError(
            f"the keys of {source} may be indices from 0, or may be the pool's ids. Give the "
            "pool its ids as texts: then a text is an id, and an integer is an index"
        )
    return [whole_number(f"an index of {source}", key, 0, ledger.items.size - 1) for key in keys]


def _are_others_ids(ledger: Ledger, keys: list[Any]) -> list[bool]:
    """For each key, whether it is the id of another item than the one with that index."""
    if not ledger.items.have_ids:
        return [False] * len(keys)
    return [at not in (-1, key) for at, key in zip(ledger.find(keys), keys, strict=True)]


def check_looked_up_by_position(ledger: Ledger, source: str, labels: Any) -> None:
    """Refuse a Series that may have been looked up by id, where the pool asked by position.

    `table.label.loc[indices]` has the keys that were asked for, but other items' labels.
    """
    index = index_of(labels)
    if index is None or is_default(index) or not ledger.asked.keys() >= set(index):
        return
    if any(_are_others_ids(ledger, index.tolist())):
        raise ValueError(
            f"the index of {source} holds the indices that were asked for, which are also the ids "
            "of other items. Look the labels up by position, as table.label.iloc[indices] does, "
            "and pass dict(zip(indices, those labels))"
        )


def read_batch(ledger: Ledger, source: str, labels: Any, correct: bool = False) -> Batch:
    """A pool has no predictions to learn its classes from.

    So unless they were declared, its labels must be all names or all numbers, like earlier ones.
    """
    pairs = ledger.read_by_id(source, labels, "labels", positions_of)
    declared = Classes(ledger.classes)
    replaced = dict(pairs) if correct else {}
    earlier = [position for position in ledger.labelled() if position not in replaced]
    if earlier:
        are_names = isinstance(ledger.answers[earlier[0]], str)
    else:  # a text among numbers, such as "?", is far commoner than a number among names
        numbers = sum(isinstance(class_name(label), int) for _, label in pairs)
        are_names = numbers < _STRAY_NUMBERS * len(pairs)
    allowed = "a class name" if are_names else "a class index, from 0"
    if declared.names:
        allowed = f"one of the classes {brief(repr(declared.names))}"
    elif earlier:
        allowed += (
            f", since item {earlier[0]} has the label {shown(ledger.answers[earlier[0]])}. If the "
            "earlier labels are wrong, correct them all at once. classes= refuses such slips"
        )

    answers: dict[int, Answer] = {}
    problems = []
    disputed = set()
    is_misnumbered = False
    for position, given in pairs:
        label = plain(given)
        name = declared.name_of(label) if declared.names else _undeclared_class(label, are_names)
        if name is None and not is_cannot_label(label):
            problems.append(
                f"{source}, for item {position}, gives the label {shown(label)}: "
                f"it must be {allowed}"
            )
            is_misnumbered |= isinstance(class_name(label), int)
        elif answers.setdefault(position, name) != name:
            problems.append(f"{source} gives item {position} two different labels")
            disputed.add(position)
    if is_misnumbered and any(isinstance(name, int) for name in answers.values()):
        raise ValueError(
            f"{problems[0]}. The other labels may be numbered in the same wrong way, so none of "
            "them was taken"
        )
    for position in disputed:
        del answers[position]
    return Batch(answers, problems, [position for position, _ in pairs])


def _undeclared_class(label: Any, are_names: bool) -> Answer:
    """The label as the ledger keeps it, or None if it is not a class of the right kind."""
    name = class_name(label)
    if are_names and isinstance(name, str) and not is_cannot_label(name):
        return spelling(name).strip()
    if not are_names and isinstance(name, int) and name >= 0:
        return int(name)  # True becomes 1
    return None


def oracle_labels(answer: Any, indices: list[int], ids: list[Id]) -> Mapping[Any, Any] | pd.Series:
    """An oracle's answer is read by its keys if they name what was asked, and else in order."""
    if isinstance(answer, pd.DataFrame) and answer.shape[1] == 1:
        answer = answer.iloc[:, 0]
    index = index_of(answer)
    if isinstance(answer, Mapping) or (index is not None and not is_default(index)):
        keys = [plain(key) for key, _ in answer.items()]
        labels = [label for _, label in answer.items()]
        if not set(keys) <= set(indices) and set(keys) <= set(ids):
            index_by_id = dict(zip(ids, indices, strict=True))
            keys = [index_by_id[key] for key in keys]
        if set(keys) <= set(indices) or isinstance(answer, Mapping):  # the pool names a wrong key
            return pd.Series(labels, pd.Index(keys, name="item"), dtype=object)
    is_sequence = hasattr(answer, "__len__") and not isinstance(answer, str | set | frozenset)
    if not is_sequence or getattr(answer, "ndim", 1) == 0 or len(answer) != len(indices):
        raise refuse("oracle's answer", answer, f"{len(indices)} labels, one for each index")
    match_rows({"answer": answer}, pd.Index(indices), strict=True)
    return dict(zip(indices, answer if index is None else answer.to_numpy(), strict=True))
