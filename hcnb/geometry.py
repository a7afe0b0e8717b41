"""The two lengths of the polytope that (14) needs. The symbols are as in `coreset`."""

import math
from itertools import combinations_with_replacement

import numpy as np

from hcnb.coreset import Polytope
from hcnb.matrix import blocks

_MAX_OPERATIONS = 2e10  # beyond this, r and etabar take the values that are always valid
_MAX_SVD_ENTRIES = 1e7
# A singular value between these two leaves the rank unclear.
_NULL = 1e-13
_CLEAR = 1e-6


def diameter(polytope: Polytope) -> float:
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


def affine_coordinates(polytope: Polytope) -> np.ndarray | None:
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


def inradius_lower_bound(polytope: Polytope) -> float:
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
    coordinates = affine_coordinates(polytope)
    if coordinates is None:
        return 0.0
    values, axes = _right_singular(np.sqrt(q)[:, None] * coordinates)
    if values[-1] <= _CLEAR * values[0]:
        return 0.0
    steps = coordinates @ axes.T / values**2
    return float(polytope.sigma / np.linalg.norm(steps, axis=1).max())
