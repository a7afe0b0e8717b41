"""Dziugaite and Roy's bound, as the ablations notebook writes it."""

import math

import numpy as np
import pytest
import torch
from scipy import optimize, special
from torch import nn
from torch.distributions import Normal, kl_divergence

from tests.notebooks.cells import definitions

notebook = definitions("ablations", "pac-bayes", torch=torch, nn=nn)
baselines = definitions("ablations", "baselines", np=np, optimize=optimize, special=special)
PRIOR_STD = 0.3


def noisy_layers(*sizes):
    dense = [nn.Linear(*pair) for pair in zip(sizes, (*sizes[1:], 1), strict=True)]
    return nn.ModuleList(notebook.NoisyLinear(layer, PRIOR_STD) for layer in dense)


@pytest.fixture
def layers():
    torch.manual_seed(0)
    layers = noisy_layers(3, 5, 4).requires_grad_(False)
    for layer in layers:
        layer.shift.normal_(std=2)
        layer.log_scale.normal_(std=0.5)
    return layers


def posterior_of(layer):
    return Normal(layer.prior_mean + PRIOR_STD * layer.shift, PRIOR_STD * layer.log_scale.exp())


def test_the_divergence_is_torchs(layers):
    terms = [kl_divergence(posterior_of(it), Normal(it.prior_mean, PRIOR_STD)) for it in layers]
    torch.testing.assert_close(notebook.divergence(layers), sum(map(torch.sum, terms)))


def test_drawing_the_outputs_gives_the_risk_of_drawing_the_weights(layers):
    draws = 100_000
    risks = []
    for point, label in zip(2 * torch.randn(6, 3), torch.tensor([0, 1] * 3), strict=True):
        values = point.expand(draws, -1)
        for layer in layers:
            weights = posterior_of(layer).sample((draws,))
            outputs = (weights[..., :-1] @ values[..., None])[..., 0] + weights[..., -1]
            values = outputs.relu()
        risks.append(float(((outputs[:, 0] > 0) != label).float().mean()))
        found = notebook.sampled_risk(layers, point[None], label[None], draws)
        assert found == pytest.approx(risks[-1], abs=0.008)
    assert np.ptp(risks) > 0.3


def test_the_bound_pays_for_the_sampled_risk_and_for_the_priors_width():
    bound = baselines.optimised_bound(0.06, 10_000, 4000, 55_000, 0.05)
    q = optimize.brentq(lambda x: 10_000 * baselines.kl(0.06, x) - math.log(500), 0.06, 0.9)
    spent = 55_000 * baselines.kl(q, bound) - 4000
    assert spent == pytest.approx(math.log(2 * math.sqrt(55_000) * 100 / 0.04), abs=1e-3)


def test_the_bound_covers_a_posterior_that_has_learned_random_labels():
    """Its risk on unseen data is a half, however well it fits its training points."""
    torch.manual_seed(0)
    x, y = torch.randn(60, 200), torch.randint(2, (60,))
    layers = noisy_layers(200)
    notebook.optimise_posterior(layers, x, y, steps=300)
    risk = notebook.sampled_risk(layers, x, y, 20_000)
    divergence = notebook.divergence(layers).item()
    assert risk < 0.42 and divergence > 1
    assert 0.5 < baselines.optimised_bound(risk, 20_000, divergence, 60, 0.05) < 1
