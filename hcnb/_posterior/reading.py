"""Read a pair of arrays, a Dataset or a DataLoader once, in one fixed order."""

import copy
import math
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import chain, zip_longest
from typing import Any

import numpy as np
import torch
from torch.utils import data as torch_data
from torch.utils._pytree import tree_leaves

from hcnb._checks import as_array, check_same_order
from hcnb._progress import progress

Data = tuple[Any, ...] | list[Any] | torch_data.Dataset | torch_data.DataLoader
_ALLOWED = "data must be an (inputs, labels) pair, or a Dataset or DataLoader of such pairs"
_READ_BATCH = 64


def check_size(data: Data, name: str, max_points: float) -> None:
    """Refuse too many points before reading any. A stream of unknown length is checked as read."""
    sized: Any = data[0] if isinstance(data, tuple | list) and data else data
    if isinstance(data, torch_data.DataLoader):
        is_stream = isinstance(data.dataset, torch_data.IterableDataset)
        sized = data.dataset if is_stream else data.sampler
    with suppress(TypeError):
        _check_count(len(sized), name, max_points)


def _check_count(count: int, name: str, max_points: float) -> None:
    if count > max_points:
        raise ValueError(f"{name} has {count:,} points or more: the limit is {max_points:,}")


def read_data(
    data: Data, max_bytes: float = math.inf, max_points: float = math.inf
) -> tuple[torch.Tensor, torch.Tensor]:
    """Inputs and labels, one row a point. A loader's inputs go to disk beyond `max_bytes`."""
    if type(data) is torch_data.TensorDataset:  # a subclass may transform its items
        data = data.tensors
    if isinstance(data, torch_data.Dataset):
        data = torch_data.DataLoader(data, _READ_BATCH)
    with torch.device("cpu"):  # whatever the default device is
        if isinstance(data, torch_data.DataLoader):
            inputs, labels = _join(_batches(data), max_bytes, max_points)
        else:
            inputs, labels = _pair(data)
    if len(inputs) == 0:
        raise ValueError("data has 0 points: it must have at least 1")
    return inputs, labels


def _pair(batch: Any) -> tuple[torch.Tensor, torch.Tensor]:
    if not isinstance(batch, tuple | list) or len(batch) != 2:
        raise ValueError(f"data gives a {type(batch).__name__} that is not a pair: {_ALLOWED}")
    check_same_order(inputs=batch[0], labels=batch[1])
    try:
        inputs, labels = _tensor("inputs", batch[0]), _tensor("labels", batch[1])
    except (TypeError, ValueError, RuntimeError) as error:
        raise ValueError(f"data does not hold arrays of numbers ({error}): {_ALLOWED}") from None
    if inputs.ndim == 0 or labels.shape not in ((len(inputs),), (len(inputs), 1)):
        raise ValueError(
            f"data has inputs of shape {tuple(inputs.shape)} and labels of shape "
            f"{tuple(labels.shape)}: N inputs need labels of shape (N,) or (N, 1)"
        )
    return inputs, labels.flatten()


def _tensor(name: str, values: Any) -> torch.Tensor:
    if isinstance(values, torch.Tensor) and not torch.masked.is_masked_tensor(values):
        return values.detach()
    return torch.from_numpy(np.require(as_array(name, values), requirements=["C", "W"]))


def _join(
    batches: Iterable[Any], max_bytes: float, max_points: float
) -> tuple[torch.Tensor, torch.Tensor]:
    labels: list[torch.Tensor] = []

    def checked_inputs() -> Iterator[torch.Tensor]:
        shapes, count = set(), 0
        for inputs, some_labels in map(_pair, progress("Reading", iter(batches), unit="batch")):
            shapes.add(tuple(inputs.shape[1:]))
            if len(shapes) > 1:
                raise ValueError(
                    f"data has inputs of shapes {sorted(shapes)}: pad them to one shape"
                )
            _check_count(count := count + len(inputs), "data", max_points)
            labels.append(some_labels.clone())  # a stream may reuse its buffers
            yield inputs.clone()

    held, size, remaining = [], 0, checked_inputs()
    for part in remaining:
        held.append(part)
        if (size := size + part.nbytes) > max_bytes:
            return _on_disk(chain(held, remaining), like=part), torch.cat(labels)
    return (torch.cat(held), torch.cat(labels)) if held else (torch.empty(0), torch.empty(0))


def _on_disk(parts: Iterable[torch.Tensor], like: torch.Tensor) -> torch.Tensor:
    """Join the parts in a nameless temporary file, which lasts as long as the tensor."""
    with tempfile.TemporaryFile() as file:
        try:
            for part in parts:
                if part.dtype != like.dtype:
                    raise ValueError(f"data mixes {like.dtype} and {part.dtype} inputs: use one")
                file.write(part.cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
            file.flush()
        except OSError as error:
            error.add_note(f"while copying the data to {tempfile.gettempdir()}; TMPDIR moves it")
            raise
        mapped = torch.from_numpy(np.memmap(file, np.uint8))
    return mapped.view(like.dtype).view(-1, *like.shape[1:])


def _batches(loader: torch_data.DataLoader) -> Iterator[Any]:
    """What the loader yields, without its shuffling or `drop_last`."""
    order = None
    if not isinstance(loader.dataset, torch_data.IterableDataset):
        order = _sampled_points(loader)

    def collate(items: Any) -> Any:
        for value in tree_leaves(items):  # torch would drop a mask
            if isinstance(value, np.ma.MaskedArray):
                as_array("data", value)
        return loader.collate_fn(items)

    batch_size = None if loader.batch_sampler is None else loader.batch_size or _READ_BATCH
    plain = torch_data.DataLoader(loader.dataset, batch_size, sampler=order, collate_fn=collate)
    # A subclass may transform its batches, so it is given the plain loader's settings.
    in_order = copy.copy(loader)
    vars(in_order).update(vars(plain))
    if order is None or type(loader).__iter__ is torch_data.DataLoader.__iter__:
        yield from in_order
        return
    # Its own `__iter__` may never end, or draw on an iterator that it made before.
    batches, expected = iter(in_order), iter(plain.batch_sampler or [[n] for n in order])
    for batch, items in zip_longest(batches, expected):
        if batch is None or items is None or len(_pair(batch)[1]) != len(items):
            raise ValueError(
                f"data is a {type(loader).__name__} whose own __iter__ repeats or skips points: "
                "pass its Dataset, or the (inputs, labels) that it should give"
            )
        yield batch


def _sampled_points(loader: torch_data.DataLoader) -> list[int]:
    sampler: Any = loader.sampler if loader.batch_sampler is None else loader.batch_sampler
    if type(sampler) is torch_data.BatchSampler and loader.batch_sampler is not None:
        sampler = sampler.sampler
    if type(sampler) is torch_data.SubsetRandomSampler:
        return sorted(map(int, sampler.indices))
    if isinstance(sampler, list | range) and all(isinstance(index, int) for index in sampler):
        return list(sampler)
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
