"""The loops of the baselines, active and budgets studies, on a small network and few digits."""

import json
import math
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import special
from torch import nn

import hcnb
from hcnb import experiments
from hcnb.experiments import mlp, muscle
from hcnb.experiments.settings import Settings
from tests.notebooks.cells import definitions
from tests.parameters import params_of
from tests.posterior.models import points, relu_network

LIBRARIES = {"json": json, "math": math, "np": np, "special": special, "torch": torch, "nn": nn}
cells = definitions("ablations", "studies", hcnb=hcnb, experiments=experiments, **LIBRARIES)


@pytest.fixture
def small(tmp_path, tiny_mnist, monkeypatch):
    """Returns the parameters that select one study, which the notebook's cells then also read."""
    np.savez(tmp_path / "mnist.npz", **tiny_mnist)
    (file := tmp_path / "ablations.yaml").write_text("study: all\ndevice: cpu")
    names = cells.trained_for.__globals__
    network = partial(mlp.build_mlp, 1, 20)
    monkeypatch.setattr(mlp, "build_mlp", lambda *_: network())
    monkeypatch.setitem(names, "papers_network", network)

    def select(study, **changes):
        given = {"checkpoints": 60, "epochs": 2, "draws": 8, "seed": 0, "study": study} | changes
        params = params_of(str(file), "ablations", data_dir=tmp_path, output_dir=tmp_path, **given)
        monkeypatch.setitem(names, "params", params)
        return params

    return select


def test_the_baselines_are_measured_and_recorded(small):
    params = small("baselines", epochs=30)
    study = partial(experiments.study, "baselines", measure=cells.measure_baselines, key="v1")
    runs = [study(replace(params, recompute=again)).iloc[0] for again in (False, False, True)]
    assert [run.baseline_source for run in runs] == ["computed", "recorded", "computed"]
    run, again, _ = runs
    assert "key" not in run, "the loss matrix is the one of Figure 1, which has no key"
    assert run.posteriors == again.posteriors and run.test_errors / 50 == run.test_error
    assert run.ramp_loss >= run.training_errors / 60 == run.training_error
    variances = {"sum": run.weights * 1e-8, "sum_of_logs": run.weights * np.log(1e-8)}
    assert run.posteriors[0]["variances"] == pytest.approx(variances)


def test_sampled_errors_estimate_the_mean_of_the_plain_matrix():
    data = points(40)
    posterior = hcnb.fit_posterior(relu_network(1), data, sigma=0.3)
    plain = np.asarray(hcnb.loss_matrix(posterior, data, 100, seed=2, method="plain")).mean(axis=0)
    errors = cells.sampled_errors(posterior, {"all": data}, 100, 2000, seed=2)["all"]
    assert plain.std() > 0.04 and np.abs(np.divide(errors, 2000) - plain).max() < 0.04


@given(st.integers(0, 10**6), st.integers(1, 6))
def test_the_coreset_rule_fills_its_batch_from_the_rows_that_have_a_loss(seed, count):
    rng = np.random.default_rng(seed)
    losses = rng.random((15, 12)) < rng.random((15, 1)) ** 3
    picked = cells.pick_by_coreset(losses, count)
    assert len(picked) == min(count, losses.any(axis=1).sum()) and losses[picked].any(axis=1).all()
    assert set(np.flatnonzero(hcnb.frank_wolfe(losses, count).weights)) <= set(picked)


def test_the_mnist_notebook_shows_the_rule_that_the_budgets_study_runs(small):
    x, y = experiments.load_data("mnist", small("budgets")).full
    learner = cells.Learner(Settings("mnist", "", 60, 2, 0.01, 50, 0), None, shift=2)
    labelled = np.arange(0, 250, 5)
    arguments = learner.fit(labelled, y[labelled]), np.delete(np.arange(250), labelled), 10, None
    state = SimpleNamespace(network=learner.network, train=learner.train)
    shown = definitions("mnist", "coreset-rule", np=np, hcnb=hcnb, x=x, learner=state)
    picked = learner.by_coreset(*arguments)
    assert len(picked) == 10 and shown.by_coreset(*arguments).tolist() == picked.tolist()


def test_the_shifts_are_those_of_the_packages_own_trainer():
    images = torch.rand(9, 784)
    ours = cells.shifted(images, 2, np.random.default_rng(0))
    theirs = muscle.weak_view(images.view(9, 28, 28, 1), 2, False, np.random.default_rng(0))
    assert torch.equal(ours, theirs.flatten(1)) and not torch.equal(ours, images)


def test_active_learning_buys_new_training_labels_at_equal_counts(small, monkeypatch):
    seen = []

    def train_and_note(*arguments, train=experiments.train_mlp):
        trained = train(*arguments)
        seen.append(trained.labelled.tolist())
        return trained

    monkeypatch.setattr(experiments, "train_mlp", train_and_note)
    measure = partial(cells.learn_actively, steps=2)
    rounds = experiments.study("active", small("active", draws=40, sigma=0.1), measure=measure)
    assert rounds.labels.tolist() == [len({*each}) for each in seen] == [6, 33, 60] * 3
    assert max(map(max, seen)) < 200, "a label of the test split was bought"
    assert seen[0] == seen[3] == seen[6] == seen[2][:6] == mlp.nested_subset(200, 6, 0).tolist()
    assert len({(*each,) for each in seen[2::3]}) == 3 and 0 < rounds.picked[0] <= 27
    # The audit of so small a pool reads every label, so its bound is the error.
    assert rounds.bound.tolist() == pytest.approx(rounds.error.tolist(), abs=2e-4)


def test_each_rule_spends_each_budget_and_the_target_run_ends(small):
    params = small("budgets")
    runs = experiments.study("budgets", params, measure=cells.try_each_rule, key="v2")
    fixed, (aimed,) = runs[runs.target.isna()], runs[runs.target.notna()].itertuples()
    assert fixed.labels.tolist() == [6, 20, 60] * 4 and fixed.error.nunique() > 3
    assert (fixed.mean_bound > fixed.error).all() and aimed.bound >= aimed.error
    again = experiments.study("budgets", params)  # by its name alone
    assert again.drop(columns="source").equals(runs.drop(columns="source"))
    assert set(again.source) == {"recorded"}
    assert set(runs) == set(experiments.study("budgets", params, recorded=True))
