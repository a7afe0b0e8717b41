"""Each notebook's parameters, converted and checked. Their defaults are in the notebooks."""

import ast
import json
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass, field, fields, replace
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any, ClassVar, Self

from hcnb import _files
from hcnb._checks import MAX_DRAWS, non_negative, one_of, probability, refuse
from hcnb._progress import IN_JOB
from hcnb.experiments._settings import (
    PAPER_CHECKPOINTS,
    PROFILES,
    STUDIES,
    Design,
    Recipe,
    Run,
    Settings,
)
from hcnb.experiments._spelling import (
    check_names,
    check_thousands,
    count,
    flag,
    items,
    number,
    path,
    whole_numbers,
)

_USUAL_CHECKPOINTS = {"mnist-5k": (500,), **PAPER_CHECKPOINTS}
_TRAINING_POINTS = {"mnist-5k": 4000, "mnist": 60000, "cifar100": 50000}
_WEIGHTS = ("pseudo_weight", "information_weight", "consistency_weight")
OPTIONAL = ("sweep_only",)  # a copy of a shipped notebook may be older than these
_MAX_EPOCHS = _MAX_TRIALS = 100_000
_SIZES: dict[str, Any] = {
    "sigma": lambda name, value: non_negative(name, number(value)),
    "draws": partial(count, maximum=MAX_DRAWS),
    "epochs": partial(count, maximum=_MAX_EPOCHS),
}


@dataclass(frozen=True)
class ExperimentParameters:
    """Those of the MNIST notebook, which the CIFAR-100 notebook extends."""

    NOTEBOOK: ClassVar[str] = "mnist"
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
    sweep_only: bool = field(default=False, kw_only=True)

    @classmethod
    def read(cls, given: Mapping[str, Any]) -> Self:
        return cls(**_experiment(given, ("mnist-5k", "mnist")))

    @property
    def recipe(self) -> Recipe | None:
        """None stands for the paper's MNIST training."""
        return None

    def runs(self, digest: str, control: bool = False) -> Iterator[Run]:
        for seed, labels in product(self.seed, self.checkpoints):
            sizes = self.epochs, self.sigma, self.draws
            settings = Settings(self.dataset, digest, labels, *sizes, seed, self.recipe)
            yield Run(settings.control() if control else settings)


@dataclass(frozen=True)
class CifarParameters(ExperimentParameters):
    NOTEBOOK: ClassVar[str] = "cifar100"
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
        return cls(**values, profile=profile, control=flag("control", given["control"]))

    @property
    def recipe(self) -> Recipe:
        chosen = {name: getattr(self, name) for name in ("epochs", *_WEIGHTS)}
        return replace(PROFILES[self.profile], **chosen)


@dataclass(frozen=True)
class AblationParameters:
    """Whatever is empty or None takes each study's own value."""

    NOTEBOOK: ClassVar[str] = "ablations"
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
        known = (*STUDIES, "claims")
        asked = [one_of("study", name, ("all", *known)) for name in items(given["study"])]
        study = tuple(name for name in known if name in asked or "all" in asked or not asked)
        sizes: dict[str, Any] = {
            name: None if given[name] in (None, "") else check(name, given[name])
            for name, check in _SIZES.items()
        }
        if sizes["sigma"] == 0 and "baselines" in study:
            reason = "because the KL divergence is infinite at sigma = 0"
            raise refuse("sigma", 0, f"above 0 for the baselines, {reason}")
        return cls(study, **_shared(given, ("mnist", "mnist-5k")), **sizes)

    @property
    def designs(self) -> dict[str, Design]:
        chosen = self.checkpoints, self.seed, self.epochs, self.sigma, self.draws
        embedded = self.dataset == "mnist-5k"
        return {
            name: (design.for_embedded_digits() if embedded else design).overridden(*chosen)
            for name, design in STUDIES.items()
            if name in self.study
        }


def _experiment(given: Mapping[str, Any], datasets: tuple[str, ...]) -> dict[str, Any]:
    values = _shared(given, datasets)
    _check_seeds(values, given)
    values["sweep_only"] = flag("sweep_only", given.get("sweep_only", False))
    values["checkpoints"] = values["checkpoints"] or _USUAL_CHECKPOINTS[values["dataset"]]
    return values | {name: check(name, given[name]) for name, check in _SIZES.items()}


def _check_seeds(values: Mapping[str, Any], given: Mapping[str, Any]) -> None:
    if not values["seed"]:
        raise refuse("seed", given["seed"], "one whole number or several")


def _shared(given: Mapping[str, Any], datasets: tuple[str, ...]) -> dict[str, Any]:
    dataset, values = one_of("dataset", given["dataset"], datasets), _of_any_run(given)
    check_checkpoint(max(values["checkpoints"], default=0), _TRAINING_POINTS[dataset])
    return {"dataset": dataset, **values}


def _of_any_run(given: Mapping[str, Any]) -> dict[str, Any]:
    if isinstance(given["checkpoints"], str):
        check_thousands("checkpoints", given["checkpoints"])
    if not re.fullmatch(r"auto|cpu|cuda(:[0-9]+)?", str(given["device"])):
        raise refuse("device", given["device"], "'auto', 'cpu', 'cuda' or 'cuda:N'")
    return {
        "checkpoints": whole_numbers("checkpoints", given["checkpoints"]),
        "delta": probability("delta", number(given["delta"])),
        "seed": whole_numbers("seed", given["seed"], minimum=0),
        "recompute": flag("recompute", given["recompute"]),
        "device": str(given["device"]),
        "data_dir": data_folder(given["data_dir"]),
        "output_dir": _output_dir(given["output_dir"]),
    }


@dataclass(frozen=True)
class TheoryParameters:
    NOTEBOOK: ClassVar[str] = "theory"
    delta: float
    trials: int
    seed: int
    output_dir: Path

    @classmethod
    def read(cls, given: Mapping[str, Any]) -> Self:
        return cls(
            delta=probability("delta", number(given["delta"])),
            trials=count("trials", given["trials"], maximum=_MAX_TRIALS),
            seed=count("seed", given["seed"], minimum=0),
            output_dir=_output_dir(given["output_dir"]),
        )


PLAIN_NAME = re.compile(r"\w[\w .-]{0,59}")  # it becomes part of a file's name
OWN_DEFAULTS = {"checkpoints": (), "sigma": 1e-4, "draws": 7000, "delta": 0.05, "seed": 0}
OWN_DEFAULTS |= {"recompute": False, "device": "auto", "data_dir": "", "output_dir": ""}


@dataclass(frozen=True)
class OwnParameters:
    """Those of a user's own notebook, which need not declare them all."""

    checkpoints: tuple[int, ...]
    sigma: float
    draws: int
    delta: float
    seed: tuple[int, ...]
    recompute: bool
    device: str
    data_dir: Path | None
    output_dir: Path
    _name: str = field(repr=False)

    @classmethod
    def read(cls, given: Mapping[str, Any]) -> Self:
        if not PLAIN_NAME.fullmatch(name := str(given["_name"])):
            raise refuse("notebook", name, "a name of up to 60 letters, digits, spaces and dashes")
        values = _of_any_run(given := OWN_DEFAULTS | dict(given))
        _check_seeds(values, given)
        sizes = {size: _SIZES[size](size, given[size]) for size in ("sigma", "draws")}
        return cls(**values, **sizes, _name=name)

    @property
    def NOTEBOOK(self) -> str:
        return self._name

    @property
    def dataset(self) -> str:
        """Starts the names of its records."""
        return f"{self._name}-own" if self._name in _TRAINING_POINTS else self._name


RunParameters = ExperimentParameters | AblationParameters | OwnParameters
Parameters = RunParameters | TheoryParameters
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

    return {name: literal(value) for name, value in asdict(params).items() if name != "_name"}


def check_checkpoint(labels: int, training_points: int) -> None:
    if labels > training_points:
        raise refuse("checkpoints", labels, f"at most {training_points}, the training set's size")


def data_folder(value: object) -> Path | None:
    given = path("data_dir", value)
    return given or path("HCNB_DATA", os.environ.get("HCNB_DATA"))


def _output_dir(value: object) -> Path:
    folder = path("output_dir", value) or _files.default_output_dir()
    if folder.exists() and not folder.is_dir():
        raise refuse("output_dir", str(folder), "a folder, not a file")
    return folder


# By notebook. They are kept apart from its parameters, which are part of a user's fingerprint.
_own_values: dict[str, dict[str, Any]] = {}
_HEADING = "# Parameters\n"  # starts both the notebook's own cell and the one papermill injects


def assignments(source: str) -> dict[str, ast.expr]:
    """The names that a cell assigns, each with its expression."""
    found = {}
    for statement in ast.parse(source).body:
        if isinstance(statement, ast.Assign | ast.AnnAssign) and statement.value:
            target = statement.targets[0] if isinstance(statement, ast.Assign) else statement.target
            found[ast.unparse(target)] = statement.value
    return found


def parameters(notebook: str, namespace: Mapping[str, Any]) -> Parameters:
    """A running notebook's parameters, converted and checked.

    papermill passes `1e-4` and `false` as text, and only warns of a misspelt name, which this
    refuses.

    Parameters
    ----------
    notebook : str
        "theory", "mnist", "cifar100", "ablations", or the name of an experiment of your own. That
        has the MNIST notebook's parameters but `dataset` and `epochs`, and may leave any out.
    namespace : mapping
        The notebook's `globals()`. Any global with a parameter's name is that parameter.

    Returns
    -------
    A frozen dataclass with a field for each parameter.

    Examples
    --------
    >>> parameters("theory", {"delta": "1e-2", "trials": 9, "seed": 0, "output_dir": ""}).delta
    0.01
    """
    schema = OF_NOTEBOOK.get(notebook, OwnParameters)
    known = [each.name for each in fields(schema) if each.name != "_name"]
    required = [name for name in known if name not in OPTIONAL]
    # Names come from the history, so that a reader's own variables and a corrected typo do no harm.
    history = enumerate(namespace.get("In", ()))
    cells = {place: [*assignments(cell)] for place, cell in history if cell.startswith(_HEADING)}
    if cells and schema is not OwnParameters:  # an edited copy's cell may add names
        added = [name for cell in cells.values() if {*required} <= {*cell} for name in cell]
        check_names("parameter", cells[max(cells)], dict.fromkeys(known + added))
    elif cells:
        # papermill puts its cell right after the notebook's, which may lack the heading.
        last, before = cells[max(cells)], cells.get(max(cells) - 1, [])
        if not {*before} <= {*last}:
            check_names("parameter", last, dict.fromkeys(before + known))
    if schema is not OwnParameters and (missing := [n for n in required if n not in namespace]):
        raise ValueError(lacks_parameters(notebook, missing))
    params = schema.read({**namespace, "_name": notebook})

    newest = max(cells, default=0)
    declared = os.environ.get(_files.OWN_PARAMETERS, "").split()
    declared += [*cells.get(newest - 1, []), *cells.get(newest, [])]
    own_names = [name for name in declared if name not in known]
    _own_values[params.NOTEBOOK] = _plain_values(namespace, own_names)

    # In a clone, the default folder holds the project's own figures, under names like "figure1".
    is_in_clone = params.output_dir == _files.RECORDS.parent and not namespace.get("output_dir")
    is_shipped = notebook in (*OF_NOTEBOOK, "pretrained")
    if is_in_clone and not is_shipped and IN_JOB not in os.environ:
        return replace(params, output_dir=params.output_dir / "own" / notebook)
    return params


def _plain_values(namespace: Mapping[str, Any], names: list[str]) -> dict[str, Any]:
    """Those of the named values that JSON can hold."""
    values = {}
    for name in names:
        with suppress(KeyError, TypeError, ValueError):
            values[name] = json.loads(json.dumps(namespace[name], allow_nan=False))
    return values


def own_values(params: Parameters) -> dict[str, Any]:
    """The parameters that the running notebook declares beyond hcnb's."""
    return _own_values.get(params.NOTEBOOK, {})


def lacks_parameters(notebook: str, missing: list[str]) -> str:
    return (
        f"{notebook!r} names a shipped notebook, whose parameters include {', '.join(missing)}: "
        "declare those too, or give an experiment of your own another name"
    )
