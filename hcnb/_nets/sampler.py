"""Evaluate many posterior draws, each on a thread of its own, and verify them on fresh copies.

A draw meets few points, and torch's own threads share such small products poorly.
"""

import queue
import sys
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Self, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from hcnb._nets.memory import model_bytes
from hcnb._nets.model_checks import check_points_are_independent
from hcnb._nets.noise import LANES, Stream, lane_states, perturb
from hcnb._nets.posterior import Posterior
from hcnb._nets.replica import Replica, placement, train_mode_copy, trainable
from hcnb._nets.sample import Sample, logits

Result = TypeVar("Result")
Margins = Callable[[np.ndarray | None], np.ndarray]

_CHECK_DRAWS = range(2**32, 2**32 + 3)  # in the pilots' stream, apart from all of them
_CHECK_POINTS = 8
_STEPS_PER_STD = 32  # rounding to so fine a grid changes a variance by under 1 in 10,000
_MASK = -1e9  # a weight this low masks a class, whatever its noise


def precision_for(model: nn.Module, std: Mapping[str, Tensor]) -> torch.dtype:
    """The model's own precision, or float64 where rounding would swallow some weight's noise."""
    for dtype in dict.fromkeys((placement(model)[1], torch.float64)):
        weights = trainable(model).items()
        coarse = [name for name, weight in weights if _is_too_coarse(weight, std[name], dtype)]
        if not coarse:
            return dtype
    raise ValueError(f"the noise on {coarse[0]} is below the rounding of float64: raise sigma")


def _is_too_coarse(weight: Tensor, std: Tensor, dtype: torch.dtype) -> bool:
    weight = weight.detach().to(std.device)
    spacing = weight.abs().to(std.dtype).mul_(torch.finfo(dtype).eps * _STEPS_PER_STD)
    return bool(((spacing > std) & (std > 0) & (weight > _MASK)).any())


def _flatten(tensors: Sequence[Tensor], dtype: torch.dtype) -> np.ndarray:
    parts = [tensor.detach().flatten().cpu().to(dtype) for tensor in tensors]
    return torch.cat([torch.empty(0, dtype=dtype, device="cpu"), *parts]).numpy()


def _start_thread(threads: int, default_device: torch.device) -> None:
    torch.set_num_threads(threads)
    if default_device.type != "cpu":  # torch keeps this for each thread
        torch.set_default_device(default_device)


class Sampler:
    """A context manager that shares out torch's threads, and gives them back on leaving."""

    def __init__(self, posterior: Posterior, sample: Sample, seed: int) -> None:
        self.sample, self.seed, self._posterior = sample, seed, posterior
        model = posterior._model
        self.centre = Replica(model, precision_for(model, posterior.std))
        dtype = self.centre.dtype
        self._mean = _flatten([*trainable(train_mode_copy(model, dtype)).values()], dtype)
        std = _flatten([posterior.std[name] for name in trainable(model)], dtype)
        self._std = std[: 2 * LANES].copy() if (std == std[:1]).all() else std
        self.weight_count = len(self._mean)

        self._threads = torch.get_num_threads()
        # With no gradient, a batch keeps at most about half of what it allocates.
        each = model_bytes(model) + sample.batch_size * sample.point_bytes // 2
        workers = max(1, min(self._threads, sample.shares.batches // max(1, each)))
        self._replicas = [Replica(model, dtype) for _ in range(workers)]
        start = self._threads // workers, torch.get_default_device()
        self._pool = ThreadPoolExecutor(workers, initializer=_start_thread, initargs=start)
        self._probe_rows = sample.spread_rows(_CHECK_POINTS)

    def __enter__(self) -> Self:
        try:
            self._calibrate()
        except BaseException:
            self.__exit__()
            raise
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
        self.centre.release()  # the memory budget holds one copy of the frozen weights
        idle: queue.SimpleQueue[Replica] = queue.SimpleQueue()
        for replica in self._replicas:
            idle.put(replica)

        def run(index: int) -> Result:
            replica = idle.get()
            try:
                replica.draw(self._mean, self._std, self.seed, stream, index)
                return task(index, lambda rows: self.sample.margins(replica, rows))
            finally:
                idle.put(replica)

        for start in range(0, len(draws), 256):  # bounds the number of pending futures
            yield from self._pool.map(run, draws[start : start + 256])
        self._verify(self._trials())

    def weights_without_effect(self) -> list[str]:
        """Those with no curvature whose noise, however large, moves no margin."""
        replica, std = Replica(self.centre.template, self.centre.dtype), self._posterior.std
        self.centre.release()

        def margins(shaken: Sequence[str], rows: np.ndarray | None) -> np.ndarray:
            # The rest keep their noise: a factor of a product acts only while the other is not 0.
            widths = _flatten([std[name] + (name in shaken) for name in std], replica.dtype)
            replica.release()
            replica.draw(self._mean, widths, self.seed, Stream.PILOT, _CHECK_DRAWS[0])
            return self.sample.margins(replica, rows, allow_nan=True)

        def without_effect(names: list[str], rows: np.ndarray | None, usual: np.ndarray) -> list:
            if np.array_equal(margins(names, rows), usual):
                return names
            halves = (names[: len(names) // 2], names[len(names) // 2 :]) if len(names) > 1 else ()
            return [name for half in halves for name in without_effect(half, rows, usual)]

        names = list(self._posterior._without_curvature) if self._std.any() else []
        for rows in self._probe_rows, None:
            names = names and without_effect(names, rows, margins([], rows))
        return names

    def _calibrate(self) -> None:
        """Find the fastest way that gives exactly the logits of fresh copies."""
        fresh = Replica(self.centre.template, self.centre.dtype, reuse=False)
        try:
            self._expected = self._pool.submit(self._trial, fresh, 0, 1).result()
        except RuntimeError as error:
            if fresh.dtype == placement(fresh.template)[1]:
                raise
            raise ValueError(
                f"sigma is below the rounding of some float32 weights, and the model does not run "
                f"in float64 ({error}): raise sigma"
            ) from None
        # Noise can open a path that is shut at the centre, as behind a layer of zeros.
        fresh.draw(self._mean, self._std, self.seed, Stream.PILOT, _CHECK_DRAWS[0])
        check_points_are_independent(fresh, logits, self._probe())
        fresh.release()
        if len(self._replicas) > 1 and not self._can_run_together():
            del self._replicas[1:]
        for reuse, workers in (True, None), (False, None), (False, 1):
            self._replicas = self._replicas[:workers]
            for replica in self._replicas:
                replica.reuse = reuse
            found = self._trials()
            if np.array_equal(found, np.broadcast_to(self._expected, found.shape), equal_nan=True):
                return
        self._verify(found)

    def _can_run_together(self) -> bool:
        """Run two draws in step, call by call, so that a global which they both write must show."""
        barrier = threading.Barrier(2)

        def keep_step(*_: object) -> None:
            with suppress(threading.BrokenBarrierError):
                barrier.wait(timeout=1)  # the other may be waiting for a lock that this one holds

        @torch.no_grad()
        def run(replica: Replica, index: int) -> list:
            try:
                replica.draw(self._mean, self._std, self.seed, Stream.PILOT, index)
                model, probe = replica.model(), self._probe()
                with suppress(threading.BrokenBarrierError):
                    barrier.wait(timeout=60)
                sys.setprofile(keep_step)
                return logits(model, probe).tolist()
            finally:
                sys.setprofile(None)
                barrier.abort()
                replica.release()

        found = [*self._pool.map(run, self._replicas, _CHECK_DRAWS[:2])]
        return np.array_equal(found, self._expected[:2, 0], equal_nan=True)

    def _probe(self) -> Tensor:
        return next(self.sample.batches(self.centre, self._probe_rows, _CHECK_POINTS))[0]

    def _trials(self) -> np.ndarray:
        """All replicas at once, each on another draw, so that any state they share shows."""
        firsts = range(len(self._replicas))
        return np.array([*self._pool.map(self._trial, self._replicas, firsts)])

    @torch.no_grad()
    def _trial(self, replica: Replica, first: int, passes: int = 2) -> np.ndarray:
        """Logits by draw, pass, point and class. The replica's memory is then freed."""
        found = {}
        for index in np.roll(_CHECK_DRAWS, first).tolist():
            replica.draw(self._mean, self._std, self.seed, Stream.PILOT, index)
            # Copied at once: a model may write each pass's logits into the same tensor.
            found[index] = [logits(replica, self._probe()).tolist() for _ in range(passes)]
        replica.release()
        return np.array([found[index] for index in _CHECK_DRAWS])

    def _verify(self, found: np.ndarray) -> None:
        """Each logit against its own movement between draws, so that no sigma or mask hides any."""
        finite = np.nan_to_num(self._expected, posinf=0, neginf=0)
        # Only for kernels that sum in no fixed order, as some do on a GPU.
        tolerance = 0.01 * np.ptp(finite, axis=0) + 4 * torch.finfo(self.centre.dtype).eps * (
            1 + np.abs(finite)
        )
        if not np.isclose(found, self._expected, 0, tolerance, equal_nan=True).all():
            raise ValueError(
                "model gives other logits for a draw than a fresh copy of it with the same weights "
                "does: it keeps state from one forward pass to the next, or is random in eval mode"
            )
