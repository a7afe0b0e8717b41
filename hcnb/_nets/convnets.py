"""The CIFAR-100 networks. They take images shaped (points, height, width, channels)."""

import torch
from torch import Tensor, nn
from torch.nn.utils.parametrizations import weight_norm

from hcnb._nets.isolation import isolated
from hcnb._nets.noise import Stream, generator


class _ChannelsFirst(nn.Module):
    """Only a view: the memory stays channels-last, on which convolutions run fastest."""

    def forward(self, images: Tensor) -> Tensor:
        return images.permute(0, 3, 1, 2)


def _small(channels: int, classes: int) -> list[nn.Module]:
    def block(convolution: nn.Conv2d, pool: bool) -> list[nn.Module]:
        pooling = [nn.MaxPool2d(2)] if pool else []  # before the norm, where it saves the most
        return [convolution, *pooling, nn.BatchNorm2d(convolution.out_channels), nn.ReLU(True)]

    return [
        *block(nn.Conv2d(channels, 32, 4, stride=2, padding=1, bias=False), pool=False),
        *block(nn.Conv2d(32, 64, 3, padding=1, bias=False), pool=True),
        *block(nn.Conv2d(64, 128, 3, padding=1, bias=False), pool=True),
        *block(nn.Conv2d(128, 128, 3, padding=1, bias=False), pool=False),
        *block(nn.Conv2d(128, 384, 1, bias=False), pool=False),
        *(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(384, classes)),
    ]


def _thirteen_layers(channels: int, classes: int) -> list[nn.Module]:
    """The usual network of semi-supervised work (Laine and Aila, 2017)."""

    def block(inputs: int, outputs: int, size: int = 3, padding: int = 1) -> list[nn.Module]:
        convolution = weight_norm(nn.Conv2d(inputs, outputs, size, padding=padding))
        return [convolution, nn.BatchNorm2d(outputs), nn.LeakyReLU(0.1, inplace=True)]

    layers = []
    for inputs, width in (channels, 128), (128, 256):
        layers += [*block(inputs, width), *block(width, width), *block(width, width)]
        layers += [nn.MaxPool2d(2), nn.Dropout(0.5)]
    layers += [*block(256, 512, padding=0), *block(512, 256, 1, 0), *block(256, 128, 1, 0)]
    return [*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), weight_norm(nn.Linear(128, classes))]


NETWORKS = {"small": _small, "13-layer": _thirteen_layers}


def initial_convnet(name: str, channels: int, classes: int, seed: int) -> nn.Sequential:
    with isolated():
        weights_seed = int(generator(seed, Stream.INITIAL_WEIGHTS).integers(2**63))
        torch.default_generator.manual_seed(weights_seed)
        return nn.Sequential(_ChannelsFirst(), *NETWORKS[name](channels, classes))
