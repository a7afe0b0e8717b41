"""The constants of equation (14), and the rate of Theorem 3.1."""

import math
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import ArrayLike
from scipy.spatial import ConvexHull

from hcnb._checks import whole_number
from hcnb._maths.distributions import read_vertices
from hcnb._maths.polytope import Polytope, norm
from hcnb._maths.rows import blocks, read_losses

_MOST_OPERATIONS = 2e10  # beyond this, r and etabar take the values that are always valid
_MOST_SVD_ENTRIES = 1e7
_MOST_EXACT_DIMENSIONS = 7
_NULL, _CLEAR = 1e-13, 1e-6  # a singular value between these leaves the rank unclear


@dataclass(frozen=True)
class Constants:
    """Equation (14). `r` is a lower bound and `etabar` an upper one, which keeps the rate valid."""

    sigma: float
    eta: float
    etabar: float
    r: float

    @property
    def log_beta(self) -> float:
        """Use this in place of beta, which is often within rounding of 1."""
        return math.log1p(-((self.r / (self.sigma * self.etabar)) ** 2)) / 2 if self.r else 0.0

    @property
    def beta(self) -> float:
        return math.exp(self.log_beta)

    def rate(self, m: int) -> float:
        """The bound on the residual after m iterations, with the exponent m - 2 of (9) and (43)."""
        m = whole_number("m", m)
        if self.eta == 0 or self.etabar == 0:
            return 0.0
        geometric = 2 * math.log(self.etabar) - 2 * (m - 2) * self.log_beta
        linear = 2 * math.log(self.eta) + math.log(m - 1) if m > 1 else -math.inf
        decay = math.exp(self.log_beta - np.logaddexp(geometric, linear) / 2)
        return self.sigma * self.eta * self.etabar * decay


def rate_constants(polytope: Polytope) -> Constants:
    if len(polytope.rows) < 2:
        return Constants(polytope.sigma, 0.0, 0.0, 0.0)
    eta = math.sqrt(max(0.0, 1 - (norm(polytope.target) / polytope.sigma) ** 2))
    etabar = _diameter(polytope)
    r = min(_inradius_lower_bound(polytope), polytope.sigma * etabar / 2)
    return Constants(polytope.sigma, eta, etabar, r)


def constants_of(losses: ArrayLike, p: ArrayLike | None = None, exact: bool = False) -> Constants:
    """The constants for any real losses. `exact` finds r itself, which only small cases allow."""
    merged = read_losses(losses)
    polytope = Polytope.of(merged, read_vertices(p, merged.points)[0])
    constants = rate_constants(polytope)
    return replace(constants, r=_inradius(polytope)) if exact and constants.etabar else constants


def _inradius(polytope: Polytope) -> float:
    """The distance from L to the nearest facet."""
    coordinates = _affine_coordinates(polytope)
    if coordinates is None or coordinates.shape[1] > _MOST_EXACT_DIMENSIONS:
        raise ValueError(f"an exact r needs rows of a clear rank, at most {_MOST_EXACT_DIMENSIONS}")
    if coordinates.shape[1] == 1:
        return float(polytope.sigma * min(coordinates.max(), -coordinates.min()))
    return float(polytope.sigma * -ConvexHull(coordinates).equations[:, -1].max())


def _diameter(polytope: Polytope) -> float:
    rows = polytope.rows
    lowest_possible = 0.0 if rows.packed or rows.stored.min() >= 0 else -1.0
    cosine = lowest_possible
    if len(rows) ** 2 * rows.draws <= _MOST_OPERATIONS:
        parts = list(blocks(len(rows), max(len(rows), rows.draws)))
        cosine = min(
            (polytope.directions(part) @ polytope.directions(other).T).min()
            for i, part in enumerate(parts)
            for other in parts[i:]
        )
    return math.sqrt(max(0.0, 2 - 2 * cosine))


def _affine_coordinates(polytope: Polytope) -> np.ndarray | None:
    """The e_n - L / sigma in an orthonormal basis of their span; None if its rank is unclear."""
    centre = polytope.target / (polytope.sigma * math.sqrt(polytope.rows.draws))
    left, values, _ = np.linalg.svd(polytope.directions() - centre, full_matrices=False)
    scale = math.sqrt(len(polytope.rows))
    clear = values > _CLEAR * scale
    if not clear.any() or (values[~clear] > _NULL * scale).any():
        return None
    return left[:, clear] * values[clear]


def _inradius_lower_bound(polytope: Polytope) -> float:
    """sigma / max_n ||C^+ (e_n - mu)||, where mu and C are the moments of e_n under p_n ||l_n||.

    For any d in the range of C up to that length, q_n (1 + <e_n - mu, C^+ d>) is a distribution
    with mean mu + d. The bound is exact for affinely independent e_n.
    """
    count, draws = len(polytope.rows), polytope.rows.draws
    if count * draws > _MOST_SVD_ENTRIES or count * draws * min(count, draws) > _MOST_OPERATIONS:
        return 0.0
    coordinates = _affine_coordinates(polytope)
    if coordinates is None:
        return 0.0
    q = polytope.mass * polytope.rows.norms / polytope.sigma
    _, values, axes = np.linalg.svd(np.sqrt(q)[:, None] * coordinates, full_matrices=False)
    if values[-1] <= _CLEAR * values[0]:
        return 0.0
    return float(polytope.sigma / np.linalg.norm(coordinates @ axes.T / values**2, axis=1).max())
