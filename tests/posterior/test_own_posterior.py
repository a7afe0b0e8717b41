import numpy as np
import pytest
import torch
from scipy.special import ndtr
from torch import nn

import hcnb
from tests.posterior.models import convolutional_network, points, relu_network
from tests.posterior.test_losses import assert_same_apart_from_rounding
from tests.reference import plain_margins


def uneven_widths(model):
    """They span four powers of ten, and a third are 0. The names come in reverse order."""
    return {
        name: 10 ** (4 * torch.rand_like(weight) - 6) * (torch.rand_like(weight) < 2 / 3)
        for name, weight in reversed(list(model.named_parameters()))
    }


@pytest.mark.parametrize("build", [relu_network, convolutional_network])
def test_the_screen_matches_the_obvious_loop(build):
    model, data = build(5), points(2000, 5)
    posterior = hcnb.fit_posterior(model, data, std=uneven_widths(model))
    matrix = hcnb.loss_matrix(posterior, data, 100)
    assert_same_apart_from_rounding(matrix, plain_margins(posterior, data, range(100)))
    assert len(matrix._varying) > 3 and matrix.audit_size == 16


def test_a_linear_models_risk_is_its_closed_form():
    model = nn.Linear(4, 1)
    inputs, labels = points(300)
    widths = np.array([[0.0, 0.01, 0.3, 0.1]])
    posterior = hcnb.fit_posterior(model, std={"bias": 0.02, "weight": widths})
    margins = ((2 * labels - 1) * model(inputs)[:, 0]).detach().numpy()
    chances = ndtr(-margins / np.sqrt(inputs.numpy() ** 2 @ widths[0] ** 2 + 0.02**2))
    matrix = hcnb.loss_matrix(posterior, (inputs, labels), 1000)
    assert np.asarray(matrix).mean(axis=1) == pytest.approx(chances, abs=0.06)
    assert hcnb.risk_bounds(matrix, 5).direct >= chances.mean()
    assert posterior.sigma == pytest.approx(0.3)


def test_the_widths_are_copied_and_swags_floor_is_no_noise():
    model = nn.Linear(2, 1, bias=False)
    model.weight.data.fill_(5)
    widths = torch.tensor([[1e-15, 0.5]])
    posterior = hcnb.fit_posterior(model, std={"weight": widths})
    widths += 1
    assert posterior.std["weight"].tolist() == [[0, 0.5]]
    assert (posterior.draw(0).weight == 5).tolist() == [[True, False]]


@pytest.mark.parametrize(
    "arguments, message",
    [
        ({"std": 0.1}, "a dict"),
        ({"std": {"weight": 0.1}}, "lacks 'bias'"),
        ({"std": {"weight": 0.1, "bias": 0, "bais": 0}}, "'bais', which is no trainable"),
        ({"std": {"weight": torch.ones(2), "bias": 0}}, r"shape \(2,\).* \(3, 2\)"),
        ({"std": {"weight": 0.1, "bias": [0, -1, 0]}}, r"std\['bias'\] contains -1"),
        ({"std": {"weight": np.nan, "bias": 0}}, "contains nan"),
        ({"std": {"weight": 1e300, "bias": 0}}, "must be finite"),
        ({"std": {"weight": 0.1, "bias": 0}, "sigma": 0.1}, "left out where std is given"),
        ({}, "training points, unless std"),
    ],
)
def test_bad_widths_are_named(arguments, message):
    with pytest.raises(ValueError, match=message):
        hcnb.fit_posterior(nn.Linear(2, 3), **arguments)
