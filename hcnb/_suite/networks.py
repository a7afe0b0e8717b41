"""The experiments' networks, trained or taken from the cache, and their predictions."""

import warnings
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from hcnb._checks import refuse
from hcnb._nets import convnets, mlp, semi_supervised
from hcnb._nets.isolation import isolated
from hcnb._nets.provenance import digest
from hcnb._nets.recipe import Recipe
from hcnb._nets.replica import Replica
from hcnb._nets.sample import Predictions, read_sample
from hcnb._suite import cache
from hcnb._suite.images import Images
from hcnb._suite.parameters import Workspace, check_checkpoint
from hcnb._suite.profiles import SECOND_OPINION
from hcnb._suite.records import Settings, Variant

_MUSCLE_CODE = ("augment", "convnets", "muscle", "noise", "optimiser", "semi_supervised")


@dataclass(frozen=True, eq=False)
class Trained:
    model: nn.Module
    train: tuple[Tensor, Tensor]
    chosen: np.ndarray  # where the training points are in the full sample
    key: str  # of the cache
    history: np.ndarray | None = None  # MUSCLE's terms at each step


def pick_device(name: str) -> torch.device:
    gpus = torch.cuda.device_count() if name != "cpu" and torch.cuda.is_available() else 0
    device = torch.device(("cuda" if gpus else "cpu") if name == "auto" else name)
    if device.type == "cuda" and (device.index or 0) >= gpus:
        raise refuse("device", name, f"'auto', 'cpu' or a GPU that torch finds (it finds {gpus})")
    return device


def _labelled(
    full: tuple[np.ndarray, np.ndarray], training_points: int, labels: int, seed: int
) -> tuple[tuple[Tensor, Tensor], np.ndarray]:
    check_checkpoint(labels, training_points)
    chosen = mlp.nested_subset(training_points, labels, seed)
    return (torch.from_numpy(full[0][chosen]), torch.from_numpy(full[1][chosen])), chosen


def train_network(
    data: Images,
    labels: int,
    epochs: int,
    seed: int,
    params: Workspace,
    variant: Variant | None = None,
) -> Trained:
    """The paper's MNIST network, unless a `variant` reshapes it."""
    train, chosen = _labelled(data.full, data.training_points, labels, seed)
    device, shape = pick_device(params.device), variant or Variant()
    inputs = digest(train), epochs, seed, shape.depth, shape.width, shape.batch, device.type
    key = cache.key(cache.code_digest("mlp", "noise"), *inputs)
    model = mlp.initial_mlp(seed, shape.depth, shape.width).to(device)
    mlp.train(model, train, epochs, seed, cache.snapshot(params, "network", key), shape.batch)
    return Trained(model, train, chosen, key)


def train_convnet(
    data: Images, labels: int, recipe: Recipe, seed: int, params: Workspace
) -> Trained:
    """MUSCLE-style training. The unlabelled images are the training split's, all of them."""
    train, chosen = _labelled(data.standardised, data.training_points, labels, seed)
    unlabelled = torch.from_numpy(data.standardised[0][: data.training_points])
    device = pick_device(params.device)
    key = cache.key(
        cache.code_digest(*_MUSCLE_CODE),
        digest((*train, unlabelled)),
        len(data.class_names),
        recipe,
        seed,
        device.type,
    )
    shape = unlabelled.shape[-1], len(data.class_names)
    model = convnets.initial_convnet(recipe.network, *shape, seed).to(device)
    snapshot = cache.snapshot(params, "network", key)
    history = semi_supervised.train(model, train, unlabelled, recipe, seed, snapshot)
    return Trained(model, train, chosen, key, history)


def train_checkpoint(data: Images, settings: Settings, params: Workspace) -> Trained:
    if settings.recipe:
        return train_convnet(data, settings.labels, settings.recipe, settings.seed, params)
    return train_network(
        data, settings.labels, settings.epochs, settings.seed, params, settings.variant
    )


def second_opinion(
    data: Images, classes: np.ndarray, labels: int, seed: int, params: Workspace
) -> np.ndarray:
    """A convolutional network's log-odds of `classes`, from the same binary training labels."""
    binary = Images(data.images, data.full[1], data.training_points, ("0-4", "5-9"))
    model = train_convnet(binary, labels, SECOND_OPINION, seed, params).model
    return margins(model, (binary.standardised[0], classes))


def predictions(model: nn.Module, data: tuple) -> Predictions:
    with isolated(), warnings.catch_warnings():
        # These are our own networks, whose logits can all be small when barely trained.
        warnings.filterwarnings("ignore", ".* look like probabilities")
        return read_sample(model, data).predictions(Replica(model))


def margins(model: nn.Module, data: tuple) -> np.ndarray:
    return predictions(model, data).margins
