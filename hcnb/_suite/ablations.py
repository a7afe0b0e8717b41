"""Each ablation's runs, as the parameters ask for them or as they are committed."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from hcnb._maths.strata import Stratum, most_errors
from hcnb._suite import digits, experiment, store
from hcnb._suite.designs import DESIGNS, Design
from hcnb._suite.experiment import Checkpoint
from hcnb._suite.parameters import AblationParameters
from hcnb._suite.records import Settings
from hcnb._suite.tables import rounded_up


@dataclass(frozen=True, eq=False)
class Measured:
    """A run that yields numbers instead of a loss matrix. docs/formats.md lists them."""

    settings: Settings
    values: dict[str, Any]
    source: str
    checkpoint: Checkpoint | None  # the coreset bounds on the same network


def runs(params: AblationParameters) -> dict[str, list[Any]]:
    """For each selected study, its `Checkpoint`s or its `Measured`s."""
    found = store.Store(params)

    def checkpoint(settings: Settings) -> Checkpoint:
        return Checkpoint(*found.record(settings), params.delta)

    return {
        name: _gather(design, params.dataset, found.digest, checkpoint, found.measurements)
        for name, design in params.designs.items()
    }


def committed(params: AblationParameters, name: str) -> list[Any]:
    """A study at its own sizes, from the records."""

    def measurements(study: str, settings: Settings) -> tuple[dict[str, Any], str]:
        for values in store.measurements(study, settings, params.output_dir):
            return values, "recorded"
        raise store.missing(settings)

    checkpoint = partial(experiment.recorded, params)
    return _gather(DESIGNS[name], "mnist", digits.OFFICIAL_DIGEST, checkpoint, measurements)


def _gather(
    design: Design,
    dataset: str,
    digest: str,
    checkpoint: Callable[[Settings], Checkpoint],
    measurements: Callable[[str, Settings], tuple[dict[str, Any], str]],
) -> list[Any]:
    def run(settings: Settings) -> Checkpoint | Measured:
        if not design.measures:
            return checkpoint(settings)
        beside = design.companion(settings)
        values, source = measurements(design.measures, settings)
        return Measured(settings, values, source, checkpoint(beside) if beside else None)

    return [run(settings) for settings in design.runs(dataset, digest)]


def audited_rounds(runs: list[Measured], delta: float) -> list[dict[str, Any]]:
    """A row for each seed, strategy and round of active learning, with its audit's bound."""

    def bound(found: dict[str, Any], points: int) -> float:
        unknown = most_errors([Stratum(**stratum) for stratum in found["strata"]], delta)
        return rounded_up((found["known_errors"] + unknown) / points)

    return [
        {"seed": run.settings.seed, "strategy": strategy, **found}
        | {"bound": bound(found, run.values["points"])}
        for run in runs
        for strategy, rounds in run.values["rounds"].items()
        for found in rounds
    ]
