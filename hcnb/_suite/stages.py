"""Trained network -> posterior -> loss matrix -> record. Each stage is cached under its inputs."""

import numpy as np
import torch
from torch import Tensor

from hcnb._files import Arrays
from hcnb._nets.hessian import diagonal_hessian
from hcnb._nets.losses import resumable_loss_matrix
from hcnb._nets.posterior import posterior_from_hessian
from hcnb._nets.provenance import environment
from hcnb._nets.replica import placement
from hcnb._suite import cache
from hcnb._suite.images import Images
from hcnb._suite.networks import Trained, predictions, second_opinion, train_checkpoint
from hcnb._suite.parameters import AUDITED_LABELS, Workspace
from hcnb._suite.profiles import SECOND_OPINION
from hcnb._suite.records import Pool, Record, Settings


def compute_record(data: Images, settings: Settings, params: Workspace) -> tuple[Record, str]:
    """The record, and whether its matrix was "computed" now or already "cached" in full."""
    trained = train_checkpoint(data, settings, params)
    key = stage_key(trained)
    hessian = cached_hessian(trained, params)
    posterior = posterior_from_hessian(trained.model, hessian, settings.sigma)
    method = "screened" if settings.draws > 1 else "plain"  # a screen costs more than one pass
    first = data.training_points if settings.variant and settings.variant.points == "test" else 0
    sample = data.full[0][first:], data.full[1][first:]
    snapshot = cache.snapshot(
        params, "losses", cache.key(key, data.full_digest, settings.sigma, method, settings.variant)
    )
    matrix = resumable_loss_matrix(
        posterior, sample, settings.draws, settings.seed, method, snapshot
    )
    curvature = torch.cat([diagonal.flatten() for diagonal in hessian.values()])
    pool = _pool(trained, data, settings, params)
    network = {
        "error": pool.wrong[first:].mean(),
        "training_error": pool.wrong[pool.labelled].mean(),
        "test_error": pool.wrong[data.training_points :].mean(),
        "largest_hessian": curvature.max(),
        "share_narrowed": (curvature.sqrt() * settings.sigma > 1).double().mean(),
    }
    measured = {name: float(value) for name, value in network.items()}
    where = environment(placement(trained.model)[0])
    record = Record(settings, matrix, measured, where, None if settings.variant else pool)
    return record, "computed" if snapshot.advanced else "cached"


def stage_key(trained: Trained) -> str:
    return cache.key(trained.key, cache.code_digest("*"))


def cached_hessian(trained: Trained, params: Workspace) -> dict[str, Tensor]:
    def compute() -> Arrays:
        hessian = diagonal_hessian(trained.model, trained.train)
        return {name: diagonal.cpu().numpy() for name, diagonal in hessian.items()}

    saved = cache.snapshot(params, "hessian", stage_key(trained)).load_or(compute)
    return {name: torch.from_numpy(diagonal) for name, diagonal in saved.items()}


def _pool(trained: Trained, data: Images, settings: Settings, params: Workspace) -> Pool:
    # The notebooks replay audits on one network's pool, so no other needs a second opinion.
    kind = settings.dataset, settings.labels, settings.seed, settings.variant
    recipe = SECOND_OPINION if kind == ("mnist", AUDITED_LABELS, 0, None) else None

    def compute() -> Arrays:
        predicted = predictions(trained.model, data.full)
        arrays = {
            "confidence": predicted.confidence.astype(np.float16),  # enough to rank by
            "wrong": predicted.margins <= 0,
            "labelled": np.isin(np.arange(len(data.images)), trained.chosen),
        }
        if recipe:
            opinion = second_opinion(
                data, predicted.classes, settings.labels, settings.seed, params
            )
            arrays["second_opinion"] = opinion.astype(np.float16)
        return arrays

    snapshot = cache.snapshot(
        params, "pool", cache.key(stage_key(trained), data.full_digest, recipe)
    )
    return Pool(**snapshot.load_or(compute))
