"""The 0-1 loss of every point on every posterior draw: plain, or screened and audited."""

import numpy as np

from hcnb._checks import one_of, whole_number
from hcnb._files import Arrays, Snapshot
from hcnb._maths.matrix import LossMatrix
from hcnb._nets.isolation import isolated
from hcnb._nets.noise import Stream, generator
from hcnb._nets.posterior import Posterior
from hcnb._nets.reading import Data
from hcnb._nets.sample import read_sample
from hcnb._nets.sampler import Margins, Sampler
from hcnb._nets.screen import find_band
from hcnb._progress import progress

_AUDIT_SIZE = 16


def loss_matrix(
    posterior: Posterior, data: Data, draws: int = 7000, seed: int = 0, method: str = "screened"
) -> LossMatrix:
    """The N x J matrix of 0-1 losses of the points in `data` on J = `draws` posterior draws.

    Draw j depends on `seed` and j alone. "plain" evaluates every entry. "screened" evaluates the
    points near the decision boundary, and audits 16 fresh random points on each draw, so that
    `risk_bounds` can allow for anything it missed. A tie between logits counts as an error.
    """
    return resumable_loss_matrix(posterior, data, draws, seed, method, Snapshot())


def resumable_loss_matrix(
    posterior: Posterior, data: Data, draws: int, seed: int, method: str, snapshot: Snapshot
) -> LossMatrix:
    """`snapshot` holds the screen and the first draws; it may hold more or fewer than `draws`."""
    if not isinstance(posterior, Posterior):
        raise ValueError(
            f"posterior is a {type(posterior).__name__}: it must come from hcnb.fit_posterior"
        )
    draws, seed = whole_number("draws", draws), whole_number("seed", seed, least=0)
    method = one_of("method", method, ("screened", "plain"))
    with isolated(), Sampler(posterior, read_sample(posterior._model, data), seed) as sampler:
        state = snapshot.load() or _start(sampler, method)
        if len(state["misses"]) < draws:
            state = _extend(sampler, state, draws, snapshot)
    columns, misses = state["columns"][:draws], state["misses"][:draws]
    return LossMatrix._from_columns(
        state["wrong"], state["band"], columns, int(state["audit_size"]), misses
    )


def _start(sampler: Sampler, method: str) -> Arrays:
    points = len(sampler.sample)
    band, wrong = np.arange(points), np.zeros(points, bool)
    if method == "screened" and points > _AUDIT_SIZE:
        margins = sampler.centre_margins()
        band, wrong = find_band(sampler, margins), margins <= 0
    return {
        "wrong": wrong,
        "band": band,
        "audit_size": np.array(_AUDIT_SIZE if len(band) < points else 0),
        "columns": np.empty((0, (len(band) + 7) // 8), np.uint8),
        "misses": np.empty(0, np.int64),
    }


def _extend(sampler: Sampler, state: Arrays, draws: int, snapshot: Snapshot) -> Arrays:
    wrong, band, audit_size = state["wrong"], state["band"], int(state["audit_size"])
    # Only here can the true loss exceed the stored one: the band is evaluated, and 1 is the most.
    assumed_right = ~wrong
    assumed_right[band] = False

    def column(draw: int, margins_of: Margins) -> tuple[np.ndarray, int]:
        audited = generator(sampler.seed, Stream.AUDIT, draw).integers(len(wrong), size=audit_size)
        losses = margins_of(np.concatenate([band, audited[assumed_right[audited]]])) <= 0
        return np.packbits(losses[: len(band)]), int(losses[len(band) :].sum())

    done = len(state["misses"])
    columns = np.pad(state["columns"], ((0, draws - done), (0, 0)))
    misses = np.pad(state["misses"], (0, draws - done))
    results = sampler.map(Stream.DRAW, range(done, draws), column)
    bar = progress("Loss matrix", results, initial=done, total=draws, unit="draw")
    for draw, result in enumerate(bar, start=done):
        columns[draw], misses[draw] = result
        if snapshot.is_due() or draw + 1 == draws:
            state = state | {"columns": columns[: draw + 1], "misses": misses[: draw + 1]}
            snapshot.save(state)
    return state
