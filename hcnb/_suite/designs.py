"""What each ablation trains and draws. The sizes keep all of them under 90 minutes on two cores."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import product
from typing import Any, Self

from hcnb._suite.records import Settings, Variant

AXES = {"depth": (1, 3, 5), "width": (300, 600, 1200), "batch": (25, 100, 400)}
_CHANGES: list[dict[str, Any]] = [{axis: value} for axis in AXES for value in AXES[axis]]
_SHAPES = dict.fromkeys(Variant(**change) for change in _CHANGES)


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
        """A study keeps the epochs or sigmas that it is about, and one network stays one."""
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

    def companion(self, settings: Settings) -> Settings | None:
        return replace(settings, draws=self.matrix_draws) if self.matrix_draws else None

    def runs(self, dataset: str, digest: str) -> Iterator[Settings]:
        axes = self.variants, self.seeds, self.checkpoints, self.epochs, self.sigmas
        for variant, seed, labels, epochs, sigma in product(*axes):
            yield Settings(dataset, digest, labels, epochs, sigma, self.draws, seed, None, variant)


DESIGNS = {
    # Past 1e-2 no screen helps, and every draw runs on every point.
    "sigma": Design(
        (3000,),
        sigmas=(1e-5, 1e-4, 1e-3, 3e-3, 1e-2, 3e-2, 1e-1),
        draws=1000,
        variants=(Variant(points="test"),),
    ),
    "draws": Design((30000,), draws=56000, variants=(Variant(),)),
    "m": Design((500,)),
    "architecture": Design((500, 3000, 10000), epochs=(40,), draws=1000, variants=(*_SHAPES,)),
    "seeds": Design((500, 3000, 10000), seeds=(0, 1, 2)),
    "epochs": Design(
        (500,), (0, 1, 2), (1, 2, 3, 5, 10, 30, 120), (0.0,), draws=1, variants=(Variant(),)
    ),
    "baselines": Design(
        (500, 3000, 10000, 30000), draws=1000, measures="baseline", matrix_draws=7000
    ),
    "active": Design((1000,), (0, 1, 2), (60,), (1e-2,), draws=200, measures="active"),
}
