"""The diagonal curvature of the mean cross-entropy, for equation (24)."""

from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.func import functional_call, grad, vmap

from hcnb._nets.isolation import evaluation_copy, isolated, trainable
from hcnb._nets.noise import Stream, generator
from hcnb._nets.reading import Data
from hcnb._nets.sample import logits, not_a_number, read_sample
from hcnb._progress import progress

_MOST_EXACT_CLASSES = 16
_GRADIENT_ENTRIES = 2**24  # per-point gradient values held at once


def diagonal_hessian(model: nn.Module, data: Data) -> dict[str, Tensor]:
    """The Gauss-Newton diagonal of the mean cross-entropy in eval mode, by parameter name.

    For ReLU networks it equals the Hessian's diagonal. With smooth activations, weight or layer
    norm, or a weight used twice, the two differ. Above 16 classes it is an unbiased estimate, from
    one label for each point, drawn from the model with a fixed seed. Frozen weights are left out.

    >>> model = nn.Linear(1, 1, bias=False)
    >>> _ = nn.init.zeros_(model.weight)
    >>> diagonal_hessian(model, ([[1.0], [2.0]], [0, 1]))
    {'weight': tensor([[0.6250]])}
    """
    with isolated(), torch.enable_grad():
        model = evaluation_copy(model)
        sample = read_sample(model, data)
        totals = {name: torch.zeros_like(weight) for name, weight in trainable(model).items()}
        rng = generator(0, Stream.HESSIAN)
        with progress("Hessian", total=len(sample), unit="point") as bar:
            for inputs, _ in sample.batches(model):
                _add_batch(model, inputs, totals, rng)
                bar.update(len(inputs))
    return {name: total / len(sample) for name, total in totals.items()}


def _add_batch(
    model: nn.Module, inputs: Tensor, totals: dict[str, Tensor], rng: np.random.Generator
) -> None:
    outputs, layers = _traced_forward(model, inputs)
    shortcut = {name for names, _, _ in layers for name in names.values()}
    others = {name: w.detach() for name, w in trainable(model).items() if name not in shortcut}
    probes = [probe for _, _, probe in layers]
    for factor in _curvature_factors(outputs.detach(), rng):
        # A dense layer's gradient on one point is an outer product, and so is its square.
        slopes = torch.autograd.grad(outputs, probes, factor, retain_graph=True) if probes else ()
        for (names, squared_inputs, _), slope in zip(layers, slopes, strict=True):
            for kind, name in names.items():
                squared = slope.square()
                totals[name] += squared.T @ squared_inputs if kind == "weight" else squared.sum(0)
        if others:
            _add_per_point(model, others, inputs, factor, totals)


def _curvature_factors(outputs: Tensor, rng: np.random.Generator) -> Iterator[Tensor]:
    """Vectors whose outer products sum to the loss's Hessian in the logits, for each point."""
    classes = outputs.shape[1]
    p = outputs.softmax(dim=1)
    if p.isnan().any():
        raise not_a_number("the training data")
    if classes == 1:
        yield (outputs.sigmoid() * (-outputs).sigmoid()).sqrt()
    elif classes <= _MOST_EXACT_CLASSES:
        for c, one_hot in enumerate(torch.eye(classes).to(p)):
            yield p[:, c, None].sqrt() * (one_hot - p)
    else:
        uniform = torch.from_numpy(rng.random((len(p), 1))).to(p)
        drawn = (p.cumsum(dim=1) < uniform).sum(dim=1).clamp(max=classes - 1)
        yield nn.functional.one_hot(drawn, classes) - p


def _traced_forward(
    model: nn.Module, inputs: Tensor
) -> tuple[Tensor, list[tuple[dict[str, str], Tensor, Tensor]]]:
    """The logits, and the dense layers whose weights act once on each point.

    For each layer: its parameters' names, its squared inputs, and a zero added to its output.
    """
    calls: list[tuple[nn.Module, Tensor, Tensor]] = []

    def record(layer: nn.Module, arguments: tuple[Tensor, ...], output: Tensor) -> Tensor:
        if not arguments or output.shape[:-1] != (len(inputs),):
            return output
        probe = torch.zeros_like(output, requires_grad=True)
        calls.append((layer, arguments[0].detach().square(), probe))
        return output + probe

    with ExitStack() as hooks:
        for layer in model.modules():
            if type(layer) is nn.Linear:
                hooks.enter_context(layer.register_forward_hook(record, prepend=True))
        outputs = logits(model, inputs.clone())

    uses = _count_uses(outputs)
    name_of = {id(w): name for name, w in trainable(model).items() if uses[id(w)] == 1}
    layers = []
    for layer, squared_inputs, probe in calls:
        weights = {kind: id(getattr(layer, kind)) for kind in ("weight", "bias")}
        names = {kind: name_of[key] for kind, key in weights.items() if key in name_of}
        if names and uses[id(probe)]:
            layers.append((names, squared_inputs, probe))
    return outputs, layers


def _count_uses(outputs: Tensor) -> Counter[int]:
    """How many operations read each leaf tensor, by its id."""
    uses: Counter[int] = Counter()
    pending: list[Any] = [outputs.grad_fn] if outputs.grad_fn else []
    seen = set(pending)
    while pending:
        for node, _ in pending.pop().next_functions:
            if hasattr(node, "variable"):
                uses[id(node.variable)] += 1
            elif node is not None and node not in seen:
                seen.add(node)
                pending.append(node)
    return uses


def _add_per_point(
    model: nn.Module,
    weights: dict[str, Tensor],
    inputs: Tensor,
    factor: Tensor,
    totals: dict[str, Tensor],
) -> None:
    def projected(weights: dict[str, Tensor], point: Tensor, direction: Tensor) -> Tensor:
        output = functional_call(model, weights, (point[None].clone(),))
        return (output.flatten() * direction).sum()

    def one_at_a_time(points: Tensor, directions: Tensor) -> dict[str, Tensor]:
        live = {name: weight.detach().requires_grad_() for name, weight in weights.items()}
        with torch.enable_grad():
            each = [
                torch.autograd.grad(
                    projected(live, *pair), [*live.values()], materialize_grads=True
                )
                for pair in zip(points, directions, strict=True)
            ]
        return dict(zip(live, map(torch.stack, zip(*each, strict=True)), strict=True))

    together = vmap(grad(projected), in_dims=(None, 0, 0))
    chunk = max(1, _GRADIENT_ENTRIES // sum(weight.numel() for weight in weights.values()))
    with torch.no_grad():
        for points, directions in zip(inputs.split(chunk), factor.split(chunk), strict=True):
            try:
                gradients = together(weights, points, directions)
            except RuntimeError:  # vmap refuses recurrent layers, and branches on a tensor's value
                gradients = one_at_a_time(points, directions)
            for name, gradient in gradients.items():
                totals[name] += gradient.square().sum(dim=0)
