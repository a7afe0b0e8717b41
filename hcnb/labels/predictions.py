"""Reading and checking what a user says about a classifier: its predictions, and their groups."""

import json
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from hcnb.labels.classes import Classes, ClassName, class_name
from hcnb.labels.items import pack, plain, unpack
from hcnb.labels.ledger import Ledger, shown
from hcnb.plumbing.checks import as_array, brief, is_column, refuse
from hcnb.plumbing.groups import indices_by_part, read_groups
from hcnb.plumbing.matching import index_of, is_default, match_rows, may_number_rows, unused_index

MAX_GROUPS = 1000


def read_predictions(source: str, predictions: Any) -> tuple[np.ndarray, list[ClassName]]:
    """Return each item's class as a number, and the name that each number stands for."""
    if hasattr(predictions, "detach"):
        predictions = as_array(source, predictions)
    if isinstance(predictions, list | tuple):
        predictions = pd.Series([plain(value) for value in predictions], dtype=object)
    if isinstance(predictions, pd.DataFrame | range):
        predictions = np.asarray(predictions)
    shape = tuple(getattr(predictions, "shape", ()))
    if not is_column(shape):
        raise ValueError(
            f"{source} has shape {shape}: it needs one predicted class for each item, and no scores"
        )
    column = pd.Series(predictions[:, 0] if len(shape) == 2 else predictions)
    codes, values = pd.factorize(column, use_na_sentinel=False)
    names = [class_name(value) for value in values]
    if None in names:
        position = int((codes == names.index(None)).argmax())
        raise ValueError(f"{source} has no class at position {position}: it needs a text or number")
    return codes, [name for name in names if name is not None]


def number_of_positive(positive: Any, names: Classes) -> int | None:
    if positive is None:
        return None
    name = class_name(positive)
    if name is None:
        raise refuse("positive", positive, "one class, as a text or a number")
    number = names.number_of(name)
    if number is not None:
        return number
    if len(names.names) > 1:
        raise ValueError(
            f"the positive class {shown(name)} is not one of the classes "
            f"{brief(repr(names.names))}. If it is spelt right and the model never predicts it, "
            "list it in classes= (--class on the command line)"
        )
    return names.add(name)  # a model that flags nothing has only the other class


def checked_groups(groups: Any, size: int) -> tuple[dict[str, Any] | None, list[np.ndarray]]:
    """Return the groups as the ledger keeps them, and the positions in each. Both go by name."""
    if groups is None:
        return None, [np.arange(size)]
    codes, names = read_groups(groups, size, MAX_GROUPS)
    by_name = np.argsort([str(name) for name in names], kind="stable")
    group_of = by_name.argsort()[codes]
    # The names go through JSON now, so that they are the same before and after a save.
    as_json = json.dumps(names[by_name].tolist(), default=lambda name: str(plain(name)))
    columns = getattr(groups, "columns", [getattr(groups, "name", None)])
    stored = {
        "columns": [column for column in columns if isinstance(column, str)],
        "names": json.loads(as_json),
        "of": pack(group_of),
    }
    return stored, indices_by_part(unpack(stored["of"]), len(names))


def read_other_predictions(predictions: Any, ledger: Ledger) -> np.ndarray:
    """Return another model's class number for each item, or -1 for a class that the audit lacks."""
    source = "other_predictions"
    if isinstance(predictions, Mapping):
        predictions = pd.Series(predictions).rename_axis("id")
    index = index_of(predictions)
    positions = None
    if index is not None and not may_number_rows(index):
        positions = ledger.positions(source, index.tolist())
    elif (ledger.settings["model"]["source"] or {}).get("is_reordered"):
        raise ValueError(
            "hcnb audit start sorted these items by id, so other_predictions must carry ids: "
            "pass pd.Series(predictions, index=ids)"
        )
    elif index is not None:
        if is_default(index) and not ledger.items.are_numbered:  # such as a sheet in any order
            raise ValueError(unused_index(source, has_ids=True))
        (predictions,) = match_rows({source: predictions}, ledger.items.index, strict=True)
    codes, names = read_predictions(source, predictions)
    size = ledger.items.size
    if len(codes) != size or (positions is not None and len(set(positions)) != size):
        raise ValueError(f"{source} needs one class for each of the audit's {size:,} items")
    ledger.refresh()
    classes = Classes(ledger.classes)
    numbers = [classes.number_of(name) for name in names]
    if set(numbers) == {None}:
        raise ValueError(
            f"{source} has classes like {shown(names[0])}, and none of the audit's, which are "
            f"{brief(repr(classes.names))}: spell them alike"
        )
    other = np.array([-1 if number is None else number for number in numbers])[codes]
    return other if positions is None else other[np.argsort(positions)]
