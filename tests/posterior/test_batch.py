"""Models and data as people write them give the error of a plain forward pass."""

import collections
import contextlib
import dataclasses
import gc
import multiprocessing
import queue
import threading
import zipfile
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence, pad_sequence
from torch.utils.data import DataLoader, TensorDataset, default_collate

import hcnb
from hcnb.models.points import read_points
from hcnb.models.reading import read_data
from hcnb.sampling.sampler import PosteriorSampler
from tests.posterior.models import Wired, convolutional_network, points, relu_network
from tests.reference import gauss_newton_diagonal


class Text(nn.Module):
    """Shaped like a Hugging Face classifier. It reacts to its mask, and to how far it is padded."""

    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(9, 6), nn.Linear(6, 3)

    def forward(self, input_ids, attention_mask=None, labels=None):
        assert labels is None
        mask = torch.ones_like(input_ids) if attention_mask is None else attention_mask
        pooled = (self.embed(input_ids).tanh() * mask[..., None]).mean(dim=1)
        return {"loss": None, "hidden": pooled, "logits": self.head(4 * pooled)}


def sentences(count):
    return [(torch.randint(1, 9, (int(n),)), int(n) % 3) for n in torch.randint(1, 7, (count,))]


def collate(items):
    ids = pad_sequence([item[0] for item in items], batch_first=True)
    labels = torch.tensor([item[1] for item in items])
    return collections.UserDict(attention_mask=(ids > 0).long(), labels=labels, input_ids=ids)


@torch.no_grad()
def wrong(model, batches):
    each = [
        model(b["input_ids"], b["attention_mask"])["logits"].argmax(dim=1) != b["labels"]
        for b in batches
    ]
    return torch.cat(each).numpy()


def rows(*columns):
    return [*zip(*columns, strict=True)]


SHAPES = {
    "a dict": lambda i, m, y: {"labels": y, "attention_mask": m, "input_ids": i},
    "a tokenizer's lists": lambda i, m, y: collections.UserDict(
        input_ids=i.tolist(), attention_mask=m.tolist(), label=y.tolist()
    ),
    "a dict and labels": lambda i, m, y: ({"attention_mask": m, "input_ids": i, "other": None}, y),
    "a tuple and labels": lambda i, m, y: ((i.numpy(), m), y),
    "three columns": TensorDataset,
    "three lists": lambda *columns: tuple(column.tolist() for column in columns),
    "a tuple of lists, and labels": lambda i, m, y: ((i.tolist(), m.tolist()), y),
    "a loader of a tokenizer's lists": lambda i, m, y: DataLoader(
        [
            collections.UserDict(input_ids=a, attention_mask=b, label=c)
            for a, b, c in rows(i.tolist(), m.tolist(), y.tolist())
        ],
        6,
    ),
    "a loader of tuples": lambda i, m, y: DataLoader(rows(rows(i, m), y), 2, shuffle=True),
    "a loader of dicts": lambda i, m, y: DataLoader(
        [{"input_ids": a, "attention_mask": b, "labels": c} for a, b, c in rows(i, m, y)], 7
    ),
}


@pytest.mark.parametrize("shape", SHAPES)
def test_several_inputs_all_reach_the_model(shape):
    model, batch = Text(), collate(sentences(80))
    ids, mask, labels = batch["input_ids"], batch["attention_mask"], batch["labels"]
    data = SHAPES[shape](ids, mask, labels)
    posterior = hcnb.fit_posterior(model, data, 0.05)
    expected = np.transpose([wrong(posterior.draw(j), [batch]) for j in range(4)])
    assert np.array_equal(hcnb.loss_matrix(posterior, data, 4), expected)
    assert not np.array_equal(hcnb.loss_matrix(posterior, (ids, labels), 4), expected)


@pytest.mark.parametrize("method", ["screened", "plain", "sampled"])
@pytest.mark.parametrize("size", [1, 3])
def test_each_batch_keeps_its_own_padding(method, size):
    model, items = Text(), sentences(100)
    loader = DataLoader(items, size, collate_fn=collate)
    certificate = hcnb.certify(model, loader, loader, 0.01, 12, method=method)
    assert certificate.error == wrong(model, loader).mean()
    assert (wrong(model, loader) != wrong(model, [collate(items)])).any()
    if method != "sampled":
        posterior = hcnb.fit_posterior(model, loader, 0.01)
        own = np.transpose([wrong(posterior.draw(j), loader) for j in range(12)])
        assert np.array_equal(hcnb.loss_matrix(posterior, loader, 12, method=method), own)
        assert certificate.bounds.eer == pytest.approx(own.mean())


@settings(max_examples=10)
@given(st.lists(st.lists(st.integers(0, 29), max_size=5), min_size=1), st.integers(1, 40))
def test_draws_that_share_a_batch_each_meet_their_own_points(chosen, batch_size):
    torch.manual_seed(0)
    loader = DataLoader(sentences(30), 7, collate_fn=collate)
    posterior = hcnb.fit_posterior(Text(), loader, 1.0)
    read = dataclasses.replace(read_points(posterior._model, loader), batch_size=batch_size)
    with PosteriorSampler(posterior, read, 0) as sampler:
        found = [*sampler.losses_by_draw([np.array(some, int) for some in chosen])]
    expected = [wrong(posterior.draw(j), loader)[some].tolist() for j, some in enumerate(chosen)]
    assert [each.tolist() for each in found] == expected


def test_the_hessian_takes_several_inputs():
    model, batch = Text(), collate(sentences(6))
    masked = Wired(lambda m, x: m.text(x, (x > 0).long())["logits"], text=model)
    expected = gauss_newton_diagonal(masked, batch["input_ids"])
    for name, diagonal in hcnb.diagonal_hessian(model, batch).items():
        assert torch.allclose(diagonal, expected[f"text.{name}"], atol=1e-6)


@given(st.lists(st.tuples(st.integers(1, 3), st.integers(1, 3)), min_size=1), st.integers(0, 200))
def test_segments_hold_every_batch_as_it_came(shapes, max_bytes):
    batches = [((torch.randn(n, w), torch.rand(n) > 0.5), torch.arange(n)) for n, w in shapes]
    segments = read_data(DataLoader(batches, batch_size=None), max_bytes)
    found = [row for inputs, labels in segments for row in rows(*inputs.tensors, labels)]
    given_rows = [row for inputs, labels in batches for row in rows(*inputs, labels)]
    assert len(found) == len(given_rows)
    assert all(torch.equal(*pair) for both in rows(found, given_rows) for pair in rows(*both))


def matrix(model, data):
    return np.asarray(hcnb.loss_matrix(hcnb.fit_posterior(model, data, 0.1), data, 5))


@dataclasses.dataclass
class Result:
    scores: torch.Tensor
    extra: object = None


CONTAINERS = [
    lambda z: (z, "more"),
    lambda z: [[z, -z], None],
    lambda z: {"out": z, "aux": -z},
    lambda z: collections.namedtuple("Pair", "loss logits")(z.sum(), z),
    lambda z: SimpleNamespace(scores=z),
    Result,
]


@pytest.mark.parametrize("wrap", CONTAINERS)
def test_logits_come_first_in_any_container(wrap):
    net, data = relu_network(3), points(40, 3)
    assert np.array_equal(
        matrix(Wired(lambda m, x: wrap(m.net(x)), net=net), data), matrix(net, data)
    )


@pytest.mark.parametrize("classes", [1, 3])
def test_one_hot_labels_and_data_frames_are_plain_tensors(classes):
    net, (inputs, labels) = relu_network(classes), points(60, classes)
    inputs[:, :3], inputs[:, 3] = inputs[:, :3].round(), inputs[:, 3] > 0
    expected, frame = matrix(net, (inputs, labels)), pd.DataFrame(inputs.numpy())
    for data in (
        (inputs, nn.functional.one_hot(labels).float()),
        (frame.astype({0: "Int64", 1: "Float32", 3: bool}), pd.get_dummies(labels.numpy())),
        (frame.astype({0: int, 1: "int8", 2: int, 3: bool}), pd.Series(labels)),
        ([*inputs], labels),
    ):
        assert np.array_equal(matrix(net, data), expected)


class Unique:
    def __deepcopy__(self, _):
        raise NotImplementedError


@pytest.mark.parametrize(
    "make",
    [threading.Lock, multiprocessing.Lock, queue.Queue, Unique, lambda: {"a": [np, iter({})]}],
)
def test_what_cannot_be_copied_is_shared(make):
    net, data = relu_network(3), points(40, 3)
    model = Wired(lambda m, x: m.net(x), net=net, held=make(), pending=(n for n in range(3)))
    assert np.array_equal(matrix(model, data), matrix(net, data))


def test_a_forward_pass_may_take_its_lock():
    def forward(m, x):
        with m.lock:
            return m.net(x)

    net, data = relu_network(3), points(40, 3)
    model = Wired(forward, net=net, lock=threading.Lock())
    assert np.array_equal(matrix(model, data), matrix(net, data))


def test_weights_behind_something_shared_are_refused():
    net, holder = relu_network(3), Unique()
    holder.net = net
    with pytest.raises(ValueError, match="would skip the noise"):
        matrix(Wired(lambda m, x: m.holder.net(x), net=net, holder=holder), points(40, 3))


def refuses_vmap(x):
    assert not torch._C._functorch.is_functorch_wrapped_tensor(x)
    return x


@pytest.mark.parametrize(
    "step", [refuses_vmap, lambda x: x + 0 * x.sum().item(), lambda x: torch.from_numpy(x.numpy())]
)
def test_an_operation_that_vmap_lacks_changes_nothing(step):
    net, data = nn.Sequential(nn.LayerNorm(4), relu_network(3)), points(40, 3)
    assert np.array_equal(
        matrix(Wired(lambda m, x: m.net(step(x)), net=net), data), matrix(net, data)
    )


def test_a_model_with_no_gradient_gets_an_isotropic_posterior():
    net, data = relu_network(3), points(40, 3)
    model = Wired(lambda m, x: torch.from_numpy(m.net(x).numpy()), net=net)
    with pytest.warns(UserWarning, match="every weight gets the width sigma: no gradient"):
        assert np.array_equal(matrix(model, data), matrix(net, data))


def test_a_copy_never_closes_a_file_that_the_model_holds(tmp_path):
    with zipfile.ZipFile(tmp_path / "log.zip", "w") as log:
        matrix(Wired(lambda m, x: m.net(x), net=relu_network(3), log=log), points(40, 3))
        gc.collect()
        log.writestr("still", "open")
    assert zipfile.ZipFile(tmp_path / "log.zip").read("still") == b"open"


def test_a_later_batch_with_other_inputs_is_refused():
    x, y = points(6, 3)
    for first, later in (x, (x, x)), ((x, x), x), ((x, x), (x, x, x)), ({"a": x}, {"b": x}):
        with pytest.raises(ValueError, match=r"different inputs|one row for each point"):
            read_data(DataLoader([(first, y), (later, y)], batch_size=None))


def test_rows_as_long_as_their_batch_are_still_rows():
    net, (inputs, labels) = relu_network(3), points(20, 3)
    loader = DataLoader(TensorDataset(inputs, labels), 16, collate_fn=lambda items: rows(*items))
    assert np.array_equal(matrix(net, loader), matrix(net, (inputs, labels)))
    assert np.array_equal(
        matrix(net, ((*inputs[:4],), labels[:4])), matrix(net, (inputs[:4], labels[:4]))
    )


@pytest.mark.parametrize("count", [17, 18])
def test_a_short_last_batch_is_read_like_the_first(count):
    class Loose(nn.Linear):
        def forward(self, *inputs):
            return super().forward(sum(inputs))

    class Optional(nn.Linear):
        def forward(self, x, features=False):
            return super().forward(x)

    def in_two(items):
        x, y = default_collate(items)
        return (x / 2, x / 2), y

    x, y = torch.randn(count, 2), torch.arange(count) % 3
    for model, collate_fn in (Loose(2, 3), in_two), (Optional(2, 3), lambda items: rows(*items)):
        loader = DataLoader(TensorDataset(x, y), 16, collate_fn=collate_fn)
        assert np.array_equal(matrix(model, loader), matrix(model, (x, y)))


@pytest.mark.parametrize("as_row", [torch.Tensor.tolist, pd.Series])
@pytest.mark.parametrize("as_labels", [list, tuple])
def test_items_that_hold_lists_are_not_transposed(as_row, as_labels):
    model, x, y = nn.Linear(4, 4), torch.randn(12, 4), (torch.rand(12, 4) > 0.5).long()
    items = [(as_row(a), as_labels(b.tolist())) for a, b in rows(x, y)]
    found = hcnb.certify(
        model, (x, y), DataLoader(items, 4), 0, loss=lambda z, y: y[:, 0] * y[:, 1]
    )
    assert found.error == (y[:, 0] * y[:, 1]).double().mean()
    items = [(as_row(a), int(b)) for a, b in rows(x, y[:, 0])]
    assert np.array_equal(matrix(model, DataLoader(items, 4)), matrix(model, (x, y[:, 0])))


@pytest.mark.parametrize("method", ["screened", "plain", "sampled"])
def test_float64_reaches_a_model_that_runs_on_it(method):
    model = Wired(lambda m, t: m.net((t - m.start).float()), net=nn.Linear(1, 1, bias=False))
    model.register_buffer("start", torch.tensor(1.7e9 + 60, dtype=torch.float64))
    nn.init.ones_(model.net.weight)
    data = model.start + torch.arange(-49.5, 50)[:, None].double(), torch.ones(100)
    found = hcnb.certify(model, data, data, draws=20, method=method)
    assert found.error == 0.5 < found.bounds.direct


def test_whole_numbers_are_features_if_the_model_needs_floats():
    net, labels, counts = relu_network(3), torch.arange(40) % 3, torch.randint(5, (40, 4))
    for frame in pd.DataFrame(counts.numpy()).astype({0: "int8"}), pd.DataFrame(counts.numpy() > 2):
        plain = torch.tensor(frame.to_numpy(np.float32))
        assert np.array_equal(matrix(net, (frame, labels)), matrix(net, (plain, labels)))
    with pytest.raises(RuntimeError, match=r"given torch.uint8\[2, 4\]"):
        matrix(net, (counts.byte(), labels))


@pytest.mark.parametrize("method", ["screened", "sampled"])
def test_a_model_may_squeeze_a_single_point(method):
    net = convolutional_network(3)
    data = DataLoader([(torch.randn(4, n % 2 + 1), n % 3) for n in range(30)], 1)
    plain = Wired(lambda m, x: m.net(x.sum(dim=2)).log_softmax(dim=1), net=net)
    squeezing = Wired(lambda m, x: m.net(x.sum(dim=2)).squeeze().log_softmax(dim=1), net=net)
    first, second = (
        hcnb.certify(m, data, data, 0.1, 20, method=method) for m in (plain, squeezing)
    )
    assert first.bounds.direct == second.bounds.direct


def test_a_mask_never_becomes_a_float():
    class Masked(nn.Linear):
        def forward(self, x, mask):
            return super().forward(x) * mask

    with pytest.raises(RuntimeError, match="same dtype"):
        matrix(Masked(4, 3), ((torch.ones(9, 4).long(), torch.ones(9, 1).bool()), torch.zeros(9)))


def test_a_cache_that_a_failed_attempt_filled_is_still_refused():
    cache = {}
    model = Wired(
        lambda m, x: x @ cache.setdefault(0, m.a.weight.detach().T * 1), a=nn.Linear(4, 3)
    )
    with pytest.raises(ValueError, match="outside itself"):
        matrix(model, (torch.randn(9, 4).double(), torch.zeros(9)))


def test_an_extra_column_is_not_taken_for_the_labels():
    class Supervised(nn.Linear):
        def forward(self, x, targets=None):
            return super().forward(x), None

    x, y = points(9, 3)
    with pytest.raises(ValueError, match="optional parameter 'targets'"):
        matrix(Supervised(4, 3), TensorDataset(x, y, 0 * y))


def test_two_input_frames_must_share_their_order():
    frame = pd.DataFrame(torch.randint(9, (9, 4)).numpy())
    with pytest.raises(ValueError, match="the same in different orders"):
        matrix(Text(), ((frame, frame[::-1]), np.zeros(9)))


def test_an_input_named_labels_is_dropped_only_if_it_is_the_labels():
    class Conditional(nn.Linear):
        def forward(self, x, labels=0):
            return super().forward(x) + labels

    model, (x, y), shift = Conditional(4, 3), points(40, 3), 9 * torch.randn(40, 3)
    for named, outputs in (shift, model(x, shift)), (y.clone(), model(x)):
        data = {"x": x, "labels": named}, y
        assert hcnb.certify(model, data, data, 0).error == (outputs.argmax(1) != y).double().mean()


@pytest.mark.parametrize(
    "in_order, keeps_length, message",
    [
        (False, False, "mixes the points"),
        (True, True, "fails on a part of a batch"),
        (False, True, ""),
    ],
)
def test_a_model_must_not_lean_on_the_longest_row_of_its_batch(in_order, keeps_length, message):
    def forward(m, ids):
        packed = pack_padded_sequence(m.embed(ids), (ids > 0).sum(1), True, in_order)
        length = ids.shape[1] if keeps_length else None
        return pad_packed_sequence(m.cell(packed)[0], True, total_length=length)[0].mean(dim=1)

    model = Wired(forward, embed=nn.Embedding(9, 4), cell=nn.GRU(4, 3, batch_first=True))
    batch = collate(sorted(sentences(40), key=lambda item: -len(item[0])))
    data = batch["input_ids"], batch["labels"]
    with pytest.raises(ValueError, match=message) if message else contextlib.nullcontext():
        assert hcnb.certify(model, data, data, 0).error > 0


@pytest.mark.parametrize("kind", [TypeError, ValueError])
def test_a_models_own_error_is_not_taken_for_a_refusal(kind):
    def forward(m, x):
        if x.dtype != torch.float32:
            raise kind("model needs float32")
        return m.net(x)

    net = relu_network(3)
    inputs, labels = points(40, 3)
    found = matrix(Wired(forward, net=net), (inputs.double(), labels))
    assert np.array_equal(found, matrix(net, (inputs, labels)))


def test_a_refusal_is_not_blamed_on_the_types_of_the_inputs():
    net = relu_network(3)
    with pytest.raises(ValueError, match="through a lambda") as caught:
        matrix(Wired(lambda _, x: net(x), net=net), points(40, 3))
    assert not hasattr(caught.value, "__notes__")
