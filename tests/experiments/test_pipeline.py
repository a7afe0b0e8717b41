import os
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from types import ModuleType, SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

import hcnb
from hcnb import experiments
from hcnb.experiments import datasets, mlp, pipeline
from hcnb.experiments.cache import stage
from hcnb.models.replica import Replica
from tests.parameters import params_of


@pytest.fixture
def params(data_dir, tmp_path):
    small = {"checkpoints": 100, "epochs": 3, "draws": 20, "seed": 0}
    small |= {"recompute": False, "device": "cpu"}
    return params_of("paper", "mnist", **small | {"data_dir": data_dir, "output_dir": tmp_path})


def run(params, **changes):
    (row,) = experiments.sweep(replace(params, **changes)).itertuples()
    return row


def forbid(monkeypatch, owner, name):
    monkeypatch.setattr(owner, name, lambda *_: pytest.fail(f"{name} was called"))


def test_a_record_is_written_then_used_unless_recompute_is_set(params):
    runs = run(params), run(params), run(params, recompute=True)
    assert [each.source for each in runs] == ["computed", "recorded", "cached"]
    assert len({each.bounds.bound_1 for each in runs}) == 1 and runs[0].matrix.shape == (250, 20)


def test_each_stage_is_cached_under_its_own_inputs(params, monkeypatch):
    params = replace(params, recompute=True)
    first = run(params)
    forbid(monkeypatch, mlp, "_step")
    forbid(monkeypatch, pipeline, "diagonal_hessian")
    assert run(params, sigma=0.02).varying > first.varying
    forbid(monkeypatch, Replica, "set_weights")
    assert run(params, delta=0.001).direct > first.direct


@pytest.mark.parametrize("change", [{"seed": (1,)}, {"epochs": 9}, {"checkpoints": (150,)}])
def test_other_settings_are_not_served_from_the_cache(params, change):
    first, other = run(params), run(params, **change)
    assert other.source == "computed" and other.largest_hessian != first.largest_hessian


@pytest.mark.parametrize("recompute", [False, True])
def test_another_label_rule_is_retrained(recompute, params, monkeypatch):
    first, usual = run(params, recompute=recompute), datasets.Images.full.func
    parity = property(lambda data: (usual(data)[0], data.classes.astype(np.int64) % 2))
    monkeypatch.setattr(datasets.Images, "full", parity)
    other = run(params, recompute=recompute)
    assert other.source == "computed" and other.data_digest != first.data_digest
    assert other.largest_hessian != first.largest_hessian


@pytest.mark.slow
def test_only_an_edit_to_the_trainer_retrains(tmp_path):
    shutil.copytree(Path(hcnb.__file__).parent, package := tmp_path / "hcnb")
    program = """
import pathlib, types
from torch import nn
from hcnb import experiments
params = types.SimpleNamespace(device="cpu", output_dir=pathlib.Path())
experiments.train_mlp(nn.Linear(784, 1), experiments.load_data("mnist-5k"), 9, params, epochs=1)
"""

    def networks_after_editing(*files):
        for file in files:
            (package / file).write_bytes((package / file).read_bytes() + b"# edited\n")
        environment = os.environ | {"PYTHONPATH": str(tmp_path)}
        subprocess.run([sys.executable, "-c", program], cwd=tmp_path, env=environment, check=True)
        return len([*tmp_path.glob("cache/network-*")])

    assert networks_after_editing() == 1
    assert networks_after_editing("experiments/figures.py", "run/runner.py") == 1
    assert networks_after_editing("experiments/mlp.py") == 2


def test_a_readers_own_layer_is_never_served_from_the_cache(params):
    class Own(nn.Linear):
        pass

    experiments.train_mlp(Own(784, 1), experiments.load_data("mnist", params), 9, params, epochs=1)
    assert not (params.output_dir / "cache").exists()


def test_a_cache_cut_short_is_computed_again(params):
    first = run(params, recompute=True)
    for file in (params.output_dir / "cache").iterdir():
        file.write_bytes(file.read_bytes()[:-100])
    with pytest.warns(UserWarning, match="computing it again"):
        assert np.array_equal(run(params, recompute=True).matrix, first.matrix)


def test_the_committed_records_need_no_data_and_never_stand_in_for_other_data(params, monkeypatch):
    forbid(monkeypatch, datasets, "download")
    paper = replace(params, checkpoints=(500,), epochs=120, draws=7000)
    found = run(paper, data_dir=None)
    assert (found.source, found.matrix.shape) == ("recorded", (70000, 7000))
    with pytest.raises(ValueError, match=r"checkpoints=500 .* at most 200"):
        run(paper)


def test_a_gpu_that_is_not_there_is_refused():
    with pytest.raises(ValueError, match="device='cuda:99' is not allowed"):
        pipeline.pick_device("cuda:99")
    assert pipeline.pick_device("auto").type == ("cuda" if torch.cuda.is_available() else "cpu")


def test_a_stage_follows_the_subpackages_of_its_code(tmp_path):
    (tmp_path / "inner").mkdir()
    names = set()
    for source in "A = 1", "A = 2":
        (tmp_path / "inner" / "module.py").write_text(source)
        package = ModuleType("package")
        package.__path__ = [str(tmp_path)]
        package.__file__ = str(tmp_path / "__init__.py")
        names.add(stage(SimpleNamespace(output_dir=tmp_path), "a", (package,)).path)
    assert len(names) == 2
