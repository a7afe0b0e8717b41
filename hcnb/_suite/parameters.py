"""The notebooks' parameters, converted and checked. Their defaults are in the notebooks."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from hcnb._checks import non_negative, one_of, probability, refuse, whole_number
from hcnb._suite import paths, spelling
from hcnb._suite.spelling import number

PAPER_CHECKPOINTS = (500, 3000, 10000, 30000)
_USUAL_CHECKPOINTS = {"mnist-5k": (500,), "mnist": PAPER_CHECKPOINTS}
_TRAINING_POINTS = {"mnist-5k": 4000, "mnist": 60000}


@dataclass(frozen=True)
class MnistParameters:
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
        dataset = one_of("dataset", given["dataset"], _TRAINING_POINTS)
        checkpoints = spelling.whole_numbers("checkpoints", given["checkpoints"])
        check_checkpoint(max(checkpoints, default=0), _TRAINING_POINTS[dataset])
        if not re.fullmatch(r"auto|cpu|cuda(:\d+)?", str(given["device"])):
            raise refuse("device", given["device"], "'auto', 'cpu', 'cuda' or 'cuda:N'")
        return cls(
            dataset=dataset,
            checkpoints=checkpoints or _USUAL_CHECKPOINTS[dataset],
            sigma=non_negative("sigma", number(given["sigma"])),
            draws=whole_number("draws", number(given["draws"])),
            delta=probability("delta", number(given["delta"])),
            seed=whole_number("seed", number(given["seed"]), least=0),
            epochs=whole_number("epochs", number(given["epochs"])),
            recompute=spelling.flag("recompute", given["recompute"]),
            device=given["device"],
            data_dir=spelling.path("data_dir", given["data_dir"])
            or spelling.path("HCNB_DATA", os.environ.get("HCNB_DATA")),
            output_dir=_output_dir(given["output_dir"]),
        )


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


Parameters = MnistParameters | TheoryParameters
OF_NOTEBOOK: dict[str, type[Parameters]] = {"theory": TheoryParameters, "mnist": MnistParameters}


def check_checkpoint(labels: int, training_points: int) -> None:
    if labels > training_points:
        raise refuse("checkpoints", labels, f"at most {training_points}, the training set's size")


def _output_dir(value: object) -> Path:
    folder = spelling.path("output_dir", value) or paths.default_output_dir()
    if folder.exists() and not folder.is_dir():
        raise refuse("output_dir", str(folder), "a folder, not a file")
    return folder
