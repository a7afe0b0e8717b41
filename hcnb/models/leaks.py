"""Find an input that holds the labels, and refuse it if the model takes its answers from there.

An autoencoder and a language model read their own targets too, so a match alone refuses nothing.
"""

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_flatten_with_path

from hcnb.models.batch import Batch, outputs, positional_parameters
from hcnb.models.checks import LABEL_NAMES
from hcnb.models.points import Points
from hcnb.models.replica import Replica
from hcnb.plumbing.checks import as_array, brief

_MIN_LOG_ODDS = math.log(1000)  # against a match by chance, for an input with an innocent name
_MAX_CLASSES = 10_000  # more distinct labels than this are not counted


def check_labels_are_not_inputs(model: nn.Module, points: Points) -> Points:
    """The same points, with a note for the certificate if the model is meant to read the labels."""
    inputs = points.segments[0].inputs
    if len(inputs.tensors) == 1:  # the labels are then a function of the data, which is no leak
        return points
    parameters = [each.name for each in positional_parameters(model)]
    is_classifier = not points.loss.is_custom
    replica = Replica(model)
    for place, path in enumerate(_paths(inputs, parameters)):
        is_first = path in ([0], parameters[:1])
        is_named = path[-1] in LABEL_NAMES
        is_signal = _is_more_than_a_class(inputs.tensors[place][: points.batch_size])
        if is_first and is_signal and not is_classifier and not is_named:
            continue  # an autoencoder, or a language model
        if not _holds_the_labels(points, place, is_named):
            continue
        if not _moves_the_outputs(replica, points, place):
            continue
        name = brief(".".join(map(str, path)))
        if not points.loss.reads_labels:
            raise ValueError(
                f"data gives the model the labels in its input {name!r}, and the model's outputs "
                "depend on them, so the bound would be too low: leave that input out. If that is "
                "meant, as for a decoder, pass your own loss and reads_labels=True"
            )
        note = f"the model reads the labels, in its input {name!r}, as was declared"
        points = replace(points, warnings=(*points.warnings, note))
    return points


def _is_more_than_a_class(values: Tensor) -> bool:
    """Whether each point has several values, other than a one-hot row."""
    return all(len(reading) > len(values) for reading in _readings(values))


def _paths(inputs: Batch, parameters: list[str]) -> Iterator[list[Any]]:
    """For each tensor, the parameter that it goes to, and then its keys within that argument."""
    for entries, _ in tree_flatten_with_path(inputs.tree)[0]:
        path: list[Any] = [getattr(entry, "key", getattr(entry, "idx", None)) for entry in entries]
        if isinstance(inputs.tree, tuple) and path[0] < len(parameters):
            path[0] = parameters[path[0]]
        yield path


def _holds_the_labels(points: Points, place: int, is_named: bool) -> bool:
    """Whether this input is the labels or a code for them, beyond what chance would explain."""
    if all(_are_equal(*pair) for pair in _chunks(points, place)):
        return is_named or _log_orders(_label_counts(points, place)) >= _MIN_LOG_ODDS
    if not _is_one_to_one(points, place):
        return False
    counts = _label_counts(points, place)
    log_codes = math.lgamma(len(counts) + 1)  # any of these would have matched
    return _log_orders(counts) - log_codes >= _MIN_LOG_ODDS


def _chunks(points: Points, place: int) -> Iterator[tuple[Tensor, Tensor]]:
    """One input and the labels, a batch at a time, so that a mismatch ends the search early."""
    for inputs, labels in points.segments:
        for start in range(0, len(labels), points.batch_size):
            rows = slice(start, start + points.batch_size)
            yield inputs.tensors[place][rows].cpu(), labels[rows].cpu()


def _are_equal(values: Tensor, labels: Tensor) -> bool:
    """Whatever their shapes and types, and whether or not either is one-hot."""
    for ours in _readings(values):
        for theirs in _readings(labels):
            if len(ours) != len(theirs):
                continue
            # One may be a rounded copy of the other, but a float is never cut to a whole number.
            floats = [each.dtype for each in (ours, theirs) if each.is_floating_point()]
            dtype = min(floats, key=lambda each: each.itemsize, default=torch.int64)
            if torch.equal(ours.to(dtype), theirs.to(dtype)):
                return True
    return False


def _readings(values: Tensor) -> Iterator[Tensor]:
    """Its values in a row, and its class indices if it is one-hot."""
    yield values.real.flatten()
    if values.ndim == 1:
        return
    ones = values == 1
    if (ones | (values == 0)).all():
        for axis in 1, -1:  # images have their classes first, and sequences have them last
            if values.shape[axis] > 1 and (ones.sum(dim=axis) == 1).all():
                yield ones.byte().argmax(dim=axis).flatten()


def _row_hashes(points: Points, place: int) -> Iterator[tuple[int, int]]:
    """For each point, a hash of one input and a hash of its label."""

    def hashes(values: Tensor) -> list[int]:
        return [hash(row.tobytes()) for row in as_array("data", values)]

    for values, labels in _chunks(points, place):
        yield from zip(hashes(values), hashes(labels), strict=True)


def _is_one_to_one(points: Points, place: int) -> bool:
    """Whether each label has a value of its own there, as with signs or smoothed one-hot rows."""
    value_of: dict[int, int] = {}
    label_of: dict[int, int] = {}
    for value, label in _row_hashes(points, place):
        if value_of.setdefault(label, value) != value:
            return False
        if label_of.setdefault(value, label) != label:
            return False
        if len(value_of) > _MAX_CLASSES:
            return False
    return True


def _label_counts(points: Points, place: int) -> list[int]:
    counts: Counter[int] = Counter()
    for _, label in _row_hashes(points, place):
        counts[label] += 1
        if len(counts) > _MAX_CLASSES:
            break
    return list(counts.values())


def _log_orders(counts: list[int]) -> float:
    """The logarithm of the number of ways to share out labels with these counts to the points."""
    return math.lgamma(sum(counts) + 1) - sum(math.lgamma(count + 1) for count in counts)


def _replaced(inputs: Batch, place: int, value: Any) -> Batch:
    tensors = inputs.clone().tensors  # a model may overwrite its inputs
    tensors[place] = value
    return Batch(tensors, inputs.structure)


@torch.no_grad()
def _moves_the_outputs(replica: Replica, points: Points, place: int) -> bool:
    """A model that takes the labels only to return its training loss gives the same outputs."""
    for inputs, _ in points.batches(replica):
        given = inputs.tensors[place]
        # Every entry changes, and class indices stay within their range.
        others = _replaced(inputs, place, (given.real <= 0).to(given.dtype))
        usual = outputs(replica, inputs).clone()
        try:
            if not torch.allclose(outputs(replica, others), usual, 0, 0, equal_nan=True):
                return True
        except Exception:  # so it does read them
            return True
    return False
