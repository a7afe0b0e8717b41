"""Evaluate many posterior draws, each on a thread of its own.

A draw meets few points, and torch's own threads share such small products poorly.
"""

import queue
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Self, TypeVar

import numpy as np
import torch

from hcnb._nets.isolation import evaluation_copy, placement, trainable
from hcnb._nets.noise import Stream, lane_states, perturb
from hcnb._nets.posterior import Posterior
from hcnb._nets.sample import Sample

_COPIES_BYTES = 2**26  # for the threads' copies of the weights, together
Result = TypeVar("Result")
Margins = Callable[[np.ndarray | None], np.ndarray]


class Replica:
    """A copy of the model whose weights are views of one vector, which each draw overwrites."""

    def __init__(self, posterior: Posterior) -> None:
        self.model = evaluation_copy(posterior._model)
        device, dtype = placement(self.model)
        weights = trainable(self.model)

        def flat(tensors: Iterable[torch.Tensor]) -> torch.Tensor:
            parts = [tensor.detach().flatten().to("cpu", dtype) for tensor in tensors]
            return torch.cat([torch.empty(0, dtype=dtype), *parts])

        self._mean = flat(weights.values())
        self._std = flat(posterior.std[name] for name in weights)
        self._host = self._mean.clone()
        self._live = self._host.to(device)
        views = self._live.split([weight.numel() for weight in weights.values()])
        for weight, view in zip(weights.values(), views, strict=False):
            weight.data = view.view(weight.shape)

    def draw(self, seed: int, stream: Stream, index: int) -> None:
        states = lane_states(seed, stream, index)
        perturb(states, self._mean.numpy(), self._std.numpy(), self._host.numpy())
        if self._live is not self._host:
            self._live.copy_(self._host)


class Sampler:
    """A context manager that shares out torch's threads, and gives them back on leaving."""

    def __init__(self, posterior: Posterior, sample: Sample, seed: int) -> None:
        self.sample, self.seed = sample, seed
        self._centre = posterior._model
        self._threads = torch.get_num_threads()
        size = sum(weight.nbytes for weight in self._centre.parameters())
        workers = max(1, min(self._threads, _COPIES_BYTES // max(1, size)))
        self._idle: queue.SimpleQueue[Replica] = queue.SimpleQueue()
        for _ in range(workers):
            self._idle.put(Replica(posterior))
        self._pool = ThreadPoolExecutor(
            workers, initializer=torch.set_num_threads, initargs=(self._threads // workers,)
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._pool.shutdown(cancel_futures=True)
        torch.set_num_threads(self._threads)

    def centre_margins(self) -> np.ndarray:
        return self.sample.margins(self._centre)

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
