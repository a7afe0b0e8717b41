"""Read a pair of arrays, a Dataset or a DataLoader once, in one fixed order."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch.utils import data as torch_data

Data = tuple[Any, ...] | list[Any] | torch_data.Dataset | torch_data.DataLoader
_ALLOWED = "data must be an (inputs, labels) pair, or a Dataset or DataLoader of such pairs"
_READ_BATCH = 256


def read_data(data: Data) -> tuple[torch.Tensor, torch.Tensor]:
    """Inputs and labels, with one row for each point."""
    if type(data) is torch_data.TensorDataset:  # a subclass may transform its items
        data = data.tensors
    if isinstance(data, torch_data.DataLoader):
        inputs, labels = _join(_in_order(data))
    elif isinstance(data, torch_data.Dataset):
        inputs, labels = _join(torch_data.DataLoader(data, _READ_BATCH))
    else:
        inputs, labels = _pair(data)
    if len(inputs) == 0:
        raise ValueError("data has 0 points: it must have at least 1")
    return inputs, labels


def _pair(batch: Any) -> tuple[torch.Tensor, torch.Tensor]:
    if not isinstance(batch, tuple | list) or len(batch) != 2:
        raise ValueError(f"data gives a {type(batch).__name__} that is not a pair: {_ALLOWED}")
    try:
        inputs, labels = map(_tensor, batch)
    except (TypeError, ValueError, RuntimeError) as error:
        raise ValueError(f"data does not hold arrays of numbers ({error}): {_ALLOWED}") from None
    if inputs.ndim == 0 or labels.shape not in ((len(inputs),), (len(inputs), 1)):
        raise ValueError(
            f"data has inputs of shape {tuple(inputs.shape)} and labels of shape "
            f"{tuple(labels.shape)}: N inputs need labels of shape (N,) or (N, 1)"
        )
    return inputs, labels.flatten()


def _tensor(values: Any) -> torch.Tensor:
    if isinstance(values, torch.Tensor):
        return values.detach()
    return torch.from_numpy(np.require(values, requirements=["C", "W"]))


def _join(batches: Iterable[Any]) -> tuple[torch.Tensor, torch.Tensor]:
    pairs = [_pair(batch) for batch in batches]
    shapes = {tuple(inputs.shape[1:]) for inputs, _ in pairs}
    if len(shapes) > 1:
        raise ValueError(f"data has inputs of shapes {sorted(shapes)}: pad them to one shape")
    inputs, labels = zip(*pairs or [(torch.empty(0), torch.empty(0))], strict=True)
    return torch.cat(inputs), torch.cat(labels)


def _in_order(loader: torch_data.DataLoader) -> torch_data.DataLoader:
    """The loader's points without its shuffling or `drop_last`."""
    order = None
    if not isinstance(loader.dataset, torch_data.IterableDataset):
        order = _sampled_points(loader)
    batch_size = None if loader.batch_sampler is None else loader.batch_size or _READ_BATCH
    return torch_data.DataLoader(
        loader.dataset, batch_size, sampler=order, collate_fn=loader.collate_fn
    )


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
