import torch
from torch import nn


class Wired(nn.Module):
    """A model from a function of itself and its input."""

    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, x):
        return self.function(self, x)


def relu_network(classes):
    return nn.Sequential(nn.Linear(4, 6), nn.ReLU(inplace=True), nn.Linear(6, classes))


def convolutional_network(classes):
    norm = nn.BatchNorm2d(2)
    norm.running_mean.normal_()
    features = nn.Unflatten(1, (1, 2, 2)), nn.Conv2d(1, 2, 2, padding=1), norm, nn.ReLU()
    return nn.Sequential(*features, nn.Flatten(), nn.Dropout(0.5), nn.Linear(18, classes))


def points(count, classes=2):
    return 3 * torch.randn(count, 4), torch.randint(max(2, classes), (count,))
