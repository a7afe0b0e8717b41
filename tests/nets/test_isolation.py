import contextlib
import copy
import random

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import hcnb
from tests.nets.models import points, relu_network


def matrix_of(model, data, sigma=1e-12, draws=5):
    return np.asarray(hcnb.loss_matrix(hcnb.fit_posterior(model, data, sigma), data, draws))


def observable_state(model):
    return (
        [(name, tensor.tolist()) for name, tensor in model.state_dict().items()],
        [(module.training, len(module._forward_hooks)) for module in model.modules()],
        [(weight.requires_grad, weight.grad) for weight in model.parameters()],
        (torch.get_rng_state().tolist(), random.getstate()),
        np.random.get_state()[1].tolist(),  # noqa: NPY002
        (torch.get_num_threads(), torch.is_grad_enabled(), torch.backends.cudnn.allow_tf32),
    )


def model_in_train_mode():
    model = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(0.5), nn.Linear(8, 3))
    model[0].bias.requires_grad_(False)
    return model


@pytest.mark.parametrize("sigma", [0, 1e-12])
def test_a_model_in_train_mode_is_evaluated_in_eval_mode(sigma):
    model, (inputs, labels) = model_in_train_mode(), points(200, 3)
    wrong = copy.deepcopy(model).eval()(inputs).argmax(dim=1) != labels
    assert (matrix_of(model, (inputs, labels), sigma) == wrong.numpy()[:, None]).all()


@pytest.mark.parametrize("fails", [False, True])
def test_nothing_is_changed_even_by_a_failure(fails):
    model, (inputs, labels) = model_in_train_mode(), points(200, 3)
    inputs[150] = torch.nan if fails else 0
    loader = DataLoader(TensorDataset(inputs, labels), 32, shuffle=True)
    before = observable_state(model)
    posterior = hcnb.fit_posterior(model, (inputs[:100], labels[:100]), 0.01)
    for call in (
        lambda: hcnb.diagonal_hessian(model, loader),
        lambda: hcnb.loss_matrix(posterior, loader, 5),
        lambda: hcnb.loss_matrix(posterior, loader, 5, method="plain"),
    ):
        with pytest.raises(ValueError, match="NaN") if fails else contextlib.nullcontext():
            call()
        assert observable_state(model) == before


def test_a_model_that_works_in_place_does_not_change_the_data():
    model, (inputs, labels) = nn.Sequential(nn.ReLU(inplace=True), nn.Linear(4, 2)), points(30)
    original = inputs.clone()
    matrix_of(model, (inputs, labels))
    assert torch.equal(inputs, original)


def test_the_posterior_keeps_its_own_weights():
    model, data = relu_network(3), points(50, 3)
    posterior = hcnb.fit_posterior(model, data)
    expected = hcnb.loss_matrix(posterior, data, 3)
    nn.init.zeros_(model[0].weight)
    assert np.array_equal(hcnb.loss_matrix(posterior, data, 3), expected)


def test_frozen_weights_are_not_perturbed():
    model, data = relu_network(3).requires_grad_(False), points(50, 3)
    assert np.array_equal(matrix_of(model, data, sigma=10), matrix_of(model, data, sigma=0))
    model[2].requires_grad_(True)
    assert list(hcnb.fit_posterior(model, data).std) == ["2.weight", "2.bias"]


@pytest.mark.parametrize(
    "mode", [torch.no_grad, torch.inference_mode, lambda: torch.autocast("cpu", torch.bfloat16)]
)
def test_the_callers_mode_makes_no_difference(mode):
    model, data = relu_network(3), points(3000, 3)
    expected = matrix_of(model, data, 1e-3)
    with mode():
        assert np.array_equal(matrix_of(model, data, 1e-3), expected)


def test_reduced_matmul_precision_is_turned_off_and_restored():
    model, data, seen = relu_network(3), points(50, 3), set()
    model.register_forward_hook(lambda *_: seen.add(torch.backends.cuda.matmul.fp32_precision))
    torch.set_float32_matmul_precision("medium")
    try:
        matrix_of(model, data)
        assert (seen, torch.get_float32_matmul_precision()) == ({"ieee"}, "medium")
    finally:
        torch.set_float32_matmul_precision("highest")


def test_half_precision_is_upcast_and_double_is_kept():
    model, data = relu_network(3).bfloat16(), points(500, 3)
    expected = matrix_of(copy.deepcopy(model).float(), data, 1e-2)
    assert np.array_equal(matrix_of(model, data, 1e-2), expected)
    assert np.array_equal(matrix_of(model.double(), data, 1e-2), expected)
    assert hcnb.fit_posterior(model, data).std["0.weight"].dtype == torch.float64
