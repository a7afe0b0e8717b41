"""torch has two interfaces to TF32. Both must work within our calls, and be unchanged after them.

These tests read and write the flags. None of them runs a kernel on a GPU.
"""

import numpy as np
import pytest
import torch
from torch import backends

import hcnb
from hcnb.models.runtime import isolated
from tests.posterior.models import Wired, points, relu_network

SWITCHES = (
    backends,
    backends.cudnn,
    backends.cuda.matmul,
    backends.cudnn.conv,
    backends.cudnn.rnn,
    backends.mkldnn.matmul,
    backends.mkldnn.conv,
    backends.mkldnn.rnn,
)
OLDER_GETTERS = (
    torch.get_float32_matmul_precision,
    lambda: backends.cuda.matmul.allow_tf32,
    lambda: backends.cudnn.allow_tf32,
)
SETTINGS = {
    "nothing": lambda: None,
    "high": lambda: torch.set_float32_matmul_precision("high"),
    "medium": lambda: torch.set_float32_matmul_precision("medium"),
    "highest": lambda: torch.set_float32_matmul_precision("highest"),
    "older matmul": lambda: setattr(backends.cuda.matmul, "allow_tf32", True),
    "older cuDNN": lambda: setattr(backends.cudnn, "allow_tf32", False),
    "newer matmul": lambda: setattr(backends.cuda.matmul, "fp32_precision", "tf32"),
    "newer convolution": lambda: setattr(backends.cudnn.conv, "fp32_precision", "ieee"),
    "newer mkldnn": lambda: setattr(backends.mkldnn.conv, "fp32_precision", "bf16"),
    "newer cuDNN": lambda: setattr(backends.cudnn, "fp32_precision", "tf32"),
    "newer, for all": lambda: setattr(backends, "fp32_precision", "tf32"),
}


@pytest.fixture(autouse=True)
def default_flags_afterwards():
    yield
    torch.set_float32_matmul_precision("highest")
    for switch in SWITCHES:
        switch.fp32_precision = "none"
    backends.cudnn.allow_tf32 = True


def flags():
    found = [switch.fp32_precision for switch in SWITCHES]
    for getter in OLDER_GETTERS:
        try:
            found.append(getter())
        except RuntimeError:
            found.append("the two interfaces disagree")
    with backends.flags(fp32_precision="ieee"):  # this shows which switches inherit
        return found + [switch.fp32_precision for switch in SWITCHES]


@pytest.mark.parametrize("setting", SETTINGS)
def test_a_model_may_read_the_older_flags(setting):
    seen = set()

    def forward(m, x):
        seen.add(tuple(getter() for getter in OLDER_GETTERS))
        return m.net(x)

    model = Wired(forward, net=relu_network(3))
    data = points(20, 3)
    expected = hcnb.diagonal_hessian(model.net, data)
    SETTINGS[setting]()
    before = flags()
    found = hcnb.diagonal_hessian(model, data)
    assert seen == {("highest", False, False)}
    assert flags() == before
    assert np.array_equal(found["net.0.weight"], expected["0.weight"])


@pytest.mark.parametrize("by_the_caller", SETTINGS)
def test_whatever_a_training_function_sets_is_undone(by_the_caller):
    SETTINGS[by_the_caller]()
    before = flags()
    for name, train in SETTINGS.items():
        with isolated():
            assert {switch.fp32_precision for switch in SWITCHES} == {"ieee"}
            train()
        assert flags() == before, name
