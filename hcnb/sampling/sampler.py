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

from hcnb.models.batch import Batch, logits, outputs
from hcnb.models.checks import check_points_are_independent
from hcnb.models.memory import model_bytes, trainable_bytes
from hcnb.models.noise import Stream, draw_writer
from hcnb.models.points import Points
from hcnb.models.replica import Replica, precision_of
from hcnb.plumbing.checks import as_array
from hcnb.posterior import Posterior, flatten

Item = TypeVar("Item")
Result = TypeVar("Result")
Evaluate = Callable[[np.ndarray | None], np.ndarray]

_CHECK_DRAWS = range(2**32, 2**32 + 3)  # in the pilots' stream, apart from all of them
_CHECK_POINTS = 8
_MAX_DRAWS_PER_BATCH = 32
_MAX_PENDING = 256  # items that wait for a thread


def _start_thread(threads: int, default_device: torch.device, gpu: int | None) -> None:
    """torch keeps these settings for each thread."""
    torch.set_num_threads(threads)
    if default_device.type != "cpu":
        torch.set_default_device(default_device)
    if gpu is not None:
        torch.cuda.set_device(gpu)


def _logit_array(model: Callable[..., object], inputs: Batch) -> np.ndarray:
    """A copy of the logits, since a model may write each pass's into the same tensor."""
    found = as_array("logits", logits(model, inputs))
    return found.astype(np.result_type(found, np.float32))


class PosteriorSampler:
    """A context manager that shares out torch's threads, and gives them back on leaving."""

    def __init__(self, posterior: Posterior, points: Points, seed: int) -> None:
        self.points = points
        self.seed = seed
        self._posterior = posterior
        model = posterior._model
        dtype, self._mean, self._std = posterior._flat_moments()
        self.centre = Replica(model, dtype)
        self.weight_count = len(self._mean)

        self._threads = torch.get_num_threads()
        # With no gradient, a batch keeps at most about half of what it allocates.
        worker_bytes = model_bytes(model) + points.batch_size * points.point_bytes // 2
        available = points.budget.batches
        if len(self._std) < self.weight_count:
            # One width for all the weights frees the two copies that were set aside for widths.
            available += 2 * trainable_bytes(model)
        workers = max(1, min(self._threads, available // max(1, worker_bytes)))
        self._replicas = [Replica(model, dtype) for _ in range(workers)]
        gpu = torch.cuda.current_device() if torch.cuda.is_initialized() else None
        start = self._threads // workers, torch.get_default_device(), gpu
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

    def _draw(self, replica: Replica, stream: Stream, index: int) -> None:
        replica.set_weights(draw_writer(self._mean, self._std, self.seed, stream, index))

    def _new_replica(self) -> Replica:
        return Replica(self.centre.template, self.centre.dtype)

    def centre_losses(self) -> np.ndarray:
        """Each thread takes a share of the points, which is faster than sharing each product."""

        def share(rows: np.ndarray) -> np.ndarray:
            return self.points.losses(self._new_replica(), rows)

        shares = np.array_split(np.arange(len(self.points)), len(self._replicas))
        return np.concatenate([*self._pool.map(share, shares)])

    def write_noise(self, stream: Stream, draws: range, out: np.ndarray) -> None:
        """Fill the rows of `out` with the draws' weights minus the centre's."""
        zero = np.zeros_like(out[0])

        def fill(index: int, row: np.ndarray) -> None:
            draw_writer(zero, self._std, self.seed, stream, index)(row)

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
            self._draw(replica, stream, index)
            return task(index, partial(measure or self.points.margins, replica))

        return self._on_replicas(work, draws)

    def losses_by_draw(self, rows: Sequence[np.ndarray]) -> Iterator[np.ndarray]:
        """For each draw j, its losses on the few points `rows[j]`.

        Writing a draw's weights empties the processor's caches, which makes each small step after
        it slow. So several draws share a batch, and only the forward pass is done for each.
        """

        def work(replica: Replica, draws: range) -> list[np.ndarray]:
            sizes = [len(rows[draw]) for draw in draws]
            draw_of_each_row = iter(np.repeat(draws, sizes).tolist())
            current = None

            def forward(inputs: Batch) -> torch.Tensor:
                nonlocal current
                found = []
                start = 0
                for draw, its_rows in groupby(islice(draw_of_each_row, len(inputs))):
                    if draw != current:  # a draw's points may span two batches
                        self._draw(replica, Stream.DRAW, draw)
                        current = draw
                    end = start + len(list(its_rows))
                    its_inputs = inputs.map(itemgetter(slice(start, end)))
                    found.append(outputs(replica, its_inputs).clone())
                    start = end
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
        """Yield `work(replica, item)` for each item in order, and then verify the replicas."""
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

        for start in range(0, len(items), _MAX_PENDING):
            yield from self._pool.map(run, items[start : start + _MAX_PENDING])
        self._verify(self._trials())

    def weights_without_effect(self) -> list[str]:
        """The names of the weights that have no curvature, and whose noise moves no output."""
        replica = self._new_replica()
        self.centre.release()

        def response(shaken: Sequence[str], rows: np.ndarray | None) -> np.ndarray:
            # The rest keep their noise: a factor of a product acts only while the other is not 0.
            widths = [
                std + 1 if name in shaken else std for name, std in self._posterior.std.items()
            ]
            flat = flatten(widths, replica.dtype)
            del widths
            replica.release()
            replica.set_weights(
                draw_writer(self._mean, flat, self.seed, Stream.PILOT, _CHECK_DRAWS[0])
            )
            return self.points.response(replica, rows)

        def without_effect(names: list[str], rows: np.ndarray | None, usual: np.ndarray) -> list:
            if np.array_equal(response(names, rows), usual):
                return names
            if len(names) == 1:
                return []
            middle = len(names) // 2
            in_first_half = without_effect(names[:middle], rows, usual)
            return in_first_half + without_effect(names[middle:], rows, usual)

        names = list(self._posterior._without_curvature) if self._std.any() else []
        for rows in self._probe_rows, None:  # a few points rule out most names cheaply
            if names:
                names = without_effect(names, rows, response([], rows))
        return names

    def _calibrate(self) -> None:
        """Find the fastest way that gives exactly the logits of fresh copies."""
        fresh = Replica(self.centre.template, self.centre.dtype, reuse=False)
        try:
            self._expected = self._pool.submit(self._trial, fresh, 0, 1).result()
        except RuntimeError as error:
            if fresh.dtype == precision_of(fresh.template):
                raise
            raise ValueError(
                f"sigma is below the rounding of some float32 weights, and the model does not run "
                f"in float64 ({error}): raise sigma"
            ) from None
        # Noise can open a path that is shut at the centre, as behind a layer of zeros.
        self._draw(fresh, Stream.PILOT, _CHECK_DRAWS[0])
        check_points_are_independent(fresh, self._probe())
        fresh.release()
        if len(self._replicas) > 1 and not self._can_run_together():
            del self._replicas[1:]
        every = len(self._replicas)
        for reuse, workers in (True, every), (False, every), (False, 1):  # the fastest first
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
                self._draw(replica, Stream.PILOT, index)
                model = replica.model()
                probe = self._probe()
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
        """Try all the replicas at once, on different draws, so that any shared state shows."""
        firsts = range(len(self._replicas))
        return np.array([*self._pool.map(self._trial, self._replicas, firsts)])

    @torch.no_grad()
    def _trial(self, replica: Replica, first: int, passes: int = 2) -> np.ndarray:
        """The probe's logits on the check draws, by draw, pass, point and class.

        `first` rotates the order in which the draws are run. The replica's memory is then freed.
        """
        found = {}
        for index in np.roll(_CHECK_DRAWS, first).tolist():
            self._draw(replica, Stream.PILOT, index)
            found[index] = [_logit_array(replica, self._probe()) for _ in range(passes)]
        replica.release()
        return np.array([found[index] for index in _CHECK_DRAWS])

    def _verify(self, found: np.ndarray) -> None:
        """Refuse the model if the trials' logits are not those of fresh copies.

        Each logit's tolerance follows how far it moves between draws. So neither a small sigma nor
        a huge masked logit can hide a difference.
        """
        finite = np.nan_to_num(self._expected, posinf=0, neginf=0)
        # A tolerance is needed only for kernels that sum in no fixed order, as some do on a GPU.
        rounding = 4 * torch.finfo(self.centre.dtype).eps * (1 + np.abs(finite))
        tolerance = 0.01 * np.ptp(finite, axis=0) + rounding
        if not np.isclose(found, self._expected, 0, tolerance, equal_nan=True).all():
            raise ValueError(
                "model gives other logits for a draw than a fresh copy of it with the same weights "
                "does: it keeps state from one forward pass to the next, or is random in eval mode"
            )
