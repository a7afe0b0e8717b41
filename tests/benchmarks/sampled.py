"""The whole of `certify(method="sampled")` against the plain method, in one run.

    HCNB_DATA=folder python -m tests.benchmarks.sampled

It uses the largest checkpoints that `hcnb run paper` cached, and trains them if they are missing.
"""

import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch

import hcnb
from hcnb import experiments
from hcnb.experiments import mlp
from hcnb.models.noise import LANES, Stream, lane_states, perturb
from tests.benchmarks.measuring import full_data, plain_seconds_per_draw, show, timed
from tests.parameters import params_of

TARGETS = {"mnist": (600, 0.001), "cifar100": (2000, 0.002)}  # the ratio, and the slack
DRAWS, NOISE_DRAWS = 7000, 500


def seconds_for_the_normals(model):
    """Of all the draws, on every thread, with nothing else to do."""
    mean = np.zeros(sum(weight.numel() for weight in model.parameters()), np.float32)

    def draw_some(_):
        out, std = np.empty_like(mean), np.ones(2 * LANES, np.float32)
        for draw in range(NOISE_DRAWS):
            perturb(lane_states(0, Stream.DRAW, draw), mean, std, out)

    with ThreadPoolExecutor(threads := torch.get_num_threads()) as pool:
        seconds = timed(lambda: [*pool.map(draw_some, range(threads))])[1]
    return seconds * DRAWS / (NOISE_DRAWS * threads)


def compare(name, model, train, full):
    certificate, seconds = timed(hcnb.certify, model, train, full, draws=DRAWS, method="sampled")
    sizes = (4, (256, 512, 1024)) if name == "mnist" else (1, (64, 128))
    plain = DRAWS * plain_seconds_per_draw(hcnb.fit_posterior(model, train), full, *sizes)[1]
    return {
        "network": name,
        "sampled (s)": seconds,
        "plain, scaled (s)": plain,
        "ratio": plain / seconds,
        "normals alone": plain / seconds_for_the_normals(model),
        "slack": certificate.bounds.direct - certificate.error,
    }


def main():
    rows = []
    for name in TARGETS:
        params, data = params_of("paper", name, device="cpu"), full_data(name)
        if name == "mnist":
            net = experiments.train_mlp(mlp.build_mlp(), data, params.checkpoints[-1], params)
        else:
            net = experiments.train_muscle(data, params.checkpoints[-1], params)
        rows.append(compare(name, net.model, net.train, data.full))
    show(rows, ",.5f")
    pairs = zip(rows, TARGETS.values(), strict=True)
    met = all(row["ratio"] >= ratio and row["slack"] <= slack for row, (ratio, slack) in pairs)
    return 0 if met else "A target was missed."


if __name__ == "__main__":
    sys.exit(main())
