import numpy as np
import pytest
import torch
from torch import nn

import hcnb
from tests.posterior.models import Wired, convolutional_network, points, relu_network
from tests.reference import autograd_hessian_diagonal, gauss_newton_diagonal


@pytest.mark.parametrize("labels", [[0, 1], [-1, 1], [False, True], [0.0, 1.0], [-1, -1]])
@pytest.mark.parametrize("shape", [(2,), (2, 1)])
def test_one_logit_with_any_spelling_of_the_labels(labels, shape):
    model = nn.Linear(1, 1)
    nn.init.zeros_(model.weight), nn.init.zeros_(model.bias)
    data = torch.tensor([[1.0], [2.0]]), torch.tensor(labels).view(shape)
    hessian = hcnb.diagonal_hessian(model, data)
    assert (hessian["weight"].item(), hessian["bias"].item()) == (0.625, 0.25)


def test_a_residual_link():
    model = Wired(lambda self, x: x + torch.relu(self.w * x), w=nn.Parameter(torch.ones(1)))
    hessian = hcnb.diagonal_hessian(model, ([[1.0]], [1]))
    assert hessian["w"].item() == pytest.approx(0.104994, abs=1e-6)


@pytest.mark.parametrize("build", [relu_network, convolutional_network])
@pytest.mark.parametrize("classes", [1, 3])
def test_relu_networks_get_the_true_hessian(build, classes):
    model, data = build(classes), points(1100, classes)
    expected = autograd_hessian_diagonal(model, data)
    torch.testing.assert_close(hcnb.diagonal_hessian(model, data), expected, rtol=1e-4, atol=1e-6)


def twice(self, x):
    return self.a(self.a(x).tanh())


def tied_outside_the_layer(self, x):
    return self.a(x).tanh() @ self.a.weight


def over_a_sequence(self, x):
    return self.a(torch.stack([x, x.sin()], dim=1)).tanh().mean(dim=1)


def with_an_unused_call(self, x):
    self.a(2 * x)
    return self.a(x)


@pytest.mark.parametrize(
    "wiring", [twice, tied_outside_the_layer, over_a_sequence, with_an_unused_call]
)
def test_a_reused_dense_layer_gets_gauss_newton(wiring):
    model, data = Wired(wiring, a=nn.Linear(4, 4)), points(9, 4)
    expected = gauss_newton_diagonal(model, data[0])
    torch.testing.assert_close(hcnb.diagonal_hessian(model, data), expected)


def test_weight_norm_and_layer_norm_get_gauss_newton():
    normed = nn.utils.parametrizations.weight_norm(nn.Linear(4, 5))
    model, data = nn.Sequential(normed, nn.LayerNorm(5), nn.Linear(5, 3)), points(9, 3)
    expected = gauss_newton_diagonal(model, data[0])
    torch.testing.assert_close(hcnb.diagonal_hessian(model, data), expected)


def branching(self, x):
    return self.a(x) if x.abs().max() > 0 else x


@pytest.mark.parametrize(
    "wiring, build",
    [
        (lambda self, x: self.a(x[:, :, None])[0][:, -1], lambda: nn.GRU(1, 4, batch_first=True)),
        (lambda self, x: self.a(x[:, :, None])[0][:, -1], lambda: nn.LSTM(1, 4, batch_first=True)),
        (branching, lambda: nn.LayerNorm(4)),
    ],
)
@pytest.mark.filterwarnings("ignore:There is a performance drop")
def test_models_that_vmap_refuses_get_gauss_newton(wiring, build):
    model, data = Wired(wiring, a=build()), points(9, 4)
    expected = gauss_newton_diagonal(model, data[0])
    torch.testing.assert_close(hcnb.diagonal_hessian(model, data), expected)


def test_many_classes_get_a_repeatable_unbiased_estimate():
    model, (inputs, labels) = relu_network(20), points(4, 20)
    inputs /= 3  # so that every class is drawn often
    data = inputs.repeat(8000, 1), labels.repeat(8000)
    estimate = hcnb.diagonal_hessian(model, data)
    torch.testing.assert_close(estimate, gauss_newton_diagonal(model, inputs), rtol=0.15, atol=2e-4)
    torch.testing.assert_close(estimate, hcnb.diagonal_hessian(model, data), rtol=0, atol=0)


def test_the_posterior_is_equation_24():
    model, data = relu_network(3), points(50, 3)
    hessian, posterior = hcnb.diagonal_hessian(model, data), hcnb.fit_posterior(model, data, 4.0)
    for name, diagonal in hessian.items():
        torch.testing.assert_close(posterior.std[name] ** -2, diagonal.clamp(min=1 / 16))
    widths = torch.cat([std.flatten() for std in posterior.std.values()])
    assert widths.min() < widths.max() == 4


@pytest.mark.parametrize("sigma", [-1e-4, np.nan, np.inf, "1e-4"])
def test_a_bad_sigma_is_refused(sigma):
    with pytest.raises(ValueError, match=r"sigma=.* at least 0"):
        hcnb.fit_posterior(relu_network(1), points(5), sigma)
