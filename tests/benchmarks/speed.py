"""The fast paths against the plain ones on full MNIST, in one run on the same threads.

    HCNB_DATA=folder python -m tests.benchmarks.speed

It uses the networks that `hcnb run paper` cached, and trains them if they are missing.
"""

import sys

import numpy as np
import torch

import hcnb
from hcnb import experiments
from hcnb.coreset import plain_frank_wolfe
from hcnb.experiments import mlp, pipeline
from tests.benchmarks.measuring import disagreements, full_data, plain_seconds_per_draw, show, timed
from tests.parameters import params_of
from tests.reference import plain_margins

LOSS_MATRIX_TARGET, FRANK_WOLFE_TARGET = 200, 250
PLAIN_DRAWS, DENSE_ITERATIONS, WATCHED_POINTS = 8, 2000, 64


def compare_loss_matrices(data, labels, params):
    trained = experiments.train_mlp(mlp.build_mlp(), data, labels, params)
    posterior = hcnb.fit_posterior(trained.model, trained.train, params.sigma)
    matrix, fast = timed(hcnb.loss_matrix, posterior, data.full, params.draws)
    margins, plain = plain_seconds_per_draw(
        posterior, data.full, PLAIN_DRAWS, (256, 512, 1024, 2048)
    )
    losses = np.asarray(matrix)
    # A miss is likeliest just outside the points that flip, so those are checked on every draw.
    distance = abs(pipeline.predictions(trained.model, data.full).margins)
    distance[matrix._varying] = np.inf
    watched = np.argsort(distance)[:WATCHED_POINTS]
    near = plain_margins(posterior, [part[watched] for part in data.full], range(params.draws))
    return matrix, {
        "labels": labels,
        "screened (s)": fast,
        "plain, scaled (s)": plain * params.draws,
        "ratio": plain * params.draws / fast,
        "entries compared": margins.size + near.size,
        "differ": disagreements(losses[:, :PLAIN_DRAWS], margins)
        + disagreements(losses[watched], near),
    }


def compare_frank_wolfe(matrix, m):
    losses = np.asarray(matrix)
    nonzero = losses[losses.any(axis=1)].astype(float)
    p = np.full(len(nonzero), 1 / len(losses))
    coreset, fast = timed(hcnb.frank_wolfe, matrix, m)
    (_, residuals), dense = timed(plain_frank_wolfe, nonzero, DENSE_ITERATIONS, p)
    dense *= len(coreset.residuals) / len(residuals)
    difference = abs(coreset.residuals[: len(residuals)] / residuals - 1).max()
    print(
        f"Frank-Wolfe, {len(coreset.residuals):,} iterations on {len(nonzero):,} nonzero rows: "
        f"{fast:.3f} s against {dense:.1f} s dense (scaled): {dense / fast:.0f} times "
        f"(target {FRANK_WOLFE_TARGET}); residuals agree to a relative {difference:.0e}"
    )
    return dense / fast >= FRANK_WOLFE_TARGET and difference < 1e-6


def main():
    params = params_of("paper", "mnist", device="cpu")
    data = full_data("mnist")
    print(f"{torch.get_num_threads()} threads, torch {torch.__version__}")
    matrices, rows = zip(
        *(compare_loss_matrices(data, labels, params) for labels in params.checkpoints), strict=True
    )
    show(rows, ",.1f")
    ratio = sum(r["plain, scaled (s)"] for r in rows) / sum(r["screened (s)"] for r in rows)
    print(f"Loss matrices together: {ratio:.0f} times (target {LOSS_MATRIX_TARGET})")
    frank_wolfe_met = compare_frank_wolfe(matrices[-1], params.checkpoints[-1])
    met = frank_wolfe_met and ratio >= LOSS_MATRIX_TARGET and not any(r["differ"] for r in rows)
    return 0 if met else "A target was missed."


if __name__ == "__main__":
    sys.exit(main())
