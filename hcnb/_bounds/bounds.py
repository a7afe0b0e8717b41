"""Bounds on the expected full-sample risk, from a matrix of losses on posterior draws."""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from hcnb._bounds.concentration import gram_error, kl_upper, mean_upper
from hcnb._bounds.coreset import Coreset, Polytope, build_coreset
from hcnb._bounds.distributions import Ellipsoid, read_vertices, widen_to_ellipsoid, worst_case_mean
from hcnb._bounds.matrix import Losses, LossMatrix, read_losses
from hcnb._bounds.rate import Constants, constants_of_polytope
from hcnb._checks import probability, refuse, whole_number

GUARANTEES = ("bound_1", "bound_2", "split", "direct")
RISKS = ("eer", "first_term", *GUARANTEES)
_SPOT_CHECK_SHARE = 0.1  # of delta


@dataclass(frozen=True, eq=False)
class Bounds:
    """Each of the four bounds holds with probability 1 - delta; their minimum does not.

    `coreset`, `constants` and `epsilon` refer to the losses rescaled to [0, 1].
    """

    eer: float  # the mean loss over the draws: an estimate, not a bound
    first_term: float  # the first root of (22): not a bound
    bound_1: float  # (22)
    bound_2: float  # (23)
    split: float
    direct: float
    allowance: float  # for what a screen may have missed; already part of the four bounds
    epsilon: float  # (46)
    constants: Constants
    coreset: Coreset


def risk_bounds(
    losses: LossMatrix | ArrayLike,
    m: int,
    p: ArrayLike | Ellipsoid | None = None,
    delta: float = 0.05,
    loss_range: tuple[float, float] = (0, 1),
) -> Bounds:
    """Bound R = E sum_n p_n l_n(theta) from the losses of N points on J independent draws.

    Parameters
    ----------
    losses : LossMatrix or array of shape (N, J)
        An array is taken as exact. The spot checks of a `loss_matrix` add an allowance.
    m : int
        The number of Frank-Wolfe iterations.
    p : array of shape (N,) or (K, N), Ellipsoid or None
        One distribution on the points, the vertices of a hull, an ellipsoid, or None for the
        uniform one. For a class, a bound holds for all its members at once.
    delta : float
        The probability that a bound fails.
    loss_range : (low, high)
        It must hold for every possible loss, not only for those observed.

    Returns
    -------
    Bounds
        `.bound_1` (22), `.bound_2` (23), `.split` and `.direct`, with their parts.

    Examples
    --------
    >>> bounds = risk_bounds(np.repeat([[1], [0], [0], [0]], 1000, axis=1), m=10)
    >>> bounds.eer, round(bounds.direct, 4), round(bounds.bound_1, 4)
    (0.25, 0.2527, 0.4358)
    """
    m, delta = whole_number("m", m), probability("delta", delta)
    low, high = _checked_range(loss_range)
    merged = read_losses(losses, (low, high))
    vertices = read_vertices(None if isinstance(p, Ellipsoid) else p, merged.points, losses)
    missed = 0.0
    if isinstance(losses, LossMatrix) and losses.audit_size:
        missed = mean_upper(losses.misses / losses.audit_size, _SPOT_CHECK_SHARE * delta)
        delta *= 1 - _SPOT_CHECK_SHARE

    each = [_one_distribution(merged, m, v, delta, len(vertices), missed) for v in vertices]
    worst: dict[str, Any] = {
        name: max(getattr(bounds, name) for bounds in each) for name in (*RISKS, "allowance")
    }
    if isinstance(p, Ellipsoid):
        worst |= {name: widen_to_ellipsoid(worst[name], p.rho) for name in GUARANTEES}
        worst["eer"] = worst_case_mean(merged.per_point(), p.rho)
    worst |= {name: low + (high - low) * worst[name] for name in RISKS}
    return replace(max(each, key=lambda bounds: bounds.bound_1), **worst)


def working_bytes(points: int, varying: int, draws: int) -> int:
    """About the most that a 0-1 matrix and its bounds take, when this many of its rows vary."""
    bits, vectors = varying * draws // 8, 8 * (12 * points + 30 * draws)
    # The SVD and the kept Gram columns grow with the rows, up to caps of their own.
    return 7 * bits + vectors + min(5 * 10**8, 48 * varying * max(varying, draws))


def _checked_range(loss_range: Any) -> tuple[float, float]:
    try:
        low, high = map(float, loss_range)
    except (TypeError, ValueError):
        low = high = math.nan
    if not 0 < high - low < math.inf:
        raise refuse("loss_range", loss_range, "two finite numbers (low, high), with low < high")
    return low, high


def _one_distribution(
    losses: Losses, m: int, p: np.ndarray, delta: float, vertex_count: int, missed: float
) -> Bounds:
    polytope = Polytope.of(losses, p)
    coreset, constants = build_coreset(polytope, m, losses.points), constants_of_polytope(polytope)
    # One event, (46), serves every w and p. The split and direct bounds need one for each vertex.
    epsilon = gram_error(losses.points, losses.rows.draws, delta)
    first_term = math.sqrt(coreset.norm**2 + coreset.weights.sum() ** 2 * epsilon)
    sampling = np.abs(coreset.weights - p).sum() ** 2 * epsilon
    rate = max(constants.rate(m), coreset.residual)  # rounding can hold the residual above the rate
    allowance = float(missed * losses.points * p.max())
    return Bounds(
        eer=float(polytope.target.mean()),
        first_term=first_term,
        bound_1=first_term + math.sqrt(coreset.residual**2 + sampling) + allowance,
        bound_2=first_term + math.sqrt(rate**2 + sampling) + allowance,
        split=_split_bound(losses, m, p, delta / vertex_count) + allowance,
        direct=min(1.0, mean_upper(polytope.target, delta / vertex_count) + allowance),
        allowance=allowance,
        epsilon=epsilon,
        constants=constants,
        coreset=coreset,
    )


def _split_bound(losses: Losses, m: int, p: np.ndarray, delta: float) -> float:
    """Build w on the first half of the draws; bound both terms of (12) on the other half."""
    half = losses.rows.draws // 2
    if half == 0:
        return 1.0
    weights = build_coreset(Polytope.of(losses.first_draws(half), p), m, losses.points).weights
    budget = math.log(2 / delta) / (losses.rows.draws - half)

    def norm_bound(signed: np.ndarray) -> float:
        reach = float(max(signed.clip(min=0).sum(), -signed.clip(max=0).sum()))
        if reach == 0:
            return 0.0
        held_out = losses.per_draw(signed)[half:] / reach
        return reach * math.sqrt(kl_upper(float(np.mean(held_out**2)), budget))

    return norm_bound(weights) + norm_bound(weights - p)
