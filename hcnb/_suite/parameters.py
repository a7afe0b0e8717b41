"""The notebooks' parameters, converted and checked. Their defaults are in the notebooks."""

import os
import re
from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, Protocol, Self

from hcnb._checks import MOST_DRAWS, non_negative, one_of, probability, refuse
from hcnb._nets.recipe import Recipe
from hcnb._suite import paths, spelling
from hcnb._suite.designs import DESIGNS, Design
from hcnb._suite.profiles import PROFILES
from hcnb._suite.spelling import number

PAPER_CHECKPOINTS = {"mnist": (500, 3000, 10000, 30000), "cifar100": (500, 2500, 4000, 10000)}
AUDITED_LABELS = 10000  # the checkpoint on whose pool the notebooks replay audits
_USUAL_CHECKPOINTS = {"mnist-5k": (500,), **PAPER_CHECKPOINTS}
_TRAINING_POINTS = {"mnist-5k": 4000, "mnist": 60000, "cifar100": 50000}
_WEIGHTS = ("pseudo_weight", "information_weight", "consistency_weight")
_MOST_EPOCHS = _MOST_TRIALS = 100_000
_SIZES: dict[str, Any] = {
    "sigma": lambda name, value: non_negative(name, number(value)),
    "draws": partial(spelling.count, most=MOST_DRAWS),
    "epochs": partial(spelling.count, most=_MOST_EPOCHS),
}


class Workspace(Protocol):
    """The parameters that say where work is found and done, and not what it is."""

    @property
    def dataset(self) -> str: ...
    @property
    def recompute(self) -> bool: ...
    @property
    def device(self) -> str: ...
    @property
    def data_dir(self) -> Path | None: ...
    @property
    def output_dir(self) -> Path: ...


@dataclass(frozen=True)
class ExperimentParameters:
    """Those of the MNIST notebook, which the CIFAR-100 notebook extends."""

    dataset: str
    checkpoints: tuple[int, ...]
    sigma: float
    draws: int
    delta: float
    seed: tuple[int, ...]
    epochs: int
    recompute: bool
    device: str
    data_dir: Path | None
    output_dir: Path

    @classmethod
    def read(cls, given: Mapping[str, Any]) -> Self:
        return cls(**_experiment(given, ("mnist-5k", "mnist")))

    @property
    def recipe(self) -> Recipe | None:
        """None stands for the paper's MNIST training."""
        return None


@dataclass(frozen=True)
class CifarParameters(ExperimentParameters):
    profile: str
    pseudo_weight: float
    information_weight: float
    consistency_weight: float
    control: bool

    @classmethod
    def read(cls, given: Mapping[str, Any]) -> Self:
        profile = one_of("profile", given["profile"], PROFILES)
        unset = [name for name in ("epochs", *_WEIGHTS) if given[name] in (None, "")]
        given = {**given, **{name: getattr(PROFILES[profile], name) for name in unset}}
        values = _experiment(given, ("cifar100",))
        values |= {name: non_negative(name, number(given[name])) for name in _WEIGHTS}
        return cls(**values, profile=profile, control=spelling.flag("control", given["control"]))

    @property
    def recipe(self) -> Recipe:
        chosen = {name: getattr(self, name) for name in ("epochs", *_WEIGHTS)}
        return replace(PROFILES[self.profile], **chosen)


@dataclass(frozen=True)
class AblationParameters:
    """Whatever is empty or None takes each study's own value."""

    study: tuple[str, ...]
    dataset: str
    checkpoints: tuple[int, ...]
    sigma: float | None
    draws: int | None
    delta: float
    seed: tuple[int, ...]
    epochs: int | None
    recompute: bool
    device: str
    data_dir: Path | None
    output_dir: Path

    @classmethod
    def read(cls, given: Mapping[str, Any]) -> Self:
        known = (*DESIGNS, "claims")
        asked = [one_of("study", name, ("all", *known)) for name in spelling.items(given["study"])]
        study = tuple(name for name in known if name in asked or "all" in asked or not asked)
        sizes: dict[str, Any] = {
            name: None if given[name] in (None, "") else check(name, given[name])
            for name, check in _SIZES.items()
        }
        if sizes["sigma"] == 0 and "baselines" in study:
            raise refuse("sigma", 0, "above 0 for the baselines, whose divergence is else infinite")
        return cls(study, **_shared(given, ("mnist", "mnist-5k")), **sizes)

    @property
    def designs(self) -> dict[str, Design]:
        chosen = self.checkpoints, self.seed, self.epochs, self.sigma, self.draws
        embedded = self.dataset == "mnist-5k"
        return {
            name: (design.for_embedded_digits() if embedded else design).overridden(*chosen)
            for name, design in DESIGNS.items()
            if name in self.study
        }


def _experiment(given: Mapping[str, Any], datasets: tuple[str, ...]) -> dict[str, Any]:
    values = _shared(given, datasets)
    if not values["seed"]:
        raise refuse("seed", given["seed"], "one whole number or several")
    values["checkpoints"] = values["checkpoints"] or _USUAL_CHECKPOINTS[values["dataset"]]
    return values | {name: check(name, given[name]) for name, check in _SIZES.items()}


def _shared(given: Mapping[str, Any], datasets: tuple[str, ...]) -> dict[str, Any]:
    dataset = one_of("dataset", given["dataset"], datasets)
    if isinstance(given["checkpoints"], str):
        spelling.check_thousands("checkpoints", given["checkpoints"])
    checkpoints = spelling.whole_numbers("checkpoints", given["checkpoints"])
    check_checkpoint(max(checkpoints, default=0), _TRAINING_POINTS[dataset])
    if not re.fullmatch(r"auto|cpu|cuda(:[0-9]+)?", str(given["device"])):
        raise refuse("device", given["device"], "'auto', 'cpu', 'cuda' or 'cuda:N'")
    return {
        "dataset": dataset,
        "checkpoints": checkpoints,
        "delta": probability("delta", number(given["delta"])),
        "seed": spelling.whole_numbers("seed", given["seed"], least=0),
        "recompute": spelling.flag("recompute", given["recompute"]),
        "device": given["device"],
        "data_dir": data_folder(given["data_dir"]),
        "output_dir": _output_dir(given["output_dir"]),
    }


@dataclass(frozen=True)
class TheoryParameters:
    delta: float
    trials: int
    seed: int
    output_dir: Path

    @classmethod
    def read(cls, given: Mapping[str, Any]) -> Self:
        return cls(
            delta=probability("delta", number(given["delta"])),
            trials=spelling.count("trials", given["trials"], most=_MOST_TRIALS),
            seed=spelling.count("seed", given["seed"], least=0),
            output_dir=_output_dir(given["output_dir"]),
        )


Parameters = ExperimentParameters | AblationParameters | TheoryParameters
OF_NOTEBOOK: dict[str, type[Parameters]] = {
    "theory": TheoryParameters,
    "mnist": ExperimentParameters,
    "cifar100": CifarParameters,
    "ablations": AblationParameters,
}


def literals(params: Parameters) -> dict[str, Any]:
    """As a notebook's parameters cell would spell them."""

    def literal(value: object) -> object:
        if isinstance(value, tuple):
            return value[0] if len(value) == 1 else list(value)
        return str(value) if isinstance(value, Path) else value

    return {name: literal(value) for name, value in asdict(params).items()}


def check_checkpoint(labels: int, training_points: int) -> None:
    if labels > training_points:
        raise refuse("checkpoints", labels, f"at most {training_points}, the training set's size")


def data_folder(value: object) -> Path | None:
    given = spelling.path("data_dir", value)
    return given or spelling.path("HCNB_DATA", os.environ.get("HCNB_DATA"))


def _output_dir(value: object) -> Path:
    folder = spelling.path("output_dir", value) or paths.default_output_dir()
    if folder.exists() and not folder.is_dir():
        raise refuse("output_dir", str(folder), "a folder, not a file")
    return folder
