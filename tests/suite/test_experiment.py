from dataclasses import replace

import numpy as np
import pytest
import torch

from hcnb._nets.replica import Replica
from hcnb._suite import digits, experiment, figures, networks, plan, stages, tables


@pytest.fixture
def params(data_dir, tmp_path):
    small = {"checkpoints": 100, "epochs": 3, "draws": 20, "recompute": False, "device": "cpu"}
    return plan.read_plan("paper", small | {"data_dir": data_dir, "output_dir": tmp_path})["mnist"]


def forbid(monkeypatch, owner, name):
    monkeypatch.setattr(owner, name, lambda *_: pytest.fail(f"{name} was called"))


def test_a_record_is_written_then_used_unless_recompute_is_set(params):
    (first,), (second,) = experiment.sweep(params), experiment.sweep(params)
    (third,) = experiment.sweep(replace(params, recompute=True))
    assert [c.source for c in (first, second, third)] == ["computed", "recorded", "cached"]
    assert first.bounds.bound_1 == second.bounds.bound_1 == third.bounds.bound_1
    assert first.record.matrix.shape == (250, 20)


def test_each_stage_is_cached_under_its_own_inputs(params, monkeypatch):
    params = replace(params, recompute=True)
    (first,) = experiment.sweep(params)
    forbid(monkeypatch, networks.mlp, "_step")
    forbid(monkeypatch, stages, "diagonal_hessian")
    (wider,) = experiment.sweep(replace(params, sigma=0.02))
    assert len(wider.record.matrix._varying) > len(first.record.matrix._varying)
    forbid(monkeypatch, Replica, "draw")
    (stricter,) = experiment.sweep(replace(params, delta=0.001))
    assert stricter.bounds.direct > first.bounds.direct


@pytest.mark.parametrize("change", [{"seed": (1,)}, {"epochs": 9}, {"checkpoints": (150,)}])
def test_other_settings_are_not_served_from_the_cache(params, change):
    (first,), (other,) = experiment.sweep(params), experiment.sweep(replace(params, **change))
    assert other.source == "computed"
    assert other.record.network["largest_hessian"] != first.record.network["largest_hessian"]


@pytest.mark.parametrize("recompute", [False, True])
def test_another_label_rule_is_retrained(recompute, params, monkeypatch):
    params, usual = replace(params, recompute=recompute), digits.Digits.full.func
    (first,) = experiment.sweep(params)
    parity = property(lambda data: (usual(data)[0], data.classes.astype(np.int64) % 2))
    monkeypatch.setattr(digits.Digits, "full", parity)
    (other,) = experiment.sweep(params)
    assert other.source == "computed" and other.settings != first.settings
    assert other.record.network["largest_hessian"] != first.record.network["largest_hessian"]


def test_several_seeds_get_a_curve_each(params, capsys):
    sweep = experiment.sweep(replace(params, seed=(0, 1), checkpoints=(30, 60), draws=1))
    tables.show_bounds(sweep)
    assert capsys.readouterr().out.split()[:2] == ["seed", "labels"]
    lines = figures.bounds_against_labels(sweep, "title").axes[0].lines
    curves = [[c.bounds.bound_2 for c in sweep if c.settings.seed == seed] for seed in (0, 1)]
    assert [[*line.get_ydata()] for line in lines[:2]] == curves


def test_a_cache_cut_short_is_computed_again(params):
    params = replace(params, recompute=True)
    (first,) = experiment.sweep(params)
    for file in (params.output_dir / "cache").iterdir():
        file.write_bytes(file.read_bytes()[:-100])
    with pytest.warns(UserWarning, match="computing it again"):
        (again,) = experiment.sweep(params)
    assert np.array_equal(again.record.matrix, first.record.matrix)


def test_the_committed_records_need_no_data_and_never_stand_in_for_other_data(params, monkeypatch):
    forbid(monkeypatch, digits, "download")
    paper = replace(params, checkpoints=(500,), epochs=120, draws=7000)
    (found,) = experiment.sweep(replace(paper, data_dir=None))
    assert (found.source, found.record.matrix.shape) == ("recorded", (70000, 7000))
    with pytest.raises(ValueError, match=r"checkpoints=500 .* at most 200"):
        experiment.sweep(paper)


def test_a_gpu_that_is_not_there_is_refused():
    with pytest.raises(ValueError, match="device='cuda:99' is not allowed"):
        networks.pick_device("cuda:99")
    assert networks.pick_device("auto").type == ("cuda" if torch.cuda.is_available() else "cpu")
