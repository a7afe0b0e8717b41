"""The constants of the rate on their own, with the exact r that small cases allow."""

from dataclasses import replace

from numpy.typing import ArrayLike
from scipy.spatial import ConvexHull

from hcnb.bounds import Constants, constants_of_polytope
from hcnb.coreset import Polytope
from hcnb.distributions import read_vertices
from hcnb.geometry import affine_coordinates
from hcnb.matrix import read_losses

_MAX_EXACT_DIMENSIONS = 7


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
    >>> round(rate_constants([[1, 0], [0, 1]]).r, 4)
    0.5
    """
    merged = read_losses(losses)
    polytope = Polytope.of(merged, read_vertices(p, merged.points)[0])
    constants = constants_of_polytope(polytope)
    return replace(constants, r=_inradius(polytope)) if exact and constants.etabar else constants


def _inradius(polytope: Polytope) -> float:
    """The distance from L to the nearest facet."""
    coordinates = affine_coordinates(polytope)
    if coordinates is None or coordinates.shape[1] > _MAX_EXACT_DIMENSIONS:
        raise ValueError(f"an exact r needs rows of a clear rank, at most {_MAX_EXACT_DIMENSIONS}")
    if coordinates.shape[1] == 1:
        return float(polytope.sigma * min(coordinates.max(), -coordinates.min()))
    return float(polytope.sigma * -ConvexHull(coordinates).equations[:, -1].max())
