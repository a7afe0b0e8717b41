"""The long runs of the studies that yield no loss matrix."""

import json
import sys
from bisect import bisect_left
from collections.abc import Callable, Iterable
from operator import methodcaller
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import expit
from torch import Tensor

from hcnb import _bounds, _labels, _posterior
from hcnb._bounds.coreset import frank_wolfe
from hcnb._bounds.matrix import AnyLossMatrix
from hcnb._files import Snapshot
from hcnb._labels.plan import plan_audit
from hcnb._posterior._models.points import Predictions
from hcnb._posterior._models.reading import Data
from hcnb._posterior._models.runtime import environment, isolated
from hcnb._posterior.losses import loss_matrix, open_sampler, spot_check_rows
from hcnb._posterior.noise import Stream, generator
from hcnb._posterior.posterior import Posterior, fit_posterior, posterior_from_hessian
from hcnb._progress import progress
from hcnb.experiments import _label_budgets, _mlp, _pipeline
from hcnb.experiments._cache import stage
from hcnb.experiments._data import Images
from hcnb.experiments._parameters import RunParameters
from hcnb.experiments._records import Measurements
from hcnb.experiments._settings import Run, Settings

Values = dict[str, Any]
# PAC-Bayes pays for a narrow posterior, so it also gets these wider ones to choose from.
_WIDER_SIGMAS = (0.01, 0.02, 0.03, 0.04, 0.05, 0.07, 0.1, 0.2)
_POINTS_PER_DRAW = 64
_STRATEGIES = ("coreset", "random", "smallest margin")
_ROUNDS, _CANDIDATES, _AUDIT_BUDGET = 6, 5000, 1000
_MAX_STEPS_PER_POINT = 20


def measure(
    study: str, data: Images, settings: Settings, params: RunParameters
) -> tuple[Measurements, bool]:
    """The measurements, and whether any was computed now."""
    code = sys.modules[__name__], _label_budgets, _pipeline, _mlp, _bounds, _labels, _posterior
    device, snapshots = _pipeline.pick_device(params.device), []

    def cached(compute: Callable[..., Values], *inputs: object) -> Values:
        key = data._full_digest, settings, device.type, inputs
        snapshots.append(snapshot := stage(params, study, code, *key))
        saved = snapshot.load_or(
            lambda: {"json": np.array(json.dumps(compute(data, settings, params, *inputs)))}
        )
        return json.loads(saved["json"].item())

    if study == "budgets":
        rules = {
            rule: cached(_label_budgets.run_rule, rule)["runs"] for rule in _label_budgets.RULES
        }
        values = {"points": len(data.images), "delta": _label_budgets.DELTA, "rules": rules}
    else:
        values = cached(_baseline) if study == "baseline" else _active(data, settings, cached)
    is_new = any(snapshot.advanced for snapshot in snapshots)
    return Measurements(study, settings, values, environment(device)), is_new


def measure_with(
    function: Callable[[Settings], Any], code: str, run: Run, params: RunParameters
) -> tuple[Measurements, bool]:
    """Likewise, for a study whose loop is in a notebook. `code` is the function's fingerprint."""

    def compute() -> dict[str, np.ndarray]:
        with isolated():
            found = function(run.settings)
            rows = pd.DataFrame([found] if isinstance(found, dict) else found)
        rows = rows.astype(object).where(rows.notna(), None)
        text = json.dumps(rows.to_dict("records"), allow_nan=False, default=methodcaller("tolist"))
        return {"json": np.array(text)}

    device = _pipeline.pick_device(params.device)
    snapshot = stage(params, "study", (measure_with,), code, run, device.type)
    values = {"rows": json.loads(snapshot.load_or(compute)["json"].item())}
    found = Measurements(str(run.study), run.settings, values, environment(device))
    return found, snapshot.advanced


def _baseline(data: Images, settings: Settings, params: RunParameters) -> Values:
    """On a checkpoint's network, all that the other kinds of bound are computed from."""
    trained, split = _pipeline.train_checkpoint(data, settings, params), data.training_points
    hessian = _pipeline.cached_hessian(trained, params)
    margins = _pipeline.predictions(trained.model, data.full).margins
    weights = _as_vector(trained.model.parameters())
    moved = weights - _as_vector(_mlp.initialise(_mlp.build_mlp(), settings.seed).parameters())
    samples = {"labelled": trained.train, "split": (data.full[0][:split], data.full[1][:split])}
    sampling = settings.draws, _POINTS_PER_DRAW, settings.seed
    posteriors = []
    for sigma in dict.fromkeys((settings.sigma, *_WIDER_SIGMAS)):
        posterior = posterior_from_hessian(trained.model, hessian, sigma)
        errors = {k: _sampled_errors(posterior, v, *sampling) for k, v in samples.items()}
        posteriors.append({"sigma": sigma, "variances": _variances(posterior), "errors": errors})
    return {
        "weights": len(weights),
        "squared_norm": float(np.sum(weights**2)),
        "squared_distance": float(np.sum(moved**2)),
        "ramp_loss": float(np.clip(1 - margins[trained.labelled].astype(float), 0, 1).mean()),
        "training_errors": int(np.sum(margins[trained.labelled] <= 0)),
        "split_points": split,
        "test_points": len(margins) - split,
        "test_errors": int(np.sum(margins[split:] <= 0)),
        "points_per_draw": _POINTS_PER_DRAW,
        "posteriors": posteriors,
    }


def _sampled_errors(
    posterior: Posterior, data: Data, draws: int, count: int, seed: int
) -> list[int]:
    """For each draw, its errors on `count` fresh random points of `data`.

    Their shares are independent, with the Gibbs risk as their mean, at any width of the posterior.
    """
    with open_sampler(posterior, data, seed) as sampler:
        each = sampler.losses_by_draw([spot_check_rows(sampler, j, count) for j in range(draws)])
        return [int(sum(found)) for found in progress("Gibbs risk", each, total=draws, unit="draw")]


def _variances(posterior: Posterior) -> dict[str, float]:
    """The two sums that fix the divergence from any isotropic Gaussian."""
    squares = np.square(_as_vector(posterior.std.values()))
    return {"sum": float(squares.sum()), "sum_of_logs": float(np.log(squares).sum())}


def _as_vector(tensors: Iterable[Tensor]) -> np.ndarray:
    return np.concatenate([t.detach().cpu().double().numpy().ravel() for t in tensors])


def _active(data: Images, settings: Settings, cached: Callable[..., Values]) -> Values:
    """Each strategy's rounds, up to `settings.labels`."""
    counts = np.unique(np.linspace(-(-settings.labels // 10), settings.labels, _ROUNDS + 1).round())
    rounds: dict[str, list[Values]] = {strategy: [] for strategy in _STRATEGIES}
    for strategy in _STRATEGIES:
        labelled = _mlp.nested_subset(data.training_points, int(counts[0]), settings.seed).tolist()
        for batch in progress(strategy, np.diff(counts, append=counts[-1]), unit="round"):
            rounds[strategy].append(found := cached(_round, strategy, labelled, int(batch)))
            labelled = labelled + found.pop("next")
    return {"points": len(data.images), "candidates": _CANDIDATES, "rounds": rounds}


def _round(
    data: Images,
    settings: Settings,
    params: RunParameters,
    strategy: str,
    labelled: list[int],
    batch: int,
) -> Values:
    """Train afresh on the labels so far, audit the frozen network, and choose `batch` more."""
    train, _ = _pipeline.labelled_points(data.full, data.training_points, labelled, settings.seed)
    model = _mlp.initialise(_mlp.build_mlp(), settings.seed)
    model.to(_pipeline.pick_device(params.device))
    _mlp.train(model, train, settings.epochs, settings.seed, Snapshot())  # the round is cached
    predicted = _pipeline.predictions(model, data.full)
    wrong = predicted.margins <= 0
    found: Values = {
        "labels": len(labelled),
        "error": float(wrong.mean()),
        "test_error": float(wrong[data.training_points :].mean()),
        "known_errors": int(wrong[labelled].sum()),
        "strata": _audit(predicted, labelled, (settings.seed, _STRATEGIES.index(strategy))),
    }
    rng = generator(settings.seed, Stream.SUBSET, len(labelled))
    unlabelled = np.setdiff1d(np.arange(data.training_points), labelled)
    candidates = rng.permutation(unlabelled)[: max(_CANDIDATES, batch)]
    picked = np.empty(0, int)
    if batch and strategy == "smallest margin":
        picked = np.argsort(predicted.confidence[candidates], kind="stable")[:batch]
    elif batch and strategy == "coreset":
        pseudo_labelled = data.full[0][candidates], predicted.classes[candidates]
        posterior = fit_posterior(model, train, settings.sigma)
        # Draws that disagree put most points in the band, so a screen would not pay.
        losses = loss_matrix(posterior, pseudo_labelled, settings.draws, settings.seed, "plain")
        picked, disagreement = _first_picked(losses, batch), np.asarray(losses).mean(axis=1)
        found["selection"] = {
            "picked": len(picked),
            "pseudo_risk": float(disagreement.mean()),
            "disputed": float(np.mean(disagreement > 0)),
        }
    others = np.setdiff1d(np.arange(batch), picked)  # the candidates are in random order
    return found | {"next": candidates[np.append(picked, others)[:batch]].tolist()}


def _first_picked(pseudo_losses: AnyLossMatrix | np.ndarray, count: int) -> np.ndarray:
    """The first `count` points that Frank-Wolfe picks; fewer if it fits or stalls before that."""
    steps = range(1, _MAX_STEPS_PER_POINT * count + 1)
    # A step adds at most one point and drops none, so the size is sorted by m.
    place = bisect_left(steps, count, key=lambda m: frank_wolfe(pseudo_losses, m).size)
    return np.flatnonzero(frank_wolfe(pseudo_losses, steps[min(place, len(steps) - 1)]).weights)


def _audit(predicted: Predictions, labelled: list[int], run: tuple[int, int]) -> list[Values]:
    """Each audit has a seed of its own, and its labels never reach the training."""
    budget = min(_AUDIT_BUDGET, len(predicted.margins) - len(labelled))
    seed = int(np.random.SeedSequence((*run, len(labelled))).generate_state(1)[0])
    plan = plan_audit(expit(predicted.confidence.astype(float)), budget, labelled, seed)
    return [stratum._asdict() for stratum in plan._strata(predicted.margins[plan.indices] <= 0)]
