"""The diagonal curvature of the mean cross-entropy, for equation (24)."""

from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from hcnb._nets.gradients import per_point_gradients
from hcnb._nets.isolation import isolated
from hcnb._nets.model_checks import check_module
from hcnb._nets.noise import Stream, generator
from hcnb._nets.reading import Data
from hcnb._nets.replica import Replica, trainable
from hcnb._nets.sample import Sample, logits, not_a_number, read_sample
from hcnb._progress import progress

MOST_EXACT_CLASSES = 16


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
    check_module(model)
    with isolated():
        return hessian_on(model, read_sample(model, data))


@torch.enable_grad()
def hessian_on(
    model: nn.Module, sample: Sample, rows: np.ndarray | None = None
) -> dict[str, Tensor]:
    """The same, with the data already read."""
    replica = Replica(model)
    totals = {name: torch.zeros_like(w) for name, w in trainable(replica.model()).items()}
    rng, count = generator(0, Stream.HESSIAN), len(sample if rows is None else rows)
    with progress("Hessian", total=count, unit="point") as bar:
        for inputs, _ in sample.batches(replica, rows):
            _add_batch(replica, inputs, totals, rng, sample.shares.gradient_batch)
            bar.update(len(inputs))
    return {name: total.div_(count) for name, total in totals.items()}


def _add_batch(
    replica: Replica,
    inputs: Tensor,
    totals: dict[str, Tensor],
    rng: np.random.Generator,
    budget: int,
) -> None:
    outputs, layers = _traced_forward(replica.model(), inputs)
    shortcut = {name for names, _, _ in layers for name in names.values()}
    others = [name for name in totals if name not in shortcut]
    probes = [probe for _, _, probe in layers]
    for factor in _curvature_factors(outputs.detach(), rng):
        # A dense layer's gradient on one point is an outer product, and so is its square.
        slopes = torch.autograd.grad(outputs, probes, factor, retain_graph=True) if probes else ()
        for (names, squared_inputs, _), slope in zip(layers, slopes, strict=True):
            for kind, name in names.items():
                squared = slope.square()
                totals[name] += squared.T @ squared_inputs if kind == "weight" else squared.sum(0)
        stacks = per_point_gradients(replica, others, inputs, factor, budget) if others else ()
        for gradients in stacks:
            for name, gradient in gradients.items():
                totals[name] += gradient.square().sum(dim=0)


def _curvature_factors(outputs: Tensor, rng: np.random.Generator) -> Iterator[Tensor]:
    """Vectors whose outer products sum to the loss's Hessian in the logits, for each point."""
    classes = outputs.shape[1]
    p = outputs.softmax(dim=1)
    if p.isnan().any():
        raise not_a_number("the training data")
    if classes == 1:
        yield (outputs.sigmoid() * (-outputs).sigmoid()).sqrt()
    elif classes <= MOST_EXACT_CLASSES:
        for c, one_hot in enumerate(torch.eye(classes, dtype=p.dtype, device=p.device)):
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
        if not arguments or output.is_nested or output.shape[:-1] != (len(inputs),):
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
