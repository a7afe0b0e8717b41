"""Whoever is handed a certificate sees the warnings that its maker saw."""

import json
import warnings
from pathlib import Path

import pytest
import torch
from torch import nn

import hcnb
from tests.posterior.models import Wired, points, relu_network


class OnMps(nn.Parameter):
    is_mps = True


def on_mps():
    model = relu_network(2)
    model[0].weight = OnMps(model[0].weight.data)
    return model


def without_a_gradient():
    return Wired(lambda m, x: torch.from_numpy(m.net(x).numpy()), net=relu_network(2))


MODELS = {
    "on MPS": on_mps,
    "without a gradient": without_a_gradient,
    "an unused head": lambda: Wired(
        lambda m, x: m.net(x), net=relu_network(2), head=nn.Linear(4, 2)
    ),
}


@pytest.mark.parametrize("kind", MODELS)
@pytest.mark.parametrize("method", ["screened", "sampled"])
def test_each_warning_is_in_the_saved_certificate_once(kind, method):
    data = points(30)
    with pytest.warns(UserWarning) as caught:
        certificate = hcnb.certify(MODELS[kind](), data, data, 0.1, 5, method=method)
    loaded = hcnb.load(certificate.to_json())
    for warning in caught:
        assert str(loaded).count(f"WARNING: {warning.message}") == 1
    assert "WARNING" in loaded._repr_html_()
    assert loaded.to_json() == certificate.to_json()


@pytest.mark.parametrize("sigma", [0, 0.1])
def test_a_warning_is_kept_even_where_the_caller_silences_it(sigma):
    data = points(30)
    with warnings.catch_warnings(action="ignore"):
        certificate = hcnb.certify(on_mps(), data, data, sigma, 5)
    (kept,) = json.loads(certificate.to_json())["warnings"]
    assert "MPS" in kept


def test_a_certificate_with_no_warning_shows_none():
    data = points(30)
    certificate = hcnb.certify(relu_network(2), data, data, 0.1, 5)
    assert json.loads(certificate.to_json())["warnings"] == []
    assert "WARNING" not in str(certificate)


def test_a_version_4_certificate_opens_whole():
    file = Path(__file__).parent / "certificate-v4.json"  # never regenerated
    stored = json.loads(file.read_text())
    certificate = hcnb.load(file)
    assert stored["version"] == 4
    assert json.loads(certificate.to_json()) == stored
    assert "WARNING: the model's outputs look like probabilities" in str(certificate)
