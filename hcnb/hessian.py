"""The diagonal curvature of the training loss, and the per-point gradients that it needs."""

import warnings
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.func import functional_call, grad, vmap

from hcnb.models.batch import Batch, logits
from hcnb.models.checks import check_module
from hcnb.models.memory import trainable_bytes
from hcnb.models.noise import Stream, generator
from hcnb.models.observers import leaf_reads
from hcnb.models.points import Points, not_a_number, read_points
from hcnb.models.reading import Data
from hcnb.models.replica import Replica, trainable
from hcnb.models.runtime import isolated
from hcnb.plumbing.progress import progress

MAX_EXACT_CLASSES = 16
_MAX_ROUGH_BATCH = 32  # the most to which the rough curvature may enlarge a small batch


class _DenseLayer(NamedTuple):
    """A dense layer whose weights act once on each point, as one forward pass met it."""

    names: dict[str, str]  # the full name of its "weight" and of its "bias"
    squared_inputs: Tensor
    probe: Tensor  # a zero that was added to its output, to catch the gradient there


def diagonal_hessian(model: nn.Module, data: Data) -> dict[str, Tensor]:
    """The Gauss-Newton diagonal of the mean training loss, in eval mode.

    That is the cross-entropy for classes, a binary one for each output for multi-label rows, and
    half the squared error for any other labels.

    For ReLU networks it equals the Hessian's diagonal. With smooth activations, weight or layer
    norm, or a weight used twice, the two differ. Above 16 outputs it is an unbiased estimate, from
    one random direction for each point, with a fixed seed.

    Parameters
    ----------
    model : torch.nn.Module
        It returns raw logits, or a regression's predictions. It is not changed.
    data : (inputs, labels), Dataset or DataLoader

    Returns
    -------
    dict of str to Tensor
        By parameter name, in the parameter's shape. Frozen weights are left out.

    Examples
    --------
    >>> model = nn.Linear(1, 1, bias=False)
    >>> _ = nn.init.zeros_(model.weight)
    >>> diagonal_hessian(model, ([[1.0], [2.0]], [0, 1]))
    {'weight': tensor([[0.6250]])}
    """
    check_module(model)
    with isolated():
        return hessian_on(model, read_points(model, data, loss=None))


@torch.enable_grad()
def hessian_on(model: nn.Module, points: Points) -> dict[str, Tensor]:
    """`diagonal_hessian` on points that are already read."""
    replica = Replica(model)
    totals = {name: torch.zeros_like(w) for name, w in trainable(replica.model()).items()}
    rng = generator(0, Stream.HESSIAN)
    count = len(points)
    with progress("Hessian", total=count, unit="point") as bar:
        for inputs, _ in points.batches(replica):
            _add_batch(replica, inputs, totals, rng, points)
            bar.update(len(inputs))
    return {name: total.div_(count) for name, total in totals.items()}


@torch.enable_grad()
def rough_curvature(model: nn.Module, points: Points, limit: float) -> dict[str, float] | None:
    """For each parameter, a generous estimate of the largest entry of its Hessian's diagonal.

    The result is None as soon as any estimate reaches `limit`.

    It takes one ordinary backward pass: with an independent random direction for each point, a
    batch's squared gradient has the sum of the points' diagonals as its mean.
    """
    replica = Replica(model)
    rng = generator(0, Stream.HESSIAN)
    peaks = dict.fromkeys(trainable(model), 0.0)
    count = len(points)
    spare = min(_MAX_ROUGH_BATCH, trainable_bytes(model) // points.point_bytes)
    with progress("Curvature", total=count, unit="point") as bar:
        for inputs, _ in points.batches(replica, size=max(points.batch_size, spare)):
            twin = replica.model()
            outputs = logits(twin, inputs)
            weights = trainable(twin)
            if not outputs.requires_grad:
                continue
            factor = _random_factor(outputs.detach(), points.likelihood, rng)
            score = (outputs * factor).sum()  # passing `factor` to autograd would import SymPy
            gradients = torch.autograd.grad(score, [*weights.values()], allow_unused=True)
            for name, gradient in zip(weights, gradients, strict=True):
                if gradient is not None and gradient.numel():
                    low, high = gradient.to_dense().aminmax()
                    peaks[name] += float(high.maximum(-low).double().square()) / count
            del gradients
            if not all(peak < limit for peak in peaks.values()):
                return None
            bar.update(len(inputs))
    return peaks


def _add_batch(
    replica: Replica,
    inputs: Batch,
    totals: dict[str, Tensor],
    rng: np.random.Generator,
    points: Points,
) -> None:
    """Add each point's squared gradients to `totals`."""
    budget = points.budget.gradient_batch
    outputs, layers = _traced_forward(replica.model(), inputs)
    shortcut = {name for layer in layers for name in layer.names.values()}
    others = [name for name in totals if name not in shortcut]
    probes = [layer.probe for layer in layers]
    for factor in _curvature_factors(outputs.detach(), points.likelihood, rng):
        # A dense layer's gradient on one point is an outer product, and so is its square.
        gradients = (
            torch.autograd.grad(outputs, probes, factor, retain_graph=True) if probes else ()
        )
        for layer, gradient in zip(layers, gradients, strict=True):
            squared = gradient.square()
            if "weight" in layer.names:
                totals[layer.names["weight"]] += squared.T @ layer.squared_inputs
            if "bias" in layer.names:
                totals[layer.names["bias"]] += squared.sum(dim=0)
        stacks = per_point_gradients(replica, others, inputs, factor, budget) if others else ()
        for stack in stacks:
            for name, gradient in stack.items():
                totals[name] += gradient.square().sum(dim=0)


def _curvature_factors(
    outputs: Tensor, likelihood: str, rng: np.random.Generator
) -> Iterator[Tensor]:
    """Vectors whose outer products sum to the loss's Hessian in the logits, for each point."""
    classes = outputs.shape[1]
    p = outputs.softmax(dim=1)
    if p.isnan().any():
        raise not_a_number("the training data")
    if classes == 1 or likelihood != "categorical":
        if classes > MAX_EXACT_CLASSES:
            yield _random_factor(outputs, likelihood, rng)
        else:
            axes = torch.eye(classes, dtype=p.dtype, device=p.device)
            yield from (axis * _root_curvature(outputs, likelihood) for axis in axes)
    elif classes <= MAX_EXACT_CLASSES:
        for c, one_hot in enumerate(torch.eye(classes, dtype=p.dtype, device=p.device)):
            yield p[:, c, None].sqrt() * (one_hot - p)
    else:
        uniform = torch.from_numpy(rng.random((len(p), 1))).to(p)
        drawn = (p.cumsum(dim=1) < uniform).sum(dim=1).clamp(max=classes - 1)
        yield nn.functional.one_hot(drawn, classes) - p


def _root_curvature(outputs: Tensor, likelihood: str) -> Tensor:
    """The square root of each output's curvature, where each output has a loss of its own."""
    if likelihood == "Gaussian":
        return torch.ones_like(outputs)
    return (outputs.sigmoid() * (-outputs).sigmoid()).sqrt()


def _random_factor(outputs: Tensor, likelihood: str, rng: np.random.Generator) -> Tensor:
    """A Gaussian vector for each point, whose covariance is the loss's Hessian in the logits."""
    normals = torch.from_numpy(rng.standard_normal(outputs.shape)).to(outputs)
    if outputs.shape[1] == 1 or likelihood != "categorical":
        return normals * _root_curvature(outputs, likelihood)
    p = outputs.softmax(dim=1)
    scaled = normals * p.sqrt()
    return scaled - p * scaled.sum(dim=1, keepdim=True)


def _traced_forward(model: nn.Module, inputs: Batch) -> tuple[Tensor, list[_DenseLayer]]:
    """The logits, and the dense layers whose weights act once on each point."""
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

    uses = Counter(map(id, leaf_reads(outputs)))
    name_of = {id(w): name for name, w in trainable(model).items() if uses[id(w)] == 1}
    layers = []
    for layer, squared_inputs, probe in calls:
        weights = {kind: id(getattr(layer, kind)) for kind in ("weight", "bias")}
        names = {kind: name_of[key] for kind, key in weights.items() if key in name_of}
        if names and uses[id(probe)]:
            layers.append(_DenseLayer(names, squared_inputs, probe))
    return outputs, layers


def per_point_gradients(
    replica: Replica, names: Sequence[str], inputs: Batch, directions: Tensor, budget: int
) -> Iterator[dict[str, Tensor]]:
    """For each point n, the gradient of `directions[n] . logits[n]` in the named weights.

    They come in chunks of at most `budget` bytes.
    """

    @torch.no_grad()
    def together(points: Batch, directions: Tensor) -> dict[str, Tensor]:
        model = replica.model()

        def projected(weights: dict[str, Tensor], point: list[Tensor], direction: Tensor) -> Tensor:
            one = Batch([tensor[None].clone() for tensor in point], points.structure)
            outputs = logits(lambda *x, **named: functional_call(model, weights, x, named), one)
            return (outputs * direction).sum()

        weights = {name: w.detach() for name, w in trainable(model).items() if name in names}
        return vmap(grad(projected), in_dims=(None, 0, 0))(weights, points.tensors, directions)

    @torch.enable_grad()
    def alone(row: int) -> list[Tensor]:
        model = replica.model()
        weights = [weight for name, weight in trainable(model).items() if name in names]
        score = (logits(model, inputs.take([row])) * directions[row]).sum()
        if not score.requires_grad:
            return [torch.zeros_like(weight) for weight in weights]
        return [g.to_dense() for g in torch.autograd.grad(score, weights, materialize_grads=True)]

    count = sum(w.numel() for name, w in trainable(replica.template).items() if name in names)
    chunk = max(1, budget // max(1, count * replica.dtype.itemsize))
    for start in range(0, len(inputs), chunk):
        rows = [*range(start, min(len(inputs), start + chunk))]
        try:
            with warnings.catch_warnings():  # vmap loops over what it cannot batch, and says so
                warnings.filterwarnings("ignore", "There is a performance drop")
                gradients = together(inputs.take(rows), directions[start : start + chunk])
        except Exception:  # vmap refuses recurrent layers, branches on a value, and much else
            stacks = map(torch.stack, zip(*map(alone, rows), strict=True))
            gradients = dict(zip(names, stacks, strict=True))
        yield gradients
