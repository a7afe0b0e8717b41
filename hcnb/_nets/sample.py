"""Labelled points checked against a classifier, and its margins on them."""

import warnings
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import nn

from hcnb._nets.isolation import placement
from hcnb._nets.reading import Data, read_data

_BATCH_ENTRIES = 2**19  # input values in one forward pass
_LARGEST_BATCH = 1024
_PROBE_POINTS = 64


@dataclass(frozen=True, eq=False)
class Sample:
    inputs: torch.Tensor
    labels: torch.Tensor  # class indices; 0 or 1 for a single logit
    logit_count: int

    def __len__(self) -> int:
        return len(self.inputs)

    def batches(
        self, model: nn.Module, rows: np.ndarray | None = None
    ) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        """Copies of the inputs, which a model may overwrite, with labels, on the model's device."""
        index = torch.arange(len(self)) if rows is None else torch.from_numpy(rows)
        for part in index.split(_batch_size(self.inputs)) if len(index) else ():
            inputs = _as_input(model, self.inputs.index_select(0, part.to(self.inputs.device)))
            yield inputs, self.labels[part].to(inputs.device)

    @torch.no_grad()
    def margins(self, model: nn.Module, rows: np.ndarray | None = None) -> np.ndarray:
        """The true logit minus the best other one. The 0-1 loss is 1 where this is not positive."""
        parts = [_margin(logits(model, x), y) for x, y in self.batches(model, rows)]
        margins = torch.cat(parts).cpu().numpy() if parts else np.empty(0)
        if np.isnan(margins).any():
            position = int(np.isnan(margins).argmax())
            raise not_a_number(f"point {position if rows is None else rows[position]}")
        return margins


def not_a_number(where: str) -> ValueError:
    return ValueError(
        f"model gives a NaN or infinite logit on {where}: logits must be finite numbers; "
        "check the inputs, the weights and sigma"
    )


def logits(model: nn.Module, inputs: torch.Tensor) -> torch.Tensor:
    """The model's output as (points, logits)."""
    output, count = model(inputs), len(inputs)
    if not isinstance(output, torch.Tensor):
        raise ValueError(f"model returns a {type(output).__name__}: it must return a tensor")
    # A model that squeezes its output also drops the batch axis of a single point.
    if output.ndim > 2 or not (output.shape[:1] == (count,) or (count == 1 and output.ndim < 2)):
        raise ValueError(
            f"model returns shape {tuple(output.shape)} for {count} points: "
            f"logits must have shape ({count},) or ({count}, classes)"
        )
    return output.reshape(count, -1)


def read_sample(model: nn.Module, data: Data) -> Sample:
    inputs, labels = read_data(data)
    probe = _as_input(model, inputs[: min(_PROBE_POINTS, max(4, _batch_size(inputs)))])
    with torch.no_grad():
        first = logits(model, probe.clone())
        again = logits(model, probe[: max(2, len(probe) // 2)].clone())
    tolerance = 1e-3 * float(first.nan_to_num(0, 0, 0).abs().max()) + 1e-5
    if not torch.allclose(first[: len(again)], again, atol=tolerance, equal_nan=True):
        raise ValueError(
            "model is random in eval mode, or mixes the points of a batch (as batch norm does "
            "without running statistics): a point's logits must depend on that point alone"
        )
    if _looks_like_probabilities(first):
        warnings.warn(
            "the model's outputs look like probabilities; it must return raw logits, "
            "with no final sigmoid or softmax",
            stacklevel=3,
        )
    return Sample(inputs, _class_indices(labels.cpu(), first.shape[1]), first.shape[1])


def _batch_size(inputs: torch.Tensor) -> int:
    return min(_LARGEST_BATCH, max(1, _BATCH_ENTRIES // max(1, inputs.shape[1:].numel())))


def _as_input(model: nn.Module, inputs: torch.Tensor) -> torch.Tensor:
    device, dtype = placement(model)
    return inputs.to(device, dtype if inputs.is_floating_point() else None)


def _margin(outputs: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
    if outputs.shape[1] == 1:
        return (2 * labels - 1) * outputs[:, 0]
    true = outputs.gather(1, labels[:, None])[:, 0]
    return true - outputs.scatter(1, labels[:, None], -torch.inf).amax(dim=1)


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
