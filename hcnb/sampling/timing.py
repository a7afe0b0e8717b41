"""Estimate how long `certify` will take, from a short trial. Nothing here affects a result."""

import time
from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torch import nn

from hcnb.models.points import Points, spread_rows
from hcnb.models.replica import Replica, trainable
from hcnb.plumbing.progress import announce, format_duration
from hcnb.posterior import isotropic, posterior_on
from hcnb.sampling.linearised import cost_of_a_class_pair
from hcnb.sampling.losses import SAMPLED_POINTS, SPOT_CHECK_SIZE
from hcnb.sampling.sampler import PosteriorSampler
from hcnb.sampling.screen import BAND_SPREADS, screening_passes, spreads_of

_TRIAL_SECONDS = 0.05
_TRIAL_PILOTS = range(2**31, 2**31 + 4)
_LONG_SECONDS = 120
_SECONDS_PER_NORMAL = 1.5e-9


def announce_time(
    model: nn.Module, train: Points, full: Points, sigma: float, draws: int, method: str
) -> None:
    hessian, _ = _seconds_per_point(partial(posterior_on, model, train, sigma), len(train))
    run = partial(full.losses, Replica(model))
    forward, rows = _seconds_per_point(run, len(full))
    started = time.perf_counter()
    run(spread_rows(len(full), SAMPLED_POINTS))
    few = time.perf_counter() - started
    del run  # the memory budget holds one copy
    noise = _SECONDS_PER_NORMAL * sum(map(torch.numel, trainable(model).values()))
    draw = noise / torch.get_num_threads() + few
    sampled = hessian * len(train) + forward * len(full) + draw * draws
    seconds = sampled  # every method does at least that work
    if method == "plain":
        seconds += forward * len(full) * draws
    elif method == "screened":
        seconds += forward * _screened_points(model, full, sigma, draws, rows)
    message = f"Certifying {len(full):,} points on {draws:,} draws: "
    message += f"roughly {format_duration(seconds)}."
    if method != "sampled" and seconds > _LONG_SECONDS:
        message += f' That is long: method="sampled" takes roughly {format_duration(sampled)}.'
    announce(message)


def _screened_points(
    model: nn.Module, full: Points, sigma: float, draws: int, rows: np.ndarray
) -> float:
    """The work of the screen and its draws, in forward passes of one point."""
    with PosteriorSampler(isotropic(model, sigma), full, seed=0) as sampler:
        margins = full.margins(sampler.centre, rows)
        reach = BAND_SPREADS * spreads_of(sampler, rows, margins, _TRIAL_PILOTS)
        cost = min(1.0, cost_of_a_class_pair(sampler) + 0.1)  # the network still runs on a tenth
    # So few rows may hold no point of the band, so wider bands are scaled down too.
    share = max(float(np.mean(abs(margins) < wider * reach)) / wider for wider in (1, 10, 100))
    each_draw = cost * share * len(full) + SPOT_CHECK_SIZE
    return len(full) * screening_passes(share) + each_draw * draws


def _seconds_per_point(
    work: Callable[[np.ndarray], object], points: int
) -> tuple[float, np.ndarray]:
    """Try more and more rows, spread over the data, until the time can be trusted."""
    rows = np.arange(min(points, 2))
    work(rows)  # the first call loads and compiles
    growth = 4
    while True:
        rows = spread_rows(points, growth * len(rows))
        started = time.perf_counter()
        work(rows)
        elapsed = time.perf_counter() - started
        if elapsed > _TRIAL_SECONDS or len(rows) == points:
            return elapsed / len(rows), rows
        growth = max(4, int(_TRIAL_SECONDS / max(elapsed, 1e-3)))
