"""Slow, obvious versions of the fast paths, for tests and benchmarks."""

import copy

import torch
from torch import nn

from hcnb.models.batch import Batch, logits
from hcnb.models.noise import Stream, lane_states, perturb
from hcnb.models.replica import copy_model


def drawn_model(posterior, seed, draw):
    """A fresh model, given the draw's weights in train mode and then put in eval mode."""
    model = copy_model(posterior._model)
    model.train()
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    mean = torch.cat([weight.detach().flatten() for weight in weights])
    std = torch.cat([std.flatten() for std in posterior.std.values()])
    theta = torch.empty_like(mean, device="cpu")
    states = lane_states(seed, Stream.DRAW, draw)
    perturb(states, mean.cpu().numpy(), std.cpu().numpy(), theta.numpy())
    nn.utils.vector_to_parameters(theta.to(mean.device), weights)
    model.eval()
    return model


@torch.no_grad()
def plain_margins(posterior, data, draws, seed=0, batch=1024):
    """N x J: every point on every one of the given draws."""
    inputs, labels = (torch.as_tensor(part) for part in data)
    columns = []
    for draw in draws:
        model = drawn_model(posterior, seed, draw)
        outputs = torch.cat([logits(model, Batch.of(part)) for part in inputs.split(batch)])
        if outputs.shape[1] == 1:
            outputs = torch.cat([torch.zeros_like(outputs), outputs], dim=1)
        is_true = nn.functional.one_hot(labels, outputs.shape[1]).bool()
        columns.append(outputs[is_true] - outputs.masked_fill(is_true, -torch.inf).amax(dim=1))
    return torch.stack(columns, dim=1).numpy()


def autograd_hessian_diagonal(model, data):
    """The true diagonal, one second derivative at a time."""
    model = copy.deepcopy(model).eval()
    outputs = model(data[0])
    if outputs.shape[1] == 1:
        outputs = torch.cat([torch.zeros_like(outputs), outputs], dim=1)
    loss = nn.functional.cross_entropy(outputs, data[1])
    diagonal = {}
    for name, weight in model.named_parameters():
        (slope,) = torch.autograd.grad(loss, weight, create_graph=True)
        second = [
            torch.autograd.grad(entry, weight, retain_graph=True)[0].flatten()[i]
            for i, entry in enumerate(slope.flatten())
        ]
        diagonal[name] = torch.stack(second).view_as(weight)
    return diagonal


def gauss_newton_diagonal(model, inputs):
    """sum_c p_c (d log p_c / d theta)^2, one point and one class at a time."""
    weights = dict(model.eval().named_parameters())
    diagonal = {name: torch.zeros_like(weight) for name, weight in weights.items()}
    for point in inputs:
        for log_p in model(point[None])[0].log_softmax(dim=0):
            slopes = torch.autograd.grad(log_p, list(weights.values()), retain_graph=True)
            for name, slope in zip(weights, slopes, strict=True):
                diagonal[name] += log_p.detach().exp() * slope**2 / len(inputs)
    return diagonal
