"""Only copies of a model get noise, so a loss must not read the model's own trainable weights."""

import copy
import functools
import gc
import pickle
import weakref

import numpy as np
import pytest
import torch
from torch import nn

import hcnb

pytestmark = pytest.mark.filterwarnings("ignore:.*deprecated")


class Encoder(nn.Module):
    """It returns features, and leaves it to the loss to compare them with its embeddings."""

    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(5, 4)
        self.mix = nn.Linear(4, 4)
        self.register_buffer("classes", torch.randn(5, 4))

    def forward(self, tokens):
        return self.mix(self.embedding(tokens))

    def tied_error(self, outputs, labels):
        return error(outputs, labels, self.embedding.weight)

    def fixed_error(self, outputs, labels):
        return error(outputs, labels, self.classes)


class Head(nn.Module):
    def __init__(self, weight):
        super().__init__()
        self.weight = weight

    def forward(self, outputs, labels):
        return error(outputs, labels, self.weight)


def error(outputs, labels, weight):
    return (outputs @ weight.T).argmax(dim=1) != labels


def error_with(weight):
    return functools.partial(error, weight=weight)


def through_a_global(model):
    names = {"model": model, "error": error}
    return eval("lambda outputs, labels: error(outputs, labels, model.embedding.weight)", names)


def with_a_cache(model):
    weight = functools.cache(lambda: model.embedding.weight.detach().clone())
    return lambda outputs, labels: error(outputs, labels, weight())


def in_numpy(model):
    def loss(outputs, labels):
        scores = outputs.numpy() @ model.embedding.weight.detach().numpy().T
        return scores.argmax(axis=1) != labels.numpy()

    return loss


READERS = {
    "a closure": lambda model: lambda z, y: error(z, y, model.embedding.weight),
    "a global": through_a_global,
    "a bound method": lambda model: model.tied_error,
    "a partial": lambda model: error_with(model.embedding.weight),
    "a module with a tied weight": lambda model: Head(model.embedding.weight),
    "a module on the same memory": lambda model: Head(nn.Parameter(model.embedding.weight.data)),
    "a detached view": lambda model: error_with(model.embedding.weight.detach()[:3]),
    "a tensor computed earlier": lambda model: error_with(model.embedding.weight.tanh() * 2),
    "a cache": with_a_cache,
    "NumPy": in_numpy,
    "TorchScript": lambda model: torch.jit.script(Head(model.embedding.weight)),
}
DATA = torch.arange(40) % 5, torch.arange(40) % 3


@pytest.mark.parametrize("kind", READERS)
@pytest.mark.parametrize("method", ["plain", "sampled"])
def test_certify_refuses_it(kind, method):
    model = Encoder()
    with pytest.raises(ValueError, match=r"loss reads the model's embedding\.weight"):
        hcnb.certify(model, DATA, DATA, 0.1, 5, method=method, loss=READERS[kind](model))


@pytest.mark.parametrize("kind", READERS)
def test_loss_matrix_refuses_it_although_the_posterior_holds_a_copy(kind):
    model = Encoder()
    posterior = hcnb.fit_posterior(model, DATA, 0.1)
    with pytest.raises(ValueError, match=r"loss reads the model's embedding\.weight"):
        hcnb.loss_matrix(posterior, DATA, 5, loss=READERS[kind](model))


def test_a_loss_may_read_whatever_gets_no_noise():
    model = Encoder()
    model.embedding.requires_grad_(False)
    model.classes.copy_(model.embedding.weight)
    own_weight = nn.Parameter(model.classes.clone())
    losses = model.tied_error, model.fixed_error, Head(own_weight), copy.deepcopy(model).tied_error
    bounds = {hcnb.certify(model, DATA, DATA, 0.1, 5, loss=loss).bounds.direct for loss in losses}
    assert len(bounds) == 1


@pytest.mark.slow
def test_a_loss_may_be_compiled():
    model = Encoder()
    loss = error_with(model.classes)
    compiled = torch.compile(loss, backend="eager", fullgraph=True)
    expected = hcnb.certify(model, DATA, DATA, 0.1, 5, loss=loss)
    found = hcnb.certify(model, DATA, DATA, 0.1, 5, loss=compiled)
    assert found.bounds.direct == expected.bounds.direct


def test_with_no_noise_a_loss_may_read_any_weight():
    model = Encoder()
    expected = model.tied_error(model(DATA[0]), DATA[1]).double().mean()
    assert hcnb.certify(model, DATA, DATA, 0, loss=model.tied_error).bounds.direct == expected
    matrix = hcnb.loss_matrix(hcnb.fit_posterior(model, DATA, 0), DATA, 2, loss=model.tied_error)
    assert np.mean(np.asarray(matrix)) == expected


def test_a_posterior_can_be_pickled_and_does_not_keep_the_model_alive():
    model = Encoder()
    posterior = hcnb.fit_posterior(model, DATA, 0.1)
    again = pickle.loads(pickle.dumps(posterior))
    assert torch.equal(again.draw(0).mix.weight, posterior.draw(0).mix.weight)
    weight = weakref.ref(model.mix.weight)
    del model
    gc.collect()
    assert weight() is None
