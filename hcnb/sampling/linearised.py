"""Predict the band's margins to first order in the noise, where that beats running the network.

A class pair is a point with one rival class. On a draw, its gap (the true logit minus the rival's)
is about `gap + gradient . noise`, and a point's margin is its smallest gap. That costs two
operations for each weight, where a convolution spends two for each weight and position. The
network still decides the pairs within a threshold of zero, and the spot check covers the others.
"""

import math
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import one_hot

from hcnb.hessian import per_point_gradients
from hcnb.models.batch import Batch, logits
from hcnb.models.noise import Stream
from hcnb.models.observers import Costs
from hcnb.models.replica import trainable
from hcnb.plumbing.files import Arrays
from hcnb.plumbing.progress import progress
from hcnb.sampling.sampler import PosteriorSampler
from hcnb.sampling.screen import ROUNDING

_PILOTS = range(2**30, 2**30 + 32)  # apart from the screen's
_RIVAL_SPREADS = 12.0  # twice the band: a rival's gap may move more than the margin does
_SAFETY = 3.0  # a threshold is this many times the largest error of the pilots' predictions
_POOLED_QUANTILE = 0.9  # of those errors over the band; no point is given a smaller one
_NOISE_OPERATIONS = 70  # what drawing one normal costs, in operations of a matrix product
_GRADIENT_PASSES = 4  # what one gradient costs, in forward passes
_MAX_BLOCK_DRAWS = 4096  # an interruption loses one block's predictions
USEFUL_SHARE = 0.5  # of the cost of running the whole band


def plan_linearisation(sampler: PosteriorSampler, band: np.ndarray, margins: np.ndarray) -> Arrays:
    """The class pairs to follow, and each band point's threshold. Empty if this would not pay.

    The choice counts operations rather than timing them, so that it is the same on every run.
    """
    cost = _cost_of_a_class_pair(sampler)
    if not cost < USEFUL_SHARE:
        return {}
    true = np.array([*sampler.map(Stream.PILOT, _PILOTS, lambda _, margins_of: margins_of(band))])
    spreads = np.sqrt(np.mean(np.square(true - margins, dtype=float), axis=0))
    spreads = np.maximum(spreads, np.median(spreads) / 2)
    class_pairs = _class_pairs(sampler, band, _RIVAL_SPREADS * spreads + ROUNDING)
    cost = (cost + _GRADIENT_PASSES / block_draws(sampler, band)) * len(class_pairs) / len(band)
    if not cost < USEFUL_SHARE:
        return {}
    try:
        predicted = predicted_margins(sampler, band, class_pairs, Stream.PILOT, _PILOTS)
    except torch.OutOfMemoryError:
        raise
    except RuntimeError:  # the model has no gradient, but can still be run
        return {}
    # Errors come from units that switch, so they differ by point; pooling covers the rare ones.
    errors = np.nan_to_num(np.abs(true - predicted).max(axis=0), nan=np.inf)
    pooled = np.quantile(errors, _POOLED_QUANTILE, method="higher")
    thresholds = _SAFETY * np.maximum(errors, pooled) + ROUNDING
    if cost + np.mean(~(np.abs(predicted) > thresholds)) >= USEFUL_SHARE:
        return {}
    return {"class_pairs": class_pairs, "thresholds": thresholds}


def predicted_margins(
    sampler: PosteriorSampler,
    band: np.ndarray,
    class_pairs: np.ndarray,
    stream: Stream,
    draws: range,
) -> np.ndarray:
    """The predicted margins, with a row for each draw and a column for each point of the band.

    Each row of `class_pairs` is a place in the band and a rival class.
    """
    device = sampler.centre.device
    dtype = sampler.centre.dtype
    budget = sampler.points.budget
    columns = sampler.weight_count
    chunks = math.ceil(len(class_pairs) / _rows_within(sampler, budget.gradients))
    chunk_size = math.ceil(len(class_pairs) / chunks)
    gradients = torch.empty(chunk_size, columns, dtype=dtype, device=device)
    rows = min(len(draws), _rows_within(sampler, budget.noise))
    noise = torch.empty(rows, columns, dtype=dtype, device="cpu")
    predicted = torch.full((len(draws), len(band)), torch.inf, dtype=dtype, device="cpu")
    with progress("Linear model", total=chunks * len(draws), unit="draw") as bar:
        for chunk in np.array_split(class_pairs, chunks):
            gaps = _write_gradients(sampler, band[chunk[:, 0]], chunk[:, 1], gradients)
            for start in range(0, len(draws), len(noise)):
                block = draws[start : start + len(noise)]
                sampler.write_noise(stream, block, noise.numpy())
                moved = gaps + noise[: len(block)].to(device) @ gradients[: len(chunk)].T
                places = torch.from_numpy(chunk[:, 0]).expand_as(moved)
                margins = predicted[start : start + len(block)]
                margins.scatter_reduce_(1, places, moved.cpu(), "amin")  # each point's least gap
                bar.update(len(block))
    return predicted.numpy()


def block_draws(sampler: PosteriorSampler, band: np.ndarray) -> int:
    """How many draws to predict together. Each block computes the gradients again."""
    row_bytes = max(1, len(band)) * sampler.centre.dtype.itemsize
    return max(1, min(_MAX_BLOCK_DRAWS, sampler.points.budget.predictions // row_bytes))


def _rows_within(sampler: PosteriorSampler, budget: int) -> int:
    """How many vectors the size of the weights fit in `budget` bytes."""
    return max(1, budget // (sampler.weight_count * sampler.centre.dtype.itemsize))


def _cost_of_a_class_pair(sampler: PosteriorSampler) -> float:
    """The cost of predicting one gap on one draw, in forward passes of one point."""
    inputs, _ = next(sampler.points.batches(sampler.centre, np.arange(1)))
    # With gradients on, attention takes its ordinary path, whose operations can be counted.
    model = sampler.centre.model()
    try:
        with torch.enable_grad(), Costs(count_arithmetic=True) as costs:
            logits(model, inputs)
    except (AssertionError, RuntimeError):  # torch's formulas do not suit every shape
        return np.inf
    fits = 0 < sampler.weight_count * sampler.centre.dtype.itemsize <= sampler.points.budget.noise
    if not (fits and costs.arithmetic):
        return np.inf
    # Each chunk of gradients draws the noise again.
    per_weight = 2 + _NOISE_OPERATIONS / _rows_within(sampler, sampler.points.budget.gradients)
    return per_weight * sampler.weight_count / costs.arithmetic


def _class_pairs(sampler: PosteriorSampler, band: np.ndarray, reach: np.ndarray) -> np.ndarray:
    """Each point's best rival, and any other whose gap is within the point's reach."""
    found = []
    start = 0
    for _, outputs, labels in _centre_batches(sampler, band):
        if outputs.shape[1] == 1:
            followed = one_hot(1 - labels, 2).bool().cpu()
        else:
            gaps = outputs.gather(1, labels[:, None]) - outputs
            gaps = gaps.scatter(1, labels[:, None], torch.inf).cpu()
            limit = torch.from_numpy(reach[start : start + len(gaps)]).maximum(gaps.amin(dim=1))
            followed = (gaps <= limit[:, None]).scatter(1, labels[:, None].cpu(), False)
        found += [(start + place, rival) for place, rival in followed.nonzero().tolist()]
        start += len(outputs)
    return np.array(found)


def _write_gradients(
    sampler: PosteriorSampler, points: np.ndarray, rivals: np.ndarray, out: Tensor
) -> Tensor:
    """Put each class pair's gradient in a row of `out`, and return the gaps."""
    model = sampler.centre
    budget = sampler.points.budget.gradient_batch
    classes = sampler.points.classes
    names = list(trainable(model.template))
    gaps = out.new_empty(len(points))
    row = 0
    for inputs, outputs, labels in _centre_batches(sampler, points):
        rival = torch.from_numpy(rivals[row : row + len(labels)]).to(labels.device)
        # A single logit is class 1's, against a fixed 0 for class 0.
        directions = (one_hot(labels, classes) - one_hot(rival, classes))[:, -outputs.shape[1] :]
        gaps[row : row + len(labels)] = (outputs.where(directions != 0, 0) * directions).sum(dim=1)
        for gradients in per_point_gradients(model, names, inputs, directions, budget):
            parts = [gradient.reshape(len(gradient), -1) for gradient in gradients.values()]
            torch.cat(parts, dim=1, out=out[row : row + len(parts[0])])
            row += len(parts[0])
    return gaps


def _centre_batches(
    sampler: PosteriorSampler, rows: np.ndarray
) -> Iterator[tuple[Batch, Tensor, Tensor]]:
    for inputs, labels in sampler.points.batches(sampler.centre, rows):
        with torch.no_grad():
            outputs = logits(sampler.centre, inputs.clone())
        yield inputs, outputs, labels
