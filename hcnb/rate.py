"""The constants of equation (14), and the rate of Theorem 3.1. The symbols are as in `coreset`."""

import math
from dataclasses import dataclass, replace
from itertools import combinations_with_replacement

import numpy as np
from numpy.typing import ArrayLike
from scipy.spatial import ConvexHull

from hcnb.coreset import Polytope, norm
from hcnb.distributions import read_vertices
from hcnb.matrix import blocks, read_losses
from hcnb.plumbing.checks import whole_number

_MAX_OPERATIONS = 2e10  # beyond this, r and etabar take the values that are always valid
_MAX_SVD_ENTRIES = 1e7
_MAX_EXACT_DIMENSIONS = 7
# A singular value between these two leaves the rank unclear.
_NULL = 1e-13
_CLEAR = 1e-6


@dataclass(frozen=True)
class Constants:
    """Equation (14). `r` is a lower bound and `etabar` an upper one, which keeps the rate valid."""

    sigma: float  #: The norm of every vertex of the polytope.
    eta: float  #: `sqrt(1 - ||L||^2 / sigma^2)`, where L is the loss on all the points.
    etabar: float  #: The largest distance between two vertices, divided by `sigma`.
    r: float  #: The distance from L to the polytope's boundary.

    @property
    def log_beta(self) -> float:
        """Use this in place of beta, which is often within rounding of 1."""
        if self.r == 0:
            return 0.0
        ratio = self.r / (self.sigma * self.etabar)
        return math.log1p(-(ratio**2)) / 2

    @property
    def beta(self) -> float:
        return math.exp(self.log_beta)

    def rate(self, m: int) -> float:
        """The bound on the residual after m iterations, with the exponent m - 2 of (9) and (43)."""
        m = whole_number("m", m)
        if self.eta == 0 or self.etabar == 0:
            return 0.0
        # These are the logarithms of the two terms in the denominator, which could overflow.
        geometric = 2 * math.log(self.etabar) - 2 * (m - 2) * self.log_beta
        linear = 2 * math.log(self.eta) + math.log(m - 1) if m > 1 else -math.inf
        decay = math.exp(self.log_beta - np.logaddexp(geometric, linear) / 2)
        return self.sigma * self.eta * self.etabar * decay


def constants_of_polytope(polytope: Polytope) -> Constants:
    if len(polytope.rows) < 2:
        return Constants(polytope.sigma, 0.0, 0.0, 0.0)
    eta = math.sqrt(max(0.0, 1 - (norm(polytope.target) / polytope.sigma) ** 2))
    etabar = _diameter(polytope)
    r = min(_inradius_lower_bound(polytope), polytope.sigma * etabar / 2)
    return Constants(polytope.sigma, eta, etabar, r)


def rate_constants(losses: ArrayLike, p: ArrayLike | None = None, exact: bool = False) -> Constants:
    """The constants of equation (14), for any real losses.

    Parameters
    ----------
    losses : array of shape (N, J)
    p : array of shape (N,), optional
        One distribution on the points; uniform by default.
    exact : bool
        Find r itself, which only small cases allow, in place of a lower bound.

    Examples
    --------
    >>> round(rate_constants(np.eye(2)).r, 4)
    0.5
    """
    merged = read_losses(losses)
    polytope = Polytope.of(merged, read_vertices(p, merged.points)[0])
    constants = constants_of_polytope(polytope)
    return replace(constants, r=_inradius(polytope)) if exact and constants.etabar else constants


def _inradius(polytope: Polytope) -> float:
    """The distance from L to the nearest facet."""
    coordinates = _affine_coordinates(polytope)
    if coordinates is None or coordinates.shape[1] > _MAX_EXACT_DIMENSIONS:
        raise ValueError(f"an exact r needs rows of a clear rank, at most {_MAX_EXACT_DIMENSIONS}")
    if coordinates.shape[1] == 1:
        return float(polytope.sigma * min(coordinates.max(), -coordinates.min()))
    return float(polytope.sigma * -ConvexHull(coordinates).equations[:, -1].max())


def _diameter(polytope: Polytope) -> float:
    """The largest distance between two of the e_n, or a bound on it where that takes too long."""
    rows = polytope.rows
    if len(rows) ** 2 * rows.draws > _MAX_OPERATIONS:
        has_negative_loss = not rows.packed and rows.stored.min() < 0
        cosine = -1.0 if has_negative_loss else 0.0  # the lowest possible
    else:
        parts = blocks(len(rows), max(len(rows), rows.draws))
        cosine = min(
            (polytope.directions(part) @ polytope.directions(other).T).min()
            for part, other in combinations_with_replacement(parts, 2)
        )
    return math.sqrt(max(0.0, 2 - 2 * cosine))


def _offsets(polytope: Polytope) -> np.ndarray:
    """A row e_n - L / sigma for each vertex."""
    centre = polytope.target / (polytope.sigma * math.sqrt(polytope.rows.draws))
    return polytope.directions() - centre


def _affine_coordinates(polytope: Polytope) -> np.ndarray | None:
    """The offsets in an orthonormal basis of their span. It is None if their rank is unclear."""
    offsets = _offsets(polytope)
    if len(offsets) < offsets.shape[1]:  # the same inner products, in fewer dimensions
        offsets = np.transpose(np.linalg.qr(offsets.T, mode="r"))
    values, axes = _right_singular(offsets)
    scale = math.sqrt(len(polytope.rows))
    clear = values > _CLEAR * scale
    if not clear.any() or (values[~clear] > _NULL * scale).any():
        return None
    return offsets @ axes[clear].T


def _right_singular(matrix: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The singular values and right vectors of a tall matrix, without its costly left vectors."""
    return np.linalg.svd(np.linalg.qr(matrix, mode="r"))[1:]


def _inradius_lower_bound(polytope: Polytope) -> float:
    """A lower bound on r, which is exact if the e_n are affinely independent.

    Draw e_n with a probability q_n in proportion to p_n ||l_n||. Call its mean mu, its covariance
    C, and the pseudo-inverse C^+. Then q_n (1 + <e_n - mu, C^+ d>) is a distribution with the mean
    mu + d, for any d in the range of C that is no longer than 1 / max_n ||C^+ (e_n - mu)||.
    The bound is sigma times that length.
    """
    count = len(polytope.rows)
    draws = polytope.rows.draws
    if count * draws > _MAX_SVD_ENTRIES or count * draws * min(count, draws) > _MAX_OPERATIONS:
        return 0.0
    q = polytope.mass * polytope.rows.norms / polytope.sigma
    if count > draws:  # C may have a clear inverse, which is far cheaper than two decompositions
        offsets = _offsets(polytope)
        weighted = np.sqrt(q)[:, None] * offsets
        covariance = weighted.T @ weighted
        spectrum = np.linalg.eigvalsh(covariance)
        if spectrum[0] > max(_CLEAR * spectrum[-1], _CLEAR**2 * count):
            steps = offsets @ np.linalg.inv(covariance)
            return float(polytope.sigma / np.linalg.norm(steps, axis=1).max())
    coordinates = _affine_coordinates(polytope)
    if coordinates is None:
        return 0.0
    values, axes = _right_singular(np.sqrt(q)[:, None] * coordinates)
    if values[-1] <= _CLEAR * values[0]:
        return 0.0
    steps = coordinates @ axes.T / values**2
    return float(polytope.sigma / np.linalg.norm(steps, axis=1).max())
