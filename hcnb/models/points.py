"""Labelled points checked against a model, and its margins or losses on them."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from hcnb.matrix import zero_one_loss
from hcnb.models import targets
from hcnb.models.batch import Batch, outputs, positional_parameters
from hcnb.models.checks import (
    accepted_cast,
    check_one_output_is_a_logit,
    check_points_are_independent,
    hidden_from_the_loss,
)
from hcnb.models.memory import MIN_BATCH, MemoryBudget, bytes_per_point, default_budget
from hcnb.models.reading import Data, Segment, read_data
from hcnb.models.replica import Conversions, Replica, device_of
from hcnb.models.targets import ZERO_ONE, Loss
from hcnb.plumbing.checks import warn_caller

Forward = Callable[[Batch], Tensor]
_BATCH_ENTRIES = 2**19  # input values in one forward pass
_MAX_BATCH = 1024
_PROBE_POINTS = 64
_PROBE_SEGMENTS = 3


@dataclass(frozen=True, eq=False)
class Points:
    segments: list[Segment]  # under the 0-1 loss their labels are class indices
    budget: MemoryBudget
    point_bytes: int  # what the model allocates for each point
    batch_size: int
    cast: Conversions  # the input types that become the model's own
    loss: Loss = ZERO_ONE
    likelihood: str = "categorical"
    classes: int = 0  # the number of outputs, but 2 for a single logit
    warnings: tuple[str, ...] = ()  # about the model on these points, for the certificate

    @cached_property
    def _starts(self) -> np.ndarray:
        return np.cumsum([0, *(len(segment.labels) for segment in self.segments)])

    def __len__(self) -> int:
        return int(self._starts[-1])

    def tensors(self) -> Iterator[Tensor]:
        for inputs, labels in self.segments:
            yield from (*inputs.tensors, labels)

    def probe_rows(self, count: int) -> np.ndarray:
        """A few rows of the largest segment, so that they can share a batch."""
        sizes = np.diff(self._starts)
        count = min(count, max(MIN_BATCH, self.batch_size))
        return self._starts[sizes.argmax()] + spread_rows(sizes.max(), count)

    def probe(self, model: Replica, count: int) -> tuple[Batch, Tensor]:
        return next(self.batches(model, self.probe_rows(count), count))

    def batches(
        self, model: Replica, rows: np.ndarray | None = None, size: int | None = None
    ) -> Iterator[tuple[Batch, Tensor]]:
        """Copies of the inputs and labels, on the model's device, in the order of `rows`."""
        if rows is None:
            rows = np.arange(len(self))
        size = size or self.batch_size
        owners = self._starts.searchsorted(rows, "right") - 1  # each row's segment
        changes = (owners[1:] != owners[:-1]).nonzero()[0] + 1
        for first, end in pairwise([0, *changes.tolist(), len(rows)]):
            for start in range(first, end, size):
                inputs, labels = self.segments[owners[first]]
                index = rows[start : min(end, start + size)] - self._starts[owners[first]]
                part = torch.from_numpy(index)
                taken = labels.index_select(0, part.to(labels.device))
                yield model.as_inputs(inputs.take(part), self.cast), taken.to(model.device)

    def margins(self, model: Replica, rows: np.ndarray | None = None) -> np.ndarray:
        return _without_nan(self._each(model, rows, _margin, model.dtype)[0], rows)

    def losses(
        self, model: Replica, rows: np.ndarray | None = None, forward: Forward | None = None
    ) -> np.ndarray:
        """`forward` gives each batch's outputs, in place of one pass of the model."""

        def own_loss(found: Tensor, labels: Tensor) -> Tensor:
            failed = found.reshape(len(found), -1).isnan().any(dim=1)
            if failed.any():
                return torch.where(failed, torch.nan, 0)  # a comparison in the loss would hide it
            return torch.from_numpy(self.loss.of(found, labels))

        measure = own_loss if self.loss.is_custom else _margin
        values = _without_nan(self._each(model, rows, measure, torch.float64, 1, forward)[0], rows)
        return values if self.loss.is_custom else zero_one_loss(values).astype(float)

    def response(self, model: Replica, rows: np.ndarray | None) -> np.ndarray:
        """A number for each point that moves with whatever could move its loss. It may be NaN."""

        def size(found: Tensor, _: Tensor) -> Tensor:
            return found.reshape(len(found), -1).double().nan_to_num(0, 0, 0).square().sum(dim=1)

        return self._each(model, rows, size if self.loss.is_custom else _margin, torch.float64)[0]

    def predictions(self, model: Replica) -> "Predictions":
        margins, classes, confidence = self._each(model, None, _predict, model.dtype, count=3)
        return Predictions(_without_nan(margins, None), classes.astype(np.int64), confidence)

    @torch.no_grad()
    def _each(
        self,
        model: Replica,
        rows: np.ndarray | None,
        measure: Callable[[Tensor, Tensor], Tensor],
        dtype: torch.dtype,
        count: int = 1,
        forward: Forward | None = None,
    ) -> np.ndarray:
        """`count` values for each point, from its outputs and label."""
        # Allocated once: small results kept between large temporaries would fragment the heap.
        points = len(self if rows is None else rows)
        values = torch.empty(count, points, dtype=dtype, device="cpu")
        start = 0
        for inputs, labels in self.batches(model, rows):
            found = forward(inputs) if forward else outputs(model, inputs)
            end = start + len(labels)
            # Moved first, because a copy from MPS straight to float64 can silently write nothing.
            values[:, start:end] = measure(found, labels).cpu()
            start = end
        return values.numpy()


class Predictions(NamedTuple):
    margins: np.ndarray
    classes: np.ndarray
    confidence: np.ndarray  # the log-odds of the predicted class, which read no label


def _without_nan(values: np.ndarray, rows: np.ndarray | None) -> np.ndarray:
    failed = np.isnan(values)
    if failed.any():
        raise not_a_number(f"point {failed.argmax() if rows is None else rows[failed.argmax()]}")
    return values


def not_a_number(where: str) -> ValueError:
    return ValueError(
        f"model gives a NaN or infinite logit on {where}: logits must be finite numbers; "
        "check the inputs, the weights and sigma"
    )


def read_points(
    model: nn.Module,
    data: Data,
    budget: MemoryBudget | None = None,
    max_points: float = math.inf,
    loss: Loss | None = ZERO_ONE,
    perturbed: Mapping[str, Tensor] | None = None,
) -> Points:
    """Read the data, and check the model on a few of its points. A Hessian needs no `loss`.

    `perturbed` holds the user's own weights whose copies will get noise. The loss may read none.
    """
    budget = budget or default_budget(device_of(model))
    segments = read_data(data, budget.data, max_points, len(positional_parameters(model)))
    largest = max((segment.inputs for segment in segments), key=lambda batch: batch.point_entries)
    two = largest.take([0, len(largest) // 2])
    replica = Replica(model)
    # First, because a copy that shares the model's layers must be stopped before it changes them.
    cast = accepted_cast(replica, two)
    point_bytes = bytes_per_point(replica.model, replica.as_inputs(two, cast))
    batch_size = min(
        _MAX_BATCH, _BATCH_ENTRIES // max(1, largest.point_entries), budget.batches // point_bytes
    )
    points = Points(segments, budget, point_bytes, max(1, batch_size), cast)
    if any(weight.is_mps for weight in model.parameters()):
        message = "the model is on an MPS device, so its copies run on the CPU"
        warn_caller(message)
        points = replace(points, warnings=(message,))

    probe, probe_labels = points.probe(replica, _PROBE_POINTS)
    first = check_points_are_independent(replica, probe)
    if len(segments) > 1:  # the probe's rows may all be as long, which hides bad padding
        for place in spread_rows(len(segments), _PROBE_SEGMENTS):
            inputs = segments[place].inputs
            some = inputs.take(spread_rows(len(inputs), MIN_BATCH))
            check_points_are_independent(replica, replica.as_inputs(some, cast))
    points = replace(points, loss=loss or ZERO_ONE, classes=max(2, first[0].numel()))
    labels = [segment.labels for segment in segments]
    is_custom = points.loss.is_custom
    if is_custom:
        targets.check_none_missing(labels)
    if is_custom and not first.isnan().any():
        # These are its first calls, so a loss that would cache a weight is seen to read it.
        with hidden_from_the_loss(perturbed or {}):
            _check_loss_is_pointwise(points.loss, first, probe_labels)
    try:
        indices = targets.class_indices(labels, first)
    except ValueError:
        if not (is_custom or (loss is None and targets.may_be_targets(labels[0]))):
            raise
        return replace(points, likelihood=targets.likelihood_of(labels))
    if is_custom:
        return points
    if loss is not None and first[0].numel() == 1:
        check_one_output_is_a_logit(replica, probe, first)
    parts = zip(segments, indices.split([*map(len, labels)]), strict=True)
    return replace(points, segments=[Segment(segment.inputs, part) for segment, part in parts])


def _check_loss_is_pointwise(loss: Loss, found: Tensor, labels: Tensor) -> None:
    """Outputs of shape (N, 1) and labels of shape (N,) broadcast, and that mixes the points."""
    together = loss.of(found.clone(), labels.clone())
    for rows in np.array_split(np.arange(len(found))[::-1], max(1, len(found) // 2)):
        apart = loss.of(found[rows.tolist()], labels[rows.tolist()])
        if not np.allclose(together[rows], apart, 1e-4, 1e-6 * np.ptp(loss.range)):
            raise ValueError(
                f"loss is random, or mixes the points of a batch, on outputs of shape "
                f"{tuple(found.shape)} and labels of shape {tuple(labels.shape)}: a point's loss "
                "must depend on that point alone"
            )


def spread_rows(points: int, count: int) -> np.ndarray:
    """Up to `count` rows from all over the data, since its first rows may be alike."""
    return np.arange(min(count, points)) * points // min(count, points)


def _margin(found: Tensor, labels: Tensor) -> Tensor:
    return targets.margin(found.reshape(len(found), -1), labels)


def _predict(found: Tensor, labels: Tensor) -> Tensor:
    logits = found.reshape(len(found), -1)
    if logits.shape[1] == 1:
        classes = (logits[:, 0] > 0).long()
        log_odds = logits[:, 0].abs()
    else:
        classes = logits.argmax(dim=1)
        others = logits.scatter(1, classes[:, None], -torch.inf)
        log_odds = logits.amax(dim=1) - others.logsumexp(dim=1)
    return torch.stack([targets.margin(logits, labels), classes.to(logits), log_odds])
