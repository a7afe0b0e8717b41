"""The baselines: on each network, all that the other kinds of bound are computed from."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from torch import Tensor

from hcnb.experiments import mlp, pipeline
from hcnb.experiments.readers import Parameters
from hcnb.experiments.studies import matrix
from hcnb.experiments.studies.rows import Found, Row
from hcnb.experiments.studies.workspace import Workspace
from hcnb.models.reading import Data
from hcnb.plumbing.progress import progress
from hcnb.posterior import Posterior, posterior_from_hessian
from hcnb.sampling.losses import open_sampler, spot_check_rows

# PAC-Bayes pays for a narrow posterior, so it also gets these wider ones to choose from.
_WIDER_SIGMAS = (0.01, 0.02, 0.03, 0.04, 0.05, 0.07, 0.1, 0.2)
_POINTS_PER_DRAW = 64


def measure(work: Workspace) -> dict[str, Any]:
    return work.cached(_measure_network)


def _measure_network(work: Workspace) -> dict[str, Any]:
    trained = pipeline.train_checkpoint(work.data, work.settings, work.params)
    margins = pipeline.predictions(trained.model, work.data.full).margins
    training_margins = margins[trained.labelled]
    test_margins = margins[work.data.training_points :]
    weights = _as_vector(trained.model.parameters())
    untrained = mlp.initialise(mlp.build_mlp(), work.settings.seed)
    moved = weights - _as_vector(untrained.parameters())
    return {
        "weights": len(weights),
        "squared_norm": float(np.sum(weights**2)),
        "squared_distance": float(np.sum(moved**2)),
        "ramp_loss": float(np.clip(1 - training_margins.astype(float), 0, 1).mean()),
        "training_errors": int(np.sum(training_margins <= 0)),
        "split_points": work.data.training_points,
        "test_points": len(test_margins),
        "test_errors": int(np.sum(test_margins <= 0)),
        "points_per_draw": _POINTS_PER_DRAW,
        "posteriors": _measure_posteriors(work, trained),
    }


def _measure_posteriors(work: Workspace, trained: pipeline.Trained) -> list[dict[str, Any]]:
    settings = work.settings
    hessian = pipeline.cached_hessian(trained, work.params)
    inputs, labels = work.data.full
    split = work.data.training_points
    samples = {"labelled": trained.train, "split": (inputs[:split], labels[:split])}
    posteriors = []
    for sigma in dict.fromkeys((settings.sigma, *_WIDER_SIGMAS)):
        posterior = posterior_from_hessian(trained.model, hessian, sigma)
        errors = {
            name: _sampled_errors(posterior, data, settings.draws, _POINTS_PER_DRAW, settings.seed)
            for name, data in samples.items()
        }
        posteriors.append({"sigma": sigma, "variances": _variances(posterior), "errors": errors})
    return posteriors


def _sampled_errors(
    posterior: Posterior, data: Data, draws: int, count: int, seed: int
) -> list[int]:
    """For each draw, its errors on `count` fresh random points of `data`.

    The error rates are independent, and their mean is the Gibbs risk, however wide the posterior.
    """
    with open_sampler(posterior, data, seed) as sampler:
        points = [spot_check_rows(sampler, draw, count) for draw in range(draws)]
        by_draw = progress("Gibbs risk", sampler.losses_by_draw(points), total=draws, unit="draw")
        return [int(sum(losses)) for losses in by_draw]


def _variances(posterior: Posterior) -> dict[str, float]:
    """The two sums that fix the divergence from any isotropic Gaussian."""
    squares = np.square(_as_vector(posterior.std.values()))
    return {"sum": float(squares.sum()), "sum_of_logs": float(np.log(squares).sum())}


def _as_vector(tensors: Iterable[Tensor]) -> np.ndarray:
    return np.concatenate([tensor.detach().cpu().double().numpy().ravel() for tensor in tensors])


def rows(found: list[Found], params: Parameters) -> list[Row]:
    """Each network has two records in a row: its loss matrix, and then its measurements."""
    table = matrix.rows(found[0::2], params)
    for row, (record, source) in zip(table, found[1::2], strict=True):
        row.update(record.values, baseline_source=source)
    return table
