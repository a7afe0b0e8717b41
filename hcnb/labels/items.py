"""The items of a pool, their ids, and a compact form for millions of values in a file."""

import base64
import hashlib
import json
import math
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any, Self

import numpy as np
import pandas as pd

from hcnb.plumbing.checks import as_array, brief, refuse
from hcnb.plumbing.matching import is_default

Id = int | str
_BLOCK = 100_000  # ids; one block at a time is in memory as Python objects


class Items:
    """An item's position runs from 0 to size - 1. Its id is the user's name for it.

    A file keeps the ids in compressed blocks. Where it has several, they stay compressed after
    loading, and each is unpacked only while it is read.
    """

    def __init__(self, size: int, ids: pd.Index | None = None) -> None:
        self.size = size
        self.have_ids = ids is not None
        self._index = pd.RangeIndex(size) if ids is None else ids  # None while still compressed

    @classmethod
    def checked(cls, ids: Any, size: int) -> Self:
        if ids is None:
            return cls(size)
        allowed = f"{size:,} distinct integers or strings, one for each item, in the items' order"
        if isinstance(ids, str | Mapping | set | frozenset) or not isinstance(ids, Iterable):
            raise refuse("ids", ids, allowed)
        index = pd.Index(as_array("ids", ids) if hasattr(ids, "detach") else ids)
        if isinstance(index, pd.CategoricalIndex):
            index = index.astype(object)
        index = index.infer_objects()
        if len(index) != size or index.inferred_type not in ("integer", "string") or index.hasnans:
            raise ValueError(
                f"ids has {len(index):,} {index.inferred_type} values: it needs {allowed}"
            )
        if not index.is_unique:
            repeated = brief(str(index[index.duplicated()][0]))
            raise ValueError(f"ids repeats {repeated}: it needs {allowed}")
        return cls(size, index)

    @classmethod
    def from_blocks(cls, size: int, blocks: list[str] | None) -> Self:
        items = cls(size)
        if blocks is not None:
            items.have_ids = True
            items.blocks = blocks
            items._index = pd.Index(_read_block(blocks[0])) if len(blocks) == 1 else None
        return items

    @cached_property
    def are_numbered(self) -> bool:
        """Whether each id is the item's position."""
        return self._index is not None and is_default(self._index)

    @cached_property
    def blocks(self) -> list[str] | None:
        """The ids as a file keeps them."""
        if not self.have_ids:
            return None
        return [_write_block(ids) for ids in self._lists()]

    @cached_property
    def digest(self) -> str:
        """The SHA-256 of the ids, in their order."""
        content = hashlib.sha256()
        for ids in self._lists():
            content.update(json.dumps(ids).encode())
        return content.hexdigest()

    def are_same(self, other: "Items") -> bool:
        if self.size != other.size:
            return False
        # Two versions of zlib may compress the same ids differently.
        return self.blocks == other.blocks or self.digest == other.digest

    @property
    def index(self) -> pd.Index:
        """All the ids at once."""
        if self._index is None:
            return pd.Index([name for block in self._lists() for name in block])
        return self._index

    def _lists(self) -> Iterator[list[Id]]:
        return map(self._list, range(math.ceil(self.size / _BLOCK)))

    def _list(self, block: int) -> list[Id]:
        """The ids in that block."""
        if self._index is None and self.blocks:
            return _read_block(self.blocks[block])
        return self._index[block * _BLOCK : (block + 1) * _BLOCK].tolist()

    def find(self, ids: list[Any]) -> list[int]:
        """The position of each id, or -1 for one that no item has."""
        if not ids:
            return []
        if self._index is not None:
            return self._index.get_indexer(pd.Index(ids, tupleize_cols=False)).tolist()
        found = dict.fromkeys(ids, -1)
        for block, names in enumerate(self._lists()):
            for position, name in enumerate(names, start=block * _BLOCK):
                if name in found:
                    found[name] = position
        return [found[name] for name in ids]

    def ids_at(self, positions: Sequence[int]) -> list[Id]:
        wanted = np.array(positions, np.int64)
        if self._index is not None:
            return self._index[wanted].tolist()
        found = np.empty(len(wanted), object)
        blocks, places = np.divmod(wanted, _BLOCK)
        for block in np.unique(blocks):
            is_here = blocks == block
            found[is_here] = np.array(self._list(block), object)[places[is_here]]
        return found.tolist()


def _write_block(ids: list[Id]) -> str:
    return base64.b64encode(zlib.compress(json.dumps(ids).encode(), level=1)).decode()


def _read_block(text: str) -> list[Id]:
    return json.loads(zlib.decompress(base64.b64decode(text)))


def plain(value: Any) -> Any:
    """Turn a NumPy number, or a tensor of one value, into a Python value. Keep anything else."""
    is_single = hasattr(value, "item") and math.prod(getattr(value, "shape", ())) == 1
    if is_single and not np.ma.is_masked(value):
        return value.item()
    return value


def pack(numbers: np.ndarray) -> dict[str, str]:
    """Encode whole numbers, none negative, for JSON. Each takes as few bytes as the largest."""
    kind = np.min_scalar_type(int(numbers.max(initial=0))).newbyteorder("<")
    return {"type": kind.str, "base64": base64.b64encode(numbers.astype(kind).tobytes()).decode()}


def unpack(packed: Mapping[str, str]) -> np.ndarray:
    return np.frombuffer(base64.b64decode(packed["base64"]), packed["type"])
