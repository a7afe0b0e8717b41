"""A loss of the user's own, the sampled method, and sigma = 0."""

import json
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from scipy.special import ndtr
from torch import nn

import hcnb
from hcnb.concentration import mean_upper
from hcnb.matrix import FloatLossMatrix
from hcnb.models.noise import Stream, generator
from hcnb.sampling import losses
from tests.bounds.test_bounds import guarantees
from tests.posterior.models import Wired, convolutional_network, points, relu_network
from tests.posterior.test_losses import problem_with_known_risk


def top_5(outputs, labels):
    return (outputs.topk(5).indices != labels[:, None]).all(dim=1)


def hamming(outputs, labels):
    return ((outputs > 0) != labels).float().mean(dim=1)


def clipped_error(outputs, labels):
    return (outputs[:, 0] - labels).abs().clamp(0.1, 2.2)


TASKS = {  # outputs, labels, range
    top_5: (8, lambda: torch.randint(8, (60,)), (0, 1)),
    hamming: (5, lambda: torch.randint(2, (60, 5)), (0, 1)),
    clipped_error: (1, lambda: 2 * torch.randn(60), (0.1, 2.2)),
}


@pytest.mark.parametrize("loss", TASKS)
def test_any_loss_is_that_of_the_users_own_loop(loss):
    width, labels, loss_range = TASKS[loss]
    model, data = relu_network(width), (3 * torch.randn(60, 4), labels())
    given, posterior = (
        {"loss": loss, "loss_range": loss_range},
        hcnb.fit_posterior(model, data, 0.1),
    )
    with torch.no_grad():
        own = torch.stack(
            [loss(posterior.draw(j)(data[0]), data[1]) for j in range(30)], 1
        ).double()
        centre = loss(model(data[0]), data[1]).double().mean()
    matrix = hcnb.loss_matrix(posterior, data, 30, **given)
    assert np.asarray(matrix).dtype == float and np.allclose(matrix, own, atol=1e-6)
    assert matrix.loss_range == loss_range and matrix.first_draws(7).shape == (60, 7)
    bounds = hcnb.risk_bounds(matrix, 60)
    assert bounds.eer == pytest.approx(own.mean()) and (guarantees(bounds) > bounds.eer).all()
    with pytest.raises(ValueError, match=re.escape(f"has {tuple(map(float, loss_range))}")):
        hcnb.risk_bounds(matrix, 60, loss_range=(0, 1) if loss is clipped_error else (0, 2))

    certificate = hcnb.certify(model, data, data, 0.1, 30, **given)
    assert certificate.bounds.direct == bounds.direct and certificate.error == pytest.approx(centre)
    assert loss.__name__ in str(certificate) and "Method: plain" in str(certificate)
    assert "0-1" not in str(certificate) and str(hcnb.load(certificate.to_json())) == str(
        certificate
    )


@pytest.mark.parametrize("outputs", [1, 3, 40])
@pytest.mark.parametrize("kind", ["regression", "multi-label"])
def test_the_hessian_follows_the_kind_of_labels(kind, outputs):
    model, inputs = nn.Linear(4, outputs), torch.randn(4000, 4)
    labels = torch.rand(4000, outputs)
    p = model(inputs).sigmoid().detach()
    curvature = p * (1 - p) if kind == "multi-label" else torch.ones_like(p)
    found = hcnb.diagonal_hessian(
        model, (inputs, labels > 0.5 if kind == "multi-label" else labels)
    )
    expected = curvature.T @ inputs**2 / 4000
    assert torch.allclose(found["weight"], expected, rtol=0.2 if outputs > 16 else 1e-4)


@pytest.mark.parametrize("sigma", [1e-4, 1e-2, 1.0, 10.0])
def test_the_rough_curvature_never_changes_the_posterior(sigma):
    model, data = convolutional_network(3), points(50, 3)
    data[0][7] *= 100
    hessian, posterior = hcnb.diagonal_hessian(model, data), hcnb.fit_posterior(model, data, sigma)
    for name, diagonal in hessian.items():
        assert torch.equal(posterior.std[name], diagonal.rsqrt().clamp(max=sigma))
    assert (posterior._hessian == "negligible") == (sigma == 1e-4)


@pytest.mark.parametrize("method", ["plain", "sampled"])
@pytest.mark.parametrize(
    "change, message",
    [
        ({"loss": lambda z, y: y.abs(), "loss_range": (0, 1)}, "returns .* outside loss_range"),
        ({"loss": lambda z, y: y.abs() / 99}, "needs loss_range"),
        ({"reads_labels": True}, "True with a loss of your own"),
        ({"loss": lambda z, y: y * torch.nan}, "loss returns nan"),
        ({"loss": lambda z, y: (z[:, 0] - y).abs().tanh().mean()}, "one number for each point"),
        (
            {"loss": lambda z, y: (z - y).abs().tanh().mean(dim=1), "loss_range": (0, 1)},
            "mixes the points of a batch",
        ),
        ({"loss": "hinge"}, "loss='hinge'"),
        ({"loss": clipped_error, "loss_range": (0, np.inf)}, "two finite numbers"),
        ({"loss_range": (0, 2)}, "pass loss= with it"),
        ({}, "pass loss= and loss_range="),
    ],
)
def test_a_bad_loss_is_named(change, message, method):
    data = torch.randn(30, 4), 3 * torch.randn(30)
    with pytest.raises(ValueError, match=message):
        hcnb.certify(nn.Linear(4, 1), data, data, 0.1, 5, method=method, **change)


def test_a_loss_cannot_hide_a_nan_output():
    inputs, labels = torch.randn(200, 4), torch.zeros(200, 5)
    inputs[131] = torch.nan
    with pytest.raises(ValueError, match=r"NaN .* point 131"):
        hcnb.certify(
            nn.Linear(4, 5),
            (inputs[:9], labels[:9]),
            (inputs, labels),
            0,
            loss=hamming,
            loss_range=(0, 1),
        )


def test_a_loss_cannot_hide_a_missing_label():
    data = torch.randn(200, 4), pd.Series([1.0] * 131 + [None] * 69, dtype="Float64")
    with pytest.raises(ValueError, match=r"row 131 of labels is NaN or missing"):
        hcnb.certify(nn.Linear(4, 1), data, data, 0, loss=lambda z, y: (z[:, 0] - y).abs() > 0.5)


def test_the_sampled_bound_is_its_formula():
    model, data = relu_network(1), (3 * torch.randn(60, 4), torch.randn(60))
    given = {"loss": clipped_error, "loss_range": (0.1, 2.2)}
    found = hcnb.certify(model, data, data, 0.1, 50, 0.1, 3, method="sampled", **given)
    whole = np.asarray(hcnb.loss_matrix(hcnb.fit_posterior(model, data, 0.1), data, 50, 3, **given))
    centre = clipped_error(model(data[0]), data[1]).detach().numpy()
    excess = (whole - centre[:, None]).clip(0) / 2.1
    checked = [generator(3, Stream.SPOT_CHECK, j).integers(60, size=4) for j in range(50)]
    shares = np.array([excess[rows, j].mean() for j, rows in enumerate(checked)])
    assert found.bounds.direct == pytest.approx(centre.mean() + 2.1 * mean_upper(shares, 0.1))
    assert found.bounds.eer == found.error == pytest.approx(centre.mean())
    assert found.bounds.allowance == pytest.approx(2.1 * mean_upper(shares, 0.01))
    assert "Method: sampled" in str(found)


@pytest.mark.parametrize("column", [[0.3, 0, 0.9, 0.3], [1.0, 0, 0, 1]])
def test_a_constant_matrix_has_the_bounds_of_its_array(column):
    matrix = FloatLossMatrix(np.array(column)[:, None], (0.0, 1.0), 0, np.zeros(51))
    short, long = (
        hcnb.risk_bounds(matrix, 3),
        hcnb.risk_bounds(np.asarray(matrix), 3, loss_range=(0, 1)),
    )
    assert guarantees(short) == pytest.approx(guarantees(long), abs=1e-7)


def test_the_sampled_guarantee_holds_in_repeated_trials(monkeypatch):
    posterior, data, risks = problem_with_known_risk()

    def bounds():
        options = {"draws": 300, "delta": 0.2, "method": "sampled"}
        train = data[0][:9], data[1][:9]
        found = (
            hcnb.certify(posterior._model, train, data, 0.1, seed=s, **options) for s in range(20)
        )
        return np.array([certificate.bounds.direct for certificate in found])

    found = bounds()
    assert (found < risks.mean()).sum() <= 4 and found.mean() < risks.mean() + 0.03
    easiest = np.argsort(risks)[:4]  # points that are not fresh and uniform do fail
    monkeypatch.setattr(losses, "spot_check_rows", lambda *_: easiest)
    assert (bounds() < risks.mean()).all()


def test_the_sampled_guarantee_holds_for_a_real_valued_loss():
    model, inputs = nn.Linear(4, 1, bias=False), torch.randn(100, 4)
    data = inputs, torch.zeros(100)
    options = {"loss": lambda z, _: 2 + 3 * torch.special.ndtr(z[:, 0]), "loss_range": (2, 5)}
    spread = (inputs * hcnb.fit_posterior(model, data, 0.3).std["weight"]).square().sum(dim=1)
    risk = 2 + 3 * ndtr((model(inputs)[:, 0] / (1 + spread).sqrt()).detach().numpy()).mean()
    for seed in range(5):
        found = hcnb.certify(model, data, data, 0.3, 300, seed=seed, method="sampled", **options)
        assert risk < found.bounds.direct < risk + 0.4 and (guarantees(found.bounds) > risk).all()


@pytest.mark.parametrize("method", ["screened", "plain", "sampled"])
def test_no_noise_is_exact_and_costs_one_pass(method):
    seen, net, data = [], relu_network(3), points(5000, 3)
    model = Wired(lambda m, x: seen.append(len(x)) or m.net(x), net=net)
    certificate = hcnb.certify(model, data, data, sigma=0, method=method)
    error = (net(data[0]).argmax(dim=1) != data[1]).double().mean().item()
    assert certificate.bounds.direct == certificate.error == error and sum(seen) < 5250
    assert "probability" not in str(certificate) and "Method: exact" in str(certificate)


def test_a_matrix_of_floats_beyond_the_budget_names_the_sampled_method():
    data = points(5000, 8)
    with pytest.raises(ValueError, match=r'memory_gb=2.0 .* method="sampled"'):
        hcnb.certify(relu_network(8), data, data, draws=10**5, loss=top_5)


def test_a_version_3_certificate_opens_whole():
    file = Path(__file__).parent / "certificate-v3.json"  # never regenerated
    certificate, stored = hcnb.load(file), json.loads(file.read_text())
    assert stored["guarantee"] in str(certificate) and json.loads(certificate.to_json()) == stored
    assert not certificate.vacuous


def test_targets_are_never_rounded():
    model, data = nn.Linear(1, 1), (torch.zeros(60, 1), 2.0**31 + np.arange(60))
    nn.init.constant_(model.bias, 2**31)
    options = {"loss": lambda z, y: (z[:, 0] - y).abs(), "loss_range": (0, 60)}
    assert hcnb.certify(model, data, data, 0, **options).bounds.direct == 29.5


def test_a_loss_may_squeeze_and_insist_on_one_precision():
    def loss(z, y):
        return nn.functional.binary_cross_entropy(z.squeeze().sigmoid(), y, reduction="none").clamp(
            max=1
        )

    data = 3 * torch.randn(60, 4), np.arange(60.0) % 2
    found = hcnb.certify(
        nn.Linear(4, 1), data, data, 0.01, 50, method="sampled", loss=loss, loss_range=(0, 1)
    )
    assert found.error < found.bounds.direct < found.error + 0.1


def test_a_draw_in_float64_takes_the_models_own_inputs():
    model, data = nn.Linear(4, 1), (torch.randn(9, 4), torch.randn(9))
    model.bias.data += 50
    drawn = hcnb.fit_posterior(model, data).draw(0)(data[0])
    assert drawn.dtype == torch.float64 and 0 < (drawn - model(data[0])).abs().max() < 0.01


def test_a_loss_module_that_has_no_truth_value_is_still_a_loss():
    class Sized(torch.nn.L1Loss):
        def __len__(self):  # as torch.compile's wrapper has
            raise TypeError("it does not support len()")

    data = torch.rand(50, 2), torch.rand(50, 1)
    model = torch.nn.Linear(2, 1)
    losses = Sized(reduction="none"), torch.nn.L1Loss(reduction="none")
    options = {"draws": 20, "loss_range": (0, 5)}
    sized, plain = (hcnb.certify(model, data, data, loss=loss, **options) for loss in losses)
    assert sized.bounds.direct == plain.bounds.direct
