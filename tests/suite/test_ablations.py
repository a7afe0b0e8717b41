import re
from dataclasses import replace

import numpy as np
import pytest

from hcnb._suite import (
    ablations,
    active_study,
    comparison,
    digits,
    experiment,
    findings,
    networks,
    paths,
    plan,
    store,
)
from hcnb._suite.designs import DESIGNS
from hcnb._suite.records import Settings, Variant
from hcnb._suite.sweep.jobs import jobs


@pytest.fixture
def read(tmp_path):
    (file := tmp_path / "ablations.yaml").write_text("study: all\ndevice: cpu")

    def read(**given):
        return plan.read_plan(str(file), {"output_dir": tmp_path} | given)["ablations"]

    return read


@pytest.fixture
def small(read, data_dir):
    return lambda study, **given: read(
        **{"data_dir": data_dir, "checkpoints": 60, "epochs": 2, "draws": 8, "seed": 0} | given,
        study=study,
    )


def test_the_jobs_share_out_exactly_the_runs_of_the_whole_notebook(read):
    def wanted(params):
        return [(n, s) for n, d in params.designs.items() for s in d.runs(params.dataset, "digest")]

    for params in read(), read(dataset="mnist-5k"), read(checkpoints="30 40", seed=[4, 5], draws=9):
        *parts, whole = jobs({"ablations": params})
        shared_out = [run for part in parts for run in wanted(part.parameters)]
        assert sorted(map(repr, shared_out)) == sorted(map(repr, wanted(whole.parameters)))
        assert len({part.name for part in parts}) == len(parts)


def test_a_study_keeps_the_axis_that_it_is_about(read):
    designs = read(sigma=0.5, epochs=3, draws=9, checkpoints=[30, 40]).designs
    assert designs["sigma"].sigmas == DESIGNS["sigma"].sigmas
    assert (designs["epochs"].epochs, designs["epochs"].draws) == (DESIGNS["epochs"].epochs, 1)
    assert (designs["m"].checkpoints, designs["seeds"].checkpoints) == ((40,), (30, 40))
    assert (designs["active"].sigmas, designs["active"].epochs) == ((0.5,), (3,))


def test_a_variant_reshapes_the_network_and_the_sample(small):
    found = store.Store(params := small("m"))
    settings = Settings("mnist", found.digest, 60, 2, 1e-4, 8, 0)
    records = [
        found.record(replace(settings, variant=variant))[0]
        for variant in (None, Variant(), Variant(batch=7), Variant(2, 30), Variant(points="test"))
    ]
    plain, same, batched, narrow, test = records
    assert len({record.network["largest_hessian"] for record in (plain, batched, narrow)}) == 3
    assert np.array_equal(plain.matrix, same.matrix) and same.pool is None
    assert np.array_equal(test.matrix, np.asarray(plain.matrix)[200:])
    assert test.network["error"] == plain.network["test_error"]
    assert [found.record(record.settings)[1] for record in records] == ["recorded"] * 5
    model = networks.train_checkpoint(found.data(), narrow.settings, params).model
    assert [len(layer.bias) for layer in model[::2]] == [30, 30, 1]


def test_the_baselines_are_measured_recorded_and_above_their_risks(small):
    params = small("baselines", epochs=30)
    (run,), (again,) = (ablations.runs(params)["baselines"] for _ in range(2))
    assert (run.source, again.source, run.values) == ("computed", "recorded", again.values)
    assert ablations.runs(replace(params, recompute=True))["baselines"][0].source == "cached"
    network = run.checkpoint.record.network
    assert run.values["test_errors"] / 50 == network["test_error"]
    assert (
        run.values["ramp_loss"] >= run.values["training_errors"] / 60 == network["training_error"]
    )
    assert min(comparison.deterministic_bounds(run, 0.05).values()) > network["test_error"]
    for width in comparison.pac_bayes_bounds(run, 0.05):
        assert min(width["PAC-Bayes-kl"], width["Begin"]) > width["sampled risk"]


def test_active_learning_buys_new_training_labels_at_equal_counts(small, monkeypatch):
    monkeypatch.setattr(active_study, "_ROUNDS", 2)
    seen, train = [], active_study.trained_on
    monkeypatch.setattr(active_study, "trained_on", lambda *a: seen.append(a[1]) or train(*a))
    rounds = ablations.audited_rounds(ablations.runs(small("active", draws=40))["active"], 0.05)
    assert [row["labels"] for row in rounds] == [len({*each}) for each in seen] == [6, 33, 60] * 3
    assert max(map(max, seen)) < 200, "a label of the test split was bought"
    assert seen[0] == seen[3] == seen[6] == seen[2][:6] and len({(*s,) for s in seen[2::3]}) == 3
    assert 0 < rounds[0]["selection"]["picked"] <= 27
    # The audit of so small a pool reads every label, so its bound is the error.
    assert [row["bound"] for row in rounds] == pytest.approx(
        [row["error"] for row in rounds], abs=2e-4
    )


def test_the_long_run_starts_with_the_draws_of_figure_1(read):
    (long,), short = (
        ablations.committed(read(), "draws"),
        experiment.paper_scale(read(), "mnist")[-1],
    )
    first, whole = long.record.matrix._first_draws(7000), short.record.matrix
    shared = np.isin(first._varying, whole._varying)
    assert long.settings.draws >= 28_000 and shared.sum() == len(whole._varying)
    assert np.array_equal(first._bits[shared], whole._bits)


def test_a_missing_record_is_named_and_never_downloaded_for_the_claims(read, monkeypatch, tmp_path):
    monkeypatch.setattr(paths, "RECORDS", tmp_path)
    monkeypatch.delattr(digits, "download")
    with pytest.raises(OSError, match=r"labels1000.* is missing: `hcnb run paper` makes it"):
        ablations.committed(read(), "active")


@pytest.mark.parametrize(
    "checks, verdict",
    [((True, True), "reproduces"), ((False, True), "in part"), ((False, False), "does not")],
)
def test_a_verdict_follows_its_checks(checks, verdict):
    assert findings.finding("claim", "measured", *checks).verdict == verdict


def test_the_readmes_table_is_part_of_the_generated_one_which_is_the_notebooks():
    def rows(page):
        text = (paths.SHIPPED / page).read_text("utf-8")
        return re.findall(r"^\|.*\| (?:reproduces|in part|does not) \|$", text, re.M)

    short, whole = rows("README.md"), rows("outputs/claims.md")
    assert len(short) >= 5 and {*short} < {*whole}
    printed = plan.read_notebook("ablations").cells[-1].outputs[0].text
    verdicts = re.findall(r"  (reproduces|in part|does not)$", printed, re.M)
    assert verdicts == [row.split(" | ")[-1].removesuffix(" |") for row in whole]
