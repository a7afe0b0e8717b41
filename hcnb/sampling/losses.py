"""The loss of every point on every posterior draw: plain, or screened and spot-checked."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import numpy as np

from hcnb.certificate import no_effect_note
from hcnb.matrix import AnyLossMatrix, FloatLossMatrix, LossMatrix, zero_one_loss
from hcnb.models.leaks import check_labels_are_not_inputs
from hcnb.models.noise import Stream, generator
from hcnb.models.points import read_points
from hcnb.models.reading import Data
from hcnb.models.runtime import isolated
from hcnb.models.targets import ZERO_ONE, Loss, LossFunction
from hcnb.plumbing.checks import one_of, warn_caller, whole_number
from hcnb.plumbing.files import Arrays, Snapshot
from hcnb.plumbing.progress import progress
from hcnb.posterior import Posterior
from hcnb.sampling.linearised import block_draws, plan_linearisation, predicted_margins
from hcnb.sampling.sampler import Evaluate, PosteriorSampler
from hcnb.sampling.screen import find_band

SPOT_CHECK_SIZE = 16  # points on each draw
SAMPLED_POINTS = 4  # on each draw; more would barely tighten the bound


def loss_matrix(
    posterior: Posterior,
    data: Data,
    draws: int = 7000,
    seed: int = 0,
    method: str = "screened",
    *,
    loss: LossFunction | None = None,
    loss_range: tuple[float, float] | None = None,
    reads_labels: bool = False,
) -> AnyLossMatrix:
    """The loss of each of N points on each of J posterior draws.

    Parameters
    ----------
    posterior : Posterior
        From `fit_posterior`.
    data : (inputs, labels), Dataset or DataLoader
    draws, seed : int
        Column j is the loss of `posterior.draw(j, seed)`, for j below J = `draws`.
    method : "screened" or "plain"
        "plain" evaluates every entry. "screened" evaluates the points near the decision boundary;
        where weights are shared, as in convolutions, only on the draws that a linear model cannot
        call. It spot-checks 16 fresh random points on each draw, so that `risk_bounds` can allow
        for anything it missed. With a `loss` of your own, every entry is evaluated.
    loss : function of (outputs, labels), optional
        It returns one number for each point. The default is the 0-1 loss, with ties as errors.
        It must not read the model's trainable weights, which would get no noise there.
    loss_range : (low, high), optional
        It must hold for every possible value of `loss`, and is needed unless those are all 0 or 1.
        The matrix carries it.
    reads_labels : bool
        True declares that the model is meant to get the labels among its inputs, as a decoder gets
        the earlier tokens of its target. Otherwise such a model is refused.

    Returns
    -------
    LossMatrix
        Give it to `risk_bounds` as it is: `np.asarray` drops the spot checks and the range.

    Examples
    --------
    >>> import hcnb, torch
    >>> data = torch.eye(4), [0, 1, 2, 0]
    >>> loss_matrix(hcnb.fit_posterior(torch.nn.Linear(4, 3), data), data, draws=10).shape
    (4, 10)
    """
    checked = Loss.checked(loss, loss_range, reads_labels)
    if loss is None:
        return resumable_loss_matrix(posterior, data, draws, seed, method, Snapshot())
    draws, seed = _checked(posterior, draws, seed, method)
    with open_sampler(posterior, data, seed, checked) as sampler:
        warn_of_weights_without_effect(sampler)
        return plain_matrix(sampler, draws)


def _checked(posterior: Posterior, draws: int, seed: int, method: str) -> tuple[int, int]:
    if not isinstance(posterior, Posterior):
        raise ValueError(
            f"posterior is a {type(posterior).__name__}: it must come from hcnb.fit_posterior"
        )
    one_of("method", method, ("screened", "plain"))
    return whole_number("draws", draws), whole_number("seed", seed, minimum=0)


@contextmanager
def open_sampler(
    posterior: Posterior, data: Data, seed: int, loss: Loss = ZERO_ONE
) -> Iterator[PosteriorSampler]:
    with isolated():
        points = read_points(posterior._model, data, loss=loss, perturbed=posterior._originals)
        points = check_labels_are_not_inputs(posterior._model, points)
        with PosteriorSampler(posterior, points, seed) as sampler:
            yield sampler


def plain_matrix(sampler: PosteriorSampler, draws: int) -> FloatLossMatrix:
    points = sampler.points
    values = np.empty((len(points), draws))
    columns = sampler.map(Stream.DRAW, range(draws), lambda _, of: of(None), points.losses)
    for draw, column in enumerate(progress("Loss matrix", columns, total=draws, unit="draw")):
        values[:, draw] = column
    return FloatLossMatrix(values, points.loss.range, 0, np.zeros(draws))


def sampled_matrix(sampler: PosteriorSampler, draws: int) -> FloatLossMatrix:
    """The centre's losses stand for every draw's, and the spot check measures the excess."""
    points = sampler.points
    low, high = points.loss.range
    centre = sampler.centre_losses()
    checked = np.sort([spot_check_rows(sampler, draw, SAMPLED_POINTS) for draw in range(draws)])
    can_rise = centre[checked] < high
    excess = np.zeros(checked.shape)
    each = sampler.losses_by_draw(
        [rows[kept] for rows, kept in zip(checked, can_rise, strict=True)]
    )
    found = np.concatenate([*progress("Spot checks", each, total=draws, unit="draw")])
    excess[can_rise] = found - centre[checked[can_rise]]
    misses = excess.clip(min=0).sum(axis=1) / (high - low)
    return FloatLossMatrix(centre[:, None], (low, high), SAMPLED_POINTS, misses)


def spot_check_rows(sampler: PosteriorSampler, draw: int, count: int) -> np.ndarray:
    """Uniformly random points. Each draw has its own, so that the draws' misses are independent."""
    rng = generator(sampler.seed, Stream.SPOT_CHECK, draw)
    return rng.integers(len(sampler.points), size=count)


def resumable_loss_matrix(
    posterior: Posterior, data: Data, draws: int, seed: int, method: str, snapshot: Snapshot
) -> LossMatrix:
    """`snapshot` holds the screen and the first draws; it may hold more or fewer than `draws`."""
    draws, seed = _checked(posterior, draws, seed, method)
    state = snapshot.load()
    if state and len(state["misses"]) >= draws:
        return _matrix(state, draws)
    with open_sampler(posterior, data, seed) as sampler:
        warn_of_weights_without_effect(sampler)
        return complete(sampler, state or screen(sampler, method), draws, snapshot)


def warn_of_weights_without_effect(sampler: PosteriorSampler) -> list[str]:
    names = sampler.weights_without_effect()
    if names:
        warn_caller(no_effect_note(names))
    return names


def _matrix(state: Arrays, draws: int) -> LossMatrix:
    columns = state["columns"][:draws]
    misses = state["misses"][:draws]
    return LossMatrix._from_columns(
        state["wrong"], state["band"], columns, int(state["audit_size"]), misses
    )


def screen(sampler: PosteriorSampler, method: str) -> Arrays:
    """The state of a loss matrix before its first draw.

    `band` lists the points whose losses are computed on each draw. The others keep the centre's
    loss, which is `wrong`. `columns` and `misses` get a row for each draw.
    """
    points = len(sampler.points)
    band = np.arange(points)
    wrong = np.zeros(points, bool)
    plan = {}
    if method == "screened":
        margins = sampler.points.margins(sampler.centre)
        wrong = zero_one_loss(margins)
        if points > SPOT_CHECK_SIZE:
            band = find_band(sampler, margins)
        if 0 < len(band) < points:
            plan = plan_linearisation(sampler, band, margins[band])
    return plan | {
        "wrong": wrong,
        "band": band,
        "audit_size": np.array(SPOT_CHECK_SIZE if len(band) < points else 0),
        "columns": np.empty((0, (len(band) + 7) // 8), np.uint8),
        "misses": np.empty(0, np.int64),
    }


def complete(
    sampler: PosteriorSampler, state: Arrays, draws: int, snapshot: Snapshot
) -> LossMatrix:
    """Add the draws that `state` lacks, and save it from time to time."""
    done = len(state["misses"])
    columns = np.pad(state["columns"], ((0, draws - done), (0, 0)))
    misses = np.pad(state["misses"], (0, draws - done))
    results = _columns(sampler, state, range(done, draws))
    bar = progress("Loss matrix", results, initial=done, total=draws, unit="draw")
    for draw, result in enumerate(bar, start=done):
        columns[draw], misses[draw] = result
        if snapshot.is_due() or draw + 1 == draws:
            state = state | {"columns": columns[: draw + 1], "misses": misses[: draw + 1]}
            snapshot.save(state)
    return _matrix(state, draws)


def _columns(
    sampler: PosteriorSampler, state: Arrays, draws: range
) -> Iterator[tuple[np.ndarray, int]]:
    """For each draw, the band's packed losses and the spot check's misses."""
    band = state["band"]
    check_size = int(state["audit_size"])
    is_linearised = "thresholds" in state
    # Each point's place in the band. The other points share two places after its end.
    place = np.where(state["wrong"], len(band) + 1, len(band))
    place[band] = np.arange(len(band))

    def column(
        first: int, predicted: np.ndarray | None, draw: int, margins_of: Evaluate
    ) -> tuple[np.ndarray, int]:
        if predicted is None:
            losses = np.ones(len(band), bool)
            unsure = np.ones(len(band), bool)
        else:
            guess = predicted[draw - first]
            losses = zero_one_loss(guess)
            unsure = ~(np.abs(guess) > state["thresholds"])  # written so that NaN is unsure
        # A stored loss can be too low only where it is 0 and the network is not run.
        assumed_right = np.append(~(losses | unsure), [True, False])
        checked = spot_check_rows(sampler, draw, check_size)
        rows = np.concatenate([band[unsure], checked[assumed_right[place[checked]]]])
        found, missed = np.split(zero_one_loss(margins_of(rows)), [np.count_nonzero(unsure)])
        losses[unsure] = found
        return np.packbits(losses), int(missed.sum())

    size = block_draws(sampler, band) if is_linearised else len(draws)
    for start in range(0, len(draws), size):
        block = draws[start : start + size]
        predicted = None
        if is_linearised:
            predicted = predicted_margins(sampler, band, state["class_pairs"], Stream.DRAW, block)
        yield from sampler.map(Stream.DRAW, block, partial(column, block.start, predicted))
