"""A user's result is reused only under their key, and never by another call."""

import os
from dataclasses import replace
from functools import partial
from itertools import product

import numpy as np
import pytest
import torch
from torch import nn

import hcnb
from hcnb import experiments
from hcnb.experiments import reuse
from hcnb.experiments.namespace import Cell
from hcnb.plumbing import files
from hcnb.run.notebooks import Notebook

X = np.random.default_rng(0).normal(size=(60, 1))
Y = (X[:, 0] > 0).astype(int)
DATA = (X[:40], Y[:40]), (X[40:], Y[40:])


class Net(nn.Linear):
    def __init__(self):
        super().__init__(1, 2, bias=False)

    def forward(self, x):
        return float(os.environ.get("FORWARD", 1)) * super().forward(x)


def train(network, inputs, labels, sign=1):
    """It makes no error, unless one of the signs is flipped. Then it is wrong everywhere."""
    network.weight.data = sign * float(os.environ.get("SIGN", 1)) * torch.tensor([[-1.0], [1.0]])


@pytest.fixture
def kernel(tmp_path, monkeypatch):
    """`kernel(**own)` starts afresh, as a new process would, with these parameters of its own."""

    def kernel(**own):
        reuse._calls_so_far.clear()
        cell = "# Parameters\n" + "".join(f"{name} = None\n" for name in own)
        kernel.globals = {"In": ["", cell], "draws": 3, "output_dir": tmp_path, **own}
        return experiments.parameters("mine", kernel.globals)

    return kernel


def sweep(params, **options):
    options = {"data": DATA, "model": Net, "train": train} | options
    return experiments.sweep(params, **options).iloc[0]


def records(params):
    return sorted(params.output_dir.glob("records/*"))


@pytest.mark.parametrize("variable", ["SIGN", "FORWARD"])
def test_with_no_key_the_code_runs_again_and_replaces_its_record(variable, kernel, monkeypatch):
    assert sweep(kernel()).EER == 0
    monkeypatch.setenv(variable, "-1")
    run = sweep(params := kernel())
    assert run.EER > 0.99 and (run.error, run.source) == (1, "computed")
    assert [hcnb.load(file).network["error"] for file in records(params)] == [1]


@pytest.mark.parametrize("variable", ["SIGN", "FORWARD"])
@pytest.mark.parametrize("key, recompute", [("v2", False), ("v1", True)])
def test_a_key_reuses_until_it_changes_or_recompute_is_set(
    variable, key, recompute, kernel, monkeypatch, capsys
):
    assert sweep(kernel(steps=5), key="v1").EER == 0 and not capsys.readouterr().out
    monkeypatch.setenv(variable, "-1")
    assert sweep(params := kernel(steps=5), key="v1").source == "recorded"
    assert capsys.readouterr().out == "Reusing the results of train: key='v1', steps=5\n"
    assert sweep(replace(params, recompute=recompute), key=key).EER > 0.99
    assert not capsys.readouterr().out
    assert sweep(replace(params, sigma=1e-3), key=key).EER > 0.99, "the old network came back"


def test_a_key_shares_a_network_between_sigmas_and_says_so(kernel, monkeypatch, capsys):
    sweep(params := kernel(), key="v1")
    monkeypatch.setenv("SIGN", "-1")
    assert sweep(replace(params, sigma=1e-3), key="v1").error == 0
    assert "covers no parameter of your own" in capsys.readouterr().out


@pytest.mark.parametrize("key", [None, "v1"])
@pytest.mark.parametrize(
    "first, second",
    [
        (0, 50),
        ((1, 2), (2, 1)),
        (float("inf"), float("-inf")),
        ({(1, 2): 3}, {(1, 2): 4}),
        (np.arange(5000), np.arange(5000) * (np.arange(5000) != 2500)),
        (nn.ReLU, nn.Tanh),
        (nn.LeakyReLU(0.1), nn.LeakyReLU(0.5)),
        (nn.Linear(1, 1), nn.Linear(1, 1)),
    ],
    ids=range(8),
)
def test_own_parameters_are_read_at_each_call(first, second, key, kernel, monkeypatch):
    assert sweep(params := kernel(k=first), key=key).error == 0
    kernel.globals["k"] = second
    monkeypatch.setenv("SIGN", "-1")
    assert sweep(params, key=key).error == 1
    assert len(records(params)) == 2


def flipped(network, inputs, labels):
    train(network, inputs, labels, sign=-1)


@pytest.mark.parametrize(
    "first, second",
    [
        (train, flipped),
        (partial(train, sign=1), partial(train, sign=-1)),
        (lambda *given: train(*given, 1), lambda *given: train(*given, -1)),
    ],
)
def test_different_functions_never_share_a_key(first, second, kernel):
    params = kernel()
    assert [sweep(params, train=each, key="v1").error for each in (first, second)] == [0, 1]


def test_the_calls_of_a_loop_with_no_key_each_keep_a_record(kernel):
    for _ in range(2):
        params = kernel()
        for sign in 1, -1:
            sweep(params, train=lambda *given: train(*given, sign))  # noqa: B023
        assert sorted(experiments.read_runs(params.output_dir).error) == [0, 1]


def test_in_jupyter_a_cell_that_is_run_again_replaces_only_its_own_record(kernel, monkeypatch):
    for execution, (cell, sign) in enumerate([("a", 1), ("b", 1), ("b", -1)]):
        params = kernel()  # even after a restart
        monkeypatch.setattr(reuse, "running_cell", partial(Cell, "same code", execution, cell))
        monkeypatch.setenv("SIGN", str(sign))
        sweep(params)
    assert sorted(experiments.read_runs(params.output_dir).error) == [0, 1]


def test_a_part_hands_its_result_only_to_the_same_call(kernel, monkeypatch, tmp_path):
    (tmp_path / "run").mkdir()
    monkeypatch.setenv(files.RUN_FOLDER, str(tmp_path / "run"))

    def in_a_new_job(source):
        monkeypatch.setattr(reuse, "running_cell", partial(Cell, source, 1, None))
        return sweep(kernel())

    assert in_a_new_job("tagged").error == 0
    monkeypatch.setenv("SIGN", "-1")
    assert in_a_new_job("tagged")[["error", "source"]].tolist() == [0, "computed"]
    assert in_a_new_job("an earlier cell, which no part runs").error == 1


def test_a_loop_over_the_seeds_is_numbered_as_its_parts_number_it(kernel):
    def digests(seeds):
        params = kernel()
        found = {}
        for sign, seed in product((1, -1), seeds):
            run = sweep(replace(params, seed=(seed,)), train=lambda *given: train(*given, sign))  # noqa: B023
            found[sign, seed] = run.data_digest
        return found

    assert digests([0, 1]) == digests([0]) | digests([1])


def test_a_key_covers_every_name_that_the_parameters_cell_sets(kernel):
    params = kernel()
    kernel.globals["In"] += ["# Parameters\nsyntax error", "# Parameters\na, b = 1, 2\nc = d = 3"]
    kernel.globals |= {"a": 1, "b": 2, "c": 3, "d": 3}
    assert sweep(params, key="v1")[[*"abcd"]].tolist() == [1, 2, 3, 3]


def test_in_a_copy_of_our_notebook_a_key_covers_the_epochs(tmp_path, monkeypatch):
    given = Notebook("mnist").defaults | {"checkpoints": 20, "draws": 3, "output_dir": tmp_path}
    params = experiments.parameters("mnist", given)
    assert sweep(params, key="v1").error == 0
    monkeypatch.setenv("SIGN", "-1")
    assert sweep(replace(params, epochs=1), key="v1").error == 1


@pytest.mark.parametrize("name", ["mine", "epochs", "unseen"])
def test_a_study_follows_the_same_rules_and_its_key_covers_delta(name, kernel):
    def study(factor, key, **changes):
        def measure(run):
            return [{"x": np.float32(factor * run.labels)}, {"y": torch.tensor(True)}]

        params = replace(kernel(), checkpoints=(10,), **changes)
        return experiments.study(name, params, measure=measure, key=key).x[0]

    assert [study(1, None), study(2, None)] == [10, 20]
    assert [study(3, "v1"), study(4, "v1"), study(5, "v2")] == [30, 30, 50]
    assert [study(6, "v1", recompute=True), study(7, "v1")] == [60, 60]
    assert study(8, "v1", delta=0.01) == 80


def test_parameters_that_were_edited_since_they_were_read_are_refused(kernel):
    params = kernel()
    kernel.globals["In"].append("# Parameters\nsigma = 1e-4")
    assert sweep(params).sigma == 1e-4
    kernel.globals["sigma"] = 0.1
    with pytest.raises(ValueError, match="sigma has changed since `params` was made"):
        sweep(params)
    assert sweep(experiments.parameters("mine", kernel.globals)).sigma == 0.1
