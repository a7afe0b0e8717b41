"""What decides a run's result: the training recipes, a record's settings and each study's grid."""

import hashlib
import json
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from itertools import product
from typing import Any, NamedTuple, Self

PAPER_CHECKPOINTS = {"mnist": (500, 3000, 10000, 30000), "cifar100": (500, 2500, 4000, 10000)}
# What named the committed records of pretrained.ipynb: its features and code, for each of its runs.
PRETRAINED_DIGESTS = {
    "pretrained": "fc3452ec6f66333b2b4316f0c5536e5a3588fbae596c387cca232a8819f3c6a8",
    "pretrained-labels": "9a40457ad6031290793c04f43e3480cb61a0450c776b9084aa135f5099c24ab2",
}
AUDITED_LABELS = 10000  # the checkpoint on whose pool the notebooks replay audits


@dataclass(frozen=True)
class Recipe:
    network: str  # a key of _muscle.NETWORKS
    epochs: int  # passes over the unlabelled images
    labelled_batch: int
    unlabelled_batch: int
    learning_rate: float  # of Nesterov SGD
    weight_decay: float
    muon_rate: float  # of the convolutions' orthogonalised steps; at 0 they take SGD's
    smoothing: float  # of the true labels
    shift: int  # pixels, in every view
    flip: bool
    cutout: int  # pixels, in the student's distorted view; at 0 that view is not distorted
    teacher_decay: float
    threshold: float  # the least confidence of a pseudo-label
    ramp: float  # the share of the steps over which the three weights below rise from 0
    pseudo_weight: float
    information_weight: float
    consistency_weight: float

    @property
    def is_supervised(self) -> bool:
        return not (self.pseudo_weight or self.information_weight or self.consistency_weight)

    def supervised(self) -> Self:
        """The control: the same steps on the same labelled batches, with no other term."""
        return replace(self, pseudo_weight=0.0, information_weight=0.0, consistency_weight=0.0)


# The paper gives no settings for CIFAR-100, so all of these are ours.
# Chosen on a validation split of the training images; see tests/benchmarks/validation.py.
_CPU = Recipe(
    network="small",
    epochs=7,
    labelled_batch=64,
    unlabelled_batch=64,
    learning_rate=0.3,
    weight_decay=5e-4,
    muon_rate=0.04,
    smoothing=0.2,
    shift=2,
    flip=True,
    cutout=12,
    teacher_decay=0.98,
    threshold=0.5,
    ramp=0.5,
    pseudo_weight=1.0,
    information_weight=0.3,
    consistency_weight=1.0,
)
# The usual semi-supervised schedule. Its three weights are untuned.
_GPU = replace(
    _CPU,
    network="13-layer",
    epochs=180,
    labelled_batch=31,
    unlabelled_batch=97,
    learning_rate=0.2,
    weight_decay=2e-4,
    muon_rate=0.0,
    smoothing=0.0,
    shift=4,
    teacher_decay=0.99,
    threshold=0.95,
)
PROFILES = {"cpu": _CPU, "gpu": _GPU}
# Ranks the MNIST network's predictions for an audit.
SECOND_OPINION = replace(_CPU, epochs=1, flip=False).supervised()


@dataclass(frozen=True)
class Variant:
    """How an ablation departs from the paper's MNIST experiment. Its record has no pool."""

    depth: int = 3
    width: int = 600
    batch: int = 100
    points: str = "all"  # of the full sample, or only its "test" split


@dataclass(frozen=True)
class Settings:
    """Everything that decides a record's content. Its name hashes `Recipe`'s fields, in order."""

    dataset: str
    data_digest: str
    labels: int
    epochs: int
    sigma: float
    draws: int
    seed: int
    recipe: Recipe | None = None  # None stands for the paper's MNIST training
    variant: Variant | None = None

    def as_dict(self) -> dict[str, Any]:
        content = asdict(self)
        if self.variant is None:
            del content["variant"]
        return content

    def control(self) -> Self:
        """Only a control's error is compared, so its one draw has no noise."""
        return replace(self, sigma=0.0, draws=1, recipe=self.recipe and self.recipe.supervised())

    @property
    def stem(self) -> str:
        name = f"{self.dataset}_{self.data_digest[:8]}"
        if self.recipe:
            kind = "supervised" if self.recipe.is_supervised else "muscle"
            digest = hashlib.sha256(json.dumps(asdict(self.recipe)).encode()).hexdigest()
            name += f"_{kind}-{digest[:8]}"
        if variant := self.variant:
            name += f"_{variant.depth}x{variant.width}-batch{variant.batch}-{variant.points}"
        return (
            f"{name}_labels{self.labels}_epochs{self.epochs}"
            f"_sigma{self.sigma!r}_draws{self.draws}_seed{self.seed}"
        )


class Run(NamedTuple):
    settings: Settings
    study: str | None = None  # its name, where it yields no loss matrix

    @property
    def file_name(self) -> str:
        return self.settings.stem + (f"_{self.study}.json" if self.study else ".npz")


def own_runs(
    name: str,
    digest: str,
    checkpoints: tuple[int, ...],
    seeds: tuple[int, ...] = (0,),
    sigma: float = 0.0,
    draws: int = 1,
    study: str | None = None,
) -> list[Run]:
    """`digest` covers the user's data and code, which alone know the epochs."""
    grid = product(seeds, checkpoints)
    return [Run(Settings(name, digest, m, 0, sigma, draws, seed), study) for seed, m in grid]


def paper_settings(dataset: str, digest: str) -> list[Settings]:
    recipe = PROFILES["cpu"] if dataset == "cifar100" else None
    epochs = recipe.epochs if recipe else 120
    return [
        Settings(dataset, digest, labels, epochs, sigma=1e-4, draws=7000, seed=0, recipe=recipe)
        for labels in PAPER_CHECKPOINTS[dataset]
    ]


@dataclass(frozen=True)
class Design:
    """One run for each combination. The defaults are the paper's."""

    checkpoints: tuple[int, ...]
    seeds: tuple[int, ...] = (0,)
    epochs: tuple[int, ...] = (120,)
    sigmas: tuple[float, ...] = (1e-4,)
    draws: int = 7000
    variants: tuple[Variant | None, ...] = (None,)
    measures: str | None = None  # what the runs yield, where it is not a loss matrix
    matrix_draws: int | None = None  # of a loss matrix beside each of those measurements

    def for_embedded_digits(self) -> Self:
        return replace(self, checkpoints=tuple(labels // 10 for labels in self.checkpoints))

    def overridden(
        self,
        checkpoints: tuple[int, ...],
        seeds: tuple[int, ...],
        epochs: int | None,
        sigma: float | None,
        draws: int | None,
    ) -> Self:
        """Overrides do not replace the setting that a study varies, or add to a single network."""
        is_noisy = self.sigmas != (0,)
        has_one_width = is_noisy and len(self.sigmas) == 1

        def several(given: tuple[int, ...], own: tuple[int, ...]) -> tuple[int, ...]:
            return (given if len(own) > 1 else given[-1:]) or own

        return replace(
            self,
            checkpoints=several(checkpoints, self.checkpoints),
            seeds=several(seeds, self.seeds),
            epochs=(epochs,) if epochs and len(self.epochs) == 1 else self.epochs,
            sigmas=(sigma,) if sigma is not None and has_one_width else self.sigmas,
            draws=draws if draws and is_noisy else self.draws,
            matrix_draws=self.matrix_draws and (draws or self.matrix_draws),
        )

    def runs(self, dataset: str, digest: str) -> Iterator[Run]:
        axes = self.variants, self.seeds, self.checkpoints, self.epochs, self.sigmas
        for variant, seed, labels, epochs, sigma in product(*axes):
            settings = Settings(
                dataset, digest, labels, epochs, sigma, self.draws, seed, variant=variant
            )
            if self.matrix_draws:
                yield Run(replace(settings, draws=self.matrix_draws))
            yield Run(settings, self.measures)


_SHAPES = (
    *(Variant(depth=depth) for depth in (1, 3, 5)),
    *(Variant(width=width) for width in (300, 1200)),
    *(Variant(batch=batch) for batch in (25, 400)),
)
# Smaller than the paper's, so that retraining them all is affordable on two cores.
STUDIES = {
    # Past 1e-2 no screen helps, and every draw runs on every point.
    "sigma": Design(
        (3000,),
        sigmas=(1e-5, 1e-4, 1e-3, 3e-3, 1e-2, 3e-2, 1e-1),
        draws=1000,
        variants=(Variant(points="test"),),
    ),
    "draws": Design((30000,), draws=56000, variants=(Variant(),)),
    "m": Design((500,)),
    "architecture": Design((500, 3000, 10000), epochs=(40,), draws=1000, variants=_SHAPES),
    "seeds": Design((500, 3000, 10000), seeds=(0, 1, 2)),
    "epochs": Design(
        (500,), (0, 1, 2), (1, 2, 3, 5, 10, 30, 120), (0.0,), draws=1, variants=(Variant(),)
    ),
    "baselines": Design(
        (500, 3000, 10000, 30000), draws=1000, measures="baseline", matrix_draws=7000
    ),
    "active": Design((1000,), (0, 1, 2), (60,), (1e-2,), draws=200, measures="active"),
    "budgets": Design((30000,), (0, 1, 2), (30,), (1e-2,), draws=50, measures="budgets"),
    "unseen": Design(PAPER_CHECKPOINTS["mnist"], (0,), (20,), (0.0,), draws=1, measures="unseen"),
}
