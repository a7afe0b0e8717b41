"""Estimate `certify`'s run time from a short trial. Nothing here affects a result."""

import time
from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torch import nn

from hcnb._nets.hessian import hessian_on
from hcnb._nets.linearised import USEFUL_SHARE, cost_of_a_contest
from hcnb._nets.losses import AUDIT_SIZE
from hcnb._nets.noise import Stream
from hcnb._nets.posterior import Posterior
from hcnb._nets.replica import Replica, trainable
from hcnb._nets.sample import Sample
from hcnb._nets.sampler import Sampler
from hcnb._nets.screen import BAND_SPREADS, PILOT_DRAWS, screening_passes, spreads_of

_TRIAL_SECONDS = 0.25
_TRIAL_PILOTS = range(2**31, 2**31 + 4)
_NEAREST = 12  # points, from which the density of margins near zero is judged
_UNSURE_SHARE = 0.1  # of the band's entries, which a linear model leaves to the network


def estimated_seconds(
    model: nn.Module, train: Sample, full: Sample, sigma: float, draws: int
) -> float:
    hessian, _ = _seconds_per_point(lambda rows: hessian_on(model, train, rows), len(train))
    forward, probed = _seconds_per_point(partial(full.margins, Replica(model)), len(full))
    # The true widths are not known yet; sigma is their upper limit.
    width = torch.tensor(sigma, device="cpu")
    std = {name: width.expand(weight.shape) for name, weight in trainable(model).items()}
    with Sampler(Posterior(model, std, sigma), full, seed=0) as sampler:
        share = _band_share(sampler, probed)
        cost = cost_of_a_contest(sampler)
        run = share * len(full) * (cost + _UNSURE_SHARE if cost < USEFUL_SHARE else 1) + AUDIT_SIZE
        tried = probed[: int(run)]
        started = time.perf_counter()
        list(sampler.map(Stream.PILOT, _TRIAL_PILOTS, lambda _, margins_of: margins_of(tried)))
        draw = (time.perf_counter() - started) / len(_TRIAL_PILOTS) + (run - len(tried)) * forward
    screening = forward * len(full) * screening_passes(share) + draw * PILOT_DRAWS
    return hessian * len(train) + screening + draw * draws


def spoken(seconds: float) -> str:
    """
    >>> [spoken(seconds) for seconds in (0.2, 50, 400, 40000)]
    ['1 s', '50 s', '7 min', '11 h']
    """
    unit, size = next(u for u in (("h", 3600), ("min", 60), ("s", 0)) if seconds >= 2 * u[1])
    return f"{max(1, round(seconds / max(1, size))):,} {unit}"


def _seconds_per_point(
    work: Callable[[np.ndarray], object], points: int
) -> tuple[float, np.ndarray]:
    """Try more and more rows, spread over the data, until the time can be trusted."""
    count = min(points, 2)
    work(np.arange(count))  # the first call loads and compiles
    while True:
        count = min(points, 4 * count)
        rows, started = np.arange(count) * points // count, time.perf_counter()
        work(rows)
        elapsed = time.perf_counter() - started
        if elapsed > _TRIAL_SECONDS or count == points:
            return elapsed / count, rows


def _band_share(sampler: Sampler, rows: np.ndarray) -> float:
    """The band may hold none of these few rows, so its share is scaled from the nearest ones."""
    margins = sampler.sample.margins(sampler.centre, rows)
    spreads = spreads_of(sampler, rows, margins, _TRIAL_PILOTS)
    with np.errstate(divide="ignore", invalid="ignore"):
        distances = np.sort(np.nan_to_num(np.abs(margins) / spreads, nan=np.inf))
    rank = min(_NEAREST, len(rows))
    if distances[rank - 1] <= BAND_SPREADS:
        return float(np.mean(distances <= BAND_SPREADS))
    return float(rank / len(rows) * BAND_SPREADS / distances[rank - 1])
