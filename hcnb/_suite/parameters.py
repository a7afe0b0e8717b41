"""The notebooks' parameters, converted and checked. Their defaults are in the notebooks."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

from hcnb._checks import non_negative, one_of, probability, refuse, whole_number
from hcnb._nets.recipe import Recipe
from hcnb._suite import paths, spelling
from hcnb._suite.profiles import PROFILES
from hcnb._suite.spelling import number

PAPER_CHECKPOINTS = {"mnist": (500, 3000, 10000, 30000), "cifar100": (500, 2500, 4000, 10000)}
AUDITED_LABELS = 10000  # the checkpoint on whose pool the notebooks replay audits
_USUAL_CHECKPOINTS = {"mnist-5k": (500,), **PAPER_CHECKPOINTS}
_TRAINING_POINTS = {"mnist-5k": 4000, "mnist": 60000, "cifar100": 50000}
_WEIGHTS = ("pseudo_weight", "information_weight", "consistency_weight")


@dataclass(frozen=True)
class ExperimentParameters:
    """Those of the MNIST notebook, which the CIFAR-100 notebook extends."""

    dataset: str
    checkpoints: tuple[int, ...]
    sigma: float
    draws: int
    delta: float
    seed: int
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


def _experiment(given: Mapping[str, Any], datasets: tuple[str, ...]) -> dict[str, Any]:
    dataset = one_of("dataset", given["dataset"], datasets)
    checkpoints = spelling.whole_numbers("checkpoints", given["checkpoints"])
    check_checkpoint(max(checkpoints, default=0), _TRAINING_POINTS[dataset])
    if not re.fullmatch(r"auto|cpu|cuda(:\d+)?", str(given["device"])):
        raise refuse("device", given["device"], "'auto', 'cpu', 'cuda' or 'cuda:N'")
    return {
        "dataset": dataset,
        "checkpoints": checkpoints or _USUAL_CHECKPOINTS[dataset],
        "sigma": non_negative("sigma", number(given["sigma"])),
        "draws": whole_number("draws", number(given["draws"])),
        "delta": probability("delta", number(given["delta"])),
        "seed": whole_number("seed", number(given["seed"]), least=0),
        "epochs": whole_number("epochs", number(given["epochs"])),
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
            trials=whole_number("trials", number(given["trials"])),
            seed=whole_number("seed", number(given["seed"]), least=0),
            output_dir=_output_dir(given["output_dir"]),
        )


Parameters = ExperimentParameters | TheoryParameters
OF_NOTEBOOK: dict[str, type[Parameters]] = {
    "theory": TheoryParameters,
    "mnist": ExperimentParameters,
    "cifar100": CifarParameters,
}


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
