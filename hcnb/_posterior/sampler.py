"""Evaluate many posterior draws, each on a thread of its own, and verify them on fresh copies.

A draw meets few points, and torch's own threads share such small products poorly.
"""

import queue
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from itertools import chain, groupby, islice
from operator import itemgetter
from typing import Self, TypeVar

import numpy as np
import torch

from hcnb._checks import as_array
from hcnb._posterior.batch import Batch, logits, outputs
from hcnb._posterior.memory import model_bytes, trainable_bytes
from hcnb._posterior.model_checks import check_points_are_independent
from hcnb._posterior.noise import Stream, lane_states, perturb
from hcnb._posterior.points import Points
from hcnb._posterior.posterior import Posterior, flatten
from hcnb._posterior.replica import Replica, placement

Item = TypeVar("Item")
Result = TypeVar("Result")
Evaluate = Callable[[np.ndarray | None], np.ndarray]

_CHECK_DRAWS = range(2**32, 2**32 + 3)  # in the pilots' stream, apart from all of them
_CHECK_POINTS = 8
_MAX_DRAWS_PER_BATCH = 32


def _start_thread(threads: int, default_device: torch.device) -> None:
    torch.set_num_threads(threads)
    if default_device.type != "cpu":  # torch keeps this for each thread
        torch.set_default_device(default_device)


def _logit_array(model: Callable[..., object], inputs: Batch) -> np.ndarray:
    """Copied at once: a model may write each pass's logits into the same tensor."""
    found = as_array("logits", logits(model, inputs))
    return found.astype(np.result_type(found, np.float32))


class PosteriorSampler:
    """A context manager that shares out torch's threads, and gives them back on leaving."""

    def __init__(self, posterior: Posterior, points: Points, seed: int) -> None:
        self.points, self.seed, self._posterior = points, seed, posterior
        model = posterior._model
        dtype, self._mean, self._std = posterior._flat_moments()
        self.centre = Replica(model, dtype)
        self.weight_count = len(self._mean)

        self._threads = torch.get_num_threads()
        # With no gradient, a batch keeps at most about half of what it allocates.
        each = model_bytes(model) + points.batch_size * points.point_bytes // 2
        # One width for all the weights frees the two copies that were set aside for the widths.
        spare = 2 * trainable_bytes(model) * (len(self._std) < self.weight_count)
        workers = max(1, min(self._threads, (points.budget.batches + spare) // max(1, each)))
        self._replicas = [Replica(model, dtype) for _ in range(workers)]
        start = self._threads // workers, torch.get_default_device()
        self._pool = ThreadPoolExecutor(workers, initializer=_start_thread, initargs=start)
        self._probe_rows = points.probe_rows(_CHECK_POINTS)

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

    def centre_losses(self) -> np.ndarray:
        """Each thread takes a share of the points, which is faster than sharing each product."""

        def share(rows: np.ndarray) -> np.ndarray:
            return self.points.losses(Replica(self.centre.template, self.centre.dtype), rows)

        shares = np.array_split(np.arange(len(self.points)), len(self._replicas))
        return np.concatenate([*self._pool.map(share, shares)])

    def write_noise(self, stream: Stream, draws: range, out: np.ndarray) -> None:
        """Fill the rows of `out` with the draws' weights minus the centre's."""
        zero = np.zeros_like(out[0])

        def fill(index: int, row: np.ndarray) -> None:
            perturb(lane_states(self.seed, stream, index), zero, self._std, row)

        list(self._pool.map(fill, draws, out))

    def map(
        self,
        stream: Stream,
        draws: range,
        task: Callable[[int, Evaluate], Result],
        measure: Callable[[Replica, np.ndarray | None], np.ndarray] | None = None,
    ) -> Iterator[Result]:
        """Yield `task(j, evaluate)` in order.

        `evaluate(rows)` gives draw j's margins, or its `measure`, on those rows (None: all).
        """

        def work(replica: Replica, index: int) -> Result:
            replica.draw(self._mean, self._std, self.seed, stream, index)
            return task(index, partial(measure or self.points.margins, replica))

        return self._on_replicas(work, draws)

    def losses_by_draw(self, rows: Sequence[np.ndarray]) -> Iterator[np.ndarray]:
        """For each draw j, its losses on the few points `rows[j]`.

        Writing a draw's weights empties the processor's caches, which makes each small step after
        it slow. So several draws share a batch, and only the forward pass is done for each.
        """

        def work(replica: Replica, draws: range) -> list[np.ndarray]:
            sizes = [len(rows[draw]) for draw in draws]
            draw_of_each_row, current = iter(np.repeat(draws, sizes).tolist()), None

            def forward(inputs: Batch) -> torch.Tensor:
                nonlocal current
                found, own = [], slice(0, 0)
                for draw, run in groupby(islice(draw_of_each_row, len(inputs))):
                    if draw != current:  # its points may span batches
                        replica.draw(self._mean, self._std, self.seed, Stream.DRAW, current := draw)
                    own = slice(own.stop, own.stop + len([*run]))
                    found.append(outputs(replica, inputs.map(itemgetter(own))).clone())
                shape = max(found, key=len).shape[1:]  # a lone point may have been squeezed
                return torch.cat([each.reshape(len(each), *shape) for each in found])

            together = np.concatenate(rows[draws.start : draws.stop])
            return np.split(self.points.losses(replica, together, forward), np.cumsum(sizes)[:-1])

        fitting = self.points.batch_size // (max(map(len, rows)) or 1)
        size = max(1, min(_MAX_DRAWS_PER_BATCH, fitting))
        groups = [range(len(rows))[start : start + size] for start in range(0, len(rows), size)]
        return chain.from_iterable(self._on_replicas(work, groups))

    def _on_replicas(
        self, work: Callable[[Replica, Item], Result], items: Sequence[Item]
    ) -> Iterator[Result]:
        """Yield in order, and then verify the replicas."""
        self.centre.release()  # the memory budget holds one copy of the frozen weights
        idle: queue.SimpleQueue[Replica] = queue.SimpleQueue()
        for replica in self._replicas:
            idle.put(replica)

        def run(item: Item) -> Result:
            replica = idle.get()
            try:
                return work(replica, item)
            finally:
                idle.put(replica)

        for start in range(0, len(items), 256):  # bounds the number of pending futures
            yield from self._pool.map(run, items[start : start + 256])
        self._verify(self._trials())

    def weights_without_effect(self) -> list[str]:
        """Those with no curvature whose noise, however large, moves no output."""
        replica, std = Replica(self.centre.template, self.centre.dtype), self._posterior.std
        self.centre.release()

        def response(shaken: Sequence[str], rows: np.ndarray | None) -> np.ndarray:
            # The rest keep their noise: a factor of a product acts only while the other is not 0.
            widths = flatten([std[name] + (name in shaken) for name in std], replica.dtype)
            replica.release()
            replica.draw(self._mean, widths, self.seed, Stream.PILOT, _CHECK_DRAWS[0])
            return self.points.response(replica, rows)

        def without_effect(names: list[str], rows: np.ndarray | None, usual: np.ndarray) -> list:
            if np.array_equal(response(names, rows), usual):
                return names
            halves = (names[: len(names) // 2], names[len(names) // 2 :]) if len(names) > 1 else ()
            return [name for half in halves for name in without_effect(half, rows, usual)]

        names = list(self._posterior._without_curvature) if self._std.any() else []
        for rows in self._probe_rows, None:
            names = names and without_effect(names, rows, response([], rows))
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
        check_points_are_independent(fresh, self._probe())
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
        def run(replica: Replica, index: int) -> np.ndarray:
            try:
                replica.draw(self._mean, self._std, self.seed, Stream.PILOT, index)
                model, probe = replica.model(), self._probe()
                with suppress(threading.BrokenBarrierError):
                    barrier.wait(timeout=60)
                sys.setprofile(keep_step)
                return _logit_array(model, probe)
            finally:
                sys.setprofile(None)
                barrier.abort()
                replica.release()

        found = [*self._pool.map(run, self._replicas, _CHECK_DRAWS[:2])]
        return np.array_equal(found, self._expected[:2, 0], equal_nan=True)

    def _probe(self) -> Batch:
        return self.points.probe(self.centre, _CHECK_POINTS)[0]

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
            found[index] = [_logit_array(replica, self._probe()) for _ in range(passes)]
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
