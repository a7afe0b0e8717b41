import nbformat
import pandas as pd
import papermill
import pytest

from hcnb.plumbing import files

SMALL = {"checkpoints": [20, 40], "epochs": 1, "draws": 5}


@pytest.mark.parametrize(
    "name, values, figure",
    [
        ("mnist", {"dataset": "mnist"}, "mnist-sweep"),
        ("cifar100", {"control": True}, "cifar100-cpu-sweep"),
    ],
)
@pytest.mark.usefixtures("forked_kernels")
def test_papermill_runs_the_sweep_and_none_of_the_lesson(name, values, figure, data_dir, tmp_path):
    folder = tmp_path / "outputs"
    values = SMALL | values | {"data_dir": str(data_dir), "output_dir": str(folder)}
    executed = papermill.execute_notebook(
        files.NOTEBOOKS / f"{name}.ipynb", None, values | {"sweep_only": "true"}
    )
    outputs = [output for cell in executed.cells for output in cell.get("outputs", ())]
    assert [output.output_type for output in outputs] == ["display_data", "error", "display_data"]
    assert outputs[1].ename == "SystemExit"
    assert {file.stem for file in (folder / "figures").iterdir()} == {figure}
    assert set(pd.read_csv(folder / "results.csv").labels) == {20, 40}


def test_a_progress_bar_leaves_no_lines_in_a_notebook_that_papermill_runs(monkeypatch):
    monkeypatch.delenv("TQDM_DISABLE")
    source = (
        "import time\n"
        "from hcnb.plumbing.progress import progress\n"
        "for _ in progress('Waiting', range(35)): time.sleep(0.1)"
    )
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(source)])
    executed = papermill.execute_notebook(notebook, None, kernel_name="python3", language="python")
    assert executed.cells[0].execution_count == 1
    assert executed.cells[0].outputs == []
