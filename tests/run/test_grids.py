"""Lists as axes, the stages that their combinations share, and results.csv."""

import json
from pathlib import Path

import nbformat
import pandas as pd
import pytest

from hcnb import cli, experiments
from hcnb.plumbing import files
from hcnb.run import plan
from hcnb.run.parts import make_jobs
from tests.parameters import params_of
from tests.run.harness import write

DECLARED = """
checkpoints = [20]
seed = 0
sigma = 1e-4
draws = 20
rate = 0.1
epochs = 3
title = "=a"
widths = [8]
limit = None
"""
SWEEP = """
import numpy as np, torch
from hcnb import experiments

params = experiments.parameters("mine", globals())
x = np.random.default_rng(0).normal(size=(60, 3))
y = (x[:, 0] > 0).astype(int)

def train(network, inputs, labels):
    with open("../trained.log", "a") as log:
        print(rate, file=log)
    optimiser = torch.optim.SGD(network.parameters(), rate)
    for _ in range(epochs):
        torch.nn.functional.cross_entropy(network(inputs), labels).backward()
        optimiser.step()

data = (x[:40], y[:40]), (x[40:], y[40:])
model = lambda: torch.nn.Linear(3, 2)
runs = experiments.sweep(params, data=data, model=model, train=train, key="v1")
"""


@pytest.fixture
def jobs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write(tmp_path / "code" / "mine.ipynb", DECLARED, ("sweep", SWEEP))

    def jobs(text):
        Path("p.yaml").write_text(text)
        return make_jobs(plan.read_plan("p.yaml", {"output_dir": "out"}))

    return jobs


def test_each_combination_has_its_jobs_and_its_folder(jobs):
    found = jobs("sigma: [1e-4, 1e-3]\nepochs: [1, 2, 3]\ncheckpoints: [20, 40]\nseed: [0, 1]")
    wholes = [job.params for job in found if job.whole]
    assert len(found) == len({job.name for job in found}) == 6 * 5
    assert {(p.sigma, p.epochs) for p in wholes} == {
        (s, e) for s in (1e-4, 1e-3) for e in (1, 2, 3)
    }
    assert wholes[0].output_dir == Path("out", "epochs=1,sigma=1e-4").absolute()
    assert {job.home for job in found} == {Path("out").absolute()}
    for job in found:
        needed = [other.params for other in job.after]
        if job.whole:
            assert [p.output_dir for p in needed] == [job.params.output_dir] * 4
        else:  # the second sigma waits for the network of the first
            assert len(needed) == (job.params.sigma == 1e-3)
            for field in "epochs", "checkpoints", "seed":
                assert all(getattr(p, field) == getattr(job.params, field) for p in needed)


def test_a_list_is_no_axis_where_the_default_is_a_list_or_none(jobs):
    *_, whole = found = jobs("notebooks: code/mine.ipynb\nwidths: [1, 2]\nlimit: [3, 4]\nrate: [1]")
    assert len(found) == 2 and not whole.label
    assert whole.values.items() >= {"widths": [1, 2], "limit": [3, 4], "rate": 1.0}.items()


def test_one_value_in_two_spellings_is_one_job(jobs):
    found = jobs(
        "notebooks: code/mine.ipynb\nrate: [1e-4, 0.0001, None, 0.1]\nsigma: [1e-3, 0.001]"
    )
    assert [job.label for job in found if job.whole] == ["rate=1e-4", "rate=0.1"]
    assert len(jobs("sigma: [0,0.1,1e-3]")) == len(jobs("sigma: [1,2,4]")) == 2 * 3


def test_any_text_gets_a_folder_of_its_own_inside_the_output_folder(jobs):
    titles = ["a", "A", "../../b", "a/b", "a_b", "é" * 300, "é" * 301, "."]
    wholes = [
        j for j in jobs(f"notebooks: code/mine.ipynb\ntitle: {json.dumps(titles)}") if j.whole
    ]
    assert [job.values["title"] for job in wholes] == titles
    assert len({job.params.output_dir.name.lower() for job in wholes}) == len(titles)
    assert all(job.params.output_dir.parent == job.home for job in wholes)


@pytest.mark.parametrize(
    "text, message",
    [
        ("sigma: [1e-4, -1]", "sigma=-1"),
        ("sigma: []", "one value, or a list"),
        ("delta: [0,01, 0,05]", "decimal comma"),
        ("draws: [1,500]", "write 1500 or"),
        ("notebooks: {theory: {delta: [0.1, [0.2]]}}", "delta="),
        (f"draws: {[*range(1, 201)]}\nepochs: {[*range(1, 201)]}", "40,000 combinations"),
    ],
    ids=range(6),
)
def test_a_bad_axis_is_refused_before_any_job(text, message, jobs):
    with pytest.raises(ValueError, match=message):
        jobs(text)


def test_the_parts_of_all_combinations_count_towards_the_limit(jobs, monkeypatch):
    monkeypatch.setattr("hcnb.run.parts.MAX_JOBS", 100)
    with pytest.raises(ValueError, match="the limit is 100 jobs"):
        jobs(f"draws: {[*range(1, 21)]}\nseed: {[*range(6)]}")


def test_a_grid_with_a_key_trains_each_network_once_and_tabulates_them_all(jobs, forked_kernels):
    def run(text):
        jobs(f"notebooks: code/mine.ipynb\n{text}")
        assert cli.main(["run", "p.yaml", "--out", "out", "--workers", "2"]) == 0
        return pd.read_csv("out/results.csv").sort_values(["rate", "sigma"])

    table = run("sigma: [1e-4, 1e-1]\nrate: [0.01, 0.1]")
    assert sorted(Path("trained.log").read_text().split()) == ["0.01", "0.1"]
    assert table[["rate", "sigma"]].to_numpy().tolist() == [
        [rate, sigma] for rate in (0.01, 0.1) for sigma in (1e-4, 1e-1)
    ]
    assert table.error.iloc[0] == table.error.iloc[1] and (table.direct > table.EER).all()
    defaults = table[["notebook", "labels", "epochs", "title", "widths"]].drop_duplicates()
    assert defaults.to_numpy().tolist() == [["mine", 20, 3, "'=a", "[8]"]]

    assert set(table.source) == {"computed"}


def swept_in_jupyter(tmp_path, monkeypatch, **given):
    """The names that the notebook defines, where papermill has injected these values."""
    (tmp_path / "code").mkdir(exist_ok=True)
    monkeypatch.chdir(tmp_path / "code")
    injected = "# Parameters\n" + "".join(f"{name} = {value!r}\n" for name, value in given.items())
    names = {"In": ["", f"# Parameters\n{DECLARED}points = 7\noutput_dir = ''", injected]}
    exec("\n".join([*names["In"], SWEEP]), names)
    return names


def test_a_users_parameters_are_in_the_table_the_result_and_the_index(tmp_path, monkeypatch):
    from matplotlib.figure import Figure

    out = tmp_path / "out"
    names = swept_in_jupyter(tmp_path, monkeypatch, epochs=5, rate=0.25, output_dir=str(out))
    experiments.save_figure(Figure(), "mine", names["params"])
    for table in names["runs"], pd.read_csv(out / "results.csv"):
        assert table[["epochs", "rate", "points", "own_points"]].iloc[0].tolist() == [
            5,
            0.25,
            60,
            7,
        ]
    (result,) = (json.loads(file.read_text()) for file in (out / "results").iterdir())
    assert result["version"] == 3 and result["parameters"].items() > {("epochs", 5), ("rate", 0.25)}
    assert '"rate": 0.25, "epochs": 5' in (out / "index.md").read_text()


def test_a_results_file_of_the_users_own_is_kept(tmp_path, monkeypatch):
    (tmp_path / "results.csv").write_text("mine\n")
    with pytest.warns(UserWarning, match="is not hcnb's"):
        swept_in_jupyter(tmp_path, monkeypatch, output_dir=str(tmp_path))
    assert (tmp_path / "results.csv").read_text() == "mine\n"


def test_in_a_clone_a_users_notebook_keeps_out_of_the_projects_figures(monkeypatch):
    monkeypatch.delenv("_HCNB_OUTPUT_DIR", raising=False)
    monkeypatch.chdir(files.NOTEBOOKS)
    outputs = files.RECORDS.parent
    assert experiments.parameters("digits", {}).output_dir == outputs / "own" / "digits"
    assert experiments.parameters("digits", {"output_dir": outputs}).output_dir == outputs


def test_two_cells_of_parameters_are_refused(jobs):
    notebook = nbformat.read("code/mine.ipynb", 4)
    notebook.cells[1].metadata["tags"] = ["parameters"]
    nbformat.write(notebook, "code/mine.ipynb")
    with pytest.raises(ValueError, match="2 cells tagged `parameters`"):
        jobs("notebooks: code/mine.ipynb\nrate: 5")


def test_a_study_gets_rows_unless_the_ablations_only_redraw_their_records(tmp_path):
    def run(**given):
        params = params_of("default", "ablations", output_dir=tmp_path, **given)
        experiments.study("m", params)

    run()
    assert not (tmp_path / "results.csv").exists()
    run(study="m")
    table = pd.read_csv(tmp_path / "results.csv")
    assert table[["study", "labels", "direct"]].to_numpy().tolist() == [["m", 500, 0.1097]]
