"""A draw is a fresh copy with that draw's weights, whatever state a model keeps."""

import functools
import json
import warnings
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from scipy.special import ndtr
from torch import nn
from torch.nn.functional import linear
from torch.nn.utils import parametrizations, parametrize, prune

import hcnb
from hcnb.models import replica
from hcnb.models.points import read_points
from hcnb.sampling.sampler import PosteriorSampler
from tests.posterior.models import Wired, points, relu_network
from tests.posterior.test_isolation import observable_state
from tests.reference import gauss_newton_diagonal, plain_margins


class MaxNorm(nn.Linear):
    def forward(self, x):
        self.weight.data = torch.renorm(self.weight.data, 2, 0, 100)
        return super().forward(x)


class ClampedInPlace(nn.Linear):
    def forward(self, x):
        self.weight.data.clamp_(-0.3, 0.3)
        return super().forward(x)


class RarelyRebinds(nn.Linear):
    def forward(self, x):
        if int(self.weight.detach().abs().sum() * 1e6) % 11 == 0:
            self.weight.data = self.weight.data.clone()
        return super().forward(x)


class Caching(nn.Linear):
    cached = None

    def forward(self, x):
        if self.cached is None:
            self.cached = self.weight * 1
        return linear(x, self.cached, self.bias)


class CachingUntilTrained(Caching):
    """As timm's LeViT does."""

    def train(self, mode=True):
        self.cached = None if mode else self.cached
        return super().train(mode)


class CachingOutOfSight(nn.Linear):
    """No attribute of the module changes, and only half of the weight's effect is cached."""

    def __init__(self, *sizes):
        super().__init__(*sizes)
        self.notes = {"deep": {}}

    def forward(self, x):
        cached = self.notes["deep"].setdefault("weight", self.weight.detach().clone())
        return linear(x, (cached + self.weight) / 2, self.bias)


class MergedAdapter(nn.Linear):
    """As `loralib.Linear` does."""

    def __init__(self, inputs, outputs):
        super().__init__(inputs, outputs)
        self.requires_grad_(False)
        self.a, self.b = nn.Parameter(torch.randn(2, inputs)), nn.Parameter(torch.zeros(outputs, 2))
        self.merged = False

    def train(self, mode=True):
        if mode == self.merged:
            self.weight.data += (self.b @ self.a).data * (-1 if mode else 1)
            self.merged = not mode
        return super().train(mode)

    def forward(self, x):
        return super().forward(x) + (0 if self.merged else x @ self.a.T @ self.b.T)


class CachedParametrisation(nn.Module):
    """torch keeps this cache in a global, which threads would share."""

    def __init__(self, *sizes):
        super().__init__()
        self.layer = parametrizations.weight_norm(nn.Linear(*sizes))

    def forward(self, x):
        with parametrize.cached():
            return sum(self.layer(x) for _ in range(4)) / 4


class ThroughAGlobal(nn.Linear):
    """Each pass hands its activations to itself through a global, as some hooks do."""

    def forward(self, x):
        HANDED["output"] = super().forward(x)
        torch.tanh(x)
        return HANDED["output"]


HANDED = {}
LAYERS = {
    "plain": nn.Linear,
    "max norm": MaxNorm,
    "clamped in place": ClampedInPlace,
    "rarely rebinds": RarelyRebinds,
    "caching": Caching,
    "caching until trained": CachingUntilTrained,
    "caching out of sight": CachingOutOfSight,
    "merged adapter": MergedAdapter,
    "cached parametrisation": CachedParametrisation,
    "through a global": ThroughAGlobal,
    "spectral norm": lambda *sizes: parametrizations.spectral_norm(nn.Linear(*sizes)),
    "older spectral norm": lambda *sizes: nn.utils.spectral_norm(nn.Linear(*sizes)),
    "pruned": lambda *sizes: prune.l1_unstructured(nn.Linear(*sizes), "weight", 0.3),
}


def sign_problem(layer=nn.Linear):
    """With noise of 0.3 on this model, the risk is known in closed form."""
    model, inputs = layer(5, 1), torch.randn(2000, 5)
    model.weight.data, model.bias.data = torch.eye(5)[:1], torch.zeros(1)
    spreads = 0.3 * (inputs.square().sum(dim=1) + 1).sqrt()
    return model, (inputs, inputs[:, 0] > 0), ndtr(-(inputs[:, 0].abs() / spreads).numpy()).mean()


def assert_matches_fresh_copies(model, data, sigma, seed=0):
    posterior = hcnb.fit_posterior(model, (data[0][:8], data[1][:8]), sigma)
    with PosteriorSampler(posterior, read_points(posterior._model, data), seed) as sampler:
        found = np.array([*sampler.map(0, range(25), lambda _, margins_of: margins_of(None))]).T
    expected = plain_margins(posterior, data, range(25), seed)
    assert abs(found - expected).max() < 0.05 * expected.std(axis=1).max()


@pytest.mark.parametrize("sigma", [1e-4, 0.3])
@pytest.mark.parametrize("kind", LAYERS)
def test_each_draw_is_a_fresh_copy_even_beside_a_mask(kind, sigma):
    mask = torch.tensor([0, 0, -1e9])
    model = Wired(lambda m, x: m.layer(x) + mask, layer=LAYERS[kind](4, 3))
    assert_matches_fresh_copies(model, points(50), sigma)


@settings(max_examples=25, phases=[Phase.generate])
@given(
    st.lists(st.sampled_from(list(LAYERS)), min_size=1, max_size=3),
    st.sampled_from([1e-4, 1e-2, 1.0]),
    st.booleans(),
    st.integers(0, 99),
)
def test_any_stack_of_stateful_layers_matches_the_slow_loop(kinds, sigma, training, seed):
    torch.manual_seed(seed)
    layers = [part for kind in kinds for part in (LAYERS[kind](4, 4), nn.Tanh())]
    model = nn.Sequential(*layers[:-1]).train(training)
    data = points(30, 4)
    before = observable_state(model)
    assert_matches_fresh_copies(model, data, sigma, seed)
    assert observable_state(model) == before


@pytest.mark.parametrize("layer", [MaxNorm, Caching, CachingUntilTrained])
def test_a_stateful_layer_gets_the_plain_layers_certificate(layer):
    model, data, risk = sign_problem(layer)
    plain, train = sign_problem()[0], (data[0][:20], data[1][:20])
    ours, theirs = (hcnb.certify(m, train, data, 0.3, 200).bounds for m in (model, plain))
    assert ours.direct == theirs.direct > risk == pytest.approx(ours.eer, abs=0.02)
    expected = hcnb.diagonal_hessian(plain, train)
    torch.testing.assert_close(hcnb.diagonal_hessian(model, train), expected)


def test_a_stateless_model_is_not_copied_for_each_draw(monkeypatch):
    data, copies, real = points(50, 3), [], replica.copy_model
    posterior = hcnb.fit_posterior(relu_network(3), data, 0.1)
    monkeypatch.setattr(replica, "copy_model", lambda *a: copies.append(1) or real(*a))
    hcnb.loss_matrix(posterior, data, 500, method="plain")
    assert 0 < len(copies) < 20 + 2 * torch.get_num_threads()


def test_a_cache_is_cleared_by_train_mode_or_else_refused_or_named():
    (cleared, data, risk), kept, hidden = (
        sign_problem(CachingUntilTrained),
        sign_problem(Caching)[0],
        sign_problem(Caching)[0],
    )
    train = data[0][:20], data[1][:20]
    cleared(train[0]), kept(train[0]), torch.no_grad()(hidden)(train[0])
    assert hcnb.certify(cleared, train, data, 0.3, 200).bounds.direct > risk
    with pytest.raises(ValueError, match="reuses cached, which it computed earlier"):
        hcnb.certify(kept, train, data, 0.3, 20)
    with pytest.warns(UserWarning, match="no effect on the given points: weight."):
        hcnb.certify(hidden, train, data, 0.3, 20)


def test_a_cache_outside_the_model_is_refused():
    shared = {}
    lookups = (
        lambda layer: shared.setdefault("weight", layer.weight * 1),
        lambda layer: shared.setdefault(id(layer), layer.weight.data * 1),
        functools.lru_cache(lambda layer: layer.weight * 1),
    )
    for lookup in lookups:
        model = Wired(lambda m, x, f=lookup: linear(x, f(m.layer)), layer=nn.Linear(4, 3))
        with pytest.raises(ValueError, match=r"computed from layer\.weight outside itself"):
            hcnb.fit_posterior(model, points(20, 3))


def test_a_hook_may_keep_activations_outside_the_model():
    model, data, seen = relu_network(3), points(20, 3), []
    model[0].register_forward_hook(lambda _layer, _inputs, output: seen.append(output))
    assert hcnb.certify(model, data, data, draws=5) and seen


@pytest.mark.parametrize("sigma", [1e-4, 0.3])
def test_state_that_no_check_foresees_is_refused(sigma):
    previous = [None]

    def forward(m, x):  # its weights lag one pass behind, by way of plain numbers
        now = m.layer.weight.tolist()
        lagging, previous[0] = torch.tensor(previous[0] or now), now
        return linear(x, lagging, m.layer.bias) + torch.tensor([0, 0, -1e9])

    model, data = Wired(forward, layer=nn.Linear(4, 3)), points(50)
    for method in "screened", "plain":
        previous[0] = None
        posterior = hcnb.fit_posterior(model, data, sigma)
        with pytest.raises(ValueError, match=r"keeps state|random in eval mode"):
            hcnb.loss_matrix(posterior, data, 5, method=method)


def test_a_copy_that_sticks_during_the_run_is_refused(monkeypatch):
    monkeypatch.setattr(replica._Copy, "is_unchanged", lambda _: True)
    model, data = RarelyRebinds(4, 3), points(50, 3)
    posterior = hcnb.fit_posterior(model, data, 1e-4)
    with pytest.raises(ValueError, match="than a fresh copy of it with the same weights"):
        hcnb.loss_matrix(posterior, data, 200, method="plain")


def test_a_model_that_train_mode_changes_for_good_is_refused():
    class Reset(nn.Linear):
        def train(self, mode=True):
            self.bias.data.add_(mode)
            return super().train(mode)

    with pytest.raises(ValueError, match=r"other logits after train\(\) and eval\(\)"):
        hcnb.fit_posterior(Reset(4, 3), points(20, 3))


def test_weights_without_effect_are_named_and_saved():
    model, data = (
        Wired(lambda m, x: m.net(x), net=relu_network(3), head=nn.Linear(4, 2)),
        points(50),
    )
    with pytest.warns(UserWarning, match=r"no effect .*: head.weight, head.bias\.") as caught:
        certificate = hcnb.certify(model, data, data, 0.1, 20)
        hcnb.loss_matrix(hcnb.fit_posterior(model, data), data, 2)
    assert [warning.filename for warning in caught] == [__file__] * 2
    assert certificate.bounds.direct == hcnb.certify(model.net, data, data, 0.1, 20).bounds.direct
    assert "head.weight, head.bias" in str(hcnb.load(certificate.to_json()))


def test_a_version_2_certificate_opens_whole():
    file = Path(__file__).parent / "certificate-v2.json"  # never regenerated
    assert json.loads(hcnb.load(file).to_json()) == json.loads(file.read_text())
    assert "no effect on the given points: head.weight" in str(hcnb.load(file))


@pytest.mark.parametrize(
    "wiring",
    [
        lambda m, x: m.base(x) + m.second(m.first(x)),
        lambda m, x: 1e6 * (m.base(x) + m.second(m.first(x))),
        lambda m, x: m.base(x) + m.second(m.first(x)) * (x[:, :1] > 99),
    ],
    ids=["behind a layer of zeros", "saturated", "used by one point"],
)
def test_weights_with_no_curvature_but_an_effect_are_not_named(wiring):
    model = Wired(wiring, base=nn.Linear(4, 2), first=nn.Linear(4, 2), second=nn.Linear(2, 2))
    nn.init.zeros_(model.second.weight)
    inputs, labels = points(100)
    inputs[51] = 100
    posterior = hcnb.fit_posterior(model, (inputs[:20], labels[:20]))
    assert "first.weight" in posterior._without_curvature
    with warnings.catch_warnings(action="error"):
        hcnb.loss_matrix(posterior, (inputs, labels), 2)


@pytest.mark.parametrize(
    "mixing",
    [
        lambda m, x: m.head(m.norm(x)) + torch.tensor([0, 0, -1e9]),
        lambda m, x: m.head(m.norm(x)).masked_fill(torch.tensor([False, True, True]), -torch.inf),
        lambda m, x: m.head(m.norm(x)) + 1e3,
        lambda m, x: m.head(x.cumsum(dim=0)),
        lambda m, x: m.head(x + m.gate * x.mean(dim=0)),
    ],
    ids=["a mask", "an infinite mask", "an offset", "earlier points", "only under noise"],
)
def test_points_that_depend_on_their_batch_are_refused(mixing):
    norm, gate = nn.BatchNorm1d(4, track_running_stats=False), nn.Parameter(torch.zeros(1))
    model, data = Wired(mixing, norm=norm, head=nn.Linear(4, 3), gate=gate), points(100)
    with pytest.raises(ValueError, match="mixes the points of a batch"):
        hcnb.certify(model, data, data, 0.1, 5)


def test_noise_below_the_rounding_of_float32_runs_in_float64():
    model, inputs = nn.Linear(2, 1, bias=False), torch.ones(500, 2)
    model.weight.data = torch.tensor([[4096.0, -4096.0]])
    data = inputs, torch.ones(500)  # a tie at the centre, so half of all draws are right
    certificate = hcnb.certify(model, data, data, 1e-4, 400)
    assert certificate.bounds.eer == pytest.approx(0.5, abs=0.08)
    assert "upcast to float64" in str(certificate)
    with pytest.raises(ValueError, match="noise on weight is below the rounding of float64"):
        hcnb.certify(model, data, data, 1e-13, 4)
    only_float32 = Wired(lambda m, x: m.layer(x.float()), layer=model)
    with pytest.raises(ValueError, match="does not run in float64"):
        hcnb.certify(only_float32, data, data, 1e-4, 4)


@pytest.mark.parametrize("kind", ["caching", "max norm", "pruned"])
def test_a_stateful_layer_gets_gauss_newton(kind):
    model, data = LAYERS[kind](4, 3), points(9, 3)
    found = hcnb.diagonal_hessian(model, data)
    torch.testing.assert_close(found, gauss_newton_diagonal(model, data[0]))
