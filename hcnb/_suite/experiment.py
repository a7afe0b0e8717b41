"""The experiments: for each checkpoint, a record (found or computed) and its bounds."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import product

from hcnb._maths.bounds import Bounds, risk_bounds
from hcnb._suite import store
from hcnb._suite.parameters import (
    AUDITED_LABELS,
    PAPER_CHECKPOINTS,
    AblationParameters,
    ExperimentParameters,
)
from hcnb._suite.profiles import PROFILES
from hcnb._suite.records import Pool, Record, Settings

Reader = ExperimentParameters | AblationParameters
_PAPER_RECIPES = {"mnist": None, "cifar100": PROFILES["cpu"]}
_MNIST_EPOCHS = 120
# Section IV-E gives these for MNIST in its text, by number of labels.
PAPER_REPORTS = {
    "eer": {500: 0.49},
    "bound_1": {500: 0.51, 30000: 0.145},
    "bound_2": {500: 0.56, 30000: 0.154},
}


@dataclass(frozen=True, eq=False)
class Checkpoint:
    record: Record
    source: str  # of the loss matrix: "recorded", "cached" or "computed"
    delta: float

    @cached_property
    def bounds(self) -> Bounds:
        return risk_bounds(self.record.matrix, m=self.labels, delta=self.delta)

    @property
    def settings(self) -> Settings:
        return self.record.settings

    @property
    def labels(self) -> int:
        return self.record.settings.labels


def sweep(params: ExperimentParameters, control: bool = False) -> list[Checkpoint]:
    """The checkpoints that the parameters ask for, or their supervised-only controls."""
    found = store.Store(params)
    wanted = asked_for(params, found.digest, control)
    return [Checkpoint(*found.record(settings), params.delta) for settings in wanted]


def asked_for(params: ExperimentParameters, digest: str, control: bool) -> Iterator[Settings]:
    for seed, labels in product(params.seed, params.checkpoints):
        sizes = params.epochs, params.sigma, params.draws
        settings = Settings(params.dataset, digest, labels, *sizes, seed, params.recipe)
        yield _control(settings) if control else settings


def paper_settings(dataset: str) -> list[Settings]:
    digest, recipe = store.SOURCES[dataset].OFFICIAL_DIGEST, _PAPER_RECIPES[dataset]
    epochs = recipe.epochs if recipe else _MNIST_EPOCHS
    return [
        Settings(dataset, digest, labels, epochs, sigma=1e-4, draws=7000, seed=0, recipe=recipe)
        for labels in PAPER_CHECKPOINTS[dataset]
    ]


def paper_scale(params: Reader, dataset: str, control: bool = False) -> list[Checkpoint]:
    """The paper's four checkpoints from their records, with the bounds computed afresh."""
    return [recorded(params, _control(s) if control else s) for s in paper_settings(dataset)]


def recorded(params: Reader, settings: Settings) -> Checkpoint:
    for record in store.records(settings, params.output_dir):
        return Checkpoint(record, "recorded", params.delta)
    raise store.missing(settings)


def paper_pool(params: Reader, dataset: str) -> Pool:
    settings = next(
        settings for settings in paper_settings(dataset) if settings.labels == AUDITED_LABELS
    )
    for record in store.records(settings, params.output_dir):
        if record.pool:  # a user's own record may be of version 1
            return record.pool
    raise store.missing(settings)


def _control(settings: Settings) -> Settings:
    """Only a control's error is compared, so its one draw has no noise."""
    recipe = settings.recipe and settings.recipe.supervised()
    return replace(settings, sigma=0.0, draws=1, recipe=recipe)
