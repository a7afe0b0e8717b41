"""Upper confidence bounds on the mean of independent draws in [0, 1]."""

import math
from collections.abc import Callable

import numpy as np
from scipy.optimize import brentq
from scipy.special import rel_entr

# Each bet is the share of its wealth that it stakes. Its weight is its wealth at the start.
_BETS = np.array([1, 1 / 2, 1 / 4, 1 / 16, 1 / 64])
_BET_WEIGHTS = np.array([1 / 2, 1 / 8, 1 / 8, 1 / 8, 1 / 8])
# A bet of 1/64 cannot bring a bound closer than about 0.002. Millions of points need smaller ones.
_SMALL_BETS = np.array([1 / 256, 1 / 1024, 1 / 4096])
_SMALL_BET_WEIGHTS = np.array([0.025, 0.025, 0.01])
_ROUND_UP = 1e-12


def upper_root(rising: Callable[[float], float], low: float) -> float:
    """Find where `rising` reaches 0 in [low, 1], and round up. Return 1 if it never does."""
    high = 1 - _ROUND_UP
    if low >= high or rising(high) <= 0:
        return 1.0
    root = low if rising(low) >= 0 else brentq(rising, low, high, xtol=_ROUND_UP / 100, maxiter=500)
    return min(1.0, root + _ROUND_UP)


def kl_upper(q: float, c: float) -> float:
    """The largest x with kl(q || x) <= c, rounded up.

    kl is the Kullback-Leibler divergence between two coins, whose chances of heads are q and x.

    >>> round(kl_upper(0.03, 0.01), 8)
    0.06059976
    """
    return upper_root(lambda x: rel_entr(q, x) + rel_entr(1 - q, 1 - x) - c, q)


def log_growth(bets: np.ndarray, payoffs: np.ndarray) -> np.ndarray:
    """The logarithm of how wealth grows, with a row for each bet and a column for each payoff."""
    with np.errstate(divide="ignore"):  # a payoff of 0 ruins the all-in bet
        return np.log(1 - bets[:, None] + bets[:, None] * payoffs)


def mean_upper(samples: np.ndarray, delta: float, small_bets: bool = False) -> float:
    """Bound the expectation of the samples X_j, with probability 1 - delta: the direct bound.

    It is the smallest u at which a mixture of bets, prod_j (1 + bet (u - X_j) / (1 - u)), reaches
    1 / delta. At the true mean each product has expectation 1, so Markov's inequality applies.

    >>> round(mean_upper(np.full(7000, 0.02), 0.05), 6)
    0.020506
    """
    values, counts = np.unique(np.clip(samples, 0, 1), return_counts=True)
    bets = _BETS
    weights = _BET_WEIGHTS
    if small_bets:
        bets = np.append(bets, _SMALL_BETS)
        weights = np.append(weights * (1 - _SMALL_BET_WEIGHTS.sum()), _SMALL_BET_WEIGHTS)

    def log_evidence(u: float) -> float:
        wealth = (log_growth(bets, (1 - values) / (1 - u)) * counts).sum(axis=1)
        return float(np.logaddexp.reduce(wealth + np.log(weights))) + math.log(delta)

    return upper_root(log_evidence, 0.0)
