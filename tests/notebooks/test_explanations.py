"""The norm-based term and the three losses, as the ablations notebook writes them."""

import copy

import pytest
import torch
from torch import nn

from tests.notebooks.cells import definitions

notebook = definitions("ablations", "explanations", torch=torch, nn=nn)


def test_the_spectral_complexity_of_two_diagonal_layers():
    initial = nn.Sequential(nn.Linear(2, 2), nn.ReLU(), nn.Linear(2, 2)).requires_grad_(False)
    for layer in initial[::2]:
        layer.weight.copy_(torch.eye(2))
    network = copy.deepcopy(initial)
    network[0].weight.copy_(torch.diag(torch.tensor([4.0, 2.0])))
    network[2].weight.copy_(torch.diag(torch.tensor([1.0, -2.0])))
    expected = 4 * 2 * ((4 / 4) ** (2 / 3) + (3 / 2) ** (2 / 3)) ** (3 / 2)
    assert notebook.spectral_complexity(network, initial) == pytest.approx(expected)


def test_the_two_cross_entropies_differ_only_where_the_probability_is_clipped():
    logits, labels = torch.tensor([-2.0, 0.5, 3.0]), torch.tensor([0.0, 1.0, 0.0])
    usual = nn.functional.binary_cross_entropy_with_logits(logits, labels)
    torch.testing.assert_close(notebook.LOSSES["labels 0 and 1"](logits, labels), usual)
    unclipped, clipped = (
        notebook.LOSSES[f"labels ±1, {way}"] for way in ("from logits", "clipped")
    )
    torch.testing.assert_close(unclipped(logits, labels), clipped(logits, labels))
    far = torch.tensor([-1000.0])
    assert unclipped(far, labels[:1]) == -1000 and clipped(far, labels[:1]) > -17
