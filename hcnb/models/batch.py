"""A batch as a tree of tensors: how it is read, how a model is called on it, and what comes out."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields, is_dataclass
from types import SimpleNamespace
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import TreeSpec, tree_flatten, tree_unflatten

from hcnb.plumbing.checks import as_array, brief
from hcnb.plumbing.matching import match_rows

_ALLOWED = (
    "data must be an (inputs, labels) pair, a dict of inputs with the key 'labels', "
    "or a Dataset or DataLoader of those"
)
LABEL_KEYS = ("labels", "label")


class RefusedModelError(ValueError):
    """One of our checks refuses the model, as opposed to an error that the model itself raises."""


@dataclass(frozen=True, eq=False)
class Batch:
    """A model's inputs. Each tensor has one row for each point."""

    tensors: list[Tensor]
    structure: TreeSpec

    @classmethod
    def of(cls, tree: Any) -> Self:
        return cls(*tree_flatten(tree))

    @property
    def tree(self) -> Any:
        return tree_unflatten(self.tensors, self.structure)

    def __len__(self) -> int:
        return len(self.tensors[0])

    def map(self, function: Callable[[Tensor], Tensor]) -> "Batch":
        return Batch([*map(function, self.tensors)], self.structure)

    def take(self, rows: Any) -> "Batch":
        """A copy, which a model may overwrite."""
        index = torch.as_tensor(rows, device="cpu")
        return self.map(lambda tensor: tensor.index_select(0, index.to(tensor.device)))

    def clone(self) -> "Batch":
        return self.map(Tensor.clone)

    @property
    def point_entries(self) -> int:
        return sum(tensor.shape[1:].numel() for tensor in self.tensors)


def positional_parameters(model: torch.nn.Module) -> list[inspect.Parameter]:
    """The inputs that its `forward` names, and that can be given by position."""
    try:
        parameters = inspect.signature(model.forward).parameters.values()
    except (TypeError, ValueError):  # TorchScript
        return []
    return [each for each in parameters if each.kind <= each.POSITIONAL_OR_KEYWORD]


def outputs(model: Callable[..., object], inputs: Batch) -> Tensor:
    """The model's logits or predictions, with one row for each point."""
    if len(inputs) > 1:
        return _one_row_each(model, inputs)
    twice = inputs.take([0, 0])  # now, because the model may overwrite its inputs
    try:
        return _one_row_each(model, inputs)
    except (IndexError, RuntimeError, ValueError):  # squeeze() also drops a single point's axis
        return _one_row_each(model, twice)[:1]


def call(model: Callable[..., object], tree: Any) -> Tensor:
    """The model's output on a tree of inputs, in whatever shape it comes."""
    if isinstance(tree, dict):
        return _first_tensor(model(**tree))
    return _first_tensor(model(*tree) if isinstance(tree, tuple) else model(tree))


def _one_row_each(model: Callable[..., object], inputs: Batch) -> Tensor:
    output = call(model, inputs.tree)
    count = len(inputs)
    if output.shape[:1] == (count,):
        return output
    if count == 1 and output.ndim < 2:
        return output[None]
    raise RefusedModelError(
        f"model returns shape {tuple(output.shape)} for {count} points: "
        f"logits must have shape ({count},) or ({count}, classes)"
    )


def logits(model: Callable[..., object], inputs: Batch) -> Tensor:
    """`outputs` as a matrix."""
    return outputs(model, inputs).reshape(len(inputs), -1)


def _first_tensor(output: Any) -> Tensor:
    """The tensor in a model's output that is named `logits`, or else the first one."""
    if isinstance(output, Tensor):
        return output
    if getattr(output, "logits", None) is not None:
        return _first_tensor(output.logits)
    parts = output
    if isinstance(output, Mapping):
        parts = [output.get("logits"), *output.values()]
    elif is_dataclass(output):
        parts = [getattr(output, field.name) for field in fields(output)]
    elif isinstance(output, SimpleNamespace):
        parts = [*vars(output).values()]
    if isinstance(parts, tuple | list):
        for part in parts:
            if part is not None:
                return _first_tensor(part)
    raise RefusedModelError(
        f"model returns a {type(output).__name__}: it must return a tensor, alone or in a "
        "container where it comes first or is named `logits`"
    )


def split_batch(batch: Any, max_inputs: float, layout: Any = None) -> tuple[Batch, Tensor]:
    """The inputs and the labels of one batch, or of all the data at once.

    N arrays of N rows each could be N inputs or N points. They are inputs up to `max_inputs`.
    If `layout` holds the inputs of an earlier batch, this one is read in the same way instead.
    """
    inputs, given = _inputs_and_labels(batch)
    labels = _tensor("labels", given)
    count = len(labels) if labels.ndim else -1
    columns = {"labels": given}

    def convert(name: str, node: Any, like: Any = None) -> Any:
        if isinstance(node, Mapping):
            likes = like if isinstance(like, dict) else {}
            kept = {key: value for key, value in node.items() if value is not None}
            return {key: convert(brief(str(key)), kept[key], likes.get(key)) for key in kept}
        if like is None and _holds_several_inputs(node, count, max_inputs):
            return tuple(convert(name, part) for part in node)
        if isinstance(like, tuple) and isinstance(node, tuple | list) and len(node) == len(like):
            return tuple(convert(name, *pair) for pair in zip(node, like, strict=True))
        if getattr(given, "name", None) in _column_names(node):
            raise ValueError(
                f"data has the labels' column {given.name!r} among its inputs, so the bound would "
                "be too low: drop it from the inputs. If it holds something else, rename it"
            )
        columns[name if name not in columns else f"input {len(columns)}"] = node
        return _tensor(name, node)

    found = Batch.of(convert("inputs", inputs, layout))
    match_rows(columns)
    if {tensor.shape[:1] for tensor in found.tensors} != {(count,)}:
        shapes = ", ".join(str(tuple(tensor.shape)) for tensor in found.tensors) or "none"
        raise ValueError(
            f"data has inputs of shape {brief(shapes)} and labels of shape {tuple(labels.shape)}: "
            "each needs one row for each point"
        )
    return found, labels


def _column_names(table: Any) -> list[str]:
    return [name for name in getattr(table, "columns", ()) if isinstance(name, str)]


def _inputs_and_labels(batch: Any) -> tuple[Any, Any]:
    if isinstance(batch, Mapping):
        keys = [key for key in LABEL_KEYS if key in batch]
        if len(keys) != 1:
            raise ValueError(
                f"data gives a dict with the keys {brief(str([*batch]))}: exactly one must be "
                "'labels' or 'label', or pass (the dict, labels)"
            )
        # The model never sees the labels.
        return {key: value for key, value in batch.items() if key != keys[0]}, batch[keys[0]]
    if isinstance(batch, tuple | list):
        if len(batch) == 2:
            return _without_labels(*batch), batch[1]
        if len(batch) > 2 and all(_is_part(part, batch) for part in batch):
            return tuple(batch[:-1]), batch[-1]
    raise ValueError(f"data gives a {type(batch).__name__} that is not a pair: {_ALLOWED}")


def _without_labels(inputs: Any, labels: Any) -> Any:
    """Drop a copy of the labels from a dict of inputs. A "labels" entry that differs stays."""
    if not isinstance(inputs, Mapping):
        return inputs
    named = {key: as_array(key, inputs[key]) for key in LABEL_KEYS if inputs.get(key) is not None}
    same = [key for key in named if np.array_equal(named[key], as_array("labels", labels))]
    return {key: value for key, value in inputs.items() if key not in same}


def _is_part(node: Any, parent: Any) -> bool:
    """Whether `node` can be one of several arrays in `parent`, and not a row of one array.

    A list counts as a row if its parent is a list too, or if the two have the same length.
    """
    is_list = isinstance(node, list) and isinstance(parent, tuple) and len(node) != len(parent)
    return is_list or len(getattr(node, "shape", ())) > 0


def _holds_several_inputs(node: Any, count: int, max_inputs: float) -> bool:
    """Whether `node` is a sequence of inputs, and not the `count` rows of one input."""
    if not (isinstance(node, tuple | list) and node):
        return False
    may_be_rows = len(node) == count and len({getattr(part, "shape", 0) for part in node}) == 1
    if may_be_rows and max_inputs < max(2, count):
        return False
    return all(
        isinstance(part, Mapping)
        or (_is_part(part, node) and len(part) == count)
        or _holds_several_inputs(part, count, max_inputs)
        for part in node
    )


def _tensor(name: str, values: Any) -> Tensor:
    if isinstance(values, Tensor) and not torch.masked.is_masked_tensor(values):
        return values.detach()
    try:
        array = as_array(name, values)
        if array.dtype.kind in "OSU":
            raise TypeError("it holds text or other objects")
        # A table of integers alone may hold indices. With boolean columns too, it holds features.
        kinds = {dtype.kind for dtype in values.dtypes} if hasattr(values, "columns") else set()
        if "b" in kinds and len(kinds) > 1:
            array = array.astype(float)
        return torch.from_numpy(np.require(array, requirements=["C", "W"]))
    except (TypeError, ValueError, RuntimeError) as error:
        raise ValueError(
            f"data does not hold arrays of numbers in {name} ({brief(str(error))}): {_ALLOWED}"
        ) from None
