"""Active learning: label, retrain and audit in rounds, with three ways to choose the labels."""

from typing import Any

import numpy as np
import torch
from scipy.special import expit
from torch import nn

from hcnb._files import Snapshot
from hcnb._maths.audit_design import plan_audit
from hcnb._nets import active, mlp
from hcnb._nets.losses import loss_matrix
from hcnb._nets.noise import Stream, generator
from hcnb._nets.posterior import fit_posterior
from hcnb._nets.sample import Predictions
from hcnb._progress import progress
from hcnb._suite import cache
from hcnb._suite.images import Images
from hcnb._suite.networks import pick_device, predictions
from hcnb._suite.parameters import Workspace
from hcnb._suite.records import Settings

STRATEGIES = ("coreset", "random", "smallest margin")
_ROUNDS, _CANDIDATES, _AUDIT_BUDGET = 6, 5000, 1000
Round = dict[str, Any]


def measure(data: Images, settings: Settings, params: Workspace) -> tuple[dict[str, Any], bool]:
    """Each strategy's rounds, up to `settings.labels`; and whether any was computed now."""
    counts = np.unique(np.linspace(-(-settings.labels // 10), settings.labels, _ROUNDS + 1).round())
    device, advanced = pick_device(params.device), False
    rounds: dict[str, list[Round]] = {strategy: [] for strategy in STRATEGIES}
    for strategy in STRATEGIES:
        labelled: list[int] = []
        added = mlp.nested_subset(data.training_points, int(counts[0]), settings.seed).tolist()
        for batch in progress(strategy, np.diff(counts, append=counts[-1]), unit="round"):
            labelled = labelled + added
            inputs = settings, strategy, labelled, int(batch), str(device)
            found, is_new = cache.measured(
                params, "round", __file__, data.full_digest, inputs, _round, data
            )
            added, advanced = found.pop("next"), advanced or is_new
            rounds[strategy].append(found)
    return {"points": len(data.images), "candidates": _CANDIDATES, "rounds": rounds}, advanced


def trained_on(
    data: Images, labelled: list[int], epochs: int, seed: int = 0, device: str = "cpu"
) -> tuple[nn.Module, tuple]:
    train = torch.from_numpy(data.full[0][labelled]), torch.from_numpy(data.full[1][labelled])
    return mlp.train(mlp.initial_mlp(seed).to(device), train, epochs, seed, Snapshot()), train


def _round(
    data: Images, settings: Settings, strategy: str, labelled: list[int], batch: int, device: str
) -> Round:
    """Train afresh on the labels so far, audit the frozen network, and choose `batch` more."""
    model, train = trained_on(data, labelled, settings.epochs, settings.seed, device)
    predicted = predictions(model, data.full)
    wrong = predicted.margins <= 0
    found: Round = {
        "labels": len(labelled),
        "error": float(wrong.mean()),
        "test_error": float(wrong[data.training_points :].mean()),
        "known_errors": int(wrong[labelled].sum()),
        "strata": _audit(predicted, labelled, (settings.seed, STRATEGIES.index(strategy))),
    }
    rng = generator(settings.seed, Stream.SUBSET, len(labelled))
    unlabelled = np.setdiff1d(np.arange(data.training_points), labelled)
    candidates = rng.permutation(unlabelled)[: max(_CANDIDATES, batch)]
    picked = np.empty(0, int)
    if batch and strategy == "smallest margin":
        picked = active.by_margin(predicted.confidence[candidates], batch)
    elif batch and strategy == "coreset":
        pseudo_labelled = data.full[0][candidates], predicted.classes[candidates]
        picked, found["selection"] = _coreset(model, train, pseudo_labelled, batch, settings)
    return found | {"next": candidates[active.filled(picked, batch)].tolist()}


def _coreset(
    model: nn.Module, train: tuple, pseudo_labelled: tuple, batch: int, settings: Settings
) -> tuple[np.ndarray, dict[str, float]]:
    posterior = fit_posterior(model, train, settings.sigma)
    # Draws that disagree put most points in the band, so a screen would not pay.
    losses = loss_matrix(posterior, pseudo_labelled, settings.draws, settings.seed, "plain")
    picked, disagreement = active.by_coreset(losses, batch), np.asarray(losses).mean(axis=1)
    return picked, {
        "picked": len(picked),
        "pseudo_risk": float(disagreement.mean()),
        "disputed": float(np.mean(disagreement > 0)),
    }


def _audit(predicted: Predictions, labelled: list[int], run: tuple[int, int]) -> list[dict]:
    """Each audit has a seed of its own, and its labels never reach the training."""
    budget = min(_AUDIT_BUDGET, len(predicted.margins) - len(labelled))
    seed = int(np.random.SeedSequence((*run, len(labelled))).generate_state(1)[0])
    plan = plan_audit(expit(predicted.confidence.astype(float)), budget, labelled, seed)
    return [stratum._asdict() for stratum in plan._strata(predicted.margins[plan.indices] <= 0)]
