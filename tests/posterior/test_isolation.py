import contextlib
import copy
import random
import subprocess
import sys

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import hcnb
from hcnb.models.runtime import isolated
from tests.posterior.models import Wired, points, relu_network
from tests.posterior.test_linearised import problem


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


@pytest.mark.slow
def test_the_precision_switches_inherit_again_afterwards():
    code = (
        "import torch; from hcnb.models.runtime import isolated; b = torch.backends\n"
        "def read():\n"
        "    with b.flags(fp32_precision='ieee'):\n"
        "        switches = b.cuda.matmul, b.cudnn.conv, b.mkldnn.rnn\n"
        "        inherited = [s.fp32_precision for s in switches]\n"
        "    return inherited, b.cudnn.conv.fp32_precision, b.cudnn.allow_tf32\n"
        "before = read()\n"
        "with isolated(), b.cudnn.flags(): pass\n"
        "assert read() == before, (before, read())"
    )
    subprocess.run([sys.executable, "-c", code], check=True)  # no other test has written them there


def test_precision_is_full_and_cudnn_is_deterministic_only_within_a_call():
    backends = torch.backends
    switches = backends.cuda.matmul, backends.cudnn.conv, backends.cudnn.rnn, backends.mkldnn.conv
    with isolated():
        assert {switch.fp32_precision for switch in switches} == {"ieee"}
        assert backends.cudnn.deterministic and not backends.cudnn.benchmark
    assert not backends.cudnn.deterministic


def test_a_model_may_set_cudnns_flags():
    def forward(self, x):
        with torch.backends.cudnn.flags(enabled=False):
            return self.net(x)

    model, data = Wired(forward, net=relu_network(3)), points(100, 3)
    assert np.array_equal(matrix_of(model, data, 0.1), matrix_of(model.net, data, 0.1))
    assert torch.backends.cudnn.enabled and torch.backends.cudnn.allow_tf32


def test_another_default_device_changes_nothing():
    posterior, (inputs, labels) = problem()
    model, loader = posterior._model, DataLoader(TensorDataset(inputs, labels), 100)
    train = inputs[:20], labels[:20]
    expected = hcnb.certify(model, train, loader, 1e-3, 20).to_json()
    with torch.device("meta"):  # stands in for a GPU: its tensors cannot become arrays either
        assert hcnb.certify(model, train, loader, 1e-3, 20).to_json() == expected


def test_an_mps_model_runs_on_the_cpu_and_says_so():
    class OnMps(nn.Parameter):
        is_mps = True

    model, data, moved = relu_network(3), points(50, 3), []
    expected = matrix_of(model, data, 0.1)
    model[0].weight = OnMps(model[0].weight.data)
    model.cpu = lambda: moved.append(True)
    with pytest.warns(UserWarning, match="MPS device, so its copies run on the CPU"):
        assert np.array_equal(matrix_of(model, data, 0.1), expected) and moved


class FaultyMpsTensor(torch.Tensor):
    """Stands in for MPS in torch 2.14, where a copy straight to the CPU's float64 is lost."""

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        result = super().__torch_function__(function, types, args, kwargs)
        if function in (torch.Tensor.__setitem__, torch.Tensor.copy_):
            if not isinstance(args[0], cls) and args[0].dtype == torch.float64:
                written = args[1] if function is torch.Tensor.__setitem__ else ...
                args[0][written] = 0
            return result
        names_the_cpu = any(isinstance(each, torch.device) for each in args)
        if function is torch.Tensor.cpu or (function is torch.Tensor.to and names_the_cpu):
            moved = result.as_subclass(torch.Tensor)
            return torch.zeros_like(moved) if moved.dtype == torch.float64 else moved
        return result


@pytest.mark.parametrize("cause", ["a float64 model", "a sigma that needs float64"])
def test_inputs_leave_mps_before_they_become_float64(cause):
    model = nn.Linear(4, 2)
    model.bias.data = torch.tensor([0.1, 0])
    if cause == "a float64 model":
        model.double()
    inputs = points(400)[0]
    labels = torch.zeros(400)  # so inputs of zeros would have no errors
    on_cpu = inputs, labels
    on_mps = inputs.as_subclass(FaultyMpsTensor), labels
    expected = hcnb.certify(model, on_cpu, on_cpu, 1e-9, 100)
    found = hcnb.certify(model, on_cpu, on_mps, 1e-9, 100)
    assert found.bounds.direct == expected.bounds.direct > 0.4


def test_margins_leave_mps_before_they_become_float64():
    net = relu_network(3)
    data = points(400, 3)
    model = Wired(lambda m, x: m.net(x).as_subclass(FaultyMpsTensor), net=net)
    assert hcnb.certify(model, data, data, 0).error == hcnb.certify(net, data, data, 0).error
