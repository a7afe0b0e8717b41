import itertools

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn
from torch.utils import data as torch_data
from torch.utils.data import DataLoader, TensorDataset

import hcnb
from hcnb.models import reading
from tests.posterior.models import Wired, points, relu_network
from tests.posterior.test_isolation import matrix_of

INPUTS, LABELS = torch.arange(23.0)[:, None], torch.arange(23) % 2
DATASET = TensorDataset(INPUTS, LABELS)


def read_data(data):
    ((inputs, labels),) = reading.read_data(data)
    return *inputs.tensors, labels.flatten()


class Streamed(torch_data.IterableDataset):
    def __iter__(self):
        return zip(INPUTS, LABELS, strict=True)


@pytest.mark.parametrize(
    "data",
    [
        (INPUTS.numpy(), LABELS.tolist()),
        [INPUTS, LABELS[:, None]],
        DATASET,
        torch_data.Subset(DATASET, range(23)),
        Streamed(),
        DataLoader(DATASET, 5, shuffle=True, drop_last=True),
        DataLoader(Streamed(), 5, drop_last=True),
        DataLoader(DATASET, batch_sampler=torch_data.BatchSampler(range(23), 5, drop_last=True)),
    ],
)
def test_every_row_is_read_once_and_in_order(data):
    inputs, labels = read_data(data)
    assert torch.equal(inputs, INPUTS) and torch.equal(labels, LABELS)


def test_a_loader_over_a_subset_gives_that_subset():
    loader = DataLoader(DATASET, 2, sampler=torch_data.SubsetRandomSampler([9, 2, 4]))
    assert read_data(loader)[0].flatten().tolist() == [2, 4, 9]


@pytest.mark.parametrize("options", [{}, {"shuffle": True, "drop_last": True}])
def test_a_loader_with_its_own_iter_gives_what_it_yields(options):
    class Negating(DataLoader):
        def __iter__(self):
            return ((self.factor * inputs, labels) for inputs, labels in super().__iter__())

    loader = Negating(DATASET, 5, **options)
    loader.factor = -1
    inputs, labels = read_data(loader)
    assert torch.equal(inputs, -INPUTS) and torch.equal(labels, LABELS)


@pytest.mark.parametrize("change", [itertools.cycle, lambda batches: itertools.islice(batches, 2)])
def test_a_loader_whose_own_iter_repeats_or_skips_is_refused(change):
    class Changed(DataLoader):
        def __iter__(self):
            return change(super().__iter__())

    with pytest.raises(ValueError, match="own __iter__ repeats or skips"):
        read_data(Changed(DATASET, 5))


MASKED = np.ma.array(LABELS.numpy(), mask=np.arange(23) == 4)


@pytest.mark.parametrize(
    "data, message",
    [
        ((INPUTS, MASKED), "labels has masked entries"),
        ((INPUTS, list(MASKED)), "labels has masked entries"),
        ((MASKED[:, None], LABELS), "inputs has masked entries"),
        (DataLoader([*zip(MASKED[:, None], LABELS, strict=True)], 5), "data has masked entries"),
        ((INPUTS, pd.Series([1, None] * 11 + [0], dtype="boolean")), "labels has missing values"),
        ((pd.DataFrame(INPUTS.numpy()), pd.Series(LABELS)[::-1]), "in different orders"),
    ],
)
def test_masks_and_indexes_are_never_ignored(data, message):
    with pytest.raises(ValueError, match=message):
        read_data(data)


@pytest.mark.parametrize(
    "sampler",
    [
        torch_data.RandomSampler(DATASET, replacement=True),
        torch_data.RandomSampler(DATASET, num_samples=5),
        torch_data.WeightedRandomSampler([1] * 23, 23),
    ],
)
def test_a_loader_that_repeats_or_skips_is_refused(sampler):
    with pytest.raises(ValueError, match="may repeat or skip points"):
        read_data(DataLoader(DATASET, 4, sampler=sampler))


def test_random_augmentation_is_fixed_for_all_draws():
    class Augmented(torch_data.Dataset):
        def __len__(self):
            return 100

        def __getitem__(self, index):
            return 3 * torch.randn(4), index % 3

    losses = matrix_of(relu_network(3), Augmented())
    assert (losses == losses[:, :1]).all() and 0 < losses.mean() < 1


@pytest.mark.parametrize(
    "classes, data, message",
    [
        (3, (torch.zeros(2, 4), [0, 3]), "labels contains 3: .* from 0 to 2"),
        (3, (torch.zeros(2, 4), [1, -1]), "labels contains -1: .* from 0 to 2"),
        (3, (torch.zeros(2, 4), [0.5, 1]), "labels contains 0.5"),
        (3, (torch.zeros(2, 4), [np.nan, 1]), "labels contains nan"),
        (1, (torch.zeros(2, 4), [0, 2]), "labels contains 2: with one logit"),
        (1, (torch.zeros(2, 4), [0, -1]), "labels contains -1: with one logit"),
        (3, (torch.zeros(2, 4), [0, 1, 2]), r"labels of shape \(3,\)"),
        (3, (torch.zeros(2, 4), torch.eye(4)[:2]), r"labels of shape \(2, 4\)"),
        (3, (torch.zeros(2, 4), torch.ones(2, 3)), "row 0 of labels is not one-hot.* loss="),
        (3, {"input": torch.zeros(2, 4), "y": [0, 1]}, "exactly one must be 'labels'"),
        (3, {"input": torch.zeros(2, 4), "text": ["a", "b"], "label": [0, 1]}, "numbers in text"),
        (3, DataLoader([(torch.zeros(n), 0) for n in (3, 4)], 2), "collate_fn that pads"),
        (3, (torch.zeros(2, 4), ["a", "b"]), "arrays of numbers"),
        (3, (torch.zeros(0, 4), []), "data has 0 points"),
        (3, torch_data.Subset(DATASET, []), "data has 0 points"),
        (3, torch.zeros(2, 4), "not a pair"),
    ],
)
def test_bad_data_is_named(classes, data, message):
    with pytest.raises(ValueError, match=message):
        hcnb.certify(relu_network(classes), points(5, classes), data)


@pytest.mark.parametrize("classes", [1, 3])
def test_a_nan_logit_is_never_a_right_answer(classes):
    model, (inputs, labels) = relu_network(classes), points(100, classes)
    posterior = hcnb.fit_posterior(model, (inputs, labels))
    inputs[77, 0] = torch.nan
    with pytest.raises(ValueError, match=r"NaN .* point 77"):
        hcnb.loss_matrix(posterior, (inputs, labels), 2)


@pytest.mark.parametrize("classes", [1, 3])
def test_a_tie_is_an_error(classes):
    model = nn.Linear(4, classes, bias=False)
    assert matrix_of(model, (torch.zeros(20, 4), torch.arange(20) % 2), sigma=0.1).all()


@pytest.mark.parametrize(
    "last", [torch.sigmoid, nn.functional.logsigmoid, lambda z: 1 / (1 + (-z).exp())]
)
@pytest.mark.parametrize("is_frozen", [False, True])
def test_one_output_that_never_changes_sign_is_refused(last, is_frozen):
    model = Wired(lambda m, x: last(m.net(x)), net=relu_network(1).requires_grad_(not is_frozen))
    data = points(30)
    with pytest.raises(ValueError, match="keeps its sign"):
        hcnb.certify(model, data, data, draws=5)


def test_a_weighted_mean_of_sigmoids_is_refused():
    model = nn.Sequential(nn.Linear(1, 2), nn.Sigmoid(), nn.Linear(2, 1, bias=False))
    model[0].weight.data = torch.tensor([[3.0], [6.0]])
    model[2].weight.data.fill_(0.5)
    inputs = torch.linspace(0.1, 0.9, 30)[torch.randperm(30), None]
    centred = inputs * 4 - 2, inputs[:, 0] > 0.5
    with pytest.raises(ValueError, match="keeps its sign"):
        hcnb.certify(model, centred, centred, 0)

    logit = nn.Linear(1, 1, bias=False)  # it lies in [0, 1] too, but only on these points
    logit.weight.data.fill_(1)
    data = inputs, torch.ones(30)
    assert hcnb.certify(logit, data, data, 0).error == 0


@pytest.mark.parametrize("bias", [-50, -0.5, 0.5])
def test_a_true_logit_may_have_one_sign_on_every_point(bias):
    model = nn.Linear(4, 1)
    model.weight.data.fill_(1e-3)
    model.bias.data.fill_(bias)
    x, y = data = points(30)
    assert hcnb.certify(model, data, data, 0).error == (y != int(bias > 0)).double().mean()
    assert model(x).mean().item() == pytest.approx(bias, abs=0.01)


def test_a_softmax_gives_the_bound_of_its_logits(recwarn):
    model = relu_network(3)
    data = points(30, 3)
    expected = hcnb.certify(model, data, data, draws=20).bounds.direct
    found = hcnb.certify(model.append(nn.Softmax(dim=1)), data, data, draws=20)
    assert found.bounds.direct == expected and not recwarn


@pytest.mark.parametrize(
    "wiring, message",
    [
        (lambda self, x: nn.functional.dropout(self.a(x), training=True), "random in eval mode"),
        (lambda self, x: self.a(x - x.mean(dim=0)), "mixes the points of a batch"),
        (lambda self, x: (self.a(x).tolist(),), "model returns a float"),
        (lambda self, x: self.a(x)[:, None], r"shape \(30, 1, 3\) .* pass loss="),
        (lambda self, x: self.a(x).T, r"model returns shape \(3, 2\) for 2 points"),
    ],
)
def test_a_model_that_is_no_classifier_is_refused(wiring, message):
    with pytest.raises(ValueError, match=message):
        hcnb.fit_posterior(Wired(wiring, a=nn.Linear(4, 3)), points(30, 3))


@pytest.mark.parametrize("count", [1, 1025])
def test_a_model_may_squeeze_its_output(count):
    layer, data = nn.Linear(4, 1), points(count)
    squeezing = Wired(lambda self, x: self.a(x).squeeze(), a=layer)
    assert np.array_equal(matrix_of(squeezing, data), matrix_of(layer, data))
