"""What decides a run's result: the training recipes, and the settings that name a record."""

import hashlib
import json
from dataclasses import asdict, dataclass, replace
from typing import Any, NamedTuple, Self

PAPER_CHECKPOINTS = {"mnist": (500, 3000, 10000, 30000), "cifar100": (500, 2500, 4000, 10000)}
# These name the committed records of pretrained.ipynb, so that finding them needs no features.
PRETRAINED_DIGESTS = {
    "pretrained": "fc3452ec6f66333b2b4316f0c5536e5a3588fbae596c387cca232a8819f3c6a8",
    "pretrained-labels": "9a40457ad6031290793c04f43e3480cb61a0450c776b9084aa135f5099c24ab2",
}
AUDITED_LABELS = 10000  # the checkpoint on whose pool the notebooks replay audits


@dataclass(frozen=True)
class Recipe:
    network: str  # a key of muscle.NETWORKS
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

    @property
    def stem(self) -> str:
        name = f"{self.dataset}_{self.data_digest[:8]}"
        if self.recipe:
            kind = "supervised" if self.recipe.is_supervised else "muscle"
            digest = hashlib.sha256(json.dumps(asdict(self.recipe)).encode()).hexdigest()
            name += f"_{kind}-{digest[:8]}"
        if self.variant:
            variant = self.variant
            name += f"_{variant.depth}x{variant.width}-batch{variant.batch}-{variant.points}"
        return (
            f"{name}_labels{self.labels}_epochs{self.epochs}"
            f"_sigma{self.sigma!r}_draws{self.draws}_seed{self.seed}"
        )


class RecordKey(NamedTuple):
    """Which record is meant."""

    settings: Settings
    kind: str | None = None  # of its measurements, such as "active"; None for a loss matrix

    @property
    def file_name(self) -> str:
        if self.kind is None:
            return f"{self.settings.stem}.npz"
        return f"{self.settings.stem}_{self.kind}.json"
