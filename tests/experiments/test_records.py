import json
import shutil
import zipfile
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import hcnb
from hcnb import experiments
from hcnb.bounds import RISKS
from hcnb.experiments import records, replays
from hcnb.experiments.lookup import paper_settings, with_recorded_seeds
from hcnb.experiments.records import read_record
from hcnb.experiments.rows import Found, table_rows
from hcnb.experiments.settings import RecordKey, Settings, Variant
from hcnb.experiments.studies import PAPER_SCALE
from hcnb.plumbing import files
from hcnb.plumbing.files import Snapshot, atomic_write, read_arrays, write_arrays
from tests.parameters import params_of

# Each was written by the release that began its version, and is never regenerated.
VERSION_1 = Path(__file__).parent / "record-v1.npz"


def test_a_version_1_record_opens_whole():
    record = read_record(VERSION_1)
    assert np.asarray(record.matrix).tolist() == [[0] * 9, [1] * 9, [1, 0, 0] * 3]
    assert (record.matrix.audit_size, record.matrix.misses.tolist()) == (16, [0] * 8 + [2])
    assert (record.settings.labels, record.settings.sigma) == (2, 1e-4)
    assert (record.network["error"], record.environment["hcnb"]) == (1 / 3, "0.1.0")


def test_a_version_2_record_opens_whole():
    record = read_record(VERSION_1.with_name("record-v2.npz"))
    assert np.array_equal(record.matrix, read_record(VERSION_1).matrix)
    assert (record.settings.recipe.network, record.settings.recipe.threshold) == ("small", 0.5)
    assert record.pool.confidence.tolist() == [5, 2, 0.25]
    assert record.pool.second_opinion.tolist() == [4, -3, 1]
    assert (record.pool.wrong.tolist(), record.pool.labelled.tolist()) == ([0, 1, 0], [1, 0, 1])


def test_a_users_version_1_record_is_used_and_the_shipped_pool_fills_in(tmp_path):
    params = replace(params_of("default", "mnist"), output_dir=tmp_path)
    run = RecordKey(paper_settings("mnist")[2])
    name = run.file_name
    arrays = read_arrays(files.RECORDS / name)
    header = json.loads(arrays["header"].item()) | {"version": 1, "environment": {"mine": "yes"}}
    del header["settings"]["recipe"]
    old = {key: arrays[key] for key in read_arrays(VERSION_1)} | {"header": json.dumps(header)}
    write_arrays(tmp_path / "records" / name, old)
    assert records.read_stored(records.stored_files(run, tmp_path)[0], run).environment == {
        "mine": "yes"
    }
    assert replays.paper_pool("mnist", params).labelled.sum() == 10000


def test_a_record_survives_writing(tmp_path):
    record = read_record(VERSION_1)
    record.write(tmp_path / "copy.npz")
    copy = read_record(tmp_path / "copy.npz")
    assert np.array_equal(copy.matrix, record.matrix) and copy.settings == record.settings
    assert (
        hcnb.risk_bounds(copy.matrix, 2).allowance == hcnb.risk_bounds(record.matrix, 2).allowance
    )


@pytest.mark.parametrize(
    "change, message",
    [
        ({"header": json.dumps({"format": "hcnb-record", "version": 99})}, "version 99.*upgrade"),
        ({"header": "[]"}, "not an hcnb record"),
        ({"misses": np.zeros(3, int)}, "do not fit its header"),
        ({"varying": np.array([7])}, "do not fit its header"),
    ],
)
def test_an_unreadable_record_is_named(change, message, tmp_path):
    write_arrays(tmp_path / "bad.npz", read_arrays(VERSION_1) | change)
    with pytest.raises(ValueError, match=f"bad.npz .*{message}"):
        read_record(tmp_path / "bad.npz")


def test_a_version_3_record_opens_whole():
    record = read_record(VERSION_1.with_name("record-v3.npz"))
    assert np.array_equal(record.matrix, read_record(VERSION_1).matrix)
    assert record.settings.variant == Variant(depth=1, width=7, batch=25, points="test")


def test_a_version_4_record_opens_whole():
    record = read_record(VERSION_1.with_name("record-v4.npz"))
    assert np.array_equal(record.matrix, read_record(VERSION_1).matrix)
    assert record.pool.second_opinion.tolist() == [4, -3, 1]


def test_any_edit_to_a_record_is_refused(tmp_path):
    arrays = read_arrays(VERSION_1.with_name("record-v4.npz"))
    header = json.loads(arrays["header"].item())
    edits = [arrays | {name: 0 * arrays[name]} for name in arrays.keys() - {"header", "checksum"}]
    edits += [arrays | {"header": json.dumps(header | {k: 1})} for k in ("audit_size", "version")]
    edits += [{k: v for k, v in arrays.items() if k != name} for name in ("checksum", "confidence")]
    for edited in edits:
        write_arrays(tmp_path / "edited.npz", edited)
        with pytest.raises(ValueError, match=r"edited\.npz is damaged.*checksum"):
            read_record(tmp_path / "edited.npz")


def test_every_committed_record_has_a_checksum():
    paths = list(files.RECORDS.glob("*.npz"))
    assert paths and all("checksum" in read_arrays(file) and read_record(file) for file in paths)


@pytest.mark.parametrize("compress", [False, True])
def test_no_flipped_bit_in_an_npz_goes_unnoticed(compress, tmp_path):
    write_arrays(file := tmp_path / "a.npz", {"a": np.arange(3), "b": np.ones(1)}, compress)
    whole = file.read_bytes()
    for bit in range(8 * len(whole)):
        file.write_bytes((int.from_bytes(whole) ^ 1 << bit).to_bytes(len(whole)))
        with suppress(ValueError):
            found = {name: array.tolist() for name, array in read_arrays(file).items()}
            assert found == {"a": [0, 1, 2], "b": [1]}


def test_an_npz_that_declares_terabytes_is_a_damaged_file(tmp_path):
    header = {"descr": "|u1", "fortran_order": False, "shape": (9 * 2**40,)}
    with zipfile.ZipFile(tmp_path / "a.npz", "w") as archive, archive.open("a.npy", "w") as member:
        np.lib.format.write_array_header_1_0(member, header)
    with pytest.warns(UserWarning, match=r"a\.npz is not a readable .* computing it again"):
        assert Snapshot(tmp_path / "a.npz").load() is None


def test_a_version_1_study_opens_whole(tmp_path):
    settings = Settings("mnist", "0" * 64, 60, 2, 0.01, 8, 0)
    name = "mnist_00000000_labels60_epochs2_sigma0.01_draws8_seed0_active.json"
    (tmp_path / "records").mkdir()
    shutil.copy(VERSION_1.with_name("study-v1.json"), tmp_path / "records" / name)
    found = records.read_stored(tmp_path / "records" / name, RecordKey(settings, "active"))
    (row,) = table_rows([Found(found, "recorded")], delta=0.05)
    assert (row["strategy"], row["error"], row["bound"]) == ("coreset", 0.25, 0.25)


def test_a_version_1_study_of_budgets_opens_whole():
    found = hcnb.load(VERSION_1.with_name("study-v1-budgets.json"))
    rows = table_rows([Found(found, "recorded")], delta=0.05)
    assert [row["rule"] for row in rows] == ["margin"] * 5 + ["coreset"] * 4 + ["random"] * 4
    assert rows[4]["labels"] == 7114


def test_a_version_1_study_of_baselines_opens_whole():
    file = VERSION_1.with_name("study-v1-baseline.json")
    (row,) = table_rows([Found(hcnb.load(file), "recorded")], delta=0.05)
    stored = json.loads(file.read_text())["measurements"]
    assert row == {"labels": 30000, "seed": 0, **stored, "source": "recorded"}


def test_a_version_1_study_of_active_learning_opens_whole():
    found = hcnb.load(VERSION_1.with_name("study-v1-active-2.json"))
    rows = table_rows([Found(found, "recorded")], delta=0.05)
    strategies = ["coreset"] * 7 + ["random"] * 7 + ["smallest margin"] * 7
    assert [row["strategy"] for row in rows] == strategies
    assert [row["labels"] for row in rows] == [*range(100, 1001, 150)] * 3
    assert (rows[0]["picked"], rows[0]["error"], rows[0]["bound"]) == (150, 0.2239, 0.2614)


def test_a_failed_write_leaves_the_old_file(tmp_path):
    (tmp_path / "kept").write_text("old")
    with pytest.raises(OSError, match="disk full"), atomic_write(tmp_path / "kept") as file:
        file.write(b"half")
        raise OSError("disk full")
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]


def test_the_committed_results_follow_from_the_committed_records(tmp_path):
    params = replace(params_of("default", "mnist"), output_dir=tmp_path)
    for dataset in ("mnist", "cifar100"):
        experiments.paper_scale(dataset, params, all_seeds=True)
    paths = list((tmp_path / "results").iterdir())
    assert len(paths) == 24  # two data sets, four checkpoints and three seeds
    for file in paths:
        committed = files.SHIPPED / "outputs" / "results" / file.name
        ours, theirs = (json.loads(path.read_text()) for path in (file, committed))
        assert (ours["format"], ours["version"]) == ("hcnb-result", 2)
        for name in RISKS:
            assert ours[name] == pytest.approx(theirs[name], abs=1e-6)


def test_the_manuals_table_of_controls_follows_from_the_committed_records(tmp_path):
    params = replace(params_of("default", "cifar100"), output_dir=tmp_path)
    ours, controls = (
        experiments.paper_scale("cifar100", params, control=control, all_seeds=True).pivot(
            index="labels", columns="seed", values="test_error"
        )
        for control in (False, True)
    )
    assert controls.shape == ours.shape == (4, 3)
    manual = (Path(__file__).parents[2] / "docs" / "reproducing.md").read_text("utf-8")
    for labels, gains in (controls - ours).iterrows():
        means = f"{ours.loc[labels].mean():.3f} | {controls.loc[labels].mean():.3f}"
        assert f"| {labels:,} | {means} | {gains.min():.3f} to {gains.max():.3f} |" in manual
        assert gains.min() > 0


def test_a_seed_joins_figure_1_only_once_it_has_all_four_records(tmp_path, monkeypatch):
    params = replace(params_of("default", "mnist"), output_dir=tmp_path)
    monkeypatch.setattr(files, "RECORDS", tmp_path / "none")
    (tmp_path / "records").mkdir()
    keys = list(PAPER_SCALE["mnist"].record_keys(paper_settings("mnist")[0].data_digest))
    for key in keys[:4] + keys[5:]:
        (tmp_path / "records" / key.file_name).touch()
    assert with_recorded_seeds(PAPER_SCALE["mnist"], params).seeds == (0, 2)
