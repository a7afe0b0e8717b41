"""Data -> trained network -> posterior -> loss matrix. Each stage is cached under its inputs."""

import hashlib
import platform
from dataclasses import dataclass
from functools import cache
from importlib.metadata import version
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from hcnb import __version__, _nets
from hcnb._checks import refuse
from hcnb._files import Snapshot
from hcnb._nets import mlp
from hcnb._nets.hessian import diagonal_hessian
from hcnb._nets.isolation import isolated, placement
from hcnb._nets.losses import resumable_loss_matrix
from hcnb._nets.posterior import posterior_from_hessian
from hcnb._nets.sample import Sample
from hcnb._suite.digits import Digits
from hcnb._suite.parameters import MnistParameters, check_checkpoint
from hcnb._suite.records import Record, Settings


@dataclass(frozen=True, eq=False)
class Trained:
    model: nn.Module
    train: tuple[Tensor, Tensor]
    key: str  # of the cache


def pick_device(name: str) -> torch.device:
    gpus = torch.cuda.device_count() if name != "cpu" and torch.cuda.is_available() else 0
    device = torch.device(("cuda" if gpus else "cpu") if name == "auto" else name)
    if device.type == "cuda" and (device.index or 0) >= gpus:
        raise refuse("device", name, f"'auto', 'cpu' or a GPU that torch finds (it finds {gpus})")
    return device


@cache
def _code_digest(*modules: str) -> str:
    """Changed code must not be served results that older code cached. `modules` are patterns."""
    folder = Path(_nets.__file__).parent
    sources = sorted(source for module in modules for source in folder.glob(f"{module}.py"))
    return _key(torch.__version__, *(source.read_bytes() for source in sources))


def _key(*inputs: object) -> str:
    return hashlib.sha256(repr(inputs).encode()).hexdigest()[:24]


def _snapshot(params: MnistParameters, stage: str, key: str) -> Snapshot:
    return Snapshot(params.output_dir / "cache" / f"{stage}-{key}.npz")


def train_network(
    data: Digits, labels: int, epochs: int, seed: int, params: MnistParameters
) -> Trained:
    """`params` gives only the device and the cache's folder."""
    check_checkpoint(labels, data.training_points)
    device = pick_device(params.device)
    chosen = mlp.nested_subset(data.training_points, labels, seed)
    train = torch.from_numpy(data.full[0][chosen]), torch.from_numpy(data.full[1][chosen])
    key = _key(_code_digest("mlp", "noise"), data.digest, labels, epochs, seed, device.type)
    model = mlp.initial_mlp(seed).to(device)
    mlp.train(model, train, epochs, seed, _snapshot(params, "network", key))
    return Trained(model, train, key)


def compute_record(data: Digits, settings: Settings, params: MnistParameters) -> tuple[Record, str]:
    """The record, and whether its matrix was "computed" now or already "cached" in full."""
    trained = train_network(data, settings.labels, settings.epochs, settings.seed, params)
    key = _key(trained.key, _code_digest("*"))
    hessian = _hessian(trained, _snapshot(params, "hessian", key))
    posterior = posterior_from_hessian(trained.model, hessian, settings.sigma)
    snapshot = _snapshot(params, "losses", _key(key, settings.sigma))
    matrix = resumable_loss_matrix(
        posterior, data.full, settings.draws, settings.seed, "screened", snapshot
    )
    curvature = torch.cat([diagonal.flatten() for diagonal in hessian.values()])
    wrong = margins(trained.model, data.full) <= 0
    network = {
        "error": wrong.mean(),
        "training_error": np.mean(margins(trained.model, trained.train) <= 0),
        "test_error": wrong[data.training_points :].mean(),
        "largest_hessian": curvature.max(),
        "share_narrowed": (curvature.sqrt() * settings.sigma > 1).double().mean(),
    }
    measured = {name: float(value) for name, value in network.items()}
    record = Record(settings, matrix, measured, _environment(placement(trained.model)[0]))
    return record, "computed" if snapshot.advanced else "cached"


def _hessian(trained: Trained, snapshot: Snapshot) -> dict[str, Tensor]:
    saved = snapshot.load()
    if saved is None:
        hessian = diagonal_hessian(trained.model, trained.train)
        saved = {name: diagonal.cpu().numpy() for name, diagonal in hessian.items()}
        snapshot.save(saved)
    return {name: torch.from_numpy(diagonal) for name, diagonal in saved.items()}


def margins(model: nn.Module, data: tuple) -> np.ndarray:
    inputs, labels = map(torch.as_tensor, data)
    with isolated():
        return Sample(inputs, labels, logit_count=1).margins(model)


def _environment(device: torch.device) -> dict[str, str]:
    processor = f"{platform.machine()} {torch.backends.cpu.get_cpu_capability()}"
    return {
        "hcnb": __version__,
        "python": platform.python_version(),
        **{library: version(library) for library in ("numpy", "scipy", "numba", "torch")},
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else processor,
    }
