"""Models that keep state, from real libraries, against a fresh copy for each draw.

    pip install timm loralib peft && python -m tests.benchmarks.real_models

They have random weights, so nothing is downloaded.
"""

import sys

import loralib
import numpy as np
import peft
import timm
import torch
from torch import nn
from torch.nn.utils import parametrizations, prune

import hcnb
from tests.benchmarks.measuring import disagreements
from tests.reference import plain_margins

DRAWS = 12


def dense(first=nn.Linear):
    return nn.Sequential(first(8, 16), nn.ReLU(), nn.Linear(16, 3))


def only_adapters():
    model = dense(lambda *sizes: loralib.Linear(*sizes, r=2))
    loralib.mark_only_lora_as_trainable(model)
    return model


def with_peft(**options):
    return peft.get_peft_model(dense(), peft.LoraConfig(r=2, target_modules=["0"], **options))


def levit():
    model = timm.create_model("levit_128s", img_size=64, num_classes=3)
    for name, weight in model.named_parameters():  # the cached ones alone, so that they must count
        weight.requires_grad_("attention_biases" in name)
        if name.endswith("bn.weight"):
            nn.init.ones_(weight)
    for layer in model.modules():
        layer.momentum = None  # so that one batch sets batch norm's statistics
    torch.no_grad()(model.train())(torch.randn(64, 3, 64, 64))
    return model


MODELS = {  # name: (a new model, the shape of a point, sigma)
    "timm LeViT": (levit, (3, 64, 64), 3.0),
    "loralib": (only_adapters, (8,), 0.3),
    "peft LoRA": (with_peft, (8,), 0.1),
    "peft DoRA": (lambda: with_peft(use_dora=True), (8,), 0.1),
    "spectral norm": (
        lambda: dense(lambda *sizes: parametrizations.spectral_norm(nn.Linear(*sizes))),
        (8,),
        0.1,
    ),
    "pruned": (
        lambda: dense(lambda *sizes: prune.l1_unstructured(nn.Linear(*sizes), "weight", 0.5)),
        (8,),
        0.1,
    ),
}


def main():
    is_right = True
    for name, (build, shape, sigma) in MODELS.items():
        torch.manual_seed(0)
        model, inputs = build(), torch.randn(200, *shape)
        model.eval()
        with torch.no_grad():  # this fills any cache, as a user's own evaluation would
            data = inputs, model(inputs).argmax(dim=1)
        posterior = hcnb.fit_posterior(model, (inputs[:8], data[1][:8]), sigma)
        losses = np.asarray(hcnb.loss_matrix(posterior, data, DRAWS))
        margins = plain_margins(posterior, data, range(DRAWS))
        differ = disagreements(losses, margins)
        print(f"{name}: risk {losses.mean():.4f}; {differ} of {losses.size:,} entries differ")
        is_right &= losses.any() and not differ
    return 0 if is_right else "A loss matrix differs from the slow loop's, or shows no noise."


if __name__ == "__main__":
    sys.exit(main())
