"""Labels among the inputs are refused where they would lower the bound, and only there."""

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn
from torch.nn.functional import one_hot
from torch.utils.data import DataLoader, TensorDataset

import hcnb
from tests.posterior.models import points

pytestmark = pytest.mark.filterwarnings("error:the model reads the labels")
REFUSAL = "data gives the model the labels in its input"


class Hinted(nn.Linear):
    """It adds a hint, if it is given one under any name, to its outputs."""

    def forward(self, x, hint=None, **named):
        outputs = super().forward(x)
        hint = next(iter(named.values()), hint)
        if isinstance(hint, dict):
            hint = next(iter(hint.values()), None)
        if hint is None:
            return outputs
        hint = hint.reshape(len(x), -1)
        if hint.shape != outputs.shape:
            hint = hint == torch.arange(outputs.shape[1])
        return outputs + 9 * hint


class NeedsAHint(Hinted):
    def forward(self, x, hint):
        return super().forward(x, hint.clone())


def exact_error(model, data, **options):
    return hcnb.certify(model, data, data, 0, **options).error


def distance(outputs, labels):
    return (outputs - labels).abs().reshape(len(labels), -1).mean(dim=1).clamp(max=1)


CODES = {
    "a column": lambda y: y[:, None],
    "one-hot": one_hot,
    "one-hot floats with a spare axis": lambda y: one_hot(y).double()[:, None],
    "smoothed": lambda y: 0.9 * one_hot(y) + 0.03,
    "a column of half precision": lambda y: y[:, None].bfloat16(),
    "numbered from 1": lambda y: y + 1,
    "lists": lambda y: y[:, None].tolist(),
}


@pytest.mark.parametrize("key", ["labels", "target", "gold"])
@pytest.mark.parametrize("code", CODES)
def test_labels_in_any_form_under_any_key_are_refused(code, key):
    x, y = points(60, 3)
    with pytest.raises(ValueError, match=f"{REFUSAL} '{key}'"):
        exact_error(Hinted(4, 3), ({key: CODES[code](y), "x": x}, y))


PLACES = {
    "a tuple": lambda x, y: ((x, y), y),
    "three columns": lambda x, y: TensorDataset(x, y, y),
    "a nested dict": lambda x, y: ({"x": x, "extra": {"labels": y}}, y),
    "a dict with its own labels": lambda x, y: {"x": x, "target": y, "labels": y},
    "beside one-hot labels": lambda x, y: ({"x": x, "labels": y}, one_hot(y)),
    "batches of one": lambda x, y: DataLoader(TensorDataset(x, one_hot(y), y), 1),
}


@pytest.mark.parametrize("place", PLACES)
def test_labels_anywhere_in_the_data_are_refused(place):
    data = PLACES[place](*points(60, 3))
    model = Hinted(4, 3)
    with pytest.raises(ValueError, match=REFUSAL):
        hcnb.certify(model, data, data, 0.1, 5)
    posterior = hcnb.fit_posterior(model, data)
    with pytest.raises(ValueError, match=REFUSAL):
        hcnb.loss_matrix(posterior, data, 5)


def test_a_classifier_that_cannot_run_without_the_labels_is_refused():
    x, y = points(60, 3)
    with pytest.raises(ValueError, match=f"{REFUSAL} 'hint'"):
        exact_error(NeedsAHint(4, 3), ((x, y), y))


def test_a_rare_class_is_enough():
    x = points(3000)[0]
    y = (torch.arange(3000) == 2999).long()
    with pytest.raises(ValueError, match=REFUSAL):
        exact_error(Hinted(4, 2), ((x, 2 * y - 1), y))


@pytest.mark.parametrize(
    "targets",
    [
        lambda: torch.randn(60, 1).double(),
        lambda: torch.randn(60, 3),
        lambda: torch.rand(60, 3) > 0.5,
    ],
    ids=["regression in float64", "regression of several numbers", "several labels"],
)
def test_other_targets_are_refused_where_the_model_can_do_without_them(targets):
    y = targets()
    data = {"x": points(60)[0], "gold": y.float()}, y.double()
    with pytest.raises(ValueError, match=REFUSAL):
        exact_error(Hinted(4, y.shape[1]), data, loss=distance, loss_range=(0, 1))


def test_a_label_for_each_token_is_refused_when_it_is_one_hot():
    y = torch.randint(3, (60, 5))
    data = {"x": points(60)[0], "gold": one_hot(y)}, y
    with pytest.raises(ValueError, match=REFUSAL):
        exact_error(Hinted(4, 15), data, loss=lambda z, y: distance(z[:, :5], y))


def test_where_all_labels_are_alike_the_name_decides():
    model = Hinted(4, 3)
    x = points(60)[0]
    y = torch.zeros(60).long()
    expected = (model(x, y).argmax(dim=1) != y).double().mean()
    assert exact_error(model, ({"x": x, "site": y}, y)) == expected
    with pytest.raises(ValueError, match=REFUSAL):
        exact_error(model, ({"x": x, "target": y}, y))


def test_a_feature_that_almost_gives_the_label_is_an_input_like_any_other():
    model = Hinted(4, 3)
    x, y = points(3000, 3)
    guess = y.clone()
    guess[-1] = (y[-1] + 1) % 3
    expected = (model(x, guess).argmax(dim=1) != y).double().mean()
    assert exact_error(model, ({"x": x, "guess": guess}, y)) == expected


def test_a_column_of_ones_is_not_one_hot():
    class Masked(nn.Linear):
        def forward(self, x, mask):
            return super().forward(x.sum(dim=2)) * mask

    # Rows of changing length are compared one at a time, and a lone 1 could be read as class 0.
    items = [(torch.randn(4, 1 + n % 2), torch.ones(1), n % 2) for n in range(40)]
    assert 0 < exact_error(Masked(4, 2), DataLoader(items, 1)) < 1


def test_distinct_targets_are_not_a_code_for_any_distinct_input():
    model = Hinted(4, 1)
    x = points(60)[0]
    hint, y = torch.randn(2, 60, 1)
    expected = distance(model(x, hint), y).mean().item()
    assert exact_error(model, ((x, hint), y), loss=distance, loss_range=(0, 1)) == pytest.approx(
        expected
    )


def test_a_model_may_take_the_labels_for_its_training_loss():
    class WithLoss(nn.Linear):
        def forward(self, x, target):
            logits = super().forward(x)
            return logits, nn.functional.cross_entropy(logits, target)

    model = WithLoss(4, 3)
    x, y = points(60, 3)
    expected = (model(x, y)[0].argmax(dim=1) != y).double().mean()
    assert exact_error(model, ((x, y), y)) == expected


def test_an_autoencoder_reads_its_targets():
    model = Hinted(4, 4)
    x = points(60)[0] / 9
    noise = torch.randn(60, 4) / 90
    assert exact_error(model, (x, x), loss=distance, loss_range=(0, 1)) == pytest.approx(
        distance(model(x), x).mean().item()
    )
    expected = distance(model(x, noise), x).mean().item()
    for inputs in (x, noise), {"noise": noise, "x": x}:
        assert exact_error(model, (inputs, x), loss=distance, loss_range=(0, 1)) == pytest.approx(
            expected
        )


class LanguageModel(nn.Embedding):
    def forward(self, input_ids=None, attention_mask=None, labels=None):
        return super().forward(input_ids) * attention_mask[..., None]


def next_token_error(outputs, tokens):
    return (outputs[:, :-1].argmax(dim=2) != tokens[:, 1:]).double().mean(dim=1)


def test_a_language_model_reads_its_targets():
    model = LanguageModel(7, 7)
    ids = torch.randint(7, (60, 5))
    inputs = {"attention_mask": torch.ones(60, 5), "input_ids": ids}
    expected = next_token_error(model(**inputs), ids).mean().item()
    for data in (inputs, ids), inputs | {"labels": ids}:
        assert exact_error(model, data, loss=next_token_error, loss_range=(0, 1)) == pytest.approx(
            expected
        )


def test_a_decoder_that_needs_its_targets_must_say_so_and_its_certificate_says_so():
    class Translator(nn.Embedding):
        def forward(self, source, target):
            return super().forward(source) + super().forward(target)

    model = Translator(7, 7)
    source, target = torch.randint(7, (2, 60, 5))
    data = (source, target), target
    options = {"loss": next_token_error, "loss_range": (0, 1)}
    with pytest.raises(ValueError, match=r"its input 'target'.* reads_labels=True"):
        hcnb.certify(model, data, data, 0, **options)
    certificate = hcnb.certify(model, data, data, 0, reads_labels=True, **options)
    expected = next_token_error(model(source, target), target).mean()
    assert np.isclose(certificate.error, expected)
    assert "WARNING: the model reads the labels" in str(hcnb.load(certificate.to_json()))


def test_labels_that_come_first_are_found_by_their_name():
    class LabelsFirst(nn.Linear):
        def forward(self, y, x):
            return super().forward(x) + y

    x, y = points(60)[0], torch.randn(60, 1)
    with pytest.raises(ValueError, match="its input 'y'"):
        exact_error(LabelsFirst(4, 1), ((y, x), y), loss=distance, loss_range=(0, 1))


@pytest.mark.parametrize("code", [lambda y: y, one_hot])
def test_a_class_in_the_first_parameter_is_refused_with_any_loss(code):
    class GoldFirst(Hinted):
        def forward(self, gold, x):
            return super().forward(x, gold)

    def zero_one(outputs, labels):
        return outputs.argmax(dim=1) != labels

    x, y = torch.randn(60, 4), torch.arange(60) % 3
    with pytest.raises(ValueError, match=REFUSAL):
        exact_error(GoldFirst(4, 3), ((code(y), x), y), loss=zero_one)


def test_a_table_of_inputs_may_not_keep_the_labels_column():
    table = pd.DataFrame({"x": np.linspace(-1, 1, 20), "label": np.arange(20) % 2})
    with pytest.raises(ValueError, match="labels' column 'label' among its inputs"):
        exact_error(nn.Linear(2, 2), (table, table.label))
