"""Trained network -> posterior -> loss matrix -> record. Each stage is cached by `stage`."""

import warnings
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn

from hcnb import _posterior
from hcnb._checks import as_array, refuse, whole_number
from hcnb._files import Arrays, Snapshot
from hcnb._posterior import noise, runtime
from hcnb._posterior.batch import Batch, logits
from hcnb._posterior.hessian import diagonal_hessian
from hcnb._posterior.losses import resumable_loss_matrix
from hcnb._posterior.points import Predictions, read_points
from hcnb._posterior.posterior import posterior_from_hessian
from hcnb._posterior.replica import Replica, placement, trainable
from hcnb.experiments import _mlp, _muscle
from hcnb.experiments._cache import stage
from hcnb.experiments._data import Images
from hcnb.experiments._own import OwnExperiment, build
from hcnb.experiments._parameters import Parameters, check_checkpoint
from hcnb.experiments._records import Pool, Record
from hcnb.experiments._settings import (
    AUDITED_LABELS,
    PROFILES,
    SECOND_OPINION,
    Recipe,
    Settings,
    Variant,
)
from hcnb.experiments._spelling import check_names

Source = Images | OwnExperiment


@dataclass(frozen=True, eq=False)
class Trained:
    model: nn.Module
    train: tuple[Tensor, Tensor]
    labelled: np.ndarray  # where the training points are in the full sample
    history: pd.DataFrame | None = None  # MUSCLE's terms at each step
    _code: str = ""  # a digest of a user's own network, whose `forward` no weight shows


def train_mlp(
    model: nn.Module,
    data: Images,
    labels: Any,
    params: Parameters,
    epochs: int = 120,
    seed: int = 0,
    batch_size: int = 100,
) -> Trained:
    """Initialise a network with one logit and train it on `data.full`, in place, as the paper does.

    Parameters
    ----------
    model : torch.nn.Module
        Its dense layers get new weights. A `Sequential` of torch's own layers is cached.
    data : from `load_data`
    labels : int or indices
        The size of a random subset of the training split, or the points to train on.
    params : from `parameters`
        Gives the device and the folder of the cache.
    epochs, seed, batch_size : int

    Returns
    -------
    Trained
        With `.model`, `.train` as (inputs, labels), and their indices as `.labelled`.

    Examples
    --------
    >>> trained = train_mlp(nn.Linear(784, 1), digits, 50, params, epochs=2)
    >>> len(trained.labelled)
    50
    """
    epochs, seed = whole_number("epochs", epochs), whole_number("seed", seed, minimum=0)
    batch_size, device = whole_number("batch_size", batch_size), pick_device(params.device)
    train, labelled = labelled_points(data.full, data.training_points, labels, seed)
    _mlp.initialise(model, seed).to(device)
    snapshot = Snapshot()  # no key can tell whether a class of the user's own was edited
    if all(type(layer).__module__.startswith("torch.nn.") for layer in model.modules()):
        start = repr(model), [*trainable(model)], runtime.digest(model.state_dict().values())
        inputs = start, runtime.digest(train), epochs, seed, batch_size, device.type
        snapshot = stage(params, "network", (train_mlp, _mlp, noise, runtime), *inputs)
    return Trained(_mlp.train(model, train, epochs, seed, snapshot, batch_size), train, labelled)


def train_muscle(
    data: Images, labels: Any, params: Parameters, seed: int = 0, **changes: Any
) -> Trained:
    """Train a convolutional network on `data.standardised`, MUSCLE-style. It is cached.

    Parameters
    ----------
    data : from `load_data`
        Its whole training split serves as the unlabelled images.
    labels, params, seed
        As for `train_mlp`.
    **changes
        Settings that replace those of the `cpu` profile, such as `epochs=1`.

    Returns
    -------
    Trained
        As from `train_mlp`, with each step's four loss terms as the DataFrame `.history`.

    Examples
    --------
    >>> train_muscle(digits, 50, params, epochs=1, unlabelled_batch=50).history.shape
    (4, 4)
    """
    check_names("setting", changes, vars(PROFILES["cpu"]))
    recipe: Recipe = replace(PROFILES["cpu"], **changes)
    train, labelled = labelled_points(data.standardised, data.training_points, labels, seed)
    unlabelled = torch.from_numpy(data.standardised[0][: data.training_points])
    device, classes = pick_device(params.device), len(data.class_names)
    inputs = runtime.digest((*train, unlabelled)), classes, recipe, seed, device.type
    snapshot = stage(params, "network", (train_muscle, Recipe, _muscle, noise, runtime), *inputs)
    model = _muscle.initial_convnet(recipe.network, unlabelled.shape[-1], classes, seed).to(device)
    history = _muscle.train(model, train, unlabelled, recipe, seed, snapshot)
    return Trained(model, train, labelled, pd.DataFrame(history, columns=_muscle.TERMS))


def _train_own(own: OwnExperiment, labels: int, seed: int, params: Parameters) -> Trained:
    """The cache holds only weights, so the network is always a new one that is given them."""
    train, labelled = labelled_points(own.full, own.training_points, labels, seed)
    device = pick_device(params.device)

    def restored(saved: Arrays) -> nn.Module:
        model = build(own.model, seed).to(device)
        model.load_state_dict({k[1:]: torch.from_numpy(v) for k, v in saved.items() if k[0] == "."})
        for name, weight in model.named_parameters():
            weight.requires_grad_(name in saved["trainable"].tolist())
        return model.eval()

    def compute() -> Arrays:
        model = build(own.model, seed).to(device)
        returned = own.train(model, *(part.to(device, copy=True) for part in train))
        model = (returned if isinstance(returned, nn.Module) else model).eval()
        saved = {f".{name}": as_array(name, value) for name, value in model.state_dict().items()}
        saved["trainable"] = np.array([*trainable(model)], str)
        probe = Batch.of(train[0][:100].to(device))
        with torch.no_grad():
            expected = logits(model, probe.clone())
            with suppress(RuntimeError, AttributeError):  # the weights may not fit a new one
                if torch.allclose(logits(restored(saved), probe), expected, 1e-4, 1e-5, True):
                    return saved
        raise ValueError(
            "a new model() with the trained weights differs from the trained one: train must "
            "change only its parameters and buffers, and it must not be random in eval mode"
        )

    inputs = own.code_digest, runtime.digest(train), seed, device.type
    with runtime.isolated():
        model = restored(stage(params, "network", (_train_own, build), *inputs).load_or(compute))
    return Trained(model, train, labelled, _code=own.code_digest)


def train_checkpoint(data: Source, settings: Settings, params: Parameters) -> Trained:
    labels, seed = settings.labels, settings.seed
    if isinstance(data, OwnExperiment):
        return _train_own(data, labels, seed, params)
    if settings.recipe:
        return train_muscle(data, labels, params, seed, **vars(settings.recipe))
    shape = settings.variant or Variant()
    model = _mlp.build_mlp(shape.depth, shape.width)
    return train_mlp(model, data, labels, params, settings.epochs, seed, shape.batch)


def labelled_points(
    full: tuple[np.ndarray, np.ndarray], training_points: int, labels: Any, seed: int
) -> tuple[tuple[Tensor, Tensor], np.ndarray]:
    chosen = np.array(labels)
    if chosen.ndim == 0:
        check_checkpoint(whole_number("labels", labels), training_points)
        chosen = _mlp.nested_subset(training_points, int(labels), seed)
    return (torch.from_numpy(full[0][chosen]), torch.from_numpy(full[1][chosen])), chosen


def pick_device(name: str) -> torch.device:
    gpus = torch.cuda.device_count() if name != "cpu" and torch.cuda.is_available() else 0
    device = torch.device(("cuda" if gpus else "cpu") if name == "auto" else name)
    if device.type == "cuda" and (device.index or 0) >= gpus:
        raise refuse("device", name, f"'auto', 'cpu' or a GPU that torch finds (it finds {gpus})")
    return device


def compute_record(data: Source, settings: Settings, params: Parameters) -> tuple[Record, bool]:
    """The record, and whether any of its matrix was computed now."""
    trained = train_checkpoint(data, settings, params)
    hessian = cached_hessian(trained, params)
    posterior = posterior_from_hessian(trained.model, hessian, settings.sigma)
    method = "screened" if settings.draws > 1 else "plain"  # a screen costs more than one pass
    first = data.training_points if settings.variant and settings.variant.points == "test" else 0
    inputs = _identity(trained), data._full_digest, first, settings.sigma, settings.seed, method
    snapshot = stage(params, "losses", (compute_record, _posterior), *inputs)
    points = data.full[0][first:], data.full[1][first:]
    matrix = resumable_loss_matrix(
        posterior, points, settings.draws, settings.seed, method, snapshot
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
    where = runtime.environment(placement(trained.model)[0])
    record = Record(settings, matrix, measured, where, None if settings.variant else pool)
    return record, snapshot.advanced


def _identity(trained: Trained) -> tuple[str, ...]:
    """The later stages are keyed on the network itself, however it was made."""
    tensors = *trained.model.state_dict().values(), *trained.train
    structure = repr(trained.model) + trained._code
    return structure, runtime.digest(tensors), placement(trained.model)[0].type


def cached_hessian(trained: Trained, params: Parameters) -> dict[str, Tensor]:
    def compute() -> Arrays:
        hessian = diagonal_hessian(trained.model, trained.train)
        return {name: diagonal.cpu().numpy() for name, diagonal in hessian.items()}

    snapshot = stage(params, "hessian", (cached_hessian, _posterior), _identity(trained))
    return {name: torch.from_numpy(array) for name, array in snapshot.load_or(compute).items()}


def _pool(trained: Trained, data: Source, settings: Settings, params: Parameters) -> Pool:
    def compute() -> Arrays:
        predicted = predictions(trained.model, data.full)
        return {"wrong": predicted.margins <= 0, **predicted._asdict()}

    code = _pool, predictions, _posterior
    found = stage(params, "pool", code, _identity(trained), data._full_digest).load_or(compute)
    labelled = np.isin(np.arange(len(data.full[1])), trained.labelled)
    pool = Pool(found["confidence"].astype(np.float16), found["wrong"], labelled)  # enough to rank
    # The notebooks replay audits on one network's pool, so no other needs a second opinion.
    kind = settings.dataset, settings.labels, settings.seed, settings.variant
    if isinstance(data, OwnExperiment) or kind != ("mnist", AUDITED_LABELS, 0, None):
        return pool
    opinion = second_opinion(data, found["classes"], settings.labels, settings.seed, params)
    return replace(pool, second_opinion=opinion.astype(np.float16))


def second_opinion(
    data: Images, classes: np.ndarray, labels: int, seed: int, params: Parameters
) -> np.ndarray:
    """A convolutional network's log-odds of `classes`, from the same binary training labels."""
    binary = replace(data, classes=data.full[1], class_names=("0-4", "5-9"))
    model = train_muscle(binary, labels, params, seed, **vars(SECOND_OPINION)).model
    return predictions(model, (binary.standardised[0], classes)).margins


def predictions(model: nn.Module, data: tuple) -> Predictions:
    with runtime.isolated(), warnings.catch_warnings():
        # These are our own networks, whose logits can all be small when barely trained.
        warnings.filterwarnings("ignore", ".* look like probabilities")
        return read_points(model, data).predictions(Replica(model))
