from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn

import hcnb
from hcnb import experiments
from hcnb.experiments import mlp

X = np.random.default_rng(0).normal(size=(120, 3))
Y = (X[:, 0] > 0) + (X[:, 1] > 0) * 1
SPLITS = {"x_train": X[:80], "y_train": Y[:80], "x_test": X[80:], "y_test": Y[80:]}


class Net(nn.Linear):
    def __init__(self):
        super().__init__(3, 3)

    def forward(self, x):
        return super().forward(x) * (1 if self.training else 2)


def train(model, inputs, labels):
    optimiser = torch.optim.SGD(model.parameters(), 0.5)
    for _ in range(20):
        optimiser.zero_grad()
        nn.functional.cross_entropy(model(inputs), labels).backward()
        optimiser.step()


@pytest.fixture
def params(tmp_path):
    given = {"checkpoints": "20, 60", "draws": 9, "sigma": "1e-1", "output_dir": tmp_path}
    return experiments.parameters("my data", given)


def sweep(params, data=SPLITS):
    return experiments.sweep(params, data=data, model=Net, train=train, key="v1")


def test_it_is_the_obvious_loop_with_records(params):
    runs = sweep(params)
    for run in runs.itertuples():
        rows = mlp.nested_subset(80, run.labels, 0)
        points = torch.tensor(X[rows]).float(), torch.tensor(Y[rows])
        torch.manual_seed(0)
        train(model := Net(), *points)
        expected = hcnb.loss_matrix(hcnb.fit_posterior(model, points, 0.1), (X, Y), 9)
        assert np.array_equal(run.matrix, expected) and run.error < 0.5
    one = replace(params, checkpoints=(60,))
    again = [sweep(one), sweep(replace(one, recompute=True))]
    assert [*runs.source, *pd.concat(again).source] == ["computed"] * 2 + ["recorded", "computed"]
    assert {table.direct[0] for table in again} == {runs.direct[1]}


def test_weights_that_the_model_loads_from_a_file_are_noticed(params, tmp_path):
    def model(file=str(tmp_path / "start.npy")):
        network = nn.Linear(3, 3, bias=False)
        network.weight.data = torch.from_numpy(np.load(file)).float()
        return network

    errors = set()
    for sign in 1, -1:
        np.save(tmp_path / "start.npy", sign * np.eye(3))
        runs = experiments.sweep(params, data=SPLITS, model=model, train=lambda *_: None, key="v1")
        errors.add(runs.error[0])
    assert len(errors) == 2


def test_the_data_may_come_in_any_form_and_a_change_is_noticed(params, tmp_path):
    np.savez(file := tmp_path / "my data.npz", **SPLITS | {"y_test": 1.0 * Y[80:, None]})
    pairs = (pd.DataFrame(X[:80]), pd.Series(Y[:80])), (torch.tensor(X[80:]), Y[80:].tolist())
    changed = SPLITS | {"y_test": np.roll(Y[80:], 1)}
    sources = [sweep(params, data=data).source[0] for data in (SPLITS, file, pairs, changed)]
    assert sources == ["computed", "recorded", "recorded", "computed"]


def test_our_data_and_names_never_bring_our_records(params):
    ours = experiments.parameters("pretrained", {"checkpoints": 500, "draws": 2})
    given = {"model": lambda: nn.Linear(784, 1), "train": lambda *_: None, "key": "v1"}
    runs = experiments.sweep(
        replace(ours, output_dir=params.output_dir), data=experiments.load_data("mnist-5k"), **given
    )
    assert runs.source[0] == "computed" and runs.error[0] > 0.3


def keeps_an_attribute(model, inputs, labels):
    model.forward = lambda x: -nn.Linear.forward(model, x)


@pytest.mark.parametrize(
    "change, message",
    [
        ({"key": 1}, "key must be a text"),
        ({"train": None}, "all of data, model and train"),
        ({"model": nn.Linear(3, 3)}, "builds a new network"),
        ({"model": lambda shared=nn.Linear(3, 3): shared}, "same trainable weights twice"),  # noqa: B008
        ({"model": lambda: 3}, "must be a torch.nn.Module"),
        ({"train": keeps_an_attribute}, "only its parameters and buffers"),
        ({"data": (X, Y)}, r"must be \(\(x_train"),
        ({"data": {"x": X}}, "lacks x_train"),
        ({"data": SPLITS | {"y_test": Y[80:].astype(str)}}, "y_test must be 40 class indices"),
        ({"data": SPLITS | {"x_test": X[80:, :2]}}, "x_train has shape"),
        ({"data": SPLITS | {"x_test": np.nan * X[80:]}}, "NaN or infinite"),
        ({"data": ((X[:30], Y[:30]), (X, Y))}, "checkpoints=60 .* at most 30"),
    ],
)
def test_bad_input_is_named(change, message, params):
    with pytest.raises(ValueError, match=message):
        experiments.sweep(params, **{"data": SPLITS, "model": Net, "train": train} | change)


def test_a_name_cannot_leave_the_output_folder():
    with pytest.raises(ValueError, match=r"notebook='\.\./x'"):
        experiments.parameters("../x", {})


def test_papermill_cannot_pass_a_misspelt_name():
    history = ["", "# Parameters\nrate = 1", "# Parameters\nrat = 2"]
    with pytest.raises(ValueError, match="did you mean 'rate'"):
        experiments.parameters("mine", {"In": history})
    assert experiments.parameters("mine", {"In": [*history[:2], "rate", history[2]]}).draws == 7000


def test_any_global_with_a_parameters_name_is_that_parameter():
    history = ["", "draws, seed = 5, 1", "# Parameters of the network\nwidth = 3", "sigma = 0.3"]
    names = {"In": history, "draws": 5, "seed": 1, "sigma": 0.3, "width": 3}
    found = experiments.parameters("mine", names)
    assert (found.draws, found.seed, found.sigma) == (5, (1,), 0.3)
    with pytest.raises(ValueError, match="'mnist' names a shipped notebook"):
        experiments.parameters("mnist", names)
