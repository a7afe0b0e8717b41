"""Read arrays, a Dataset or a DataLoader once, in one fixed order."""

import copy
import math
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, suppress
from itertools import zip_longest
from numbers import Integral, Real
from typing import IO, Any, NamedTuple

import numpy as np
import torch
from torch.utils import data as torch_data
from torch.utils._pytree import tree_leaves

from hcnb.models.batch import LABEL_KEYS, Batch, split_batch
from hcnb.plumbing.checks import as_array, brief
from hcnb.plumbing.matching import index_of
from hcnb.plumbing.progress import progress

Data = tuple[Any, ...] | list[Any] | Mapping[str, Any] | torch_data.Dataset | torch_data.DataLoader
_READ_BATCH = 64


class Segment(NamedTuple):
    """Consecutive points of one shape. Padding them further could change a model's outputs."""

    inputs: Batch
    labels: torch.Tensor


def check_size(data: Data, name: str, max_points: float) -> None:
    """Refuse too many points before reading any. A stream of unknown length is checked as read."""
    parts: list[Any] = [data]
    if isinstance(data, torch_data.DataLoader):
        is_stream = isinstance(data.dataset, torch_data.IterableDataset)
        parts = [data.dataset if is_stream else data.sampler]
    elif isinstance(data, tuple | list | Mapping):
        parts = [*data.values()] if isinstance(data, Mapping) else [*data[:1], *data[-1:]]
    for part in parts:
        with suppress(TypeError):
            _check_count(len(part), name, max_points)


def _check_count(count: int, name: str, max_points: float) -> None:
    if count > max_points:
        raise ValueError(f"{name} has {count:,} points or more: the limit is {max_points:,}")


def read_data(
    data: Data, max_bytes: float = math.inf, max_points: float = math.inf, max_inputs: float = 1
) -> list[Segment]:
    """A loader's batches go to disk beyond `max_bytes`."""
    if type(data) is torch_data.TensorDataset:  # a subclass may transform its items
        data = data.tensors
    if isinstance(data, torch_data.Dataset):
        data = torch_data.DataLoader(data, _READ_BATCH)
    with torch.device("cpu"):  # whatever the default device is
        if isinstance(data, torch_data.DataLoader):
            if data.collate_fn is torch_data.default_collate:  # it never gives a list of rows
                max_inputs = math.inf
            segments = _join(_batches(data), max_bytes, max_points, max_inputs)
        else:
            segments = [Segment(*split_batch(data, max_inputs))]
    if not (segments and len(segments[0].labels)):
        raise ValueError("data has 0 points: it must have at least 1")
    return segments


def _join(
    batches: Iterable[Any], max_bytes: float, max_points: float, max_inputs: float
) -> list[Segment]:
    """Join batches into segments. Each input, and the labels, has one buffer that they view."""
    runs: list[tuple[int, list[torch.Size]]] = []  # each segment's points, and its rows' shapes
    structure = None
    layout = None  # the first batch decides it, since a short last one may be square
    buffers: list[_Buffer] = []
    count = 0
    size = 0
    with ExitStack() as files:
        for batch in progress("Reading", iter(batches), unit="batch"):
            inputs, labels = split_batch(batch, max_inputs, layout)
            tensors = [*inputs.tensors, labels]
            if structure is None:
                structure = inputs.structure
                layout = inputs.tree
                buffers = [_Buffer(files) for _ in tensors]
            if inputs.structure != structure:
                raise ValueError("data has batches with different inputs: give all the same ones")
            if not len(labels):
                continue
            count += len(labels)
            _check_count(count, "data", max_points)
            size += sum(tensor.nbytes for tensor in tensors)
            for buffer, tensor in zip(buffers, tensors, strict=True):
                buffer.append(tensor, to_disk=size > max_bytes)
            shapes = [tensor.shape[1:] for tensor in tensors]
            rows = len(labels)
            if runs and runs[-1][1] == shapes:  # the batch continues the last segment
                rows += runs.pop()[0]
            runs.append((rows, shapes))
        if not (runs and structure):
            return []
        columns = [
            buffer.views([(rows, *shapes[place]) for rows, shapes in runs])
            for place, buffer in enumerate(buffers)
        ]
    return [Segment(Batch([*row[:-1]], structure), row[-1]) for row in zip(*columns, strict=True)]


class _Buffer:
    """Flat tensors joined in memory, or in a nameless file that lasts as long as its views."""

    def __init__(self, files: ExitStack) -> None:
        self._files = files
        self._held: list[torch.Tensor] = []
        self._file: IO[bytes] | None = None

    def append(self, tensor: torch.Tensor, to_disk: bool) -> None:
        self._held.append(tensor.flatten().clone())  # a stream may reuse its buffers
        if not to_disk:
            return
        if self._file is None:
            self._file = self._files.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
            self._dtype = tensor.dtype
        try:
            for part in self._held:
                if part.dtype != self._dtype:
                    raise ValueError(f"data mixes {self._dtype} and {part.dtype}: use one")
                self._file.write(part.cpu().view(torch.uint8).numpy().data)
            self._file.flush()
        except OSError as error:
            error.add_note(f"while copying the data to {tempfile.gettempdir()}; TMPDIR moves it")
            raise
        self._held.clear()

    def views(self, shapes: list[tuple[int, ...]]) -> list[torch.Tensor]:
        if self._file is None:
            flat = torch.cat(self._held)
            self._held.clear()
        else:
            flat = torch.from_numpy(np.memmap(self._file, np.uint8)).view(self._dtype)
        parts = flat.split([math.prod(shape) for shape in shapes])
        return [part.view(shape) for part, shape in zip(parts, shapes, strict=True)]


def _batches(loader: torch_data.DataLoader) -> Iterator[Any]:
    """What the loader yields, without its shuffling or `drop_last`."""
    has_own_iter = type(loader).__iter__ is not torch_data.DataLoader.__iter__
    order = None
    if not isinstance(loader.dataset, torch_data.IterableDataset):
        order = _sampled_points(loader)

    def collate(items: Any) -> Any:
        for value in tree_leaves(items):  # torch would drop a mask
            if isinstance(value, np.ma.MaskedArray):
                as_array("data", value)
        if loader.collate_fn is not torch_data.default_collate:
            return loader.collate_fn(items)
        try:
            return loader.collate_fn(items if has_own_iter else [*map(_with_arrays, items)])
        except (RuntimeError, TypeError) as error:
            raise ValueError(
                f"data has items that do not stack ({brief(str(error))}): pass a DataLoader "
                "with the collate_fn that pads them"
            ) from None

    batch_size = None
    if loader.batch_sampler is not None:
        batch_size = getattr(loader.batch_sampler, "batch_size", _READ_BATCH)
    plain = torch_data.DataLoader(loader.dataset, batch_size, sampler=order, collate_fn=collate)
    # A subclass may transform its batches, so it is given the plain loader's settings.
    in_order = copy.copy(loader)
    vars(in_order).update(vars(plain))
    if order is None or not has_own_iter:
        yield from in_order
        return
    # Its own `__iter__` may never end, or draw on an iterator that it made before.
    expected = plain.batch_sampler or [[point] for point in order]
    for batch, items in zip_longest(in_order, expected):
        if batch is None or items is None or len(split_batch(batch, math.inf)[1]) != len(items):
            raise ValueError(
                f"data is a {type(loader).__name__} whose own __iter__ repeats or skips points: "
                "pass its Dataset, or the (inputs, labels) that it should give"
            )
        yield batch


def _with_arrays(item: Any) -> Any:
    """The item with its lists of numbers as tensors, since torch would transpose such lists."""

    def convert(node: Any, may_be_several: bool = False) -> Any:
        if isinstance(node, Mapping):
            return {key: convert(value, key not in LABEL_KEYS) for key, value in node.items()}
        if may_be_several and isinstance(node, tuple | list):
            is_numbers = all(isinstance(leaf, Real) for leaf in tree_leaves(node))
            if isinstance(node, tuple) or not is_numbers:
                return [convert(part, True) for part in node]
        is_sequence = isinstance(node, tuple | list) or index_of(node) is not None
        return torch.tensor(as_array("data", node)) if is_sequence else node

    if isinstance(item, tuple | list):
        return [convert(part, place < len(item) - 1) for place, part in enumerate(item)]
    return convert(item)


def _sampled_points(loader: torch_data.DataLoader) -> list[int]:
    sampler: Any = loader.sampler if loader.batch_sampler is None else loader.batch_sampler
    if type(sampler) is torch_data.BatchSampler and loader.batch_sampler is not None:
        sampler = sampler.sampler
    if type(sampler) is torch_data.SubsetRandomSampler:
        return sorted(map(int, sampler.indices))
    is_listed = isinstance(sampler, list | range | np.ndarray)
    if is_listed and all(isinstance(point, Integral) for point in sampler):
        return [*map(int, sampler)]
    if type(sampler) is torch_data.SequentialSampler or (
        type(sampler) is torch_data.RandomSampler
        and not sampler.replacement
        and len(sampler) == len(sampler.data_source)
    ):
        return list(range(len(sampler)))
    raise ValueError(
        f"data is a DataLoader whose {type(sampler).__name__} may repeat or skip points: "
        "pass its Dataset, or a Subset of it"
    )
