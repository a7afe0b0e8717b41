"""Which parameters each notebook has, and how each is converted and checked.

The defaults of the shipped notebooks are in the notebooks themselves.
"""

import os
import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, make_dataclass, replace
from functools import cache, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

from hcnb.experiments.settings import PAPER_CHECKPOINTS, PROFILES, Recipe
from hcnb.experiments.spelling import (
    check_decimal_comma,
    check_thousands,
    count,
    flag,
    items,
    number,
    path,
    whole_numbers,
)
from hcnb.experiments.studies import ABLATIONS
from hcnb.plumbing import files
from hcnb.plumbing.checks import MAX_DRAWS, non_negative, one_of, probability, refuse

_USUAL_CHECKPOINTS = {"mnist-5k": (500,), **PAPER_CHECKPOINTS}
TRAINING_POINTS = {"mnist-5k": 4000, "mnist": 60000, "cifar100": 50000}
_OF_A_PROFILE = ("epochs", "pseudo_weight", "information_weight", "consistency_weight")
_MAX_EPOCHS = 100_000
_MAX_TRIALS = 100_000


@dataclass(frozen=True)
class Parameters:
    """A notebook's checked parameters. Each notebook has a subclass with its own fields."""

    NOTEBOOK: ClassVar[str]

    if TYPE_CHECKING:
        study: tuple[str, ...]
        dataset: str  # in a user's own notebook, the text that starts the names of its records
        checkpoints: tuple[int, ...]
        sigma: float  # in the ablations, this, `draws` and `epochs` may be None
        draws: int
        delta: float
        seed: tuple[int, ...]  # in the theory notebook, one number
        epochs: int
        recompute: bool
        device: str
        data_dir: Path | None
        output_dir: Path
        profile: str

    @property
    def recipe(self) -> Recipe | None:
        """None stands for the paper's MNIST training."""
        if not hasattr(self, "profile"):
            return None
        chosen = {name: getattr(self, name) for name in _OF_A_PROFILE}
        return replace(PROFILES[self.profile], **chosen)

    def __reduce__(self) -> tuple:
        """A user may send the parameters to other processes, which cannot import a subclass."""
        return _build, (self.NOTEBOOK, vars(self))


# A reader takes a parameter's name and the value as it was given, and returns the checked value.
Reader = Callable[[str, Any], Any]


def _choice(name: str, value: object, choices: Collection[str]) -> str:
    return one_of(name, value.lower() if isinstance(value, str) else value, choices)


def _non_negative(name: str, value: object) -> float:
    check_decimal_comma(name, value)
    return non_negative(name, number(value))


def _probability(name: str, value: object) -> float:
    check_decimal_comma(name, value)
    return probability(name, number(value))


def _checkpoints(name: str, value: object) -> tuple[int, ...]:
    if isinstance(value, str):
        check_thousands(name, value)
    return whole_numbers(name, value)


def _seeds(name: str, value: object) -> tuple[int, ...]:
    seeds = whole_numbers(name, value, minimum=0)
    if not seeds:
        raise refuse(name, value, "one whole number or several")
    return seeds


def _studies(name: str, value: object) -> tuple[str, ...]:
    known = (*ABLATIONS, "claims")  # "claims" selects no study
    asked = [_choice(name, study, ("all", *known)) for study in items(value)]
    if "all" in asked or not asked:
        return known
    return tuple(study for study in known if study in asked)


def _device(name: str, value: object) -> str:
    if not re.fullmatch(r"auto|cpu|cuda(:[0-9]+)?", str(value).lower()):
        raise refuse(name, value, "'auto', 'cpu', 'cuda' or 'cuda:N'")
    return str(value).lower()


def data_folder(value: object) -> Path | None:
    return path("data_dir", value) or path("HCNB_DATA", os.environ.get("HCNB_DATA"))


def _output_dir(name: str, value: object) -> Path:
    folder = path(name, value) or files.default_output_dir()
    if folder.exists() and not folder.is_dir():
        raise refuse(name, str(folder), "a folder, not a file")
    return folder


def _or_none(reader: Reader) -> Reader:
    return lambda name, value: None if value in (None, "") else reader(name, value)


_EXPERIMENT: dict[str, Reader] = {
    "dataset": partial(_choice, choices=("mnist-5k", "mnist")),
    "checkpoints": _checkpoints,
    "sigma": _non_negative,
    "draws": partial(count, maximum=MAX_DRAWS),
    "delta": _probability,
    "seed": _seeds,
    "epochs": partial(count, maximum=_MAX_EPOCHS),
    "recompute": flag,
    "device": _device,
    "data_dir": lambda _name, value: data_folder(value),
    "output_dir": _output_dir,
}
SHIPPED: dict[str, dict[str, Reader]] = {
    "theory": {
        "delta": _probability,
        "trials": partial(count, maximum=_MAX_TRIALS),
        "seed": partial(count, minimum=0),
        "output_dir": _output_dir,
    },
    "mnist": {**_EXPERIMENT, "sweep_only": flag},
    # Whatever is None takes the profile's value.
    "cifar100": {
        **_EXPERIMENT,
        "dataset": partial(_choice, choices=("cifar100",)),
        "epochs": _or_none(_EXPERIMENT["epochs"]),
        "profile": partial(_choice, choices=PROFILES),
        "pseudo_weight": _or_none(_non_negative),
        "information_weight": _or_none(_non_negative),
        "consistency_weight": _or_none(_non_negative),
        "control": flag,
        "sweep_only": flag,
    },
    # Whatever is empty or None takes each study's own value.
    "ablations": {
        "study": _studies,
        **_EXPERIMENT,
        "sigma": _or_none(_non_negative),
        "draws": _or_none(_EXPERIMENT["draws"]),
        "seed": partial(whole_numbers, minimum=0),
        "epochs": _or_none(_EXPERIMENT["epochs"]),
    },
}
# A user's own notebook takes these, and need not declare any.
OWN_DEFAULTS = {
    "checkpoints": (),
    "sigma": 1e-4,
    "draws": 7000,
    "delta": 0.05,
    "seed": 0,
    "recompute": False,
    "device": "auto",
    "data_dir": "",
    "output_dir": "",
}


def is_own(notebook: str) -> bool:
    return notebook not in SHIPPED


def readers(notebook: str) -> dict[str, Reader]:
    if is_own(notebook):
        return {name: _EXPERIMENT[name] for name in OWN_DEFAULTS}
    return SHIPPED[notebook]


def read(notebook: str, given: Mapping[str, Any]) -> Parameters:
    """Converts and checks the notebook's parameters. Any other name in `given` is ignored."""
    check_plain_name("notebook", notebook)
    missing = [name for name in SHIPPED.get(notebook, ()) if name not in given]
    if missing:
        raise ValueError(
            f"{notebook!r} names a shipped notebook, whose parameters include "
            f"{', '.join(missing)}: declare those too, or give your own experiment another name"
        )
    if is_own(notebook):
        given = {name: value for name, value in given.items() if value is not None}
    given = {**OWN_DEFAULTS, **given}
    values = {name: reader(name, given[name]) for name, reader in readers(notebook).items()}

    # The rest depends on more than one parameter.
    if "profile" in values:
        for name in _OF_A_PROFILE:
            if values[name] is None:
                values[name] = getattr(PROFILES[values["profile"]], name)
    if "dataset" in values:
        check_checkpoint(max(values["checkpoints"], default=0), TRAINING_POINTS[values["dataset"]])
    if "study" in values:
        _check_noise(values["study"], values["sigma"])
    elif "dataset" in values and not values["checkpoints"]:
        values["checkpoints"] = _USUAL_CHECKPOINTS[values["dataset"]]
    return _build(notebook, values)


def _check_noise(selected: tuple[str, ...], sigma: float | None) -> None:
    for name, study in ABLATIONS.items():
        if sigma == 0 and name in selected and study.needs_noise_because:
            raise refuse("sigma", 0, f"above 0 for the {name}, because {study.needs_noise_because}")


def check_checkpoint(labels: int, training_points: int) -> None:
    if labels > training_points:
        raise refuse("checkpoints", labels, f"at most {training_points}, the training set's size")


def check_plain_name(argument: str, name: str) -> None:
    """The name becomes part of a file's name."""
    if not re.fullmatch(r"\w[\w .-]{0,59}", str(name)):
        raise refuse(argument, name, "a name of up to 60 letters, digits, spaces and dashes")


def _build(notebook: str, values: dict[str, Any]) -> Parameters:
    return _subclass(str(notebook))(**values)


@cache
def _subclass(notebook: str) -> type[Parameters]:
    constants = {"__module__": __name__, "NOTEBOOK": notebook}
    if is_own(notebook):
        # Its records must not be named like those of our data sets.
        constants["dataset"] = f"{notebook}-own" if notebook in TRAINING_POINTS else notebook
    return make_dataclass(
        "Parameters", list(readers(notebook)), bases=(Parameters,), namespace=constants, frozen=True
    )


def literals(params: Parameters) -> dict[str, Any]:
    """The values as a notebook's parameters cell would spell them."""

    def literal(value: object) -> object:
        if isinstance(value, tuple):
            return value[0] if len(value) == 1 else list(value)
        return str(value) if isinstance(value, Path) else value

    return {name: literal(value) for name, value in vars(params).items()}
