"""The real entry points, in processes of their own."""

import subprocess
import sys

import nbformat
import papermill
import pytest

from hcnb._suite import cli, paths, plan

NOTEBOOKS = sorted(paths.NOTEBOOKS.glob("*.ipynb"))


def run_papermill(folder, notebook, **parameters):
    flags = [word for pair in parameters.items() for word in ("-p", *pair)]
    command = [sys.executable, "-m", "papermill", paths.NOTEBOOKS / notebook, "out.ipynb", *flags]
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
    assert "(default, gpu, paper)" in capsys.readouterr().err


def test_the_package_the_runner_and_the_theory_notebook_do_not_load_torch():
    imports = [
        line
        for cell in plan.read_notebook("theory").cells
        for line in cell.source.splitlines()
        if cell.cell_type == "code" and line.startswith(("import ", "from "))
    ]
    first = "import sys, hcnb._suite.cli, hcnb._suite.claims; hcnb.uniform"
    program = "\n".join([first, *imports, "print('torch' in sys.modules)"])
    assert subprocess.check_output([sys.executable, "-c", program], text=True).strip() == "False"


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_a_notebook_is_committed_executed(path):
    """nbval passes a notebook with no outputs, whatever it computes."""
    cells = [cell for cell in nbformat.read(path, 4).cells if cell.cell_type == "code"]
    assert [cell.execution_count for cell in cells] == list(range(1, len(cells) + 1))
    strict = [c for c in cells if "nbval-ignore-output" not in c.metadata.get("tags", ())]
    assert sum(any(o.get("name") == "stdout" for o in cell.outputs) for cell in strict) >= 5
    assert not any(o.get("name") == "stderr" for cell in cells for o in cell.outputs)
    assert path.stat().st_size < 1e6
    assert list(papermill.inspect_notebook(path)) == list(plan.defaults(path.stem))


def test_nbval_fails_when_a_bound_moves(tmp_path):
    notebook = plan.read_notebook("mnist")
    code = [cell for cell in notebook.cells if cell.cell_type == "code"]
    table = next(cell for cell in code if "experiment.paper_scale" in cell.source)
    moved = "from hcnb._maths import bounds as b; f = b._split_bound\n"
    moved += "b._split_bound = lambda *arguments: f(*arguments) + 0.01"
    notebook.cells = [*code[:2], table, nbformat.v4.new_code_cell(moved), table.copy()]
    notebook.cells[-1].id = "moved"
    nbformat.write(notebook, tmp_path / "moved.ipynb")
    command = [sys.executable, "-m", "pytest", "--nbval", "--nbval-current-env", "moved.ipynb"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert "1 failed, 4 passed" in done.stdout and "moved.ipynb::Cell 4" in done.stdout
