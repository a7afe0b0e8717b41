"""Trained network -> posterior -> loss matrix -> record. Each stage is cached under its inputs."""

import numpy as np
import torch
from torch import Tensor

from hcnb._files import Snapshot
from hcnb._nets.hessian import diagonal_hessian
from hcnb._nets.isolation import placement
from hcnb._nets.losses import resumable_loss_matrix
from hcnb._nets.posterior import posterior_from_hessian
from hcnb._nets.provenance import environment
from hcnb._suite import cache
from hcnb._suite.images import Images
from hcnb._suite.networks import Trained, predictions, second_opinion, train_checkpoint
from hcnb._suite.parameters import AUDITED_LABELS, ExperimentParameters
from hcnb._suite.profiles import SECOND_OPINION
from hcnb._suite.records import Pool, Record, Settings


def compute_record(
    data: Images, settings: Settings, params: ExperimentParameters
) -> tuple[Record, str]:
    """The record, and whether its matrix was "computed" now or already "cached" in full."""
    trained = train_checkpoint(data, settings, params)
    key = cache.key(trained.key, cache.code_digest("*"))
    hessian = _hessian(trained, cache.snapshot(params, "hessian", key))
    posterior = posterior_from_hessian(trained.model, hessian, settings.sigma)
    method = "screened" if settings.draws > 1 else "plain"
    snapshot = cache.snapshot(params, "losses", cache.key(key, settings.sigma, method))
    matrix = resumable_loss_matrix(
        posterior, data.full, settings.draws, settings.seed, method, snapshot
    )
    curvature = torch.cat([diagonal.flatten() for diagonal in hessian.values()])
    pool = _pool(trained, data, settings, params, key)
    network = {
        "error": pool.wrong.mean(),
        "training_error": pool.wrong[pool.labelled].mean(),
        "test_error": pool.wrong[data.training_points :].mean(),
        "largest_hessian": curvature.max(),
        "share_narrowed": (curvature.sqrt() * settings.sigma > 1).double().mean(),
    }
    measured = {name: float(value) for name, value in network.items()}
    record = Record(settings, matrix, measured, environment(placement(trained.model)[0]), pool)
    return record, "computed" if snapshot.advanced else "cached"


def _pool(
    trained: Trained, data: Images, settings: Settings, params: ExperimentParameters, key: str
) -> Pool:
    snapshot = cache.snapshot(params, "pool", cache.key(key, SECOND_OPINION))
    saved = snapshot.load()
    if saved is None:
        predicted = predictions(trained.model, data.full)
        saved = {
            "confidence": predicted.confidence.astype(np.float16),  # enough to rank by
            "wrong": predicted.margins <= 0,
            "labelled": np.isin(np.arange(len(data.images)), trained.chosen),
        }
        if (settings.dataset, settings.labels) == ("mnist", AUDITED_LABELS):
            opinion = second_opinion(
                data, predicted.classes, settings.labels, settings.seed, params
            )
            saved["second_opinion"] = opinion.astype(np.float16)
        snapshot.save(saved)
    return Pool(**saved)


def _hessian(trained: Trained, snapshot: Snapshot) -> dict[str, Tensor]:
    saved = snapshot.load()
    if saved is None:
        hessian = diagonal_hessian(trained.model, trained.train)
        saved = {name: diagonal.cpu().numpy() for name, diagonal in hessian.items()}
        snapshot.save(saved)
    return {name: torch.from_numpy(diagonal) for name, diagonal in saved.items()}
