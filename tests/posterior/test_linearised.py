from dataclasses import replace

import numpy as np
import pytest
import torch
from torch import nn

import hcnb
from hcnb.models.memory import default_budget
from hcnb.models.noise import Stream
from hcnb.models.points import Points, read_points
from hcnb.plumbing import files
from hcnb.sampling import linearised, losses
from hcnb.sampling.sampler import PosteriorSampler
from tests.bounds.test_bounds import guarantees
from tests.posterior.models import Wired, points, relu_network
from tests.posterior.test_losses import assert_same_apart_from_rounding
from tests.reference import plain_margins


def convolutional(classes):
    features = nn.Conv1d(2, 4, 3), nn.MaxPool1d(2), nn.BatchNorm1d(4), nn.ReLU(inplace=True)
    return nn.Sequential(*features, nn.AdaptiveAvgPool1d(1), nn.Flatten(), nn.Linear(4, classes))


def attention(classes):
    layer = nn.TransformerEncoderLayer(4, 1, 8, batch_first=True)
    parts = {"layer": layer, "head": nn.Linear(4, classes)}
    return Wired(lambda m, x: m.head(m.layer(x.view(-1, 32, 4)).mean(dim=1)), **parts)


def frozen_backbone(classes):
    backbone = nn.Linear(128, 16).requires_grad_(False)
    return nn.Sequential(nn.Flatten(), backbone, nn.ReLU(), nn.Linear(16, classes))


def problem(build=convolutional, classes=5, sigma=1e-3, count=1000):
    """The model labels the data, and no class is far ahead, so that rivals matter."""
    model, inputs = build(classes).eval(), torch.randn(count, 2, 64) * 4 * torch.rand(count, 2, 1)
    with torch.no_grad():
        [*model.parameters()][-1].sub_(model(inputs).median(dim=0).values)
        outputs = model(inputs)
    labels = outputs.argmax(dim=1) if classes > 1 else (outputs[:, 0] > 0).long()
    data = inputs, torch.where(torch.rand(count) < 0.2, torch.randint(2, (count,)), labels)
    return hcnb.fit_posterior(model, (inputs[:20], data[1][:20]), sigma), data


def screened(posterior, data, draws=60, seed=0, **budget):
    budget = replace(default_budget(torch.device("cpu")), **budget)
    sample = read_points(posterior._model, data, budget)
    with PosteriorSampler(posterior, sample, seed) as sampler:
        state = losses.screen(sampler, "screened")
        return losses.complete(sampler, state, draws, files.Snapshot()), state


@pytest.mark.parametrize(
    "build, classes, sigma",
    [
        (convolutional, 1, 1e-3),
        (convolutional, 5, 1e-3),
        (attention, 2, 1e-3),
        (frozen_backbone, 20, 2e-3),
    ],
)
def test_every_entry_matches_the_obvious_loop(build, classes, sigma):
    posterior, data = problem(build, classes, sigma)
    matrix, state = screened(posterior, data, seed=3)
    assert_same_apart_from_rounding(matrix, plain_margins(posterior, data, range(60), seed=3))
    assert len(matrix._varying) > 5 and not matrix.misses.any()
    assert (len(state["class_pairs"]) > len(state["band"])) == (classes > 2)


def test_the_network_runs_on_few_of_the_bands_entries(monkeypatch):
    posterior, data = problem()
    sample, run, real = read_points(posterior._model, data), [], Points.margins
    with PosteriorSampler(posterior, sample, 0) as sampler:
        state = losses.screen(sampler, "screened")
        monkeypatch.setattr(Points, "margins", lambda *a: run.append(len(a[2])) or real(*a))
        losses.complete(sampler, state, 50, files.Snapshot())
    assert np.mean(run) - losses.SPOT_CHECK_SIZE < len(state["band"]) / 4


def test_the_prediction_is_first_order():
    posterior, data = problem(sigma=1e-6)
    posterior._model.double()
    band = np.arange(30)
    with PosteriorSampler(posterior, read_points(posterior._model, data), 0) as sampler:
        class_pairs = linearised._class_pairs(sampler, band, np.full(30, np.inf))
        predicted = linearised.predicted_margins(sampler, band, class_pairs, Stream.DRAW, range(5))
    true = plain_margins(posterior, (data[0][band].double(), data[1][band]), range(5))
    assert abs(predicted.T - true).max() < 1e-3 * true.std(axis=1).min()


def test_small_chunks_give_the_same_matrix():
    posterior, data = problem()
    expected, state = screened(posterior, data, 130)
    size = 4 * sum(weight.numel() for weight in posterior._model.parameters())
    small = {"gradients": 40 * size, "noise": 7 * size, "gradient_batch": 3 * size}
    matrix, state = screened(
        posterior, data, 130, predictions=240 * len(state["band"]), batches=10**5, **small
    )
    assert len(state["class_pairs"]) > 80 and np.array_equal(matrix, expected)


def test_it_is_not_chosen_where_it_would_not_pay():
    dense, data = relu_network(3), points(2000, 3)
    assert "class_pairs" not in screened(hcnb.fit_posterior(dense, data, 2e-3), data, 1)[1]
    assert "class_pairs" not in screened(*problem(), 1, noise=10)[1]


def test_a_model_whose_gradient_misleads_is_run_in_full():
    def blind(classes):
        return Wired(lambda m, x: m.net(x).detach() + 0 * m.net(x), net=convolutional(classes))

    posterior, data = problem(blind)
    matrix, state = screened(posterior, data)
    assert "class_pairs" not in state and len(matrix._varying) > 5
    assert_same_apart_from_rounding(matrix, plain_margins(posterior, data, range(60)))


def test_the_spot_check_keeps_the_bound_above_the_risk_when_the_linear_model_is_bad(monkeypatch):
    posterior, data = problem(sigma=2e-3, count=300)
    truth = plain_margins(posterior, data, range(400), seed=99) <= 0

    def always_right(_sampler, band, _class_pairs, _stream, draws):
        return np.full((len(draws), len(band)), 1e9)

    monkeypatch.setattr(losses, "predicted_margins", always_right)
    for seed in range(4):
        matrix, state = screened(posterior, data, 400, seed)
        assert hcnb.risk_bounds(np.asarray(matrix), 5).direct < truth.mean()  # with no spot check
        assert (guarantees(hcnb.risk_bounds(matrix, 5)) > truth.mean()).all()
        unseen = truth[state["band"]].sum(axis=0).mean() / 300
        assert matrix.misses.mean() / matrix.audit_size == pytest.approx(unseen, abs=0.012)


def test_more_draws_resume_from_the_frozen_plan(monkeypatch, tmp_path):
    (posterior, data), snapshot = problem(), files.Snapshot(tmp_path / "losses.npz")
    expected = hcnb.loss_matrix(posterior, data, 40)
    losses.resumable_loss_matrix(posterior, data, 15, 0, "screened", snapshot)
    monkeypatch.delattr(losses, "plan_linearisation")
    resumed = losses.resumable_loss_matrix(posterior, data, 40, 0, "screened", snapshot)
    assert "thresholds" in snapshot.load() and np.array_equal(resumed, expected)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_a_gpu_gives_the_same_entries():
    posterior, data = problem()
    margins = plain_margins(posterior, data, range(60))
    posterior._model.cuda()
    assert_same_apart_from_rounding(screened(posterior, data)[0], margins)
