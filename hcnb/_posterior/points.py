"""Labelled points checked against a classifier, and its margins on them."""

import math
import warnings
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import nn

from hcnb._posterior.memory import DEFAULT_BUDGET, MIN_BATCH, MemoryBudget, bytes_per_point
from hcnb._posterior.model_checks import check_copies, check_points_are_independent
from hcnb._posterior.reading import Data, read_data
from hcnb._posterior.replica import Replica

_BATCH_ENTRIES = 2**19  # input values in one forward pass
_MAX_BATCH = 1024
_PROBE_POINTS = 64


@dataclass(frozen=True, eq=False)
class Points:
    inputs: torch.Tensor
    labels: torch.Tensor  # class indices; 0 or 1 for a single logit
    classes: int
    budget: MemoryBudget
    point_bytes: int  # what the model allocates for each point
    batch_size: int

    def __len__(self) -> int:
        return len(self.inputs)

    def probe_rows(self, count: int) -> np.ndarray:
        return spread_rows(len(self), min(count, max(MIN_BATCH, self.batch_size)))

    def batches(
        self, model: Replica, rows: np.ndarray | None = None, size: int | None = None
    ) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        """Copies of the inputs, which a model may overwrite, with labels, on the model's device."""
        index = torch.from_numpy(np.arange(len(self)) if rows is None else rows)
        for start in range(0, len(index), size := size or self.batch_size):
            part = index[start : start + size]
            inputs = _as_input(model, self.inputs.index_select(0, part.to(self.inputs.device)))
            yield inputs, self.labels[part].to(inputs.device)

    def margins(
        self, model: Replica, rows: np.ndarray | None = None, allow_nan: bool = False
    ) -> np.ndarray:
        """The true logit minus the best other one. The 0-1 loss is 1 where this is not positive."""
        margins = self._each(model, rows, lambda *batch: _margin(*batch)[None], 1)[0]
        return margins if allow_nan else _without_nan(margins, rows)

    def predictions(self, model: Replica) -> "Predictions":
        margins, classes, confidence = self._each(model, None, _predict, 3)
        return Predictions(_without_nan(margins, None), classes.astype(np.int64), confidence)

    @torch.no_grad()
    def _each(
        self,
        model: Replica,
        rows: np.ndarray | None,
        measure: Callable[[torch.Tensor, torch.Tensor], torch.Tensor],
        count: int,
    ) -> np.ndarray:
        """`count` values for each point, from its logits and label; the first is its margin."""
        # Allocated once: small results kept between large temporaries would fragment the heap.
        points = len(self if rows is None else rows)
        values = torch.empty(count, points, dtype=model.dtype, device="cpu")
        for place, (inputs, labels) in enumerate(self.batches(model, rows)):
            start = place * self.batch_size
            values[:, start : start + len(labels)] = measure(logits(model, inputs), labels)
        return values.numpy()


class Predictions(NamedTuple):
    margins: np.ndarray
    classes: np.ndarray
    confidence: np.ndarray  # the log-odds of the predicted class, which read no label


def _without_nan(margins: np.ndarray, rows: np.ndarray | None) -> np.ndarray:
    if (failed := np.isnan(margins)).any():
        raise not_a_number(f"point {failed.argmax() if rows is None else rows[failed.argmax()]}")
    return margins


def not_a_number(where: str) -> ValueError:
    return ValueError(
        f"model gives a NaN or infinite logit on {where}: logits must be finite numbers; "
        "check the inputs, the weights and sigma"
    )


def logits(model: Callable[[torch.Tensor], object], inputs: torch.Tensor) -> torch.Tensor:
    """The model's output as (points, logits)."""
    output, count = model(inputs), len(inputs)
    if isinstance(output, Mapping) and "logits" in output:
        output = output["logits"]
    if not isinstance(output := getattr(output, "logits", output), torch.Tensor):
        raise ValueError(
            f"model returns a {type(output).__name__}: "
            "it must return a tensor, or something with one named `logits`"
        )
    # A model that squeezes its output also drops the batch axis of a single point.
    if output.ndim > 2 or not (output.shape[:1] == (count,) or (count == 1 and output.ndim < 2)):
        raise ValueError(
            f"model returns shape {tuple(output.shape)} for {count} points: "
            f"logits must have shape ({count},) or ({count}, classes)"
        )
    return output.reshape(count, -1)


def read_points(
    model: nn.Module,
    data: Data,
    budget: MemoryBudget = DEFAULT_BUDGET,
    max_points: float = math.inf,
) -> Points:
    """Read the data, and check the model on a few of its points."""
    inputs, labels = read_data(data, budget.data, max_points)
    replica = Replica(model)

    def probe(count: int) -> torch.Tensor:
        return _as_input(replica, inputs[torch.from_numpy(spread_rows(len(inputs), count))])

    # First, because a copy that shares the model's layers must be stopped before it changes them.
    check_copies(model, logits, torch.cat([probe(2)] * 2)[:2])
    point_bytes = bytes_per_point(replica.model, logits, probe(1))
    within = _BATCH_ENTRIES // max(1, inputs.shape[1:].numel()), budget.batches // point_bytes
    batch_size = max(1, min(_MAX_BATCH, *within))
    points = probe(min(_PROBE_POINTS, max(MIN_BATCH, batch_size)))
    check_points_are_independent(replica, logits, points)
    with torch.no_grad():
        first = logits(replica, points)
    if _looks_like_probabilities(first):
        warnings.warn(
            "the model's outputs look like probabilities; it must return raw logits, "
            "with no final sigmoid or softmax",
            stacklevel=3,
        )
    indices = _class_indices(labels.cpu(), first.shape[1])
    return Points(inputs, indices, max(2, first.shape[1]), budget, point_bytes, batch_size)


def spread_rows(points: int, count: int) -> np.ndarray:
    """From all over the data, whose first rows may be alike."""
    return np.arange(min(count, points)) * points // min(count, points)


def _as_input(model: Replica, inputs: torch.Tensor) -> torch.Tensor:
    inputs = inputs.to(model.device)
    return inputs.to(model.dtype) if inputs.is_floating_point() else inputs


def _margin(outputs: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
    if outputs.shape[1] == 1:
        return (2 * labels - 1) * outputs[:, 0]
    true = outputs.gather(1, labels[:, None])[:, 0]
    return true - outputs.scatter(1, labels[:, None], -torch.inf).amax(dim=1)


def _predict(outputs: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
    classes = outputs.argmax(dim=1) if outputs.shape[1] > 1 else (outputs[:, 0] > 0).long()
    log_odds = outputs[:, 0].abs()
    if outputs.shape[1] > 1:
        others = outputs.scatter(1, classes[:, None], -torch.inf)
        log_odds = outputs.amax(dim=1) - others.logsumexp(dim=1)
    return torch.stack([_margin(outputs, labels), classes.to(outputs), log_odds])


def _looks_like_probabilities(outputs: torch.Tensor) -> bool:
    if outputs.min() < 0 or outputs.max() > 1 or not outputs.any():
        return False
    return outputs.shape[1] == 1 or bool(((outputs.sum(dim=1) - 1).abs() < 1e-3).all())


def _class_indices(labels: torch.Tensor, logit_count: int) -> torch.Tensor:
    values = labels.double()
    if logit_count == 1 and (values.abs() == 1).all():
        return (values > 0).long()
    valid = (values >= 0) & (values < max(2, logit_count)) & (values == values.round())
    if not valid.all():
        allowed = f"with {logit_count} logits, labels must be whole, from 0 to {logit_count - 1}"
        if logit_count == 1:
            allowed = "with one logit, labels must all be 0 or 1, or all be -1 or +1"
        raise ValueError(f"labels contains {values[~valid][0].item():g}: {allowed}")
    return values.long()
