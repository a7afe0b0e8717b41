"""Trained network -> posterior -> loss matrix -> record. Each stage is cached by `stage`."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn

import hcnb.hessian
import hcnb.models
import hcnb.posterior
import hcnb.sampling
from hcnb.experiments import mlp, muscle
from hcnb.experiments.cache import stage
from hcnb.experiments.datasets import Images
from hcnb.experiments.own import OwnExperiment
from hcnb.experiments.provenance import provenance
from hcnb.experiments.readers import Parameters, check_checkpoint
from hcnb.experiments.records import Pool, Record
from hcnb.experiments.settings import (
    AUDITED_LABELS,
    PROFILES,
    SECOND_OPINION,
    Recipe,
    Settings,
    Variant,
)
from hcnb.experiments.spelling import check_names
from hcnb.hessian import diagonal_hessian
from hcnb.models import noise, runtime
from hcnb.models.points import Predictions, read_points
from hcnb.models.replica import Replica, device_of, trainable
from hcnb.models.runtime import pick_device
from hcnb.plumbing.checks import whole_number
from hcnb.plumbing.files import Arrays, Snapshot
from hcnb.posterior import posterior_from_hessian
from hcnb.sampling.losses import resumable_loss_matrix

Source = Images | OwnExperiment
# The code of the stages after training. An edit to any of it renames their cached results.
_METHOD = hcnb.hessian, hcnb.posterior, hcnb.models, hcnb.sampling


@dataclass(frozen=True, eq=False)
class Trained:
    model: nn.Module
    train: tuple[Tensor, Tensor]
    labelled: np.ndarray  # where the training points are in the full sample
    history: pd.DataFrame | None = None  # MUSCLE's terms at each step
    # Stands for a user's own `forward`, which no weight shows. With None, no later stage is cached.
    _name: str | None = ""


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
        The size of a random subset of the training set, or the points to train on.
    params : from `parameters`
        Gives the device and the folder of the cache.
    epochs, seed, batch_size : int
        With 0 epochs, the network keeps its initial weights.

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
    epochs = whole_number("epochs", epochs, minimum=0)
    seed = whole_number("seed", seed, minimum=0)
    batch_size = whole_number("batch_size", batch_size)
    device = pick_device(params.device)
    train, labelled = labelled_points(data.full, data.training_points, labels, seed)
    mlp.initialise(model, seed).to(device)
    snapshot = Snapshot()  # no key can tell whether a class of the user's own was edited
    if all(type(layer).__module__.startswith("torch.nn.") for layer in model.modules()):
        start = repr(model), list(trainable(model)), runtime.digest(model.state_dict().values())
        inputs = start, runtime.digest(train), epochs, seed, batch_size, device.type
        snapshot = stage(params, "network", (train_mlp, mlp, noise, runtime), *inputs)
    mlp.train(model, train, epochs, seed, snapshot, batch_size)
    return Trained(model, train, labelled)


def train_muscle(
    data: Images, labels: Any, params: Parameters, seed: int = 0, **changes: Any
) -> Trained:
    """Train a convolutional network on `data.standardised`, MUSCLE-style. It is cached.

    Parameters
    ----------
    data : from `load_data`
        Its whole training set serves as the unlabelled images.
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
    device = pick_device(params.device)
    classes = len(data.class_names)
    inputs = runtime.digest((*train, unlabelled)), classes, recipe, seed, device.type
    snapshot = stage(params, "network", (train_muscle, Recipe, muscle, noise, runtime), *inputs)
    model = muscle.initial_convnet(recipe.network, unlabelled.shape[-1], classes, seed).to(device)
    history = muscle.train(model, train, unlabelled, recipe, seed, snapshot)
    return Trained(model, train, labelled, pd.DataFrame(history, columns=muscle.TERMS))


def train_checkpoint(data: Source, settings: Settings, params: Parameters) -> Trained:
    labels = settings.labels
    seed = settings.seed
    if isinstance(data, OwnExperiment):
        train, labelled = labelled_points(data.full, data.training_points, labels, seed)
        model, name = data.trained_network(train, seed, pick_device(params.device))
        return Trained(model, train, labelled, _name=name)
    if settings.recipe:
        return train_muscle(data, labels, params, seed, **vars(settings.recipe))
    shape = settings.variant or Variant()
    model = mlp.build_mlp(shape.depth, shape.width)
    return train_mlp(model, data, labels, params, settings.epochs, seed, shape.batch)


def labelled_points(
    full: tuple[np.ndarray, np.ndarray], training_points: int, labels: Any, seed: int
) -> tuple[tuple[Tensor, Tensor], np.ndarray]:
    """The training points and their indices. `labels` is a count, or the indices themselves."""
    chosen = np.array(labels)
    if chosen.ndim == 0:
        check_checkpoint(whole_number("labels", labels), training_points)
        chosen = mlp.nested_subset(training_points, int(labels), seed)
    x, y = full
    return (torch.from_numpy(x[chosen]), torch.from_numpy(y[chosen])), chosen


def compute_record(data: Source, settings: Settings, params: Parameters) -> tuple[Record, bool]:
    """The record, and whether any of its matrix was missing from the cache."""
    trained = train_checkpoint(data, settings, params)
    hessian = cached_hessian(trained, params)
    posterior = posterior_from_hessian(trained.model, hessian, settings.sigma)

    is_test_only = settings.variant and settings.variant.points == "test"
    first = data.training_points if is_test_only else 0
    points = data.full[0][first:], data.full[1][first:]
    method = "screened" if settings.draws > 1 else "plain"  # a screen costs more than one pass
    inputs = data._full_digest, first, settings.sigma, settings.seed, method
    snapshot = _later_stage(trained, params, "losses", (compute_record, *_METHOD), *inputs)
    matrix = resumable_loss_matrix(
        posterior, points, settings.draws, settings.seed, method, snapshot
    )

    curvature = torch.cat([diagonal.flatten() for diagonal in hessian.values()])
    is_narrowed = curvature.sqrt() * settings.sigma > 1
    pool = _pool(trained, data, settings, params)
    network = {
        "error": float(pool.wrong[first:].mean()),
        "training_error": float(pool.wrong[pool.labelled].mean()),
        "test_error": float(pool.wrong[data.training_points :].mean()),
        "largest_hessian": float(curvature.max()),
        "share_narrowed": float(is_narrowed.double().mean()),
    }
    device = device_of(trained.model)
    kept_pool = None if settings.variant else pool
    record = Record(settings, matrix, network, provenance(device), kept_pool)
    return record, snapshot.advanced


def _later_stage(
    trained: Trained, params: Parameters, name: str, code: tuple[Any, ...], *inputs: object
) -> Snapshot:
    """A stage after training is named by the network itself, however that was made."""
    if trained._name is None:
        return Snapshot()
    tensors = *trained.model.state_dict().values(), *trained.train
    network = repr(trained.model), trained._name, runtime.digest(tensors)
    return stage(params, name, code, network, device_of(trained.model).type, *inputs)


def cached_hessian(trained: Trained, params: Parameters) -> dict[str, Tensor]:
    def compute() -> Arrays:
        hessian = diagonal_hessian(trained.model, trained.train)
        return {name: diagonal.cpu().numpy() for name, diagonal in hessian.items()}

    snapshot = _later_stage(trained, params, "hessian", (cached_hessian, *_METHOD))
    return {name: torch.from_numpy(array) for name, array in snapshot.load_or(compute).items()}


def _pool(trained: Trained, data: Source, settings: Settings, params: Parameters) -> Pool:
    def compute() -> Arrays:
        predicted = predictions(trained.model, data.full)
        return {"wrong": predicted.margins <= 0, **predicted._asdict()}

    code = _pool, predictions, *_METHOD
    found = _later_stage(trained, params, "pool", code, data._full_digest).load_or(compute)
    labelled = np.isin(np.arange(len(data.full[1])), trained.labelled)
    confidence = found["confidence"].astype(np.float16)  # precise enough to rank the points
    pool = Pool(confidence, found["wrong"], labelled)
    # The notebooks replay audits on one network's pool, so no other needs a second opinion.
    is_papers = settings.dataset == "mnist" and settings.seed == 0 and settings.variant is None
    is_audited = is_papers and settings.labels == AUDITED_LABELS
    if isinstance(data, OwnExperiment) or not is_audited:
        return pool
    opinion = second_opinion(data, found["classes"], settings.labels, settings.seed, params)
    return replace(pool, second_opinion=opinion.astype(np.float16))


def second_opinion(
    data: Images, classes: np.ndarray, labels: int, seed: int, params: Parameters
) -> np.ndarray:
    """The log-odds of `classes` by a convolutional network, trained on the same binary labels."""
    binary = replace(data, classes=data.full[1], class_names=("0-4", "5-9"))
    model = train_muscle(binary, labels, params, seed, **vars(SECOND_OPINION)).model
    return predictions(model, (binary.standardised[0], classes)).margins


def predictions(model: nn.Module, data: tuple) -> Predictions:
    with runtime.isolated():
        return read_points(model, data).predictions(Replica(model))
