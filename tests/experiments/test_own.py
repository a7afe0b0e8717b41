import importlib
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn

import hcnb
from hcnb import experiments
from hcnb.experiments import _mlp, _pipeline
from hcnb.experiments._fingerprint import fingerprint
from hcnb.experiments._own import OwnExperiment
from hcnb.experiments._settings import Settings

X = np.random.default_rng(0).normal(size=(120, 3))
Y = (X[:, 0] > 0) + (X[:, 1] > 0) * 1
SPLITS = {"x_train": X[:80], "y_train": Y[:80], "x_test": X[80:], "y_test": Y[80:]}
CODE = """
import functools, numpy as np, torch
RATE, KINDS, TABLE = 0.5, {"a", "b", "c"}, np.arange(3000)

class Net(torch.nn.Linear):
    def __init__(self):
        super().__init__(3, 3)

    def forward(self, x):
        return super().forward(x) * (1 if self.training else 2)

@torch.no_grad()
def update(weights, momentum=1):
    weights -= RATE * momentum * weights.grad * len(KINDS) / 3 * TABLE[1500] / 1500

@functools.cache
def count():
    return 20

def train(model, inputs, labels):
    np.random.seed(0)
    for _ in range(count() + params.sigma.is_integer()):
        model.zero_grad()
        torch.nn.functional.cross_entropy(model(inputs), labels).backward()
        [update(weights) for weights in model.parameters()]
"""


@pytest.fixture
def params(tmp_path):
    given = {"checkpoints": "20, 60", "draws": 9, "sigma": "1e-1", "output_dir": tmp_path}
    return experiments.parameters("my data", given)


def functions(params, code=CODE):
    exec(code, names := {"params": params, "__name__": "__main__"})
    return {"model": names["Net"], "train": names["train"]}


def sweep(params, code=CODE, data=SPLITS):
    return experiments.sweep(params, data=data, **functions(params, code))


def test_it_is_the_obvious_loop_with_records_and_a_cache(params):
    runs, own = sweep(params), functions(params)
    for run in runs.itertuples():
        rows = _mlp.nested_subset(80, run.labels, 0)
        train = torch.tensor(X[rows]).float(), torch.tensor(Y[rows])
        torch.manual_seed(0)
        own["train"](model := own["model"](), *train)
        expected = hcnb.loss_matrix(hcnb.fit_posterior(model, train, 0.1), (X, Y), 9)
        assert np.array_equal(run.matrix, expected) and run.error < 0.5
    one = replace(params, checkpoints=(60,))
    again = [sweep(one), sweep(replace(one, recompute=True))]
    assert [*runs.source, *pd.concat(again).source] == ["computed"] * 2 + ["recorded", "cached"]
    assert {table.direct[0] for table in again} == {runs.direct[1]}


@pytest.mark.parametrize(
    "old, new",
    [
        ("RATE, KINDS, TABLE = 0.5", "RATE, KINDS, TABLE = 0.4"),
        ('"c"}', '"d"}'),
        ("np.arange(3000)", "np.arange(3000) + (np.arange(3000) == 1500)"),
        ("else 2", "else -2"),  # the weights stay the same
        ("momentum=1", "momentum=2"),
        ("weights -= ", "weights += "),
        ("return 20", "return 2"),
    ],
)
def test_a_change_to_anything_that_the_code_reaches_is_noticed(old, new, params):
    params = replace(params, checkpoints=(20,))
    first, second = sweep(params).iloc[0], sweep(params, CODE.replace(old, new)).iloc[0]
    assert second.source == "computed" and first.data_digest != second.data_digest
    assert new != "else -2" or second.error > 0.8


def test_a_parameter_counts_where_the_code_reads_it(params):
    same, other = replace(params, seed=(4,), draws=3), replace(params, sigma=1.0)
    digests = [fingerprint(functions(each)) for each in (params, same, other)]
    assert digests[0] == digests[1] != digests[2]


def test_a_digest_is_the_same_in_another_process_and_follows_the_users_modules(
    tmp_path, monkeypatch
):
    program = f"params = None\n{CODE}\nfrom hcnb.experiments._fingerprint import fingerprint\n"
    command = [sys.executable, "-c", f"{program}print(fingerprint(Net, train))"]
    assert subprocess.check_output(command) == subprocess.check_output(command)

    def uses_a_module():
        from my_helpers import inner

        return inner.rate(), lock

    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "my_helpers").mkdir()
    digests, lock = set(), threading.Lock()
    for rate in "1", "22":
        (tmp_path / "my_helpers" / "inner.py").write_text("def rate():\n from .last import RATE")
        (tmp_path / "my_helpers" / "last.py").write_text(f"RATE = {rate}")
        importlib.invalidate_caches()
        digests.add(fingerprint(uses_a_module))
        for name in "", ".inner", ".last":
            del sys.modules[f"my_helpers{name}"]
    assert len(digests) == 2


def test_a_helper_is_not_a_library_for_its_name_or_its_neighbours(tmp_path, monkeypatch):
    (info := tmp_path / "installed-1.dist-info").mkdir()
    (info / "RECORD").write_text("installed.py,,\n")
    (info := tmp_path / "beside.egg-info").mkdir()  # as an editable install leaves
    (info / "SOURCES.txt").write_text("beside.py\n")
    monkeypatch.syspath_prepend(tmp_path)
    for name, expected in ("tabnanny", 2), ("beside", 2), ("installed", 1):
        (tmp_path / f"{name}.py").write_text("RATE = 1")
        importlib.invalidate_caches()
        monkeypatch.delitem(sys.modules, name, raising=False)
        before = fingerprint(module := importlib.import_module(name))
        module.RATE = 2
        assert len({before, fingerprint(module)}) == expected
        del sys.modules[name]


def test_weights_that_the_model_loads_from_a_file_are_noticed(params, tmp_path):
    def model(file=str(tmp_path / "start.npy")):
        network = nn.Linear(3, 3, bias=False)
        network.weight.data = torch.from_numpy(np.load(file)).float()
        return network

    errors = set()
    for sign in 1, -1:
        np.save(tmp_path / "start.npy", sign * np.eye(3))
        errors.add(
            experiments.sweep(params, data=SPLITS, model=model, train=lambda *_: None).error[0]
        )
    assert len(errors) == 2


def test_the_data_may_come_in_any_form_and_a_change_is_noticed(params, tmp_path):
    np.savez(file := tmp_path / "my data.npz", **SPLITS | {"y_test": 1.0 * Y[80:, None]})
    pairs = (pd.DataFrame(X[:80]), pd.Series(Y[:80])), (torch.tensor(X[80:]), Y[80:].tolist())
    changed = SPLITS | {"y_test": np.roll(Y[80:], 1)}
    sources = [sweep(params, data=data).source[0] for data in (SPLITS, file, pairs, changed)]
    assert sources == ["computed", "recorded", "recorded", "computed"]


def test_our_data_and_names_never_bring_our_records(params):
    ours = experiments.parameters("pretrained", {"checkpoints": 500, "draws": 2})
    given = {"model": lambda: nn.Linear(784, 1), "train": lambda *_: None}
    runs = experiments.sweep(
        replace(ours, output_dir=params.output_dir), data=experiments.load_data("mnist-5k"), **given
    )
    assert runs.source[0] == "computed" and runs.error[0] > 0.3


def keeps_an_attribute(model, inputs, labels):
    model.forward = lambda x: -nn.Linear.forward(model, x)


@pytest.mark.parametrize(
    "change, message",
    [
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
        experiments.sweep(params, **{"data": SPLITS, **functions(params)} | change)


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


def test_chunks_resume_are_shared_and_follow_the_function(params, monkeypatch):
    def double(rows):
        sys.seen.append(int(rows[0]))  # where the digest does not look
        if rows[0] == sys.stop_at:
            raise KeyboardInterrupt
        return 2 * rows

    monkeypatch.setattr(sys, "seen", [], raising=False)
    monkeypatch.setattr(sys, "stop_at", 20, raising=False)
    with pytest.raises(KeyboardInterrupt):
        experiments.map_chunks(double, np.arange(95), params, 10)
    sys.stop_at = None
    with ThreadPoolExecutor(3) as pool:
        found = [
            *pool.map(lambda _: experiments.map_chunks(double, np.arange(95), params, 10), "abc")
        ]
    assert all(np.array_equal(each, 2 * np.arange(95)) for each in found)
    assert sorted(sys.seen) == sorted([20, *range(0, 95, 10)])
    assert experiments.map_chunks(lambda rows: 3 * rows, np.arange(95), params, 10)[-1] == 282


@pytest.mark.parametrize("name", ["mine", "epochs", "unseen"])
def test_a_study_of_ones_own_is_recorded_until_its_loop_changes(name, params):
    def study(factor):
        return experiments.study(
            name,
            params,
            measure=lambda run: [{"x": np.float32(factor * run.labels)}, {"y": torch.tensor(True)}],
        )

    first, again, changed = study(1), study(1), study(2)
    assert [table.source[0] for table in (first, again, changed)] == [
        "computed",
        "recorded",
        "computed",
    ]
    assert again.x.dropna().tolist() == [20, 60] and changed.x.dropna().tolist() == [40, 120]


def test_a_users_network_keeps_its_name_in_the_cache(params, monkeypatch):
    """The expected name comes from hcnb at commit 51bfc5e."""
    monkeypatch.setattr(torch, "__version__", "2")
    model = partial(nn.Linear, 3, 2)
    own = OwnExperiment((np.zeros((2, 3), "f"), np.arange(2)), 2, model, lambda *_: None, "")
    _pipeline.train_checkpoint(
        own, Settings("own", "", 2, 0, 0, 1, 0), replace(params, device="cpu")
    )
    assert [file.name for file in params.output_dir.glob("cache/*")] == [
        "network-4709112ba0721ae62689d7eb.npz"
    ]
