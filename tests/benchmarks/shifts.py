"""Choose how the `budgets` study trains, on another task: odd against even digits.

    HCNB_DATA=folder python -m tests.benchmarks.shifts

Never choose these settings on the study's own task, which is digits 0-4 against 5-9.
"""

import math
import time

import numpy as np

import hcnb
from hcnb import experiments
from hcnb.experiments.studies import STUDIES
from tests.benchmarks.measuring import full_data
from tests.notebooks.cells import definitions
from tests.parameters import params_of

BUDGETS = 3  # the smallest ones, which take the least time


def main():
    libraries = {"math": math, "np": np, "hcnb": hcnb, "experiments": experiments}
    params = params_of("paper", "ablations")
    cells = definitions("ablations", "studies", params=params, **libraries)
    data = full_data("mnist")
    is_odd = (data.classes % 2).astype(int)
    run = next(STUDIES["budgets"].runs(data.digest))
    for shift in 1, 2:
        started = time.process_time()
        for goal in list(cells.budgets_up_to(run.labels))[:BUDGETS]:
            outcome = cells.label_towards(goal, "margin", is_odd, run, shift)
            figures = "{labels:,} labels: error {error:.4f}, mean bound {mean_bound:.4f}"
            print(f"A shift of {shift},", figures.format(**outcome))
        print(f"That took {time.process_time() - started:.0f} s", flush=True)


if __name__ == "__main__":
    main()
