"""How a pandas Series or DataFrame is matched to the items: by its index, or row by row.

Where both readings are possible and differ, it is refused. An array is always read row by row.
This module does not import pandas, which the bounds do not need.
"""

from typing import Any

import numpy as np


def match_rows(arguments: dict[str, Any], ids: Any = None, strict: bool = False) -> list[Any]:
    """Return the arguments, each with a row for each item, in one common order.

    That is the order of `ids`, if there are any. With `strict`, an index must hold either the ids
    or 0 to N - 1 in order. That is for a call that names its items, as in `next`.
    """
    matched = dict(arguments)
    given = {**arguments, "ids": ids}
    count = sum(value is not None for value in given.values())
    indexes = {name: value.index for name, value in given.items() if index_of(value) is not None}
    # With `ids=shuffled.index, groups=table.group`, the groups are looked up in the whole table.
    is_lookup = indexes.keys() == {"groups"} and hasattr(ids, "get_indexer") and ids.name is None
    by_id = [name for name, index in indexes.items() if _holds_the_ids(name, index, ids, is_lookup)]
    for name in by_id:
        matched[name] = arguments[name].loc[_as_index(ids)]
        del indexes[name]

    # The others are read row by row, so no index may say otherwise.
    ids_have_no_index = ids is not None and "ids" not in indexes
    is_alone_among_arrays = len(indexes) == 1 and count > 1
    for name, index in indexes.items():
        for other, theirs in indexes.items():
            if not index.equals(theirs):
                raise ValueError(
                    f"{name} and {other} have different indexes, or the same in different orders: "
                    "reindex one like the other, or pass arrays to match them row by row"
                )
        # The index seems meant to hold the ids if another one does, or if it is not row numbers.
        if ids_have_no_index and (by_id or not may_number_rows(index)):
            raise ValueError(unused_index(name, has_ids=True))
        if is_default(index):
            continue
        if strict:
            raise ValueError(unused_index(name, has_ids=ids is not None))
        if is_alone_among_arrays and _is_shuffled(index):
            raise ValueError(
                f"the index of {name} holds 0 to N - 1, shuffled. If its rows are in the same "
                f"order as the other arguments, pass {name}.to_numpy(). If the others are still "
                f"in the order from before the shuffle, pass {name}.sort_index()"
            )
    return list(matched.values())


def _holds_the_ids(name: str, index: Any, ids: Any, is_lookup: bool) -> bool:
    if ids is None:
        return False
    beside = index_of(ids)
    if _same_labels(index, beside) and index.names == beside.names:
        return False  # it is just another column of the table that has the column of ids
    names = _as_index(ids)
    if index.equals(names):
        return True
    if not _same_labels(index, names):
        return False
    if may_number_rows(index) and _is_shuffled(index) and not is_lookup:
        raise ValueError(
            f"the index of {name} may hold the ids in another order, or may only number its rows. "
            f'If it holds the ids, name it: {name}.rename_axis("id"). If the rows are in the '
            f"order of the ids, pass {name}.to_numpy()"
        )
    return True


def unused_index(name: str, has_ids: bool) -> str:
    """The message for an index that cannot be matched to the items."""
    if has_ids:
        return (
            f"the index of {name} does not name exactly the items that it is about. Index it by "
            f"those, or pass {name}.to_numpy() if its rows are in their order"
        )
    return (
        f"{name} has an index of its own, but this call would number the items from 0. If the call "
        f"takes ids, name the items with ids={name}.index or with a column of distinct ids. To "
        f"number them, pass {name}.to_numpy(), and look them up with .iloc"
    )


def _as_index(ids: Any) -> Any:
    import pandas as pd  # the caller has passed a pandas object, so it is loaded

    return ids if isinstance(ids, pd.Index) else pd.Index(ids)


def index_of(values: Any) -> Any:
    """The index of a pandas object, or None for anything else."""
    return values.index if hasattr(values, "iloc") else None


def is_default(index: Any) -> bool:
    """Whether it is 0, 1, 2 and so on, which pandas uses where nobody gave an index."""
    if not len(index):
        return True
    is_rising = _has_integers(index) and index.is_monotonic_increasing and index.is_unique
    return bool(is_rising and index[0] == 0 and index[-1] == len(index) - 1)


def may_number_rows(index: Any) -> bool:
    """Whether pandas may have made it up. Sorting, sampling and filtering keep such numbers."""
    return index.name is None and _has_integers(index)


def _has_integers(index: Any) -> bool:
    return index.inferred_type == "integer"


def _is_shuffled(index: Any) -> bool:
    return _has_integers(index) and np.array_equal(np.sort(index), np.arange(len(index)))


def _same_labels(one: Any, other: Any) -> bool:
    if other is None or len(one) != len(other) or one.nlevels != other.nlevels:
        return False
    if _has_integers(one) != _has_integers(other):  # it spares a search of millions of ids
        return False
    return bool(one.equals(other) or (one.isin(other).all() and other.isin(one).all()))
