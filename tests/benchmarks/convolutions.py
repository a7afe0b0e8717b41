"""The linearised path against the plain one on CIFAR-100, in one run on the same threads.

    HCNB_DATA=folder python -m tests.benchmarks.convolutions

It uses the 10,000-label network that `hcnb run paper` cached, and trains it if it is missing.
"""

import sys

import numpy as np

import hcnb
from hcnb import experiments
from hcnb.experiments import pipeline
from tests.benchmarks.measuring import (
    disagreements,
    full_data,
    measured,
    plain_seconds_per_draw,
)
from tests.parameters import params_of
from tests.reference import plain_margins

TARGET_RATIO, TARGET_MB = 150, 2000
PLAIN_DRAWS, WATCHED_DRAWS, WATCHED_OUTSIDE = 4, 500, 100


def main():
    params = params_of("paper", "cifar100", device="cpu")
    data = full_data("cifar100")
    net = experiments.train_muscle(data, params.checkpoints[-1], params)
    _, hessian, hessian_mb = measured(hcnb.diagonal_hessian, net.model, net.train)
    posterior = hcnb.fit_posterior(net.model, net.train, params.sigma)
    matrix, fast, matrix_mb = measured(hcnb.loss_matrix, posterior, data.full, params.draws)
    print(f"Hessian: {hessian:.0f} s, {hessian_mb:.0f} MB\n{matrix}", flush=True)
    margins, plain = plain_seconds_per_draw(posterior, data.full, PLAIN_DRAWS, (32, 64, 128, 256))
    ratio = plain * params.draws / fast
    print(
        f"Loss matrix: {fast:.0f} s and {matrix_mb:.0f} MB (target {TARGET_MB}), against "
        f"{plain * params.draws:,.0f} s plain (scaled): {ratio:.0f} times (target {TARGET_RATIO})",
        flush=True,
    )

    # The linear model can be wrong on the points that flip, and the screen just outside them.
    distance, losses = abs(pipeline.predictions(net.model, data.full).margins), np.asarray(matrix)
    distance[matrix._varying] = 0
    watched = np.argsort(distance)[: len(matrix._varying) + WATCHED_OUTSIDE]
    draws = np.linspace(0, params.draws - 1, WATCHED_DRAWS).astype(int).tolist()
    near = plain_margins(posterior, [part[watched] for part in data.full], draws, batch=128)
    differ = disagreements(losses[:, :PLAIN_DRAWS], margins)
    differ += disagreements(losses[np.ix_(watched, draws)], near)
    print(f"{differ} of {margins.size:,} + {near.size:,} entries differ")
    within = hessian < fast and hessian_mb + matrix_mb < TARGET_MB
    return 0 if ratio >= TARGET_RATIO and within and not differ else "A target was missed."


if __name__ == "__main__":
    sys.exit(main())
