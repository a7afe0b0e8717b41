"""`read_runs` and `hcnb.load`, on new folders and on those that earlier releases left."""

import json
import re
from dataclasses import replace
from pathlib import Path

import pandas as pd
import pytest
from matplotlib.figure import Figure

import hcnb
from hcnb import experiments
from hcnb.plumbing import files
from tests.parameters import params_of

HERE = Path(__file__).parent
# One small experiment and one study, as each commit saved them. They are never regenerated.
OLD_FOLDERS = [HERE / "user-folders" / commit for commit in ("51bfc5e", "febda79")]


@pytest.mark.parametrize("folder", OLD_FOLDERS, ids=lambda folder: folder.name)
def test_a_users_old_folder_gives_the_table_that_its_release_printed(folder):
    table = experiments.read_runs(folder)
    assert table.labels.tolist() == [10, 20] and table.EER.tolist() == pytest.approx(
        [0.084375, 0.05]
    )
    assert table["bound II"].tolist() == [1.5277, 1.4596]
    assert table.direct.tolist() == [0.9504, 0.9287]
    if folder.name == "febda79":  # the earlier commit stored no parameter of the user's own
        assert table.rate.tolist() == [0.5, 0.5]


@pytest.mark.parametrize("folder", OLD_FOLDERS, ids=lambda folder: folder.name)
def test_each_file_of_a_users_old_folder_opens(folder):
    (record,), (study,), (result,) = (
        map(hcnb.load, folder.glob(pattern))
        for pattern in ("records/*labels10*.npz", "records/*labels10*.json", "results/*labels10*")
    )
    assert hcnb.risk_bounds(record.matrix, 10).direct == pytest.approx(result["direct"])
    assert record.network == result["network"] and record.settings.sigma == 0.1
    assert (study.study, study.values) == ("decay", {"rows": [{"error": pytest.approx(10**-0.5)}]})


def test_every_version_opens():
    records = [hcnb.load(HERE / f"record-v{version}.npz") for version in range(1, 6)]
    assert {record.matrix.shape for record in records} == {(3, 9)}
    assert (records[4].key, records[4].parameters) == ("v1", {"rate": 0.5})
    studies = [hcnb.load(HERE / f"study-v{version}.json") for version in (1, 2)]
    assert studies[0].values == studies[1].values and studies[1].parameters == {"rate": 0.5}
    results = [HERE / "result-v1.json", *(min(each.glob("results/*")) for each in OLD_FOLDERS)]
    assert [hcnb.load(file)["version"] for file in results] == [1, 2, 3]
    assert all(hcnb.load(file) == json.loads(file.read_text()) for file in results)


def test_every_committed_record_opens():
    assert all(hcnb.load(file).settings.stem in file.name for file in files.RECORDS.iterdir())


def test_two_runs_on_the_embedded_digits_end_in_one_table_and_one_figure(tmp_path):
    params = params_of("default", "mnist", output_dir=tmp_path, checkpoints=[10, 20], epochs=1)
    swept = [experiments.sweep(replace(params, sigma=sigma, draws=1)) for sigma in (1e-4, 1e-3)]
    table = experiments.read_runs(tmp_path)
    assert list(table) == list(swept[0])
    numbers = table.columns.drop(["source", "matrix", "bounds"])
    assert table[numbers].equals(pd.concat(swept, ignore_index=True)[numbers])
    assert (experiments.read_runs(tmp_path, delta=0.001)["bound I"] > table["bound I"]).all()

    axes = Figure().subplots()
    experiments.plot_bounds(axes, table[["labels", "seed", "sigma", "EER"]])
    assert {line.get_label(): line.get_ydata().tolist() for line in axes.lines} == {
        "EER, sigma = 0.0001": swept[0].EER.tolist(),
        "EER, sigma = 0.001": swept[1].EER.tolist(),
    }


def test_a_sweep_from_a_committed_record_is_read_but_is_not_progress(tmp_path, monkeypatch):
    params = params_of("default", "cifar100", output_dir=tmp_path / "a", checkpoints=[500])
    swept = experiments.sweep(params)
    monkeypatch.setattr(files, "RECORDS", tmp_path / "gone")
    table = experiments.read_runs(tmp_path)
    assert (table.folder.tolist(), table.direct.tolist()) == (["a"], swept.direct.tolist())
    assert not (params.output_dir / "records").exists()


def test_a_folder_with_no_run_is_named(tmp_path):
    with pytest.raises(ValueError, match="holds no run"):
        experiments.read_runs(tmp_path)


def test_a_new_record_names_its_commit_and_its_processor(tmp_path):
    params = params_of("default", "mnist", output_dir=tmp_path, checkpoints=[10], epochs=1, draws=1)
    experiments.sweep(params)
    (record,) = map(hcnb.load, tmp_path.glob("runs/*"))
    expected = "[0-9a-f]{40}(, edited)?" if (files.SHIPPED / ".git").exists() else "unknown"
    assert re.fullmatch(expected, record.environment["commit"])
    assert record.environment["processor"] not in ("", record.environment["device"])


@pytest.mark.parametrize("change, is_kept", [(1e-14, True), (1e-7, False)])
def test_a_result_is_left_alone_if_only_its_rounding_differs(change, is_kept, tmp_path):
    params = params_of("default", "cifar100", output_dir=tmp_path, checkpoints=[500])
    experiments.sweep(params)
    (file,) = tmp_path.glob("results/*")
    result = hcnb.load(file)
    file.write_text(edited := json.dumps(result | {"bound_1": result["bound_1"] - change}))
    experiments.sweep(params)
    assert (file.read_text() == edited) == is_kept
