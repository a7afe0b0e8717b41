import numpy as np
import pytest
import torch
from scipy.special import ndtr
from torch import nn

import hcnb
from hcnb.models import points as points_module
from hcnb.plumbing import files
from hcnb.sampling import losses
from hcnb.sampling.sampler import PosteriorSampler
from tests.bounds.test_bounds import guarantees
from tests.posterior.models import convolutional_network, points, relu_network
from tests.reference import plain_margins


def small_problem(sigma=2e-3, build=relu_network, classes=1):
    model, data = build(classes), points(2000, classes)
    return hcnb.fit_posterior(model, data, sigma), data


def assert_same_apart_from_rounding(matrix, margins):
    differs = np.asarray(matrix) != (margins <= 0)
    assert (abs(margins[differs]) < 1e-5).all()


@pytest.mark.parametrize("build", [relu_network, convolutional_network])
@pytest.mark.parametrize("classes", [1, 5])
@pytest.mark.parametrize("method", ["screened", "plain"])
def test_every_entry_matches_the_obvious_loop(build, classes, method):
    posterior, data = small_problem(build=build, classes=classes)
    matrix = hcnb.loss_matrix(posterior, data, 100, seed=4, method=method)
    assert_same_apart_from_rounding(matrix, plain_margins(posterior, data, range(100), seed=4))
    assert len(matrix._varying) > 3
    assert (matrix.audit_size, matrix.misses.sum()) == (16 if method == "screened" else 0, 0)


@pytest.mark.parametrize("sigma", [2e-3, 3.0], ids=["one width", "several widths"])
def test_weights_past_the_first_block_of_noise_get_their_own_width(sigma):
    def wide(classes):
        return nn.Sequential(nn.Linear(4, 300), nn.ReLU(), nn.Linear(300, classes))

    posterior, data = small_problem(sigma, wide)
    assert (posterior.std["2.weight"] < sigma).any() == (sigma == 3)
    matrix = hcnb.loss_matrix(posterior, data, 10)
    assert_same_apart_from_rounding(matrix, plain_margins(posterior, data, range(10)))


def test_the_screen_finds_points_of_any_scale():
    model, (inputs, labels) = nn.Linear(4, 1, bias=False), points(4000)
    data = inputs * 10 ** (4 * torch.rand(4000, 1) - 1), labels
    posterior = hcnb.fit_posterior(model, data, 2e-3)
    matrix = hcnb.loss_matrix(posterior, data, 200)
    assert_same_apart_from_rounding(matrix, plain_margins(posterior, data, range(200)))
    assert matrix.audit_size == 16


def test_a_large_sigma_falls_back_to_the_plain_method():
    posterior, data = small_problem(sigma=1.0)
    matrix = hcnb.loss_matrix(posterior, data, 30)
    assert_same_apart_from_rounding(matrix, plain_margins(posterior, data, range(30)))
    assert hcnb.risk_bounds(matrix, 5).allowance == 0


def test_a_draw_depends_on_its_seed_and_index_alone(monkeypatch):
    posterior, data = small_problem()
    expected, threads = np.asarray(hcnb.loss_matrix(posterior, data, 60)), torch.get_num_threads()
    assert not np.array_equal(hcnb.loss_matrix(posterior, data, 60, seed=1), expected)
    monkeypatch.setattr(points_module, "_MAX_BATCH", 37)
    try:
        for count in (1, 3):
            torch.set_num_threads(count)
            assert np.array_equal(hcnb.loss_matrix(posterior, data, 25), expected[:, :25])
            assert torch.get_num_threads() == count
    finally:
        torch.set_num_threads(threads)


def problem_with_known_risk():
    """A linear model, whose margin on each point is Gaussian. It labels its own data."""
    model, inputs = nn.Linear(4, 1, bias=False), torch.randn(400, 4)
    outputs = model(inputs)[:, 0].detach()
    data = inputs, (outputs > 0).long()
    posterior = hcnb.fit_posterior(model, data, 0.1)
    spreads = (inputs * posterior.std["weight"]).norm(dim=1)
    return posterior, data, ndtr(-(outputs.abs() / spreads).numpy())


def test_the_draws_follow_the_posterior():
    posterior, data, risks = problem_with_known_risk()
    measured = np.asarray(hcnb.loss_matrix(posterior, data, 2000)).mean(axis=1)
    assert (abs(measured - risks) <= 4.5 * np.sqrt(risks / 2000) + 1e-3).all()


@pytest.mark.filterwarnings("ignore:p is on few points")
@pytest.mark.parametrize("kept", [0, 10], ids=["no band", "a narrow band"])
def test_the_spot_check_keeps_the_bound_above_the_risk_when_the_screen_is_bad(monkeypatch, kept):
    posterior, data, risks = problem_with_known_risk()
    monkeypatch.setattr(losses, "find_band", lambda _, m: np.sort(np.argsort(abs(m))[:kept]))
    hard = (risks > 0.05) / (risks > 0.05).sum()
    for seed in range(12):
        matrix = hcnb.loss_matrix(posterior, data, 300, seed)
        assert hcnb.risk_bounds(np.asarray(matrix), 20).direct < risks.mean()  # with no spot check
        assert (guarantees(hcnb.risk_bounds(matrix, 20)) > risks.mean()).all()
        assert (guarantees(hcnb.risk_bounds(matrix, 20, hard)) > hard @ risks).all()
        unseen = risks.mean() - np.mean(matrix)
        assert matrix.misses.mean() / matrix.audit_size == pytest.approx(unseen, abs=0.025)


def test_an_interrupted_run_resumes_to_the_same_matrix(monkeypatch, tmp_path):
    posterior, data = small_problem()
    expected = hcnb.loss_matrix(posterior, data, 40)
    snapshot, drawn, real_draw = (
        files.Snapshot(tmp_path / "losses.npz"),
        [],
        PosteriorSampler._draw,
    )

    def draw_until_25(self, replica, stream, index):
        if (stream, index) == (losses.Stream.DRAW, 25):
            raise KeyboardInterrupt
        real_draw(self, replica, stream, index)

    def noted_draw(self, replica, stream, index):
        if index < 2**32:  # not a verification
            drawn.append(index)
        real_draw(self, replica, stream, index)

    monkeypatch.setattr(files, "SNAPSHOT_SECONDS", 0)
    monkeypatch.setattr(PosteriorSampler, "_draw", draw_until_25)
    with pytest.raises(KeyboardInterrupt):
        losses.resumable_loss_matrix(posterior, data, 40, 0, "screened", snapshot)
    monkeypatch.setattr(PosteriorSampler, "_draw", noted_draw)
    resumed = losses.resumable_loss_matrix(posterior, data, 40, 0, "screened", snapshot)
    fewer = losses.resumable_loss_matrix(posterior, data, 9, 0, "screened", snapshot)
    assert sorted(drawn) == list(range(25, 40))
    assert np.array_equal(resumed, expected)
    assert np.array_equal(fewer, np.asarray(expected)[:, :9])


@pytest.mark.parametrize(
    "change, message",
    [
        ({"draws": 0}, "draws=0 .* at least 1"),
        ({"seed": -1}, "seed=-1 .* at least 0"),
        ({"method": "fast"}, "method='fast' .* 'screened', 'plain'"),
        ({"posterior": nn.Linear(4, 1)}, "posterior is a Linear.*fit_posterior"),
    ],
)
def test_bad_arguments_are_named(change, message):
    posterior, data = small_problem()
    with pytest.raises(ValueError, match=message):
        hcnb.loss_matrix(**{"posterior": posterior, "data": data, "draws": 2} | change)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_a_gpu_gives_the_same_entries():
    model, data = convolutional_network(5), points(2000, 5)
    margins = plain_margins(hcnb.fit_posterior(model, data, 2e-3), data, range(50))
    on_gpu = hcnb.loss_matrix(hcnb.fit_posterior(model.cuda(), data, 2e-3), data, 50)
    assert_same_apart_from_rounding(on_gpu, margins)


def test_a_drawn_model_is_a_column_of_the_matrix_and_the_users_to_keep():
    data = points(200, 3)
    posterior = hcnb.fit_posterior(relu_network(3), data, 0.3)
    models = [posterior.draw(j, seed=4) for j in range(5)]
    wrong = torch.stack([model(data[0]).argmax(dim=1) != data[1] for model in models], dim=1)
    assert np.array_equal(wrong, hcnb.loss_matrix(posterior, data, 5, seed=4, method="plain"))
