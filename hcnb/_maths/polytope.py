"""The polytope that Frank-Wolfe moves in, for one distribution p."""

import math
from dataclasses import dataclass

import numpy as np

from hcnb._maths.rows import Losses, Rows


def norm(vector: np.ndarray) -> float:
    """The norm of equation (10), over the draws."""
    return math.sqrt(np.mean(vector**2))


@dataclass(frozen=True, eq=False)
class Polytope:
    """Its vertices are sigma * e_n, where e_n = l_n / ||l_n||.

    There is one for each distinct nonzero row that p gives weight to, in the order of the points.
    """

    rows: Rows
    first_point: np.ndarray  # the point that takes each row's weight
    mass: np.ndarray  # p, summed over each row's points
    sigma: float
    target: np.ndarray  # L

    @classmethod
    def of(cls, losses: Losses, p: np.ndarray) -> "Polytope":
        points = np.flatnonzero((p > 0) & (losses.rows.norms > 0)[losses.row_of])
        first_point = np.sort(points[np.unique(losses.row_of[points], return_index=True)[1]])
        kept = losses.row_of[first_point]
        rows, mass = Rows(losses.rows.stored[kept], losses.rows.draws), losses.row_weights(p)[kept]
        return cls(rows, first_point, mass, float(mass @ rows.norms), rows.combine(mass))

    def directions(self, part: slice = slice(None)) -> np.ndarray:
        """The e_n, scaled so that plain dot products are their inner products."""
        return self.rows.values(part) / (self.rows.norms[part, None] * math.sqrt(self.rows.draws))
