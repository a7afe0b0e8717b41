"""Uniform bounds from the lecture "Uniform Bound" (IEMS 402, Northwestern), in NumPy and SciPy.

Logarithms are natural. Rad is the empirical Rademacher complexity E sup_f mean_i s_i f(x_i), and
the norm of a function is its root mean square over the n sample points. The s_i are random signs.
N(eps) is the covering number: the fewest balls of radius eps that cover a set.

The lecture's formulas come first, and then the searches for covers and packings of given points.
"""

import math
from collections.abc import Callable

import numpy as np
from numpy.typing import ArrayLike
from scipy import optimize
from scipy.spatial.distance import cdist

from hcnb.plumbing import checks

__all__ = [
    "covariance_bound",
    "covering_number",
    "discretization_bound",
    "dudley_bound",
    "finite_class_bound",
    "greedy_cover",
    "maurey_log_cover",
    "packing_number",
    "volume_log_cover",
]

_MAX_EXACT_POINTS = 200
_SCALES = np.geomspace(1e-12, 1, 20_000)  # as shares of a class's radius


def finite_class_bound(size: int, n: int, delta: float = 0.05) -> float:
    """sqrt(ln(2 size / delta) / 2n), for a finite class with losses in [0, 1].

    With probability 1 - delta, every risk is this close to its mean over the points. The excess
    risk of the empirical minimiser is then at most twice this.

    Parameters
    ----------
    size, n : int
        The numbers of hypotheses and of independent points.
    delta : float

    Examples
    --------
    >>> round(finite_class_bound(1000, n=200), 4)
    0.1628
    """
    size = checks.whole_number("size", size)
    n = checks.whole_number("n", n)
    delta = checks.probability("delta", delta)

    log_term = math.log(2 * size) - math.log(delta)
    return math.sqrt(log_term / (2 * n))


def volume_log_cover(dimension: int, eps: float) -> float:
    """ln (1 + 2/eps)^d, which bounds ln N(eps) for any subset of a unit ball, in its own norm.

    Parameters
    ----------
    dimension : int
    eps : float
        The radius of the covering balls.

    Examples
    --------
    >>> round(volume_log_cover(2, eps=1), 4)
    2.1972
    """
    dimension = checks.whole_number("dimension", dimension)
    eps = checks.positive("eps", eps)

    return dimension * math.log1p(2 / eps)


def maurey_log_cover(dimension: int, eps: float) -> float:
    """ln (2d + 1)^ceil(1/eps^2), which bounds ln N(eps) for the unit l1 ball in the l2 norm.

    Parameters
    ----------
    dimension : int
    eps : float
        The radius of the covering balls.

    Examples
    --------
    >>> round(maurey_log_cover(2, eps=1), 4)
    1.6094
    """
    dimension = checks.whole_number("dimension", dimension)
    eps = checks.positive("eps", eps)

    k = math.ceil(eps**-2)  # each centre is a mean of k corners of the ball, or zeros
    return k * math.log(2 * dimension + 1)


def discretization_bound(log_cover: Callable[[float], float], n: int, radius: float) -> float:
    """Rad <= inf_a a + radius sqrt(2 ln N(a) / n), minimised over a fine grid.

    Parameters
    ----------
    log_cover : callable
        `log_cover(a)` bounds ln N(a).
    n : int
        The number of sample points.
    radius : float
        Bounds the norm of every function in the class.

    Examples
    --------
    >>> round(discretization_bound(lambda a: math.log(2), n=100, radius=10), 3)
    1.177
    """
    scales, roots = _root_entropies(log_cover, n, radius)
    return float(np.min(scales + radius * math.sqrt(2) * roots))


def dudley_bound(log_cover: Callable[[float], float], n: int, radius: float) -> float:
    """Rad <= inf_a 4a + 12 int_a^radius sqrt(ln N(t) / n) dt, minimised over a fine grid.

    The integral is an upper sum, so the result is a bound even where N jumps.

    Parameters
    ----------
    log_cover : callable
        `log_cover(a)` bounds ln N(a).
    n : int
        The number of sample points.
    radius : float
        Bounds the norm of every function in the class.

    Examples
    --------
    >>> round(dudley_bound(lambda a: math.log(2), n=1000, radius=1), 3)
    0.316
    >>> round(dudley_bound(lambda a: a**-3, n=10**6, radius=1), 3)
    0.226
    """
    scales, roots = _root_entropies(log_cover, n, radius)
    areas = np.diff(scales) * roots[:-1]
    integrals = areas[::-1].cumsum()[::-1]  # from each scale up to the radius
    return float(np.min(4 * scales + 12 * np.append(integrals, 0)))


def covariance_bound(dimension: int, n: int, s: float, constant: float = 2 + math.sqrt(2)) -> float:
    """max(t, t^2) with t = constant (sqrt(d) + s) / sqrt(n), which bounds ||A A^T / n - I||.

    Parameters
    ----------
    dimension, n : int
        A has n independent, isotropic, sub-Gaussian columns of this dimension.
    s : float
        The bound holds with probability 1 - 2 exp(-s^2).
    constant : float
        The default is proved for Gaussian columns only.

    Examples
    --------
    >>> round(covariance_bound(50, n=500, s=2), 3)
    1.918
    """
    dimension = checks.whole_number("dimension", dimension)
    n = checks.whole_number("n", n)
    s = checks.non_negative("s", s)
    constant = checks.positive("constant", constant)

    t = constant * (math.sqrt(dimension) + s) / math.sqrt(n)
    return max(t, t * t)


def covering_number(points: ArrayLike, eps: float) -> int:
    """The fewest closed balls of radius eps, centred on the points, that cover them all.

    The search is exact, and takes up to 200 points.

    Parameters
    ----------
    points : array of shape (count, dimension), or (count,) on a line
    eps : float
        A Euclidean distance.

    Examples
    --------
    >>> covering_number([0, 1, 2], eps=1)
    1
    """
    return _best_subset(optimize.LinearConstraint(_within(points, eps), lb=1), sign=1)


def packing_number(points: ArrayLike, eps: float) -> int:
    """The most points that are pairwise more than eps apart.

    The search is exact, and takes up to 200 points.

    Parameters
    ----------
    points : array of shape (count, dimension), or (count,) on a line
    eps : float
        A Euclidean distance.

    Examples
    --------
    >>> packing_number([0, 1, 2], eps=1)
    2
    """
    close = _within(points, eps)
    others = close & ~np.eye(len(close), dtype=bool)
    degree = others.sum(axis=1)  # choosing a point rules out all of its neighbours
    return _best_subset(optimize.LinearConstraint(others + np.diag(degree), ub=degree), sign=-1)


def greedy_cover(points: ArrayLike, eps: float) -> np.ndarray:
    """The indices of an eps-packing that no point can join, which is therefore an eps-cover.

    Parameters
    ----------
    points : array of shape (count, dimension), or (count,) on a line
    eps : float
        A Euclidean distance.

    Examples
    --------
    >>> greedy_cover([0, 1, 2], eps=1).tolist()
    [0, 2]
    """
    array = _points(points)
    eps = checks.non_negative("eps", eps)
    uncovered = np.arange(len(array))
    centres = []
    while len(uncovered):
        centres.append(uncovered[0])
        distances = cdist(array[uncovered[:1]], array[uncovered])[0]
        uncovered = uncovered[distances > eps]
    return np.array(centres)


def _root_entropies(
    log_cover: Callable[[float], float], n: int, radius: float
) -> tuple[np.ndarray, np.ndarray]:
    """Return a grid of scales a up to the radius, and sqrt(ln N(a) / n) at each."""
    n = checks.whole_number("n", n)
    scales = checks.positive("radius", radius) * _SCALES
    entropies = np.array([log_cover(scale) for scale in scales.tolist()], dtype=float)
    if not entropies.min() >= 0:
        raise ValueError(f"log_cover returns {entropies.min()}: ln N must be at least 0")
    return scales, np.sqrt(entropies / n)


def _points(points: ArrayLike) -> np.ndarray:
    array = np.asarray(points, dtype=float)
    if array.ndim not in (1, 2) or array.size == 0 or not np.isfinite(array).all():
        raise ValueError(
            f"points has shape {array.shape}: it must be a non-empty list of finite numbers, "
            "or of vectors of them"
        )
    return array.reshape(len(array), -1)


def _within(points: ArrayLike, eps: float) -> np.ndarray:
    """For each pair of points, whether they are at most eps apart."""
    array = _points(points)
    if len(array) > _MAX_EXACT_POINTS:
        raise ValueError(
            f"points has {len(array)} rows: the exact search takes at most {_MAX_EXACT_POINTS}; "
            "use greedy_cover for more"
        )
    return cdist(array, array) <= checks.non_negative("eps", eps)


def _best_subset(constraint: optimize.LinearConstraint, sign: int) -> int:
    """The size of the smallest (sign 1) or largest (sign -1) subset that meets the constraint."""
    ones = np.ones(constraint.A.shape[1])
    best = optimize.milp(sign * ones, integrality=ones, bounds=(0, 1), constraints=constraint)
    return round(sign * best.fun)
