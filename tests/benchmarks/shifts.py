"""Choose how the `budgets` study trains, on another task: odd against even digits.

    HCNB_DATA=folder python -m tests.benchmarks.shifts

Never choose these settings on the study's own task, which is digits 0-4 against 5-9.
"""

import sys
import time

import torch

from hcnb.experiments.studies import budgets
from hcnb.experiments.studies.budgets import TRAINING
from hcnb.experiments.studies.table import STUDIES
from tests.benchmarks.measuring import full_data

CANDIDATES = {
    "one pixel": TRAINING._replace(shift=1),
    "two pixels": TRAINING._replace(shift=2),
}
BUDGETS = 3  # the smallest ones, which take the least time


def main(names):
    data = full_data("mnist")
    is_odd = (data.classes % 2).astype(int)
    settings = next(STUDIES["budgets"].runs(data.digest))
    goals = budgets.goals_of(settings.labels, "margin")[:BUDGETS]
    for name in names:
        started = time.process_time()
        learner = budgets.Learner(data.full[0], settings, torch.device("cpu"), CANDIDATES[name])
        for outcome in budgets.run_goals(learner, is_odd, "margin", goals):
            figures = "{labels:,} labels: error {error:.4f}, mean bound {mean_bound:.4f}"
            print(name, figures.format(**outcome))
        print(name, f"took {time.process_time() - started:.0f} s", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:] or CANDIDATES)
