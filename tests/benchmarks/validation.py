"""Score changes to the CPU recipe on 5,000 training images. The test split is never read.

    HCNB_DATA=folder python -m tests.benchmarks.validation LABELS '{}' '{epochs: 2, cutout: 0}'

The validation images are left out of the unlabelled ones too.
"""

import sys
import time
from dataclasses import replace

import numpy as np
import torch
import yaml

from hcnb.experiments import mlp, muscle
from hcnb.experiments.settings import PROFILES
from hcnb.models.points import read_points
from hcnb.models.replica import Replica
from hcnb.plumbing.files import Snapshot
from tests.benchmarks.measuring import full_data

VALIDATION_POINTS = 5000


def main(labels, *changes):
    data = full_data("cifar100")
    order = mlp.nested_subset(data.training_points, data.training_points, seed=0)
    images, classes = (torch.from_numpy(part[order]) for part in data.full)
    del data
    labelled = images[: int(labels)], classes[: int(labels)]
    held_out = images[-VALIDATION_POINTS:], classes[-VALIDATION_POINTS:]
    for change in changes:
        recipe, started = replace(PROFILES["cpu"], **yaml.safe_load(change)), time.monotonic()
        model = muscle.initial_convnet(recipe.network, 3, 100, seed=0)
        terms = muscle.train(model, labelled, images[:-VALIDATION_POINTS], recipe, 0, Snapshot())
        error = np.mean(read_points(model, held_out).margins(Replica(model)) <= 0)
        print(
            f"{labels} labels, {change}: error {error:.4f} in {time.monotonic() - started:.0f} s; "
            f"last terms {np.round(terms[-50:].mean(axis=0), 3)}",
            flush=True,
        )


if __name__ == "__main__":
    main(*sys.argv[1:])
