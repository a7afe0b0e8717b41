"""Find the band: the points near enough to the decision boundary for a draw to flip them.

A point's spread is the root mean square shift of its margin over pilot draws, which are then
thrown away. A poor band cannot make a bound too low: the spot check pays for what it misses.
"""

from itertools import count

import numpy as np

from hcnb.models.noise import Stream
from hcnb.plumbing.progress import progress
from hcnb.sampling.sampler import Evaluate, PosteriorSampler

# (pilots, half-width in spreads). Few pilots misjudge a spread, so early rounds keep more points.
_ROUNDS = ((2, 40.0), (14, 12.0), (96, 6.0))
_BAND_SPREADS = _ROUNDS[-1][1]
# No spread counts as less than half the median spread of the points nearest to the boundary.
_POOLED_POINTS = 128
_POOLED_PILOTS = 32
_PILOTS_APART = 2**20  # between the first pilots of two rounds, so that none is used twice
ROUNDING = 1e-4  # how far the order of a sum may move a margin
_USEFUL_SHARE = 0.75  # a wider band saves too little to be worth an allowance


def find_band(sampler: PosteriorSampler, margins: np.ndarray) -> np.ndarray:
    """The sorted indices of the band; all of them where screening would not pay."""
    rounds_begun = count()
    distance = np.abs(margins)
    everything = band = np.arange(len(margins))

    def spreads(rows: np.ndarray, pilots: int) -> np.ndarray:
        first = next(rounds_begun) * _PILOTS_APART
        centre = margins[rows]

        def squared_shift(_: int, margins_of: Evaluate) -> np.ndarray:
            with np.errstate(invalid="ignore"):  # an infinite margin never flips
                return np.nan_to_num(margins_of(rows).astype(float) - centre) ** 2

        shifts = sampler.map(Stream.PILOT, range(first, first + pilots), squared_shift)
        return np.sqrt(sum(progress("Screen", shifts, total=pilots, unit="pilot")) / pilots)

    nearest = np.argsort(distance, kind="stable")[:_POOLED_POINTS]
    floor = np.median(spreads(nearest, _POOLED_PILOTS)) / 2
    for pilots, width in _ROUNDS:
        spread = np.maximum(spreads(band, pilots), floor)
        likely = np.count_nonzero(distance[band] <= _BAND_SPREADS * spread + ROUNDING)
        if likely > _USEFUL_SHARE * len(margins):
            return everything
        band = band[distance[band] <= width * spread + ROUNDING]
    return band
