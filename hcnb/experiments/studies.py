"""Every study that has committed records. To add one, add an entry to `STUDIES`.

A sweep and a user's own study are a `Study` too: selection.py makes them from the parameters.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import product
from typing import TYPE_CHECKING, Self

from hcnb.experiments.settings import (
    PAPER_CHECKPOINTS,
    PRETRAINED_DIGESTS,
    PROFILES,
    Recipe,
    RecordKey,
    Settings,
    Variant,
)

if TYPE_CHECKING:
    from hcnb.experiments.reuse import Call

FIRST_KEY = "v1"  # the names of the committed records leave it out


@dataclass(frozen=True)
class Study:
    """It has a run for each combination of its tuples. The defaults are the paper's."""

    name: str
    checkpoints: tuple[int, ...]
    seeds: tuple[int, ...] = (0,)
    epochs: tuple[int, ...] = (120,)
    sigmas: tuple[float, ...] = (1e-4,)
    draws: int = 7000
    variants: tuple[Variant | None, ...] = (None,)
    recipe: Recipe | None = None  # None stands for the paper's MNIST training

    # A run yields a loss matrix, unless the study names a notebook's function as its `measure`.
    # Only a call that passes this function with this `key` gets the committed records.
    measure: str = ""
    key: str = FIRST_KEY
    call: "Call | None" = None  # of a notebook's own functions, once it has passed them
    kind: str = ""  # ends the names of its measured records; by default its name does
    matrix_draws: int | None = None  # if set, each measured run also gets a loss matrix
    needs_noise_because: str = ""  # if set, the parameter sigma must be above 0

    # A notebook that brings its own data gives its name as `dataset`, and a `digest` of its
    # data and code. Without a `digest`, `dataset` is one of ours.
    dataset: str = "mnist"
    digest: str | None = None
    made_by: str = "paper"  # the shipped parameter file that makes its committed records

    def runs(self, data_digest: str) -> Iterator[Settings]:
        axes = self.variants, self.seeds, self.checkpoints, self.epochs, self.sigmas
        for variant, seed, labels, epochs, sigma in product(*axes):
            yield Settings(
                self.dataset,
                data_digest,
                labels,
                epochs,
                sigma,
                self.draws,
                seed,
                self.recipe,
                variant,
            )

    def record_keys(self, data_digest: str) -> Iterator[RecordKey]:
        for run in self.runs(data_digest):
            if self.matrix_draws:
                yield RecordKey(replace(run, draws=self.matrix_draws))
            if not self.measure:
                yield RecordKey(run)
            else:
                suffix = "" if self.key == FIRST_KEY else f"-{self.key}"
                yield RecordKey(run, (self.kind or self.name) + suffix)

    def without_noise(self) -> Self:
        return replace(self, sigmas=(0.0,), draws=1)

    def first_seed(self) -> Self:
        return replace(self, seeds=self.seeds[:1])

    def control(self) -> Self:
        """The same networks, trained on their labels alone. Only their errors are compared."""
        recipe = self.recipe.supervised() if self.recipe else None
        return replace(self, recipe=recipe).without_noise()


def _by_name(*studies: Study) -> dict[str, Study]:
    return {study.name: study for study in studies}


UNKNOWN_EPOCHS = (0,)  # of a notebook's own training
_THREE_SEEDS = (0, 1, 2)

# What `experiments.study` takes. Most are smaller than the paper's experiment, so that two cores
# can retrain them all.
STUDIES = _by_name(
    Study(
        "sigma",
        checkpoints=(3000,),
        sigmas=(1e-5, 1e-4, 1e-3, 3e-3, 1e-2, 3e-2, 1e-1),
        draws=1000,
        # Past 1e-2 no screen helps, and every draw runs on every point.
        variants=(Variant(points="test"),),
    ),
    Study("draws", checkpoints=(30000,), draws=56000, variants=(Variant(),)),
    Study("m", checkpoints=(500,)),
    Study(
        "architecture",
        checkpoints=(500, 3000, 10000),
        epochs=(40,),
        draws=1000,
        variants=(
            Variant(depth=1),
            Variant(depth=3),
            Variant(depth=5),
            Variant(width=300),
            Variant(width=1200),
            Variant(batch=25),
            Variant(batch=400),
        ),
    ),
    Study("seeds", checkpoints=(500, 3000, 10000), seeds=_THREE_SEEDS),
    Study(
        "epochs",
        checkpoints=(500,),
        seeds=_THREE_SEEDS,
        epochs=(1, 2, 3, 5, 10, 30, 120),
        variants=(Variant(),),
    ).without_noise(),
    Study(
        "baselines",
        checkpoints=PAPER_CHECKPOINTS["mnist"],
        draws=1000,
        kind="baseline",
        measure="measure_baselines",
        matrix_draws=7000,
        needs_noise_because="the KL divergence is infinite at sigma = 0",
    ),
    Study(
        "active",
        checkpoints=(1000,),
        seeds=_THREE_SEEDS,
        epochs=(60,),
        sigmas=(1e-2,),
        draws=200,
        kind="active-2",
        measure="learn_actively",
    ),
    Study(
        "budgets",
        checkpoints=(30000,),
        seeds=_THREE_SEEDS,
        epochs=(5,),
        sigmas=(1e-2,),
        draws=50,
        kind="budgets-shifted",
        measure="try_each_rule",
        key="v2",
    ),
    Study(
        "unseen",
        checkpoints=PAPER_CHECKPOINTS["mnist"],
        epochs=(20,),
        measure="from_n_labels",
    ).without_noise(),
    Study(
        "pac-bayes",
        checkpoints=(*PAPER_CHECKPOINTS["mnist"], 55000),
        epochs=(25,),
        measure="dziugaite_roy",
    ).without_noise(),
    Study(
        "family",
        checkpoints=(10000,),
        epochs=(10,),
        measure="train_family",
    ).without_noise(),
    Study(
        "norms",
        checkpoints=PAPER_CHECKPOINTS["mnist"],
        measure="measure_norms",
    ).without_noise(),
    Study(
        "causes",
        checkpoints=(500, 30000),
        measure="try_each_loss",
    ).without_noise(),
    Study(
        "pretrained-labels",
        checkpoints=PAPER_CHECKPOINTS["cifar100"],
        epochs=UNKNOWN_EPOCHS,
        measure="label_the_pool",
        dataset="pretrained",
        digest=PRETRAINED_DIGESTS["pretrained-labels"],
        made_by="pretrained",
    ).without_noise(),
)

# What `experiments.paper_scale` takes: each network at the paper's four checkpoints.
PAPER_SCALE = _by_name(
    Study("mnist", checkpoints=PAPER_CHECKPOINTS["mnist"], seeds=_THREE_SEEDS),
    Study(
        "cifar100",
        checkpoints=PAPER_CHECKPOINTS["cifar100"],
        seeds=_THREE_SEEDS,
        epochs=(PROFILES["cpu"].epochs,),
        recipe=PROFILES["cpu"],
        dataset="cifar100",
    ),
    Study(
        "pretrained",
        checkpoints=PAPER_CHECKPOINTS["cifar100"],
        epochs=UNKNOWN_EPOCHS,
        dataset="pretrained",
        digest=PRETRAINED_DIGESTS["pretrained"],
        made_by="pretrained",
    ),
)

# Those that the ablations notebook can run, and its parameter `study` can select.
ABLATIONS = {name: study for name, study in STUDIES.items() if study.digest is None}
