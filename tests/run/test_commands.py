"""The real entry points: `hcnb` and papermill."""

import json
import shutil
import subprocess
import sys

import nbformat
import pandas as pd
import papermill.cli
import pytest

from hcnb import cli
from hcnb.plumbing import files
from hcnb.run import workers
from hcnb.run.notebooks import read_notebook
from tests.run.harness import products

NOTEBOOKS = sorted(files.NOTEBOOKS.glob("*.ipynb"))


@pytest.fixture
def run_papermill(forked_kernels, tmp_path, monkeypatch):
    """papermill's own command line, in `tmp_path`."""
    monkeypatch.chdir(tmp_path)

    def run(notebook, **parameters):
        flags = [word for pair in parameters.items() for word in ("-p", *pair)]
        papermill.cli.papermill([str(notebook), "out.ipynb", *flags], standalone_mode=False)

    return run


def test_a_misspelt_parameter_stops_papermill_before_any_work(run_papermill, tmp_path):
    with pytest.raises(papermill.PapermillExecutionError, match="did you mean 'sigma'"):
        run_papermill(files.NOTEBOOKS / "mnist.ipynb", sigam="0.1", output_dir="outputs")
    assert not (tmp_path / "outputs").exists()


@pytest.mark.usefixtures("forked_kernels")
def test_a_failed_job_gives_its_cause_and_keeps_its_notebook(data_dir, tmp_path, capsys):
    (file := tmp_path / "bad.yaml").write_text("dataset: mnist\ncheckpoints: 201")
    assert cli.main(["run", str(file), "--data", str(data_dir), "--out", str(tmp_path)]) == 1
    (error,) = capsys.readouterr().err.splitlines()
    assert "mnist-201-labels failed" in error and "at most 200" in error
    kept = nbformat.read(tmp_path / "executed" / "mnist-201-labels.ipynb", 4)
    assert [output.output_type for output in kept.cells[-1].outputs] == ["error"]


def test_a_run_reports_each_job_and_writes_only_to_its_folder(clean):
    assert "[3/3] mnist: done" in clean.first.stdout and "s: 3 done" in clean.first.stdout
    assert [*clean.out.parent.iterdir()] == [clean.out] and len(products(clean.out)) == 5
    assert pd.read_csv(clean.out / "results.csv").source.tolist() == ["computed"] * 2


def test_papermill_alone_gives_the_same_results_from_any_spelling(run_papermill, clean, tmp_path):
    typed = {"checkpoints": "20,40", "sigma": "1e-2", "draws": "1e0", "recompute": "false"}
    typed |= {"epochs": "3", "delta": "None", "output_dir": "here"}
    run_papermill(clean.notebooks / "mnist.ipynb", **typed)
    ours, theirs = products(tmp_path / "here"), products(clean.out)
    assert ours.keys() == theirs.keys() and ours["index.md"] == theirs["index.md"]
    for name in (name for name in ours if name.endswith(".json")):
        assert json.loads(ours[name])["bound_1"] == json.loads(theirs[name])["bound_1"]


def test_jobs_that_train_on_a_gpu_take_turns(monkeypatch):
    monkeypatch.setattr(workers, "CPU_COUNT", 8)
    monkeypatch.setattr(workers, "MEMORY_LIMIT", 10**11)
    monkeypatch.setenv("OMP_NUM_THREADS", "2")
    assert (workers.usual_workers(["cpu", "cuda:1"]), workers.usual_workers(["cpu"])) == (1, 4)
    monkeypatch.setattr(shutil, "which", lambda name: name)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert workers.usual_workers(["auto"]) == 4


@pytest.mark.parametrize("flags", ["--workers 0", "--workers two", "--workers 1 --scheduler x"])
def test_a_bad_cluster_flag_is_refused(flags, capsys):
    with pytest.raises(SystemExit, match="2"):
        cli.main(["run", "default", *flags.split()])
    assert "--workers" in capsys.readouterr().err.splitlines()[-1]


def test_copying_keeps_a_users_edits(tmp_path):
    assert cli.main(["copy", str(tmp_path)]) == 0
    (tmp_path / "params" / "default.yaml").write_text("mine")
    (tmp_path / "notebooks" / "theory.ipynb").unlink()
    assert cli.main(["copy", str(tmp_path)]) == 0
    assert (tmp_path / "params" / "default.yaml").read_text() == "mine"
    copies = [file.read_bytes() for file in sorted((tmp_path / "notebooks").iterdir())]
    assert copies == [file.read_bytes() for file in NOTEBOOKS]


def test_an_unknown_name_lists_the_shipped_ones(capsys):
    assert cli.main(["run", "defualt"]) == 1
    assert "(default, gpu, paper, pretrained)" in capsys.readouterr().err


def test_the_package_the_runner_and_the_theory_notebook_do_not_load_torch():
    imports = [
        line
        for cell in read_notebook("theory").cells
        for line in cell.source.splitlines()
        if cell.cell_type == "code" and line.startswith(("import ", "from "))
    ]
    first = "import sys, hcnb.run.runner; hcnb.experiments.sweep"
    program = "\n".join([first, *imports, "print('torch' in sys.modules)"])
    assert subprocess.check_output([sys.executable, "-c", program], text=True).strip() == "False"
