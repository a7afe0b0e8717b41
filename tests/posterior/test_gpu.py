"""A model on a GPU gives what its copy on the CPU gives. Without a GPU, these are skipped."""

import copy

import numpy as np
import pytest
import torch
from torch import nn

import hcnb
from hcnb.models.memory import default_budget
from hcnb.models.runtime import isolated
from tests.posterior.models import Wired, convolutional_network, points, relu_network
from tests.posterior.test_linearised import attention, convolutional, frozen_backbone, problem
from tests.posterior.test_losses import assert_same_apart_from_rounding
from tests.reference import plain_margins

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
GPU = "cuda"


def recurrent(classes):
    parts = {"lstm": nn.LSTM(16, 6, 2, batch_first=True), "head": nn.Linear(6, classes)}
    return Wired(lambda m, x: m.head(m.lstm(x.view(-1, 8, 16))[0][:, -1]), **parts)


def on_gpu(model):
    return copy.deepcopy(model).to(GPU)


def squared_error(outputs, labels):
    return (1 - outputs.softmax(dim=1).gather(1, labels[:, None])[:, 0]) ** 2


@pytest.mark.parametrize("method", ["screened", "plain"])
@pytest.mark.parametrize("build", [convolutional, attention, frozen_backbone, recurrent])
def test_each_kind_of_network_gives_the_entries_of_the_slow_loop(build, method):
    posterior, data = problem(build)
    margins = plain_margins(posterior, data, range(30))
    moved = hcnb.fit_posterior(on_gpu(posterior._model), data, posterior.sigma)
    assert_same_apart_from_rounding(hcnb.loss_matrix(moved, data, 30, method=method), margins)


@pytest.mark.parametrize("classes", [1, 5, 20])
@pytest.mark.parametrize("build", [convolutional, attention, recurrent])
def test_the_hessian_is_the_cpus(build, classes):
    model = build(classes)
    data = torch.randn(40, 2, 64), torch.randint(max(2, classes), (40,))
    expected = hcnb.diagonal_hessian(model, data)
    found = hcnb.diagonal_hessian(on_gpu(model), data)
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-7, check_device=False)


@pytest.mark.parametrize("data_device", ["cpu", GPU])
@pytest.mark.parametrize(
    "options",
    [
        {"method": "sampled"},
        {"method": "sampled", "loss": squared_error},
        {"loss": squared_error},
        {"sigma": 0},
        {"sigma": 1e-8},  # below the rounding of float32
        {"sigma": 0.5},  # the Hessian narrows some weights
    ],
)
def test_each_method_gives_the_cpus_certificate(options, data_device):
    model, data = convolutional_network(5), points(2000, 5)
    options = {"sigma": 2e-3, "draws": 30} | options
    expected = hcnb.certify(model, data, data, **options)
    moved = tuple(part.to(data_device) for part in data)
    found = hcnb.certify(on_gpu(model), moved, moved, **options)
    assert found.error == pytest.approx(expected.error, abs=1e-6)
    assert found.bounds.direct == pytest.approx(expected.bounds.direct, abs=1e-4)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_and_autocast_give_the_entries_of_float32(dtype):
    model, data = relu_network(3).to(dtype), points(2000, 3)
    upcast = copy.deepcopy(model).float()
    margins = plain_margins(hcnb.fit_posterior(upcast, data, 2e-3), data, range(30))
    with torch.autocast(GPU, dtype):
        found = hcnb.loss_matrix(hcnb.fit_posterior(on_gpu(model), data, 2e-3), data, 30)
    assert_same_apart_from_rounding(found, margins)


@pytest.mark.parametrize("layer", [nn.Linear(64, 64), nn.Conv2d(64, 64, 3)], ids=["dense", "conv"])
@torch.no_grad()
def test_tf32_is_off_inside_a_call_and_on_again_after_it(layer):
    if torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("this GPU has no TF32")
    inputs = torch.randn(16, 64, 64, 64)
    exact = copy.deepcopy(layer).double()(inputs.double())

    def error():
        return float((on_gpu(layer)(inputs.to(GPU)).cpu() - exact).norm() / exact.norm())

    precision = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("high")
    try:
        with isolated():
            inside = error()
        assert inside < 1e-5 < error()
    finally:
        torch.set_float32_matmul_precision(precision)


def test_a_call_repeats_exactly_and_leaves_the_gpus_random_state():
    posterior, data = problem()
    posterior = hcnb.fit_posterior(on_gpu(posterior._model), data, posterior.sigma)
    state = torch.cuda.get_rng_state()
    first = hcnb.loss_matrix(posterior, data, 30)
    assert np.array_equal(first, hcnb.loss_matrix(posterior, data, 30))
    assert torch.equal(torch.cuda.get_rng_state(), state)


def test_the_default_budget_does_not_depend_on_what_is_free():
    before = default_budget(torch.device(GPU))
    taken = torch.empty(10**8, device=GPU)
    assert default_budget(taken.device) == before
    assert before.gradients >= default_budget(torch.device("cpu")).gradients
