"""The real entry points, in processes of their own."""

import subprocess
import sys

import nbformat
import pytest

from hcnb import _files
from hcnb._run import cli
from hcnb._run.notebooks import read_notebook

NOTEBOOKS = sorted(_files.NOTEBOOKS.glob("*.ipynb"))


def run_papermill(folder, notebook, **parameters):
    flags = [word for pair in parameters.items() for word in ("-p", *pair)]
    command = [sys.executable, "-m", "papermill", _files.NOTEBOOKS / notebook, "out.ipynb", *flags]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True)


def test_a_misspelt_parameter_stops_papermill_before_any_work(tmp_path):
    done = run_papermill(tmp_path, "mnist.ipynb", sigam="0.1", output_dir="outputs")
    assert done.returncode != 0 and "did you mean 'sigma'" in done.stderr
    assert not (tmp_path / "outputs").exists()


def test_a_failed_job_gives_its_cause_and_keeps_its_notebook(tmp_path, capsys):
    (tmp_path / "mnist.npz").write_text("<html>")
    (file := tmp_path / "bad.yaml").write_text("dataset: mnist\ncheckpoints: 7")
    assert cli.main(["run", str(file), "--data", str(tmp_path), "--out", str(tmp_path)]) == 1
    (error,) = capsys.readouterr().err.splitlines()
    assert "mnist-7-labels failed" in error and "mnist.npz is not a readable" in error
    kept = nbformat.read(tmp_path / "executed" / "mnist-7-labels.ipynb", 4)
    assert [output.output_type for output in kept.cells[-1].outputs] == ["error"]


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
    first = "import sys, hcnb._run.runner; hcnb.experiments.sweep"
    program = "\n".join([first, *imports, "print('torch' in sys.modules)"])
    assert subprocess.check_output([sys.executable, "-c", program], text=True).strip() == "False"
