import re
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import hcnb
from hcnb import experiments
from hcnb.experiments import datasets, mlp, pipeline
from hcnb.experiments.settings import Settings, Variant
from hcnb.experiments.studies import active, baseline, budgets, selection
from hcnb.experiments.studies.coreset_rule import pick_by_coreset
from hcnb.experiments.studies.table import ABLATIONS, STUDIES
from hcnb.plumbing import files
from hcnb.run.notebooks import Notebook
from hcnb.run.parts import make_jobs
from hcnb.run.plan import read_plan
from tests.notebooks.cells import definitions
from tests.parameters import params_of
from tests.posterior.models import points, relu_network


@pytest.fixture
def read(tmp_path):
    (file := tmp_path / "ablations.yaml").write_text("study: all\ndevice: cpu")

    def read(**given):
        return params_of(str(file), "ablations", **{"output_dir": tmp_path} | given)

    return read


@pytest.fixture
def small(read, data_dir):
    return lambda study, **given: read(
        **{"data_dir": data_dir, "checkpoints": 60, "epochs": 2, "draws": 8, "seed": 0} | given,
        study=study,
    )


@pytest.mark.parametrize(
    "given", [{}, {"dataset": "mnist-5k"}, {"checkpoints": "30 40", "seed": [4, 5], "draws": 9}]
)
def test_the_parts_share_out_exactly_the_runs_of_the_whole_notebook(given, tmp_path):
    def wanted(job):
        studies = selection.ablations(job.params).values()
        return {key for study in studies for key in study.record_keys("digest")}

    (file := tmp_path / "ablations.yaml").write_text("study: all")
    *parts, whole = make_jobs(read_plan(str(file), {"output_dir": tmp_path} | given))
    made = [key for part in parts for key in wanted(part).difference(*map(wanted, part.needs))]
    assert len(made) == len(set(made)) and set(made) == wanted(whole)
    assert len({part.name for part in parts}) == len(parts)


def test_the_notebook_passes_the_keys_of_the_committed_records():
    call = r'study\("([\w-]+)", params, measure=(\w+), key="(\w+)"\)'
    passed = set(re.findall(call, Notebook("ablations").code))
    listed = [study for study in ABLATIONS.values() if study.method == "notebook"]
    assert passed == {(study.name, study.measure, study.key) for study in listed} != set()


def test_only_the_notebooks_own_call_gets_a_committed_record(read, data_dir, monkeypatch):
    def train_family(run):
        return {"kind": "mine"}

    def another(run):
        return {"kind": "mine"}

    data = experiments.load_data("mnist", read(data_dir=data_dir))
    monkeypatch.setattr(datasets, "on_disk", lambda *_: data)
    monkeypatch.setitem(vars(data), "digest", datasets.official_digest("mnist"))
    train_family.__qualname__ = "train_family"
    calls = [(train_family, "v1"), (train_family, "v2"), (train_family, None), (another, "v1")]
    params = read(study="family")
    tables = [experiments.study("family", params, measure=f, key=key) for f, key in calls]
    assert [len(table) for table in tables] == [150, 1, 1, 1]
    assert len([*params.output_dir.glob("records/*_family-*.json")]) == 3
    assert len(experiments.study("family", params, recorded=True)) == 150


def test_overrides_do_not_replace_the_setting_that_a_study_varies(read):
    studies = selection.ablations(read(sigma=0.5, epochs=3, draws=9, checkpoints=[30, 40]))
    assert studies["sigma"].sigmas == STUDIES["sigma"].sigmas
    assert (studies["epochs"].epochs, studies["epochs"].draws) == (STUDIES["epochs"].epochs, 1)
    assert (studies["m"].checkpoints, studies["seeds"].checkpoints) == ((40,), (30, 40))
    assert (studies["active"].sigmas, studies["active"].epochs) == ((0.5,), (3,))


def test_a_variant_reshapes_the_network_and_the_sample(small):
    data = experiments.load_data("mnist", params := small("m"))
    settings = Settings("mnist", data.digest, 60, 2, 1e-4, 8, 0)
    plain, same, batched, narrow, test = (
        pipeline.compute_record(data, replace(settings, variant=variant), params)[0]
        for variant in (None, Variant(), Variant(batch=7), Variant(2, 30), Variant(points="test"))
    )
    assert len({record.network["largest_hessian"] for record in (plain, batched, narrow)}) == 3
    assert np.array_equal(plain.matrix, same.matrix) and same.pool is None
    assert np.array_equal(test.matrix, np.asarray(plain.matrix)[200:])
    assert test.network["error"] == plain.network["test_error"]
    model = pipeline.train_checkpoint(data, narrow.settings, params).model
    assert [len(layer.bias) for layer in model[::2]] == [30, 30, 1]


def test_only_a_selected_study_takes_the_overrides(small):
    params = small("m", recompute=True)
    asked = [("m", params), ("m", params, True), ("seeds", params)]
    firsts = [experiments.study(*arguments).iloc[0] for arguments in asked]
    assert [(run.labels, run.source) for run in firsts] == [
        (60, "computed"),
        *[(500, "recorded")] * 2,
    ]


def test_the_baselines_are_measured_and_recorded(small):
    params = small("baselines", epochs=30)
    runs = [
        experiments.study("baselines", replace(params, recompute=again)).iloc[0]
        for again in (False, False, True)
    ]
    assert [run.baseline_source for run in runs] == ["computed", "recorded", "cached"]
    run, again, _ = runs
    assert run.posteriors == again.posteriors and run.test_errors / 50 == run.test_error
    assert run.ramp_loss >= run.training_errors / 60 == run.training_error


def test_sampled_errors_estimate_the_mean_of_the_plain_matrix():
    data = points(40)
    posterior = hcnb.fit_posterior(relu_network(1), data, sigma=0.3)
    plain = np.asarray(hcnb.loss_matrix(posterior, data, 100, seed=2, method="plain")).mean(axis=0)
    sampled = np.array(baseline._sampled_errors(posterior, data, 100, 2000, seed=2)) / 2000
    assert plain.std() > 0.04 and np.abs(sampled - plain).max() < 0.04


def test_the_variances_are_those_of_the_posterior():
    model = relu_network(1)
    count = sum(weight.numel() for weight in model.parameters())
    found = baseline._variances(hcnb.fit_posterior(model, points(40), sigma=0.01))
    assert found == pytest.approx({"sum": count * 1e-4, "sum_of_logs": count * np.log(1e-4)})


@given(st.integers(0, 10**6), st.integers(1, 6))
def test_the_coreset_rule_fills_its_batch_from_the_rows_that_have_a_loss(seed, count):
    rng = np.random.default_rng(seed)
    losses = rng.random((15, 12)) < rng.random((15, 1)) ** 3
    picked = pick_by_coreset(losses, count)
    assert len(picked) == min(count, losses.any(axis=1).sum()) and losses[picked].any(axis=1).all()
    assert set(np.flatnonzero(hcnb.frank_wolfe(losses, count).weights)) <= set(picked)


def test_the_notebook_shows_the_rule_that_the_budgets_study_runs(monkeypatch):
    monkeypatch.setattr(mlp, "build_mlp", partial(mlp.build_mlp, 1, 20))
    x, y = experiments.load_data("mnist-5k").full
    settings = replace(next(STUDIES["budgets"].runs("digest")), epochs=2)
    learner = budgets.Learner(x, settings, torch.device("cpu"))
    learner.restart(None)
    labelled = np.arange(0, 5000, 50)
    arguments = learner.fit(labelled, y[labelled]), np.delete(np.arange(5000), labelled), 30, None
    state = SimpleNamespace(network=learner._model, train=learner._train)
    shown = definitions("mnist", "coreset-rule", np=np, hcnb=hcnb, x=x, learner=state)
    picked = learner.by_coreset(*arguments)
    assert len(picked) == 30 and shown.by_coreset(*arguments).tolist() == picked.tolist()


def test_active_learning_buys_new_training_labels_at_equal_counts(small, monkeypatch):
    monkeypatch.setattr(active, "_ROUNDS", 2)
    seen, select = [], pipeline.labelled_points
    monkeypatch.setattr(pipeline, "labelled_points", lambda *a: seen.append(a[2]) or select(*a))
    rounds = experiments.study("active", small("active", draws=40))
    assert rounds.labels.tolist() == [len({*each}) for each in seen] == [6, 33, 60] * 3
    assert max(map(max, seen)) < 200, "a label of the test split was bought"
    assert seen[0] == seen[3] == seen[6] == seen[2][:6] == mlp.nested_subset(200, 6, 0).tolist()
    assert len({(*each,) for each in seen[2::3]}) == 3 and 0 < rounds.picked[0] <= 27
    # The audit of so small a pool reads every label, so its bound is the error.
    assert rounds.bound.tolist() == pytest.approx(rounds.error.tolist(), abs=2e-4)


def test_the_long_run_starts_with_the_draws_of_figure_1(read):
    long = experiments.study("draws", read()).matrix[0]
    first, whole = long.first_draws(7000), experiments.study("baselines", read()).matrix[3]
    shared = np.isin(first._varying, whole._varying)
    assert long.shape[1] >= 28_000 and shared.sum() == len(whole._varying)
    assert np.array_equal(first._bits[shared], whole._bits)


def test_a_missing_record_is_named_and_never_downloaded_for_the_claims(read, monkeypatch, tmp_path):
    monkeypatch.setattr(files, "RECORDS", tmp_path)
    monkeypatch.delattr(datasets, "download")
    with pytest.raises(OSError, match=r"labels1000.* is missing: `hcnb run paper` makes it"):
        experiments.study("active", read(), recorded=True)


def test_each_rule_spends_each_budget_and_the_target_run_ends(small, monkeypatch):
    monkeypatch.setattr(mlp, "build_mlp", partial(mlp.build_mlp, 1, 20))
    runs = experiments.study("budgets", params := small("budgets"))
    fixed, (aimed,) = runs[runs.target.isna()], runs[runs.target.notna()].itertuples()
    assert fixed.labels.tolist() == [6, 20, 60] * 3 and fixed.error.nunique() > 3
    assert (fixed.mean_bound > fixed.error).all() and aimed.bound >= aimed.error
    again = experiments.study("budgets", params)
    assert again.drop(columns="source").equals(runs.drop(columns="source"))
    assert set(again.source) == {"recorded"}
