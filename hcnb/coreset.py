"""Frank-Wolfe coresets: Algorithms 1 and 2 of the paper, for one distribution p on the points.

The vector l_n holds point n's loss on each draw, and e_n = l_n / ||l_n|| is its direction. The
target is L = sum_n p_n l_n. A coreset fits it with L(w) = sum_n w_n l_n, where few w_n are nonzero.
The search stays in the hull of the vertices v_n = sigma e_n, where sigma = sum_n p_n ||l_n||.

Algorithm 2 is Algorithm 1 with means over the draws in place of expectations. It comes first in its
plain form. `frank_wolfe` takes the same steps by a faster loop, and the tests compare the two.
"""

import math
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import ArrayLike
from scipy.linalg.blas import daxpy

from hcnb.distributions import read_vertices
from hcnb.matrix import AnyLossMatrix, MergedLosses, Rows, inner, norm, read_losses, weighted_loss
from hcnb.plumbing.checks import whole_number
from hcnb.plumbing.progress import progress

_TIE = 1e-12  # scores this close, relatively, count as equal, so that rounding does not decide
_EXACT_FIT = 1e-12  # of sigma
_REFRESH = 1e-3  # the state is computed afresh each time the squared residual falls by this factor
_CACHED_FLOATS = 2**25  # for the states at the vertices
_State = tuple[np.ndarray, float, float]  # see `_iterate`


def select(directions: np.ndarray, gap: np.ndarray) -> int:
    """The f whose e_f is best aligned with the gap L - L(w). A tie goes to the first."""
    scores = inner(directions, gap)
    best = scores.max()
    return int(np.argmax(scores >= best - _TIE * abs(best)))


def step_size(step: np.ndarray, gap: np.ndarray) -> float:
    """gamma: the share of the step v_f - L(w) that brings L(w) nearest to L."""
    return float(inner(step, gap) / inner(step, step))


def plain_frank_wolfe(losses: np.ndarray, m: int, p: np.ndarray) -> tuple[np.ndarray, list[float]]:
    """Select, then reweight, m times. Return w, and ||L(w) - L|| after each iteration."""
    norms = np.array([norm(row) for row in losses])
    sigma = p @ norms
    target = weighted_loss(p, losses)
    w = np.zeros(len(losses))
    if sigma == 0:
        return w, [0.0]
    candidates = np.flatnonzero((norms > 0) & (p > 0))
    directions = losses[candidates] / norms[candidates, None]

    fitted = weighted_loss(w, losses)
    residuals = []
    for iteration in range(m):
        gap = target - fitted
        f = candidates[select(directions, gap)]
        step = sigma / norms[f] * losses[f] - fitted
        gamma = step_size(step, gap) if iteration else 1.0  # the search starts at a vertex
        w *= 1 - gamma
        w[f] += gamma * sigma / norms[f]
        fitted += gamma * step
        residuals.append(norm(target - fitted))
        if residuals[-1] <= _EXACT_FIT * sigma:
            break
    return w, residuals


@dataclass(frozen=True, eq=False)
class Polytope:
    """The hull of the vertices, (8) and (19).

    There is one vertex for each distinct nonzero row that p gives weight to, in the order of the
    points.
    """

    rows: Rows
    first_point: np.ndarray  # the point that takes each row's weight
    mass: np.ndarray  # p, summed over each row's points
    sigma: float
    target: np.ndarray  # L

    @classmethod
    def of(cls, losses: MergedLosses, p: np.ndarray) -> "Polytope":
        is_nonzero = (losses.rows.norms > 0)[losses.row_of]
        points = np.flatnonzero((p > 0) & is_nonzero)
        _, first_of_each_row = np.unique(losses.row_of[points], return_index=True)
        first_point = np.sort(points[first_of_each_row])
        kept = losses.row_of[first_point]
        rows = Rows(losses.rows.stored[kept], losses.rows.draws)
        mass = losses.row_weights(p)[kept]
        return cls(rows, first_point, mass, float(mass @ rows.norms), rows.combine(mass))

    def directions(self, part: slice = slice(None)) -> np.ndarray:
        """The e_n, scaled so that plain dot products are their inner products."""
        return self.rows.values(part) / (self.rows.norms[part, None] * math.sqrt(self.rows.draws))


@dataclass(frozen=True, eq=False)
class Coreset:
    """Weights w on the N points, whose weighted loss L(w) is close to the loss L on all of them.

    `residuals` has one entry for each iteration: m of them, or fewer after an exact fit.
    """

    weights: np.ndarray = field(repr=False)
    residuals: np.ndarray = field(repr=False)
    size: int  #: The number of weights that are not zero.
    norm: float  #: `||L(w)||`, the first term of (12).
    residual: float  #: `||L(w) - L||`, the second term of (12).


def frank_wolfe(losses: AnyLossMatrix | ArrayLike, m: int, p: ArrayLike | None = None) -> Coreset:
    """Algorithm 1: fit L(w) = sum_n w_n l_n to L = sum_n p_n l_n with few nonzero weights.

    Parameters
    ----------
    losses : LossMatrix or array of shape (N, J)
        Points by draws. Among identical rows, the first takes the weight.
    m : int
        The number of iterations. Each adds at most one point.
    p : array of shape (N,), optional
        One distribution on the points; uniform by default.

    Returns
    -------
    Coreset
        With `.weights`, `.size`, `.norm`, `.residual` and `.residuals`.

    Examples
    --------
    >>> coreset = frank_wolfe([[1, 1], [1, 1], [0, 0], [0, 0]], m=50)
    >>> coreset.weights.tolist(), coreset.size, coreset.residual
    ([0.5, 0.0, 0.0, 0.0], 1, 0.0)
    """
    m = whole_number("m", m)
    merged = read_losses(losses)
    vertices = read_vertices(p, merged.points, losses)
    if len(vertices) != 1:
        raise ValueError(
            f"p holds {len(vertices)} distributions: frank_wolfe takes one, risk_bounds a hull"
        )
    return build_coreset(Polytope.of(merged, vertices[0]), m, merged.points)


def build_coreset(polytope: Polytope, m: int, points: int) -> Coreset:
    weights = np.zeros(points)
    if len(polytope.rows) == 0:
        return Coreset(weights, np.zeros(1), 0, 0.0, 0.0)
    shares, squared_residuals = _iterate(polytope, m)
    weights[polytope.first_point] = shares * polytope.sigma / polytope.rows.norms
    fitted = polytope.rows.combine(weights[polytope.first_point])
    residual = norm(polytope.target - fitted)
    residuals = np.append(np.sqrt(squared_residuals[:-1]), residual)
    return Coreset(weights, residuals, int(np.count_nonzero(weights)), norm(fitted), residual)


def own_coreset(losses: MergedLosses, weights: np.ndarray, polytope: Polytope) -> Coreset:
    """The coreset with a user's own weights. It has one entry in `residuals`."""
    fitted = losses.per_draw(weights)
    residual = norm(polytope.target.repeat(losses.repeats) - fitted)
    size = int(np.count_nonzero(weights))
    return Coreset(weights, np.array([residual]), size, norm(fitted), residual)


def _first_maximum(scores: np.ndarray) -> int:
    """The choice of `select`, from scores that are already known."""
    best = int(scores.argmax())
    top = scores.item(best)
    tied = top - _TIE * abs(top)
    if best > 0 and scores.item(scores[:best].argmax()) >= tied:  # rare, and slower to resolve
        return int((scores >= tied).argmax())
    return best


def _iterate(polytope: Polytope, m: int) -> tuple[np.ndarray, list[float]]:
    """Return the share of each vertex in the last iterate x, and ||L - x||^2 at each iteration.

    The state at x has three parts: the scores <L - x, e_n>, the alignment <L - x, L>, and the
    squared residual ||L - x||^2. A step moves x towards the vertex v_f with the best score. The new
    state follows from the states at x and at v_f, so a step's cost does not grow with the draws.
    """
    rows = polytope.rows
    sigma = polytope.sigma
    target = polytope.target
    target_scores = rows.inner(target) / rows.norms
    known: dict[int, _State] = {}

    def state_at_vertex(f: int) -> _State:
        gap = target - sigma / rows.norms[f] * rows.values(f)
        scores = target_scores - sigma / rows.norms[f] * rows.gram_column(f) / rows.norms
        state = scores, float(np.mean(gap * target)), norm(gap) ** 2
        if len(known) * len(rows) < _CACHED_FLOATS:
            known[f] = state
        return state

    def state_at(shares: np.ndarray) -> _State:
        gap = target - rows.combine(shares * sigma / rows.norms)
        return rows.inner(gap) / rows.norms, float(np.mean(gap * target)), norm(gap) ** 2

    # The true shares and scores are `scale` times these, so shrinking them all is one product.
    scale = 1.0
    shares = [0.0] * len(rows)
    shares[_first_maximum(target_scores)] = 1.0
    scores, alignment, squared = state_at(np.array(shares))
    history = [squared]
    refresh_below = _REFRESH * squared
    exact = (_EXACT_FIT * sigma) ** 2
    for _ in progress("Frank-Wolfe", range(m - 1)):
        if squared <= exact:
            break
        f = _first_maximum(scores)
        vertex_scores, vertex_alignment, vertex_squared = known.get(f) or state_at_vertex(f)
        beyond = sigma * scale * scores.item(f) - alignment  # <v_f - L, L - x>
        gain = beyond + squared  # <v_f - x, L - x>
        length = vertex_squared + 2 * beyond + squared  # ||v_f - x||^2
        if not 0 < gain < length:  # only rounding error is left
            break
        gamma = gain / length  # the share of the way to v_f that comes nearest to L
        scale *= 1 - gamma
        shares[f] += gamma / scale
        # This is scores += gamma / scale * vertex_scores, with less overhead than NumPy has.
        daxpy(vertex_scores, scores, len(shares), gamma / scale)
        alignment += gamma * (vertex_alignment - alignment)
        squared -= gamma * gain
        if squared < refresh_below or scale < _REFRESH:
            shares = [scale * share for share in shares]
            scale = 1.0
            scores, alignment, squared = state_at(np.array(shares))
            refresh_below = _REFRESH * squared
        history.append(squared)
    return scale * np.array(shares), history
