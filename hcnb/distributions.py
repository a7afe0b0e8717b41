"""Weights on the N points: distributions, classes of them, and a user's own coreset."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.optimize import brentq

from hcnb.plumbing.checks import as_array, non_negative
from hcnb.plumbing.matching import index_of, match_rows

_SUM_TOLERANCE = 1e-6  # admits vectors normalised in float32
_LARGEST_WEIGHT = 1e100  # the square of their sum is still finite


@dataclass(frozen=True)
class Ellipsoid:
    """Every distribution p on the N points with N * sum((p - 1/N)**2) <= rho.

    Parameters
    ----------
    rho : float
        The radius of this chi-squared ball about the uniform distribution.

    Examples
    --------
    >>> from hcnb import risk_bounds
    >>> round(risk_bounds([[1, 1], [0, 0]], m=1, p=Ellipsoid(0.04)).eer, 4)
    0.6
    """

    rho: float

    def __post_init__(self) -> None:
        object.__setattr__(self, "rho", non_negative("rho", self.rho))


def read_vertices(p: Any, points: int, losses: object = None) -> np.ndarray:
    """Check one distribution, or the K vertices of a hull, and return a row for each.

    `losses` is only for comparing its pandas index with that of `p`.
    """
    if p is None:
        return np.full((1, points), 1 / points)
    allowed = f"p must be None, {points} probabilities, or K rows of {points} probabilities"
    # The points are a Series's index, and a DataFrame's columns.
    parts = p if isinstance(p, list | tuple) else [p]
    by_point = [part.T for part in parts if index_of(part) is not None]
    for part in by_point:
        match_rows({"losses": losses, "p": part})
        match_rows({"p": part, "the first row of p": by_point[0]})
    values = as_array("p", p)
    try:
        vertices = np.atleast_2d(values.astype(float))
    except (TypeError, ValueError):
        raise ValueError(f"p is a {type(p).__name__}, not an array of numbers: {allowed}") from None
    if vertices.shape[1:] != (points,) or len(vertices) == 0:
        raise ValueError(f"p has shape {values.shape}: {allowed}")
    if not vertices.min() >= 0:
        raise ValueError(f"p contains {vertices.min()}: probabilities must be at least 0")
    totals = vertices.sum(axis=1, keepdims=True)
    worst = totals.flat[np.abs(totals - 1).argmax()]
    if abs(worst - 1) > _SUM_TOLERANCE:
        raise ValueError(f"p sums to {worst:.9g}: each distribution must sum to 1")
    return vertices / totals


def read_weights(weights: Any, points: int, losses: object, p: Any) -> np.ndarray:
    """Check a coreset's weights. `losses` and `p` are only for comparing their pandas indexes."""
    match_rows({"losses": losses, "weights": weights})
    if index_of(p) is not None:
        match_rows({"p": p.T, "weights": weights})
    values = as_array("weights", weights)
    if values.shape != (points,) or values.dtype.kind not in "iuf":
        raise ValueError(
            f"weights has shape {values.shape} and type {values.dtype}: it must have a number for "
            f"each of the {points:,} points, with 0 for those outside the coreset"
        )
    for extreme in float(values.min()), float(values.max()):
        if not 0 <= extreme < _LARGEST_WEIGHT:
            raise ValueError(
                f"weights contains {extreme}: each must be at least 0, and below 1e100"
            )
    return values.astype(float)


def worst_case_mean(risks: np.ndarray, rho: float) -> float:
    """The largest mean of the points' risks under any distribution in the ellipsoid.

    By duality, it is the least over t of t + sqrt((1 + rho) mean(max(risks - t, 0)^2)).
    """
    bottom = float(risks.min())
    top = float(risks.max())
    if (1 + rho) * np.mean(risks == top) >= 1:  # p can put all its weight on the worst points
        return top
    return bottom + (top - bottom) * _worst_of_unit_range((risks - bottom) / (top - bottom), rho)


def _worst_of_unit_range(risks: np.ndarray, rho: float) -> float:
    def slope(t: float) -> float:
        excess = np.maximum(risks - t, 0)
        return 1 - excess.mean() * math.sqrt((1 + rho) / np.mean(excess**2))

    if slope(0) >= 0:  # the worst p gives weight to every point
        return float(risks.mean() + math.sqrt(rho) * risks.std())
    high = risks[risks < 1].max()
    t = brentq(slope, 0, high, xtol=1e-14) if slope(high) > 0 else high
    return float(t + math.sqrt((1 + rho) * np.mean(np.maximum(risks - t, 0) ** 2)))


def widen_to_ellipsoid(uniform_bound: float, rho: float) -> float:
    """If U bounds the uniform risk, U + sqrt(rho U (1 - U)) bounds every risk in the ellipsoid."""
    bound = min(uniform_bound, 1.0)
    return min(1.0, bound + math.sqrt(rho * bound * (1 - bound)))
