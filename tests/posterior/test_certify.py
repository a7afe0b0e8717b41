import copy
import json
import re
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations
from torch.utils import data as torch_data

import hcnb
from hcnb.models import memory
from hcnb.models.points import read_points
from hcnb.models.reading import read_data
from tests.posterior.models import Wired, convolutional_network, points, relu_network
from tests.posterior.test_isolation import model_in_train_mode, observable_state
from tests.posterior.test_losses import problem_with_known_risk
from tests.posterior.test_reading import DATASET, INPUTS, Streamed
from tests.reference import plain_margins

# Written by the first release that had certificates. It is never regenerated.
VERSION_1 = Path(__file__).parent / "certificate-v1.json"


def tied():
    embed, head = nn.Embedding(3, 4), nn.Linear(4, 3)
    head.weight = embed.weight
    return Wired(lambda m, x: m.head(m.embed(x).tanh().mean(dim=1)), embed=embed, head=head)


def transformer():
    layer = nn.TransformerEncoderLayer(4, 2, 8, batch_first=True)
    return nn.Sequential(nn.Embedding(3, 4), layer, nn.Flatten(), nn.Linear(24, 3))


def padded():
    def forward(m, x):
        padding = torch.arange(6) > 2 + x[:, :1]
        return m.head(m.encoder(m.embed(x), src_key_padding_mask=padding)[:, 0])

    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 8, batch_first=True), 1)
    model = Wired(forward, embed=nn.Embedding(3, 4), encoder=encoder).requires_grad_(False)
    model.head = nn.Linear(4, 3)
    return model


def partly_frozen():
    model = relu_network(3)
    model[0].requires_grad_(False)
    return model


MODELS = {
    "one logit": lambda: relu_network(1),
    "many classes": lambda: relu_network(40),
    "batch norm and dropout": lambda: convolutional_network(3),
    "residual and layer norm": lambda: Wired(
        lambda m, x: m.head(m.norm(x + m.inner(x).relu())),
        inner=nn.Linear(4, 4),
        norm=nn.LayerNorm(4),
        head=nn.Linear(4, 3),
    ),
    "weight norm": lambda: parametrizations.weight_norm(nn.Linear(4, 3)),
    "older weight norm": lambda: nn.utils.weight_norm(nn.Linear(4, 3)),
    "frozen": partly_frozen,
    "float64": lambda: relu_network(3).double(),
    "a field of logits": lambda: Wired(
        lambda m, x: {"logits": m.head(m.norm(x))}, norm=nn.LayerNorm(4), head=nn.Linear(4, 3)
    ),
    "keeps activations": lambda: Wired(
        lambda m, x: m.kept.update(last=m.net(x)) or m.kept["last"],
        kept={},
        net=convolutional_network(3),
    ),
    "a part under no_grad": lambda: Wired(
        lambda m, x: m.head(x + torch.no_grad()(lambda: m.inner(m.token.expand(1, 4)))()),
        token=nn.Parameter(torch.randn(4)),
        inner=nn.Linear(4, 4),
        head=nn.Linear(4, 3),
    ),
    "TorchScript": lambda: torch.jit.script(relu_network(3)),
    "tokens: frozen and padded": padded,
    "tokens: attention": transformer,
    "tokens: tied": tied,
    "tokens: sparse": lambda: nn.EmbeddingBag(3, 3, sparse=True),
    "tokens: recurrent": lambda: Wired(
        lambda m, x: m.cell(m.embed(x))[0][:, -1],
        embed=nn.Embedding(3, 4),
        cell=nn.LSTM(4, 3, batch_first=True),
    ),
}


@pytest.mark.filterwarnings("ignore:.*(deprecated|prototype stage)")
@pytest.mark.parametrize("kind", MODELS)
def test_any_classifier_gets_the_bound_of_the_obvious_loop(kind):
    model, (inputs, labels) = MODELS[kind](), points(300)
    inputs = inputs.to(next(model.parameters()).dtype)
    inputs = torch.randint(3, (300, 6)) if kind.startswith("tokens") else inputs
    full = inputs, model(inputs).argmax(dim=1) if kind == "many classes" else labels
    train, before = (full[0][:20], labels[:20]), observable_state(model)
    certificate = hcnb.certify(model, train, full, sigma=0.03, draws=30, seed=2)
    assert observable_state(model) == before

    wrong = plain_margins(hcnb.fit_posterior(model, train, 0.03), full, range(30), seed=2) <= 0
    assert certificate.bounds.eer == pytest.approx(wrong.mean(), abs=2e-4)
    assert certificate.bounds.direct > wrong.mean() and wrong.mean(axis=0).std() > 0
    unperturbed = plain_margins(hcnb.fit_posterior(model, train, 0), full, [0]) <= 0
    assert certificate.error == unperturbed.mean()


@pytest.mark.slow
def test_torchvisions_resnet_runs_as_it_is():
    import torchvision  # here, because it takes seconds to load

    model, data = torchvision.models.resnet18(num_classes=3), points(6, 3)
    data = torch.randn(6, 3, 32, 32), data[1]
    certificate = hcnb.certify(model, (data[0][:1], data[1][:1]), data, sigma=1e-9, draws=2)
    with torch.no_grad():
        wrong = model.eval()(data[0]).argmax(dim=1) != data[1]
    assert certificate.bounds.eer == certificate.error == pytest.approx(wrong.float().mean())


def test_it_is_the_three_steps_in_one_whatever_holds_the_data():
    model, (inputs, labels) = relu_network(3), points(500, 3)
    train, dataset = (inputs[:50], labels[:50]), torch_data.TensorDataset(inputs, labels)
    matrix = hcnb.loss_matrix(hcnb.fit_posterior(model, train, 2e-3), dataset, 40, seed=1)
    expected = hcnb.risk_bounds(matrix, m=50, delta=0.01)
    loader = torch_data.DataLoader(dataset, 7, shuffle=True, drop_last=True)
    texts = set()
    for full in (inputs.numpy(), labels.tolist()), dataset, loader:
        certificate = hcnb.certify(model, train, full, 2e-3, 40, 0.01, 1)
        assert certificate.bounds.direct == expected.direct
        assert certificate.bounds.bound_2 == expected.bound_2
        texts.add(certificate.to_json())
    assert len(texts) == 1


def test_an_output_with_an_attribute_of_logits_needs_no_wrapper():
    inner, data = convolutional_network(3), points(50, 3)
    model = Wired(lambda m, x: SimpleNamespace(logits=m.inner(x)), inner=inner)
    ours, plain = (hcnb.certify(m, data, data, 0.1, 20).bounds for m in (model, inner))
    assert ours.direct == plain.direct


def test_a_sparse_buffer_is_no_obstacle():
    model, data = Wired(lambda m, x: m.net((m.mix @ x.T).T), net=relu_network(3)), points(50, 3)
    model.register_buffer("mix", torch.eye(4).to_sparse())
    ours, plain = (hcnb.certify(m, data, data, 0.1, 20).bounds for m in (model, model.net))
    assert ours.direct == plain.direct


@pytest.mark.parametrize("call", [hcnb.fit_posterior, lambda m, data: hcnb.certify(m, data, data)])
def test_layers_behind_a_closure_would_get_no_noise_and_are_refused(call):
    net, data = model_in_train_mode(), points(50, 3)
    model, before = Wired(lambda _, x: net(x), net=net), observable_state(net)
    with pytest.raises(ValueError, match=r"reaches net\.0\.weight through a lambda"):
        call(model, data)
    assert observable_state(net) == before


def test_the_guarantee_holds_in_repeated_trials():
    posterior, data, risks = problem_with_known_risk()
    found = [hcnb.certify(posterior._model, data, data, 0.1, 150, 0.2, s) for s in range(20)]
    assert sum(c.bounds.direct < risks.mean() for c in found) <= 4
    assert sum(c.bounds.eer < risks.mean() for c in found) > 4
    assert max(c.bounds.direct for c in found) < risks.mean() + 0.03


def test_a_failure_changes_nothing():
    model, (inputs, labels) = model_in_train_mode(), points(200, 3)
    inputs[150] = torch.nan
    before = observable_state(model)
    with pytest.raises(ValueError, match=r"NaN .* point 150"):
        hcnb.certify(model, (inputs[:100], labels[:100]), (inputs, labels), draws=5)
    assert observable_state(model) == before


def test_the_sentence_says_what_is_guaranteed():
    model, inputs = partly_frozen().bfloat16(), points(1200)[0]
    full = inputs, copy.deepcopy(model).float()(inputs).argmax(dim=1)
    certificate = hcnb.certify(model, full, full, draws=100, delta=0.0004)
    for text in str(certificate), certificate._repr_html_():
        printed = float(re.search(r"error of at most ([\d.]+) on the 1,200 given", text)[1])
        assert 0 <= printed - certificate.bounds.direct < 1e-4
        for part in ("least 99.96%", "randomised network", "all 1,200 labels", "unseen", "upcast"):
            assert part in text
        assert "30 frozen weights were left unperturbed" in text and "is 0.0000" in text
        assert "VACUOUS" not in text and not certificate.vacuous
    useless = hcnb.certify(model, full, (inputs, (full[1] + 1) % 3), draws=100)
    assert useless.vacuous and "VACUOUS" in str(useless)


def test_a_certificate_saves_and_loads_whole(tmp_path):
    model, data = relu_network(3), points(300, 3)
    certificate = hcnb.certify(model, data, data, sigma=0.01, draws=50, seed=5)
    text = certificate.to_json(tmp_path / "new" / "certificate.json")
    again = hcnb.load(tmp_path / "new" / "certificate.json")
    assert (again.to_json(), str(again)) == (text, str(certificate))
    assert np.array_equal(again.bounds.coreset.weights, certificate.bounds.coreset.weights)
    assert again.bounds.constants == certificate.bounds.constants

    model[0].bias.data[0] += 1e-3
    other = hcnb.certify(model, data, (data[0], data[1].roll(1)), draws=1).to_json()
    first, second = json.loads(text), json.loads(other)
    same = [
        first[group]["digest"] == second[group]["digest"] for group in ("model", "train", "full")
    ]
    assert same == [False, True, False] and first["settings"]["seed"] == 5
    assert first["environment"]["hcnb"] == hcnb.__version__


def test_a_version_1_certificate_opens_whole():
    certificate, stored = hcnb.load(VERSION_1), json.loads(VERSION_1.read_text())
    assert certificate.bounds.direct == stored["bounds"]["direct"] > certificate.error
    assert (
        np.flatnonzero(certificate.bounds.coreset.weights).tolist() == stored["coreset"]["indices"]
    )
    assert stored["guarantee"] in str(certificate)
    assert json.loads(certificate.to_json()) == stored


class Endless(torch_data.Dataset):
    def __len__(self):
        return 10**12

    def __getitem__(self, index):
        pytest.fail("a point was read")


@pytest.mark.parametrize(
    "change, message",
    [
        ({"draws": 10**6 + 1}, "draws=1000001 .* at most 1,000,000"),
        ({"full": Endless()}, "full has 1,000,000,000,000 points .* limit is 10,000,000"),
        ({"train": torch_data.DataLoader(Endless(), shuffle=True)}, "train has 1,000,000,000,000"),
        ({"full": (np.broadcast_to(0.0, (10**12, 4)), [0])}, "full has 1,000,000,000,000"),
        ({"model": nn.Linear(10**5, 10**5, device="meta")}, "memory_gb=2.0 .* at least 240"),
        ({"memory_gb": 0}, "memory_gb=0"),
        ({"delta": 1}, "delta=1"),
        ({"sigma": -1}, "sigma=-1"),
        ({"model": "model.pt"}, "model is a str"),
    ],
)
def test_bad_input_is_refused_before_anything_is_copied(change, message, monkeypatch):
    monkeypatch.delattr("hcnb.certification.read_points")
    arguments = {"model": relu_network(3), "train": points(5), "full": points(5)}
    with pytest.raises(ValueError, match=message):
        hcnb.certify(**arguments | change)


def test_a_matrix_beyond_the_budget_is_refused_before_the_first_draw(monkeypatch):
    monkeypatch.delattr("hcnb.sampling.losses.complete")
    with pytest.raises(ValueError, match=r"memory_gb=2.0 .* 5,000 points that this sigma can flip"):
        hcnb.certify(relu_network(3), points(5), points(5000), sigma=1, draws=10**6)


def test_batches_shrink_to_the_budget_for_wide_layers_and_many_classes():
    budget = replace(memory.default_budget(torch.device("cpu")), batches=10**7)
    wide = nn.Sequential(nn.Linear(4, 10**5), nn.ReLU(), nn.Linear(10**5, 2))
    for model in wide, nn.Linear(4, 10**5):
        assert 1 <= read_points(model, points(8), budget).batch_size <= 10**7 // (8 * 10**5)


def test_a_loader_beyond_the_budget_goes_to_disk_unchanged():
    (inputs,) = read_data(torch_data.DataLoader(DATASET, 2), max_bytes=20)[0].inputs.tensors
    assert torch.equal(inputs, INPUTS) and not inputs.untyped_storage().resizable()
    with pytest.raises(ValueError, match="the limit is 10"):
        read_data(Streamed(), max_points=10)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_a_gpu_gives_the_same_certificate():
    model, data = convolutional_network(5), points(2000, 5)
    on_cpu = hcnb.certify(model, data, data, 2e-3, 50).bounds.direct
    on_gpu = hcnb.certify(model.cuda(), data, data, 2e-3, 50).bounds.direct
    assert on_gpu == pytest.approx(on_cpu, abs=1e-4)
