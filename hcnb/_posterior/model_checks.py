"""Refuse a model whose copies would not be independent classifiers of single points."""

import gc
import sys
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map
from torch.utils.weak import WeakIdKeyDictionary

from hcnb._checks import brief, one_line
from hcnb._posterior.batch import Batch, RefusedModelError, logits, outputs, positional_parameters
from hcnb._posterior.memory import Observer
from hcnb._posterior.replica import (
    WIDENED,
    Replica,
    cast,
    computed_tensors,
    copy_model,
    placement,
    train_mode_copy,
    trainable,
)

# Not uint8: that is usually pixels which someone forgot to scale.
_WHOLE_NUMBERS = frozenset({torch.bool, torch.int8, torch.int16, torch.int32, torch.int64})
_FLOATS = WIDENED | {torch.float64}
LABEL_NAMES = ("label", "labels", "target", "targets", "y")
_PACKED = "Packed sequences need enforce_sorted=False and total_length="


def check_module(model: object) -> None:
    if not isinstance(model, nn.Module):
        raise ValueError(f"model is a {type(model).__name__}: model must be a torch.nn.Module")


def accepted_cast(replica: Replica, probe: Batch) -> frozenset[torch.dtype]:
    """The input types to turn into the model's own. It also checks the model's copies.

    A model that runs on its inputs as they are gets them so: rounding could change its outputs.
    """
    _check_labels_stay_out(replica.template, probe)
    # One tracer follows every attempt, because one that fails may already have filled a cache.
    tracer, attempts = _Tracer(), [WIDENED]
    if any(tensor.dtype == torch.float64 for tensor in probe.tensors):
        attempts.append(_FLOATS)
    if len(probe.tensors) == 1:  # one of several may be a mask, which a float would add to
        attempts += [_WHOLE_NUMBERS] * (probe.tensors[0].dtype in _WHOLE_NUMBERS)
    for types in attempts:
        try:
            _check_copies(replica.template, replica.as_inputs(probe, types), tracer)
            return types
        except RefusedModelError:  # the model ran, so the types are not the cause
            raise
        except Exception:  # layers refuse a type with errors of several kinds
            continue
    inputs = replica.as_inputs(probe, _FLOATS)
    try:  # again, since a traceback that was kept would have kept its copy alive
        _check_copies(replica.template, inputs, tracer)
    except Exception as error:
        shapes = tree_map(lambda tensor: f"{tensor.dtype}{[*tensor.shape]}", inputs.tree)
        error.add_note(
            f"A {replica.dtype} copy of the model was given {brief(str(shapes))}. "
            "A dict goes in as keywords, a tuple by position, and a list of numbers as one input."
        )
        raise
    return _FLOATS


def _check_labels_stay_out(model: nn.Module, probe: Batch) -> None:
    """Columns (x, y, group) would give the model the labels, and score it against the groups."""
    filled = len(probe.tree) if isinstance(probe.tree, tuple) else 0
    for each in positional_parameters(model)[1:filled]:
        if each.name in LABEL_NAMES and each.default is not each.empty:
            raise ValueError(
                f"data would fill the model's optional parameter {each.name!r}, and only its last "
                "part is read as the labels: if that is meant, name the inputs in a dict"
            )


@torch.no_grad()
def _check_copies(model: nn.Module, probe: Batch, tracer: "_Tracer") -> None:
    """Its copies must run on their own weights, and keep what they derive to themselves."""
    _trace_a_copy(model, probe, tracer)
    if tracer.derived:
        gc.collect()  # a copy with a reference cycle is still there
    for name in tracer.derived.values():
        raise RefusedModelError(
            f"model keeps a tensor computed from {name} outside itself, as in a global, a class "
            "attribute or an lru_cache, so draws would share it: keep it on the module"
        )
    as_given = cast(copy_model(model), placement(model)[1])
    as_given.eval()
    expected = logits(as_given, probe.clone())
    del as_given  # the memory budget holds one copy
    if not _are_close(expected, logits(Replica(model), probe.clone())):
        check_points_are_independent(Replica(model), probe)
        raise RefusedModelError(
            "model gives other logits after train() and eval(), which each draw goes through to "
            "renew what the model derives from its weights: call both on it first, if it is stale"
        )


@torch.no_grad()
def check_points_are_independent(replica: Replica, probe: Batch) -> Tensor:
    """Run one copy again on some of the points, as the draws will. Give its outputs on all."""
    model, count = replica.model(), len(probe)
    first = outputs(model, probe.clone()).clone()  # the next pass may write the same tensor
    half = [*range(count)][: max(2, count // 2)][::-1]
    # A point beside itself loses the longest row of its batch. Batch norm refuses it alone.
    alone = [[row, row] for row in sorted({0, count // 3, 2 * count // 3, count - 1})]
    try:
        again = [logits(model, probe.take(rows)).clone() for rows in (half, *alone)]
    except RuntimeError as error:
        raise RefusedModelError(
            f"model fails on a part of a batch ({brief(one_line(error))}): it must take any of "
            f"the points, in any order. {_PACKED}"
        ) from error
    rows = [*half, *(row for pair in alone for row in pair)]
    is_same_width = {part.shape[1] for part in again} == {first[0].numel()}
    if not (is_same_width and _are_close(first.reshape(count, -1)[rows], torch.cat(again))):
        raise RefusedModelError(
            "model is random in eval mode, or mixes the points of a batch (as batch norm does "
            "without running statistics): a point's logits must depend on that point alone. "
            + _PACKED
        )
    return first


def _are_close(first: Tensor, second: Tensor) -> bool:
    """Up to rounding. The scale is that of the top logits, which no mask or offset inflates."""
    first, second = first.double(), second.double()
    tops = first.amax(dim=1).nan_to_num(0, 0, 0)
    spread = (tops - tops.median()).abs().quantile(0.5, interpolation="lower")
    tolerance = 1e-3 * float(spread) + 1e-5 * (1 + float(tops.abs().median()))
    return torch.allclose(first, second, rtol=1e-5, atol=tolerance, equal_nan=True)


def _trace_a_copy(model: nn.Module, probe: Batch, tracer: "_Tracer") -> None:
    memo, inputs = dict[int, Any](), probe.clone()
    for name, tensor in *model.named_parameters(), *model.named_buffers():
        tracer.forbid(
            tensor,
            f"model reaches {name} through a lambda, a closure or a global, so a copy of it "
            "would skip the noise: use a method or a submodule",
        )
    twin = train_mode_copy(model, placement(model)[1], memo)
    for name, tensor in computed_tensors(model):
        tracer.forbid(
            memo[id(tensor)],
            f"model reuses {name}, which it computed earlier from its weights, so noise on them "
            "would not reach it: clear it, or compute it in forward()",
        )
    tracer.run(twin, inputs)


@contextmanager
def hidden_from_the_loss(weights: Mapping[str, Tensor]) -> Iterator[None]:
    """Refuse a loss that reads one of the user's own weights, since only copies get the noise."""
    tracer = _Tracer()
    for name, weight in weights.items():
        tracer.forbid(
            weight,
            f"loss reads the model's {name}, or a tensor computed from it, which would get no "
            "noise there: do that step in the model's forward(). If it is meant as a constant, "
            "give the loss a copy that was made beforehand with .detach().clone()",
        )
    with ExitStack() as stack:
        # A loss compiled with fullgraph=True raises under a tracer, unless it runs eagerly.
        if "torch._dynamo" in sys.modules:  # otherwise nothing is compiled, and the import is slow
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        stack.enter_context(tracer)
        yield


def _graph_leaves(values: Any) -> list[Tensor]:
    """The weights that these tensors were computed from, where autograd recorded it."""
    tensors = [value for value in tree_leaves(values) if isinstance(value, Tensor)]
    pending: list[Any] = [tensor.grad_fn for tensor in tensors]
    seen = set()
    leaves = []
    while pending:
        node = pending.pop()
        if node is None or node in seen:
            continue
        seen.add(node)
        if hasattr(node, "variable"):
            leaves.append(node.variable)
        pending += [earlier for earlier, _ in node.next_functions]
    return leaves


def _storages(values: Any) -> list[torch.UntypedStorage]:
    tensors = [value for value in tree_leaves(values) if isinstance(value, Tensor)]
    return [tensor.untyped_storage() for tensor in tensors if tensor.layout == torch.strided]


class _Tracer(Observer):
    """Follows each tensor's memory, which its views share, through the operations of a model."""

    def __init__(self) -> None:
        super().__init__()
        self.derived: Any = WeakIdKeyDictionary()  # from weights alone: the name of one of them
        self._weights: Any = WeakIdKeyDictionary()
        self._from_inputs: Any = WeakIdKeyDictionary()
        self._forbidden: Any = WeakIdKeyDictionary()
        self._refusal: str | None = None

    def __exit__(self, kind: Any, error: Any, traceback: Any) -> None:
        super().__exit__(kind, error, traceback)
        # TorchScript replaces our error with an empty one, and the user's code may catch it.
        if self._refusal and not isinstance(error, RefusedModelError):
            raise RefusedModelError(self._refusal) from None

    def forbid(self, tensor: Tensor, message: str) -> None:
        self._forbidden.update(dict.fromkeys(_storages(tensor), message))

    def run(self, model: nn.Module, inputs: Batch) -> None:
        for name, weight in trainable(model).items():
            self._weights.update(dict.fromkeys(_storages(weight), name))
        self._from_inputs.update(dict.fromkeys(_storages(inputs.tensors)))
        with self:
            model.eval()
            logits(model, inputs)

    def __torch_dispatch__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        read = _storages((args, kwargs))
        for storage in read + _storages(_graph_leaves((args, kwargs))):
            if storage in self._forbidden:
                self._refusal = self._forbidden[storage]
                raise RefusedModelError(self._refusal)
        result = func(*args, **(kwargs or {}))
        names = [self._weights.get(storage) or self.derived.get(storage) for storage in read]
        for written in _storages(result):
            if any(storage in self._from_inputs for storage in read):
                self._from_inputs[written] = None
                self.derived.pop(written, None)
            elif any(names) and written not in self._weights:
                self.derived[written] = next(filter(None, names))
        return result
