"""What the PAC-Bayes baselines need to know about a posterior."""

from collections.abc import Iterable

import numpy as np
from torch import Tensor, nn

from hcnb._nets.isolation import isolated
from hcnb._nets.noise import Stream, generator
from hcnb._nets.posterior import Posterior
from hcnb._nets.reading import Data
from hcnb._nets.sample import read_sample
from hcnb._nets.sampler import Margins, Sampler
from hcnb._progress import progress


def sampled_errors(
    posterior: Posterior, data: Data, draws: int, points: int, seed: int
) -> list[int]:
    """For each draw, its errors on `points` fresh random points of `data`.

    Their shares are independent, with the Gibbs risk as their mean, at any width of the posterior.
    """
    with isolated(), Sampler(posterior, read_sample(posterior._model, data), seed) as sampler:

        def errors(draw: int, margins_of: Margins) -> int:
            rows = generator(seed, Stream.AUDIT, draw).integers(len(sampler.sample), size=points)
            return int(np.sum(margins_of(rows) <= 0))

        counts = sampler.map(Stream.DRAW, range(draws), errors)
        return list(progress("Gibbs risk", counts, total=draws, unit="draw"))


def variances(posterior: Posterior) -> dict[str, float]:
    """The two sums that fix the divergence from any isotropic Gaussian."""
    squares = np.square(_joined(posterior.std.values()))
    return {"sum": float(squares.sum()), "sum_of_logs": float(np.log(squares).sum())}


def weight_vector(model: nn.Module) -> np.ndarray:
    return _joined(model.parameters())


def _joined(tensors: Iterable[Tensor]) -> np.ndarray:
    return np.concatenate([t.detach().cpu().double().numpy().ravel() for t in tensors])
