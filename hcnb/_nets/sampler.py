"""Evaluate many posterior draws, each on a thread of its own.

A draw meets few points, and torch's own threads share such small products poorly.
"""

import queue
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Self, TypeVar

import numpy as np
import torch
from torch import nn

from hcnb._nets.isolation import evaluation_copy, placement, trainable
from hcnb._nets.memory import tensor_bytes, trainable_bytes
from hcnb._nets.noise import LANES, Stream, lane_states, perturb
from hcnb._nets.posterior import Posterior
from hcnb._nets.sample import Sample

Result = TypeVar("Result")
Margins = Callable[[np.ndarray | None], np.ndarray]


def _flatten(posterior: Posterior) -> tuple[np.ndarray, np.ndarray]:
    """The mean and the standard deviations, as `perturb` takes them."""
    weights, (_, dtype) = trainable(posterior._model), placement(posterior._model)

    def flat(tensors: Iterable[torch.Tensor]) -> np.ndarray:
        parts = [tensor.detach().flatten().to("cpu", dtype) for tensor in tensors]
        return np.concatenate([part.numpy() for part in (torch.empty(0, dtype=dtype), *parts)])

    mean, std = flat(weights.values()), flat(posterior.std[name] for name in weights)
    return mean, std[: 2 * LANES].copy() if (std == std[:1]).all() else std


class Replica:
    """A copy of the model whose weights are views of one vector, which each draw overwrites."""

    def __init__(self, model: nn.Module, mean: np.ndarray, std: np.ndarray) -> None:
        self.model, self._mean, self._std = evaluation_copy(model, share_memory=True), mean, std
        self._host = torch.from_numpy(mean.copy())
        self._live = self._host.to(placement(model)[0])
        weights = trainable(self.model).values()
        views = self._live.split([weight.numel() for weight in weights])
        for weight, view in zip(weights, views, strict=False):
            weight.data = view.view(weight.shape)

    def draw(self, seed: int, stream: Stream, index: int) -> None:
        perturb(lane_states(seed, stream, index), self._mean, self._std, self._host.numpy())
        if self._live is not self._host:
            self._live.copy_(self._host)


class Sampler:
    """A context manager that shares out torch's threads, and gives them back on leaving."""

    def __init__(self, posterior: Posterior, sample: Sample, seed: int) -> None:
        self.sample, self.seed = sample, seed
        self.centre = evaluation_copy(posterior._model, share_memory=True)
        self._threads = torch.get_num_threads()
        copied = trainable_bytes(self.centre) + sum(map(tensor_bytes, self.centre.buffers()))
        # With no gradient, a batch keeps at most about half of what it allocates.
        each = copied + sample.batch_size * sample.point_bytes // 2
        workers = max(1, min(self._threads, sample.shares.batches // max(1, each)))
        self._idle: queue.SimpleQueue[Replica] = queue.SimpleQueue()
        mean, self._std = _flatten(posterior)
        self.weight_count = len(mean)
        for _ in range(workers):
            self._idle.put(Replica(self.centre, mean, self._std))
        self._pool = ThreadPoolExecutor(
            workers, initializer=torch.set_num_threads, initargs=(self._threads // workers,)
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._pool.shutdown(cancel_futures=True)
        torch.set_num_threads(self._threads)

    def centre_margins(self) -> np.ndarray:
        return self.sample.margins(self.centre)

    def write_noise(self, stream: Stream, draws: range, out: np.ndarray) -> None:
        """Fill the rows of `out` with the draws' weights minus the centre's."""
        zero = np.zeros_like(out[0])

        def fill(index: int, row: np.ndarray) -> None:
            perturb(lane_states(self.seed, stream, index), zero, self._std, row)

        list(self._pool.map(fill, draws, out))

    def map(
        self, stream: Stream, draws: range, task: Callable[[int, Margins], Result]
    ) -> Iterator[Result]:
        """Yield `task(j, margins)` in order; `margins(rows)` evaluates draw j (None: all rows)."""

        def run(index: int) -> Result:
            replica = self._idle.get()
            try:
                replica.draw(self.seed, stream, index)
                return task(index, lambda rows: self.sample.margins(replica.model, rows))
            finally:
                self._idle.put(replica)

        for start in range(0, len(draws), 256):  # bounds the number of pending futures
            yield from self._pool.map(run, draws[start : start + 256])
