"""Peak resident memory beyond the data and the libraries, at the paper's scale (Linux only).

HCNB_DATA=folder python -m tests.benchmarks.memory
"""

import sys
import tempfile

import numpy as np

import hcnb
from hcnb.experiments import pipeline
from hcnb.experiments.settings import Settings
from hcnb.matrix import LossMatrix
from tests.benchmarks.measuring import full_data, measured, megabytes
from tests.parameters import params_of

TARGET_MB = 1000


def checkpoint(data, params):
    """Every stage at 30,000 labels. Memory does not depend on the epochs, so there are 5."""
    settings = Settings("mnist", data.digest, 30000, epochs=5, sigma=1e-4, draws=7000, seed=0)
    hcnb.risk_bounds(pipeline.compute_record(data, settings, params)[0].matrix, m=30000)


def worst_matrix(data, _):
    """As at a large sigma: all 70,000 rows vary, and no two are alike."""
    points, draws = len(data.images), 7000
    columns = np.random.default_rng(0).integers(256, size=(draws, points // 8), dtype=np.uint8)
    wrong, misses = np.zeros(points, bool), np.zeros(draws, int)
    hcnb.risk_bounds(LossMatrix._from_columns(wrong, np.arange(points), columns, 0, misses), m=600)


def main():
    with tempfile.TemporaryDirectory() as scratch:
        params = params_of("paper", "mnist", device="cpu", output_dir=scratch)
        data = full_data("mnist")
        print(f"Libraries, and {data.full[0].nbytes / 1e6:.0f} MB of pixels: ", end="")
        print(f"{megabytes('VmRSS'):.0f} MB")
        peaks = []
        for work in (checkpoint, worst_matrix):
            peaks.append(measured(work, data, params)[2])
            print(f"{work.__name__}: {peaks[-1]:.0f} MB more (target {TARGET_MB})")
    return 0 if max(peaks) < TARGET_MB else "A target was missed."


if __name__ == "__main__":
    sys.exit(main())
