"""Bounds of other kinds, to set beside the coreset bounds. docs/ablations.md has the statements."""

import math

from scipy.special import rel_entr
from scipy.stats import beta

from hcnb import uniform
from hcnb._maths.concentration import kl_upper, upper_root

_LEAST_FOR_BEGIN = 20


def gaussian_divergence(
    dimension: int, variance_sum: float, log_variance_sum: float, distance2: float, prior_std: float
) -> float:
    """KL of a diagonal Gaussian from an isotropic one, whose centre is sqrt(distance2) away."""
    quadratic = (variance_sum + distance2) / prior_std**2
    return (
        max(0.0, quadratic - dimension + 2 * dimension * math.log(prior_std) - log_variance_sum) / 2
    )


def pac_bayes_kl(q: float, divergence: float, m: int, delta: float) -> float:
    """The Gibbs risk, from its value q on m random points, for a prior fixed beforehand.

    >>> round(pac_bayes_kl(0.2, 5, 250, 0.05), 6)
    0.336808
    """
    return kl_upper(q, (divergence + math.log(2 * math.sqrt(m) / delta)) / m)


def begin_transductive(q: float, divergence: float, m: int, points: int, delta: float) -> float:
    """Begin et al. (2014): the Gibbs risk on all points, of which m random ones are labelled.

    >>> round(begin_transductive(0.2, 5, 250, 500, 0.05), 6)
    0.305051
    """
    share = m / points
    highest = 1 - share * (1 - q)  # every unlabelled point is wrong
    if not _LEAST_FOR_BEGIN <= m <= points - _LEAST_FOR_BEGIN:
        return highest
    budget = (divergence + math.log(3 * math.log(m) * math.sqrt(m * (1 - share)) / delta)) / m

    def excess(unlabelled_risk: float) -> float:
        x = share * q + (1 - share) * unlabelled_risk
        return _kl(q, x) + (1 - share) / share * _kl(unlabelled_risk, x) - budget

    return share * q + (1 - share) * upper_root(excess, q)


def held_out(errors: int, points: int, delta: float) -> float:
    """Clopper and Pearson's exact bound on the error of one fixed classifier.

    >>> round(held_out(0, 100, 0.05), 4)
    0.0295
    """
    return 1.0 if errors == points else float(beta.isf(delta, errors + 1, points - errors))


def finite_class(training_error: float, weights: int, m: int, delta: float) -> float:
    """The class is every network of this shape with float32 weights."""
    return training_error + uniform.finite_class_bound(1 << 32 * weights, m, delta)


def lipschitz_constant(radius: float, layers: int, input_norm: float) -> float:
    """Of a ReLU network's logit in its weights and biases, within that l2 radius of zero.

    With a 1 appended for the bias, each layer stretches its input by at most radius + 1.
    """
    return math.sqrt(layers * (input_norm**2 + 1)) * (radius + 1) ** (layers - 1)


def covering(ramp_loss: float, weights: int, reach: float, m: int, delta: float) -> float:
    """The ramp loss, which is at least the 0-1 loss, over a ball of weights.

    `reach` is the ball's radius times the Lipschitz constant of the logit.
    """
    complexity = uniform.discretization_bound(
        lambda scale: uniform.volume_log_cover(weights, scale / reach), m, radius=1
    )
    return ramp_loss + 2 * complexity + math.sqrt(math.log(1 / delta) / (2 * m))


def _kl(q: float, x: float) -> float:
    return float(rel_entr(q, x) + rel_entr(1 - q, 1 - x))
