import json
import os
import shutil
import subprocess
import sys
from dataclasses import replace

import nbformat
import numpy as np
import pytest

from hcnb import _files
from hcnb._run import cli, file_log, plan, runner
from hcnb._run.jobs import make_jobs
from hcnb._run.notebooks import read_notebook
from hcnb._run.status import JobStatus, write_receipt
from hcnb.experiments import _data
from tests.run.harness import PARAMETERS, products

EVERY_JOB = ["mnist-5k-40-labels", "mnist-5k-20-labels", "mnist"]


@pytest.fixture
def pending(clean, monkeypatch, capsys):
    """The jobs that a dry run would give to the runner."""
    monkeypatch.setattr(_files, "NOTEBOOKS", clean.notebooks)

    def pending(file=clean.notebooks / "sweep.yaml"):
        assert cli.main(["run", str(file), "--out", str(clean.out), "--dry-run"]) == 0
        lines = capsys.readouterr().out.splitlines()
        return [line.split()[-1] for line in lines if line.lstrip().startswith("to run")]

    return pending


def test_a_run_reports_each_job_and_writes_only_to_its_folder(clean):
    assert "[3/3] mnist: done" in clean.first.stdout and "s: 3 done" in clean.first.stdout
    assert [*clean.out.parent.iterdir()] == [clean.out] and len(products(clean.out)) == 5


def test_papermill_alone_gives_the_same_results_however_they_are_typed(clean, tmp_path):
    typed = {"checkpoints": "20,40", "sigma": "1e-2", "draws": "1e0", "recompute": "false"}
    flags = [word for pair in (typed | {"epochs": "3"}).items() for word in ("-p", *pair)]
    command = [sys.executable, "-m", "papermill", clean.notebooks / "mnist.ipynb", "out.ipynb"]
    subprocess.run([*command, *flags, "-p", "output_dir", "here"], cwd=tmp_path, check=True)
    ours, theirs = products(tmp_path / "here"), products(clean.out)
    assert ours.keys() == theirs.keys() and ours["index.md"] == theirs["index.md"]
    for name in (name for name in ours if name.endswith(".json")):
        assert json.loads(ours[name])["bound_1"] == json.loads(theirs[name])["bound_1"]


def test_a_rerun_does_nothing_until_a_figure_is_missing(clean, pending):
    before = products(clean.out)
    assert pending() == []
    shutil.rmtree(clean.out / "figures")
    assert pending() == ["mnist"]
    assert "1 done, 2 up to date" in clean.run().stdout
    assert products(clean.out) == before and pending() == []


@pytest.mark.parametrize("pattern", ["results/*labels20*", "executed/*-20-*", "cache/jobs/*-20-*"])
def test_a_damaged_output_or_receipt_is_out_of_date(pattern, clean, pending):
    (file,) = clean.out.glob(pattern)
    whole = file.read_bytes()
    file.write_bytes(whole[:50])
    found = pending()
    file.write_bytes(whole)
    assert found == ["mnist-5k-20-labels", "mnist"]


def test_new_parameters_cells_or_code_are_out_of_date(clean, pending, tmp_path, monkeypatch):
    (file := tmp_path / "more.yaml").write_text(PARAMETERS.replace("40", "40, 60"))
    assert pending(file) == ["mnist-5k-60-labels", "mnist"]
    file.write_text(PARAMETERS + "delta: 0.01")
    assert pending(file) == EVERY_JOB
    notebook = read_notebook("mnist")
    notebook.cells[-1].source += "\nprint()"
    nbformat.write(notebook, tmp_path / "mnist.ipynb")
    monkeypatch.setattr(_files, "NOTEBOOKS", tmp_path)
    assert pending() == ["mnist"]
    monkeypatch.setattr("hcnb._run.status.software_digest", lambda: "another")
    assert pending() == EVERY_JOB


def test_new_data_or_a_new_record_is_out_of_date(data_dir, tiny_mnist, tmp_path):
    params = plan.read_plan("paper", {"data_dir": data_dir, "output_dir": tmp_path})["mnist"]
    job, log = make_jobs({"mnist": params})[-1], tmp_path / "cache" / "log"
    program = """
import pathlib, types
from hcnb import experiments
from hcnb._run import file_log
file_log.load_ipython_extension(None)
experiments.study("m", types.SimpleNamespace(output_dir=pathlib.Path()), recorded=True)
open("mine.csv", "w").close()
"""
    log.parent.mkdir()
    environment = os.environ | file_log.variables(log, tmp_path, _files.RECORDS)
    subprocess.run([sys.executable, "-c", program], cwd=tmp_path, env=environment, check=True)
    files = {file.parent: file for file in file_log.read(log)}
    assert files.keys() == {tmp_path, tmp_path / "records", _files.RECORDS}
    write_receipt(job, JobStatus(1).inputs(job), files.values())
    assert JobStatus(1).of(job) == "up to date"
    (tmp_path / "records").mkdir()
    shutil.copy(files[_files.RECORDS], tmp_path / "records")
    assert JobStatus(1).of(job) == "to run"
    files[tmp_path / "records"].unlink()
    np.savez(data_dir / "mnist.npz", **tiny_mnist | {"x_test": 255 - tiny_mnist["x_test"]})
    assert JobStatus(1).of(job) == "to run"


def test_a_notebook_waits_only_for_parts_that_it_may_read():
    larger = plan.read_plan("default", {})
    larger["mnist"] = replace(larger["mnist"], seed=(0, 1))  # enough parts to be jobs of their own
    found = {job.name: job for job in make_jobs(larger)}
    live, recorded = found["mnist-5k-100-labels-seed0"], found["cifar100-500-labels"]
    waits = {
        name: [job.needs(live), job.needs(recorded)] for name, job in found.items() if job.whole
    }
    assert waits == {"theory": [0, 0], "mnist": [1, 1], "cifar100": [0, 1], "ablations": [0, 1]}


def test_a_small_embedded_sweep_has_parts_only_when_it_runs_alone():
    def live_parts(notebooks):
        return [job.name for job in make_jobs(notebooks) if job.name.startswith("mnist-5k")]

    default = plan.read_plan("default", {})
    assert live_parts(default) == []
    assert len(live_parts({"mnist": default["mnist"]})) == 4


def test_a_dry_run_of_the_defaults_writes_nothing_and_retrains_no_record(tmp_path, capsys):
    assert cli.main(["run", "default", "--out", str(tmp_path / "out"), "--dry-run"]) == 0
    listed = capsys.readouterr().out
    assert "recorded  ablations-active-1000-labels-seed2" in listed and "\n4 of " in listed
    assert [*tmp_path.iterdir()] == []


def test_each_seed_and_checkpoint_is_a_job():
    params = replace(plan.read_plan("default", {})["mnist"], checkpoints=(5, 9), seed=(0, 3))
    *parts, _ = make_jobs({"mnist": params})
    assert [job.name for job in parts][1:3] == [
        "mnist-5k-9-labels-seed3",
        "mnist-5k-5-labels-seed0",
    ]
    assert len({(job.parameters.checkpoints, job.parameters.seed) for job in parts}) == 4


def test_data_is_fetched_once_even_if_that_fails(tmp_path, monkeypatch):
    attempts = []

    def refuse(_dataset, folder):
        attempts.append(folder)
        raise OSError("MNIST could not be downloaded")

    monkeypatch.setattr(_data, "download", refuse)
    status, params = JobStatus(1), plan.read_plan("paper", {"data_dir": tmp_path})["mnist"]
    for part in make_jobs({"mnist": params})[:-1]:
        with pytest.raises(OSError, match="could not be downloaded"):
            status.fetch(part)
    assert attempts == [tmp_path]


def test_jobs_that_train_on_a_gpu_take_turns(monkeypatch):
    monkeypatch.setattr(runner, "CPU_COUNT", 8)
    monkeypatch.setattr(runner, "MEMORY_LIMIT", 10**11)
    monkeypatch.setenv("OMP_NUM_THREADS", "2")
    on_gpu, on_cpu = (make_jobs(plan.read_plan("gpu", {"device": d})) for d in ("cuda", "cpu"))
    assert (runner.usual_workers(on_gpu), runner.usual_workers(on_cpu)) == (1, 4)
    assert runner.usual_workers(make_jobs(plan.read_plan("default", {"device": "cuda"}))) == 1
    monkeypatch.setattr(shutil, "which", lambda name: name)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert runner.usual_workers(make_jobs(plan.read_plan("paper", {}))) == 4
