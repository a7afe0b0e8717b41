"""Refuse a model whose copies would not be independent classifiers of single points."""

import gc
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map

from hcnb.models.batch import (
    Batch,
    RefusedModelError,
    logits,
    outputs,
    positional_parameters,
)
from hcnb.models.observers import Tracer, is_compiler_loaded
from hcnb.models.replica import (
    LENGTHS_ON_CPU,
    WIDENED,
    Conversions,
    Replica,
    cast,
    computed_tensors,
    copy_model,
    precision_of,
    train_mode_copy,
)
from hcnb.plumbing.checks import brief, one_line

# Not uint8: that is usually pixels which someone forgot to scale.
_WHOLE_NUMBERS = frozenset({torch.bool, torch.int8, torch.int16, torch.int32, torch.int64})
_FLOATS = WIDENED | {torch.float64}
LABEL_NAMES = ("label", "labels", "target", "targets", "y")
_RANDOM_NETWORKS = 32  # each has about an even chance to show the other sign of a true logit
_HUGE_INPUTS = 1000  # times the real ones, which drives nearly any true logit out of [0, 1]
_ROUNDING = 0.01  # by which a probability in half precision may exceed 1
_PACKED = "Packed sequences need enforce_sorted=False and total_length="


def check_module(model: object) -> None:
    if not isinstance(model, nn.Module):
        raise ValueError(f"model is a {type(model).__name__}: model must be a torch.nn.Module")
    devices = sorted({str(weight.device) for weight in model.parameters()})
    if len(devices) > 1:
        raise ValueError(f"model has weights on {' and '.join(devices)}: move it to one device")


def accepted_cast(replica: Replica, probe: Batch) -> Conversions:
    """The types of input to convert to the model's own type. This also checks the model's copies.

    Inputs are converted only if the model fails without that, since rounding could change its
    outputs.
    """
    _check_labels_stay_out(replica.template, probe)
    # One tracer follows every attempt, because one that fails may already have filled a cache.
    tracer = Tracer()
    attempts: list[Conversions] = [WIDENED]
    if any(tensor.dtype == torch.float64 for tensor in probe.tensors):
        attempts.append(_FLOATS)
    # One of several inputs may be a mask, and attention gives a mask of floats another meaning.
    if len(probe.tensors) == 1 and probe.tensors[0].dtype in _WHOLE_NUMBERS:
        attempts.append(_WHOLE_NUMBERS)
    if replica.device.type != "cpu":
        attempts += [types | {LENGTHS_ON_CPU} for types in attempts]
    for types in attempts:
        try:
            _check_copies(replica.template, replica.as_inputs(probe, types), tracer)
            return types
        except RefusedModelError:  # the model ran, so the types are not the cause
            raise
        except Exception:  # layers refuse a type with errors of several kinds
            continue
    inputs = replica.as_inputs(probe, _FLOATS)
    try:  # again, because keeping an earlier error would have kept its copy of the model alive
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
def _check_copies(model: nn.Module, probe: Batch, tracer: Tracer) -> None:
    """Its copies must run on their own weights, and keep what they derive to themselves."""
    _trace_a_copy(model, probe, tracer)
    if tracer.derived:
        gc.collect()  # a copy with a reference cycle is still there
    for name in tracer.derived.values():
        raise RefusedModelError(
            f"model keeps a tensor computed from {name} outside itself, as in a global, a class "
            "attribute or an lru_cache, so draws would share it: keep it on the module"
        )
    as_given = cast(copy_model(model), precision_of(model))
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
    """Check that a point's outputs do not depend on its batch. Return the probe's outputs."""
    model = replica.model()
    count = len(probe)
    first = outputs(model, probe.clone()).clone()  # the next pass may write the same tensor
    half = list(range(count))[: max(2, count // 2)]
    half.reverse()
    # Away from its batch, a point no longer meets the longest row. It goes in twice, because
    # batch norm refuses a single point.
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


@torch.no_grad()
def check_one_output_is_a_logit(replica: Replica, probe: Batch, found: Tensor) -> None:
    """A logit's sign is its class, and a sigmoid or a log-sigmoid has only one sign.

    A true logit may also have one sign on all these points. But other weights give it the other.
    """
    signs = set(found.sign().flatten().tolist()) - {0}
    if signs not in ({1}, {-1}):
        return
    if _acts_as_a_probability(replica, probe, found) or _keeps_its_sign(replica, probe, min(signs)):
        raise RefusedModelError(
            "model has one output, which keeps its sign as after a sigmoid or a log-sigmoid. Its "
            "sign is read as the class, so the bound would be wrong: return the raw logit, or "
            "pass your own loss="
        )


def _acts_as_a_probability(replica: Replica, probe: Batch, found: Tensor) -> bool:
    """A weighted mean of sigmoids takes either sign under other weights, but stays in [0, 1]."""
    if not found.min() < 0.5 < found.max() <= 1 + _ROUNDING:
        return False
    for factor in _HUGE_INPUTS, -_HUGE_INPUTS:
        tensors = [factor * x if x.is_floating_point() else x for x in probe.clone().tensors]
        with suppress(Exception):  # a model may refuse such inputs in any way
            extreme = outputs(replica, Batch(tensors, probe.structure))
            if ((extreme < 0) | (extreme > 1 + _ROUNDING)).any():
                return False
    return True


def _keeps_its_sign(replica: Replica, probe: Batch, sign: float) -> bool:
    replica.release()
    twin = train_mode_copy(replica.template, replica.dtype).eval()
    rng = torch.Generator().manual_seed(0)
    for trial in range(_RANDOM_NETWORKS):
        for weight in twin.parameters():
            noise = torch.randn(weight.shape, generator=rng, device="cpu")
            weight.copy_(noise * 2.0 ** (trial % 8 - 4))
        with suppress(Exception):  # a model may refuse such weights in any way
            if (outputs(twin, probe.clone()).sign() == -sign).any():
                return False
    return True


def _are_close(first: Tensor, second: Tensor) -> bool:
    """Whether two sets of logits are equal up to rounding.

    The tolerance follows each point's top logit, which a mask on other classes cannot inflate.
    """
    first = first.double()
    tops = first.amax(dim=1).nan_to_num(0, 0, 0)
    spread = (tops - tops.median()).abs().quantile(0.5, interpolation="lower")
    tolerance = 1e-3 * float(spread) + 1e-5 * (1 + float(tops.abs().median()))
    return torch.allclose(first, second.double(), rtol=1e-5, atol=tolerance, equal_nan=True)


def _trace_a_copy(model: nn.Module, probe: Batch, tracer: Tracer) -> None:
    memo: dict[int, Any] = {}
    for name, tensor in *model.named_parameters(), *model.named_buffers():
        tracer.forbid(
            tensor,
            f"model reaches {name} through a lambda, a closure or a global, so a copy of it "
            "would skip the noise: use a method or a submodule",
        )
    twin = train_mode_copy(model, precision_of(model), memo)
    for name, tensor in computed_tensors(model):
        tracer.forbid(
            memo[id(tensor)],
            f"model reuses {name}, which it computed earlier from its weights, so noise on them "
            "would not reach it: clear it, or compute it in forward()",
        )
    tracer.run(twin, probe.clone())


@contextmanager
def hidden_from_the_loss(weights: Mapping[str, Tensor]) -> Iterator[None]:
    """Refuse a loss that reads one of the user's own weights, since only copies get the noise."""
    tracer = Tracer()
    for name, weight in weights.items():
        tracer.forbid(
            weight,
            f"loss reads the model's {name}, or a tensor computed from it, which would get no "
            "noise there: do that step in the model's forward(). If it is meant as a constant, "
            "give the loss a copy that was made beforehand with .detach().clone()",
        )
    with ExitStack() as stack:
        # A loss compiled with fullgraph=True raises under a tracer, unless it runs eagerly.
        if is_compiler_loaded():
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        stack.enter_context(tracer)
        yield
