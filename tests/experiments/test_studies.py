import re
from dataclasses import replace

import numpy as np
import pytest

from hcnb import experiments
from hcnb.experiments import datasets, pipeline, selection
from hcnb.experiments.settings import Settings, Variant
from hcnb.experiments.studies import ABLATIONS, STUDIES
from hcnb.plumbing import files
from hcnb.run.notebooks import Notebook
from hcnb.run.parts import make_jobs
from hcnb.run.plan import read_plan
from tests.parameters import params_of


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
    call = r'study\(\s*"([\w-]+)", params, measure=(\w+), key="(\w+)"'
    passed = set(re.findall(call, Notebook("ablations").code))
    listed = [study for study in ABLATIONS.values() if study.measure]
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


def test_a_study_is_never_computed_without_its_function(small):
    with pytest.raises(ValueError, match=r"learn_actively in ablations\.ipynb\. Copy"):
        experiments.study("active", small("active"))
