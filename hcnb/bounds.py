"""Bounds on the expected full-sample risk, from a matrix of losses on posterior draws.

Numbers in brackets are the paper's equations. Point n has the loss l_n and the probability p_n, so
the loss on all the points is L = sum_n p_n l_n. A coreset gives it the weight w_n instead, and has
the loss L(w). Its `norm` is ||L(w)||, and its `residual` is ||L(w) - L||.

The equations come first. `risk_bounds` then checks its input, and applies them.
"""

import math
import warnings
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from hcnb.concentration import kl_upper, mean_upper
from hcnb.coreset import Coreset, Polytope, build_coreset, own_coreset
from hcnb.distributions import (
    Ellipsoid,
    read_vertices,
    read_weights,
    widen_to_ellipsoid,
    worst_case_mean,
)
from hcnb.geometry import diameter, inradius_lower_bound
from hcnb.matrix import AnyLossMatrix, MergedLosses, blocks, norm, read_losses
from hcnb.plumbing.checks import checked_range, positive, probability, refuse, whole_number

GUARANTEES = ("bound_1", "bound_2", "split", "direct")
RISKS = ("eer", "first_term", *GUARANTEES)
_UNIT_XI = 1 / 2  # a value in [0, 1] is sub-Gaussian with parameter _UNIT_XI^2
_SPOT_CHECK_SHARE = 0.1  # of delta
# We warn where an uneven p adds more than both of these to the allowance.
_NOTABLE_ALLOWANCE = 0.01
_NOTABLE_SHARE = 0.1  # of the direct bound
_FALSE_ALARM_ODDS = 1e6  # against refusing a true xi
_MOST_WORKSPACE = 5 * 10**8  # bytes, for the SVD and the kept Gram columns together


def bound_1(coreset: Coreset, p: np.ndarray, epsilon: float, residual: float) -> float:
    """Equation (22), the paper's bound I. `epsilon` is the price of sampling, from `gram_error`.

    It is sqrt(||L(w)||^2 + ||w||_1^2 epsilon) + sqrt(residual^2 + ||w - p||_1^2 epsilon).
    """
    distance = np.abs(coreset.weights - p).sum()  # ||w - p||_1, over all N points
    second_term = math.sqrt(residual**2 + distance**2 * epsilon)
    return first_term(coreset, epsilon) + second_term


def first_term(coreset: Coreset, epsilon: float) -> float:
    """The first term of (22) and (23). It is no bound on its own."""
    total = coreset.weights.sum()  # ||w||_1
    return math.sqrt(coreset.norm**2 + total**2 * epsilon)


def bound_2(coreset: Coreset, p: np.ndarray, epsilon: float, rate: float) -> float:
    """Equation (23), the paper's bound II: it is (22) with the rate in place of the residual."""
    rate = max(rate, coreset.residual)  # rounding can hold the residual above the rate
    return bound_1(coreset, p, epsilon, residual=rate)


def gram_error(points: int, draws: int, delta: float, xi: float) -> float:
    """Equation (46): epsilon = sqrt(2 xi^2 ln(2 N^2 / delta) / J), for N points and J draws.

    With probability 1 - delta, every <l_n, l_k> over the draws is this close to its expectation.
    """
    log_term = math.log(2 * points**2) - math.log(delta)
    return 2 * xi * math.sqrt(log_term / (2 * draws))


@dataclass(frozen=True)
class Constants:
    """Equation (14). `r` is a lower bound and `etabar` an upper one, which keeps the rate valid."""

    sigma: float  #: The norm of every vertex of the polytope.
    eta: float  #: `sqrt(1 - ||L||^2 / sigma^2)`, where L is the loss on all the points.
    etabar: float  #: The largest distance between two vertices, divided by `sigma`.
    r: float  #: The distance from L to the polytope's boundary.

    @property
    def log_beta(self) -> float:
        """beta^2 = 1 - r^2 / (sigma etabar)^2. Beta itself is often within rounding of 1."""
        if self.r == 0:
            return 0.0
        ratio = self.r / (self.sigma * self.etabar)
        return math.log1p(-(ratio**2)) / 2

    @property
    def beta(self) -> float:
        return math.exp(self.log_beta)

    def rate(self, m: int) -> float:
        """Theorem 3.1's bound on the residual after m iterations, with the exponent of (43).

        It is `sigma eta etabar beta / sqrt(etabar^2 beta^(-2 (m - 2)) + eta^2 (m - 1))`.
        """
        m = whole_number("m", m)
        if self.eta == 0 or self.etabar == 0:
            return 0.0
        # These are the logarithms of the two terms in the denominator, which could overflow.
        geometric = 2 * math.log(self.etabar) - 2 * (m - 2) * self.log_beta
        linear = 2 * math.log(self.eta) + math.log(m - 1) if m > 1 else -math.inf
        decay = math.exp(self.log_beta - np.logaddexp(geometric, linear) / 2)
        return self.sigma * self.eta * self.etabar * decay


def constants_of_polytope(polytope: Polytope) -> Constants:
    """Equation (14), for the hull of the vertices in which Frank-Wolfe searches."""
    sigma = polytope.sigma
    if len(polytope.rows) < 2:
        return Constants(sigma, 0.0, 0.0, 0.0)
    eta = math.sqrt(max(0.0, 1 - (norm(polytope.target) / sigma) ** 2))
    etabar = diameter(polytope)
    r = min(inradius_lower_bound(polytope), sigma * etabar / 2)
    return Constants(sigma, eta, etabar, r)


@dataclass(frozen=True, eq=False)
class Bounds:
    """Each of the four bounds holds with probability 1 - delta; their minimum does not.

    `coreset`, `constants` and `epsilon` refer to the losses rescaled to [0, 1], unless xi is given.
    """

    eer: float  #: The mean loss over the draws. It is an estimate, and not a bound.
    first_term: float  #: The first of the two terms of (22). It is not a bound.
    bound_1: float  #: The paper's bound I, equation (22), plus the `allowance`.
    bound_2: float  #: The paper's bound II, equation (23), plus the `allowance`.
    split: float  #: Our split bound, which fits a coreset on half of the draws.
    direct: float  #: Our direct bound, which uses no coreset.
    allowance: float  #: What the four bounds include for losses that a screen may have missed.
    epsilon: float  #: How far an inner product over the draws may be from its expectation: (46).
    constants: Constants  #: The constants of the rate in bound II.
    coreset: Coreset  #: The coreset behind bounds I and II.


def risk_bounds(
    losses: AnyLossMatrix | ArrayLike,
    m: int | None = None,
    p: ArrayLike | Ellipsoid | None = None,
    delta: float = 0.05,
    loss_range: tuple[float, float] | None = None,
    *,
    xi: float | None = None,
    weights: ArrayLike | None = None,
) -> Bounds:
    """Bound R = E sum_n p_n l_n(theta) from the losses of N points on J independent draws.

    Parameters
    ----------
    losses : LossMatrix or array of shape (N, J)
        An array is taken as exact. The spot checks of a `loss_matrix` add an allowance.
    m : int
        The number of Frank-Wolfe iterations. With `weights`, it is not needed.
    p : array of shape (N,) or (K, N), Ellipsoid or None
        One distribution on the points, the vertices of a hull, an ellipsoid, or None for the
        uniform one. For a class, a bound holds for all its members at once.
    delta : float
        The probability that a bound fails.
    loss_range : (low, high), optional
        It must hold for every possible loss, not only for those observed. A `loss_matrix` carries
        its own. An array needs one unless every loss is 0 or 1.
    xi : float, optional
        For unbounded losses, in place of a range: every product l_n l_k is sub-Gaussian with
        parameter xi^2. Then (22) and (23) hold, and `.split` and `.direct` are infinite.
    weights : array of shape (N,), optional
        A coreset of your own, in place of Frank-Wolfe's. No weight may be negative. (22) holds even
        if you fitted them to these losses. `.bound_2` and `.split` need Frank-Wolfe, so they are
        infinite.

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
    if m is not None or weights is None:
        m = whole_number("m", m)
    delta = probability("delta", delta)
    matrix = losses if isinstance(losses, AnyLossMatrix) else None
    if xi is None:
        usual_range = matrix.loss_range if matrix else (0, 1)
        low, high = checked_range(usual_range if loss_range is None else loss_range)
        merged = read_losses(losses, (low, high), needs_range=loss_range is None and not matrix)
    else:
        xi = positive("xi", xi)
        low, high = (0, 1)  # the losses are not rescaled
        merged = read_losses(losses)
        _check_xi(xi, merged, loss_range, p, matrix.audit_size if matrix else 0)
    if merged.draws == 1 and not matrix:
        warnings.warn(
            "losses has one column, so this bound rests on one draw of the weights: for one fixed "
            "model's losses on held-out points, use hcnb.holdout_bound",
            stacklevel=2,
        )
    vertices = read_vertices(None if isinstance(p, Ellipsoid) else p, merged.points, losses)
    if weights is not None:
        weights = read_weights(weights, merged.points, losses, p)
    missed = 0.0
    if matrix and matrix.audit_size:
        missed = mean_upper(matrix.misses / matrix.audit_size, _SPOT_CHECK_SHARE * delta)
        delta *= 1 - _SPOT_CHECK_SHARE

    each = [
        _one_distribution(
            merged,
            vertex,
            m=m,
            weights=weights,
            delta=delta,
            vertex_count=len(vertices),
            missed=missed,
            xi=xi,
        )
        for vertex in vertices
    ]
    worst: dict[str, Any] = {}
    for name in (*RISKS, "allowance"):
        worst[name] = max(getattr(bounds, name) for bounds in each)
    if worst["allowance"] - missed > max(_NOTABLE_ALLOWANCE, _NOTABLE_SHARE * worst["direct"]):
        warnings.warn(
            f"p is on few points, which the spot check rarely meets, so each bound includes an "
            f'allowance of {worst["allowance"]:.2f}: use loss_matrix(..., method="plain") on them',
            stacklevel=2,
        )
    if isinstance(p, Ellipsoid):
        for name in GUARANTEES:
            if math.isfinite(worst[name]):
                worst[name] = widen_to_ellipsoid(worst[name], p.rho)
        worst["eer"] = worst_case_mean(merged.per_point(), p.rho)
    for name in RISKS:
        worst[name] = low + (high - low) * worst[name]
    worst["allowance"] *= high - low
    return replace(max(each, key=lambda bounds: bounds.bound_1), **worst)


def working_bytes(points: int, varying: int, draws: int) -> int:
    """Roughly the most memory for a 0-1 matrix and its bounds, if `varying` of its rows vary."""
    bits = varying * draws // 8
    vectors = 8 * (12 * points + 30 * draws)
    workspace = min(_MOST_WORKSPACE, 48 * varying * max(varying, draws))
    return 7 * bits + vectors + workspace


def _check_xi(xi: float, losses: MergedLosses, loss_range: Any, p: Any, audit_size: int) -> None:
    if loss_range is not None:
        raise refuse("loss_range", loss_range, "left out where xi is given")
    if isinstance(p, Ellipsoid):
        raise refuse("p", p, "one distribution or a hull where xi is given: it needs a range")
    if audit_size:
        raise refuse("xi", xi, 'left out for a screened matrix: use method="plain"')
    # A sub-Gaussian sum of squares has a chi-squared tail, which tells us what spread is too large.
    rows = losses.rows
    tail = math.log(_FALSE_ALARM_ODDS * len(rows)) / rows.draws
    parts = (rows.values(part) ** 2 for part in blocks(len(rows), rows.draws))
    with np.errstate(over="ignore"):
        spread = max(squares.std(axis=1).max() for squares in parts)
    if spread > xi * math.sqrt(1 + 2 * math.sqrt(tail) + 2 * tail):
        raise ValueError(
            f"the draws contradict xi={xi:g}: a squared loss has a standard deviation of "
            f"{spread:.3g}, and xi cannot be less. Declare a larger xi, or a loss_range"
        )


def _one_distribution(
    losses: MergedLosses,
    p: np.ndarray,
    *,
    m: int | None,
    weights: np.ndarray | None,
    delta: float,
    vertex_count: int,
    missed: float,
    xi: float | None,
) -> Bounds:
    """The bounds for one of the `vertex_count` distributions of a hull.

    `missed` bounds the share of the losses that a screen has missed.
    """
    polytope = Polytope.of(losses, p)
    constants = constants_of_polytope(polytope)
    # One event, (46), serves every w and p. The split and direct bounds need one for each vertex.
    epsilon = gram_error(losses.points, losses.draws, delta, _UNIT_XI if xi is None else xi)
    allowance = float(missed * losses.points * p.max())
    rate = math.inf
    split = math.inf
    direct = math.inf
    if weights is not None:
        coreset = own_coreset(losses, weights, polytope)
    else:
        assert m is not None
        coreset = build_coreset(polytope, m, losses.points)
        rate = constants.rate(m)
        if xi is None:
            split = _split_bound(losses, m, p, delta / vertex_count) + allowance
    if xi is None:
        direct = mean_upper(polytope.target.repeat(losses.repeats), delta / vertex_count)
        direct = min(1.0, direct + allowance)
    return Bounds(
        eer=float(polytope.target.mean()),
        first_term=first_term(coreset, epsilon),
        bound_1=bound_1(coreset, p, epsilon, coreset.residual) + allowance,
        bound_2=bound_2(coreset, p, epsilon, rate) + allowance,
        split=split,
        direct=direct,
        allowance=allowance,
        epsilon=epsilon,
        constants=constants,
        coreset=coreset,
    )


def _split_bound(losses: MergedLosses, m: int, p: np.ndarray, delta: float) -> float:
    """Build w on the first half of the draws; bound both terms of (12) on the other half."""
    half = losses.draws // 2
    if half == 0:
        return 1.0
    weights = build_coreset(Polytope.of(losses.first_draws(half), p), m, losses.points).weights
    budget = math.log(2 / delta) / (losses.draws - half)

    def norm_bound(signed: np.ndarray) -> float:
        """Bound the norm of sum_n signed_n l_n. That sum is never further from 0 than `reach`."""
        reach = float(max(signed.clip(min=0).sum(), -signed.clip(max=0).sum()))
        if reach == 0:
            return 0.0
        held_out = losses.per_draw(signed)[half:] / reach
        return reach * math.sqrt(kl_upper(float(np.mean(held_out**2)), budget))

    return norm_bound(weights) + norm_bound(weights - p)
