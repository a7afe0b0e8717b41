"""`certify` on two models that we did not write, on CIFAR-100's 10,000 test images.

HCNB_DATA=folder python -m tests.benchmarks.resnets torchvision
HCNB_DATA=folder python -m tests.benchmarks.resnets timm   # needs timm, and downloads a model
"""

import sys

import torch
import torchvision
from torch import nn

import hcnb
from tests.benchmarks.measuring import full_data, measured

DRAWS, TARGET_MB = 1000, 2000


def from_torchvision(images, labels):
    """Five passes of SGD. All 11 million weights are perturbed."""
    model = torchvision.models.resnet18(num_classes=100)
    optimiser = torch.optim.SGD(model.parameters(), lr=0.02, momentum=0.9)
    for batch in 5 * [*zip(images.split(100), labels.split(100), strict=True)]:
        optimiser.zero_grad()
        nn.functional.cross_entropy(model(batch[0]), batch[1]).backward()
        optimiser.step()
    return model


def from_timm(images, labels):
    """Pretrained on ImageNet. Only the new head is fitted, and only it is perturbed."""
    import timm

    model = timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=100)
    model.eval().requires_grad_(False)
    head = model.get_classifier().requires_grad_(True)
    with torch.no_grad():
        maps = torch.cat([model.forward_features(part) for part in images.split(100)])
    features, optimiser = maps.mean(dim=(2, 3)), torch.optim.AdamW(head.parameters(), 0.01)
    for _ in range(100):
        optimiser.zero_grad()
        nn.functional.cross_entropy(head(features), labels).backward()
        optimiser.step()
    return model


def main(source):
    torch.manual_seed(0)
    data = full_data("cifar100")
    images, labels = map(torch.from_numpy, data.full)
    images, split = images.permute(0, 3, 1, 2), data.training_points
    fit, count = {"torchvision": (from_torchvision, 1000), "timm": (from_timm, 5000)}[source]
    train, full = (images[:count], labels[:count]), (images[split:], labels[split:])
    certificate, seconds, peak = measured(hcnb.certify, fit(*train), train, full, draws=DRAWS)
    print(f"{certificate}\n{seconds:.0f} s and {peak:.0f} MB (target {TARGET_MB})")
    return 0 if peak < TARGET_MB else "A target was missed."


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
