"""The numbers behind the figures, as text tables."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict
from typing import Any

from tabulate import tabulate

from hcnb._maths.bounds import GUARANTEES, Bounds
from hcnb._suite.experiment import Checkpoint

NAMES = {
    "eer": "EER",
    "first_term": "first term",
    "bound_1": "bound I",
    "bound_2": "bound II",
    "split": "split",
    "direct": "direct",
}


def show(rows: Iterable[Mapping[str, Any]], digits: str = ".4f") -> None:
    """Print dictionaries as a table; `digits` formats the floats."""

    def text(value: Any) -> str:
        if isinstance(value, float):
            return format(value, digits)
        return f"{value:,}" if type(value) is int else str(value)

    cells = [{name: text(value) for name, value in row.items()} for row in rows]
    print(tabulate(cells, headers="keys", disable_numparse=True, stralign="right"))


def rounded_up(bound: float) -> float:
    """So that it still holds as printed."""
    return math.ceil(bound * 1e4) / 1e4


def risks(bounds: Bounds) -> dict[str, float]:
    """By printed name, with the four bounds rounded up."""
    values = {name: getattr(bounds, name) for name in NAMES}
    values |= {name: rounded_up(values[name]) for name in GUARANTEES}
    return {NAMES[name]: value for name, value in values.items()}


def show_bounds(checkpoints: Sequence[Checkpoint]) -> None:
    has_seeds = len({c.settings.seed for c in checkpoints}) > 1
    show(
        {
            **({"seed": c.settings.seed} if has_seeds else {}),
            "labels": c.labels,
            **risks(c.bounds),
            "coreset": c.bounds.coreset.size,
            "matrix": c.source,
        }
        for c in checkpoints
    )


def show_constants(checkpoints: Sequence[Checkpoint]) -> None:
    rows = [
        {
            "m": checkpoint.labels,
            **asdict(constants := checkpoint.bounds.constants),
            "1 - beta^2": -math.expm1(2 * constants.log_beta),
            "rate(m)": constants.rate(checkpoint.labels),
            "residual": checkpoint.bounds.coreset.residual,
        }
        for checkpoint in checkpoints
    ]
    show(rows, ".3g")


def show_networks(checkpoints: Sequence[Checkpoint]) -> None:
    show(
        {
            "labels": checkpoint.labels,
            "error": (network := checkpoint.record.network)["error"],
            "training error": network["training_error"],
            "test error": network["test_error"],
            "largest H": f"{network['largest_hessian']:.1e}",
            "weights narrowed": f"{network['share_narrowed']:.0%}",
            "audit misses": int(checkpoint.record.matrix.misses.sum()),
            "allowance": f"{checkpoint.bounds.allowance:.5f}",
        }
        for checkpoint in checkpoints
    )


def show_control(checkpoints: Sequence[Checkpoint], controls: Sequence[Checkpoint]) -> None:
    show(
        {
            "labels": ours.labels,
            "test error": (error := ours.record.network["test_error"]),
            "supervised only": (alone := control.record.network["test_error"]),
            "difference": f"{error - alone:+.4f}",
            "control": control.source,
        }
        for ours, control in zip(checkpoints, controls, strict=True)
    )
