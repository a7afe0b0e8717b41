"""A parameter file that names a notebook by its path."""

import json
from contextlib import nullcontext
from pathlib import Path

import nbformat
import pandas as pd
import pytest

from hcnb import cli, experiments
from hcnb.run import plan
from hcnb.run.parts import make_jobs
from tests.run.harness import write

DECLARED = """
checkpoints = [10]
seed = 0
rate = 0.1
steps: int = 5
title = "a"
widths = [8]
quick = False
place = print
cell = (0, 0)
opt = None
"""


@pytest.fixture
def jobs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    calls = (
        ("sweep", 'params = experiments.parameters("mine", globals())'),
        ("sweep", "experiments.sweep(params)"),
        "last",
    )
    write(tmp_path / "a b" / "my own.ipynb", DECLARED, *calls)

    def jobs(text):
        Path("a b/p.yaml").write_text(text)
        return make_jobs(plan.read_plan("a b/p.yaml", {}))

    return jobs


def test_values_take_the_types_of_their_defaults(jobs):
    text = "rate: 1e-3\nsteps: 2e2\ntitle: 007\nwidths: 4, 5\nquick: yes"
    text += "\ncheckpoints: 3 4\nseed: [1, 2]"
    *parts, whole = jobs(f"notebooks: my own.ipynb\n{text}")
    own = {"rate": 0.001, "steps": 200, "title": "007", "widths": [4, 5], "quick": True}
    assert json.dumps(whole.values) == json.dumps({"checkpoints": [3, 4], "seed": [1, 2]} | own)
    assert len(parts) == 4 and parts[0].values == {"checkpoints": [4], "seed": 1} | own
    assert [len(whole.notebook.to_execute({}, each).cells) for each in (False, True)] == [4, 5]


@pytest.mark.parametrize(
    "text, message",
    [
        ("rat: 1", "did you mean 'rate'"),
        ("sigma: 1", "unknown parameter 'sigma': declare it"),
        ("rate: fast", "rate='fast' .* a number"),
        ("steps: 1.5", "a whole number"),
        ("steps: 1,000", "separates thousands"),
        ("widths: 1,000", "write 1000 or"),
        ("checkpoints: 0", "checkpoints=0"),
        ("rate: 0,1", "decimal comma"),
        ("opt: [0,001]", "decimal comma"),
        ("title: {a: b}", "text, like its default"),
    ],
)
def test_they_are_checked_before_any_job(text, message, jobs):
    with pytest.raises(ValueError, match=message):
        jobs(f"notebooks:\n  my own.ipynb:\n    {text}")


@pytest.mark.parametrize(
    "line, expected",
    [
        ("cell: [1, 2]", (1, 2)),
        ("opt: '007'", "007"),
        ('opt: "true"', "true"),
        ("opt: 7", 7),
        ("opt: {a: [.5, '1', None]}", {"a": [0.5, "1", None]}),
        ("rate: -inf", float("-inf")),
        ('title: "\'); a\\n\\\\"', "'); a\n\\"),
        ("title: None", "a"),
        ("widths:", [8]),
    ],
)
def test_the_notebook_sees_what_the_file_says(line, expected, jobs):
    whole = jobs(f"notebooks: my own.ipynb\n{line}")[-1]
    cells = whole.notebook.to_execute(whole.values, whole=True).cells
    exec("\n".join(cell.source for cell in cells[:2]), names := {})
    assert repr(names[line.partition(":")[0]]) == repr(expected)


@pytest.mark.parametrize("line", ["steps = 1000 // batch", "if batch > 9:\n    steps = 5"])
def test_a_default_that_is_derived_from_a_given_value_is_refused(line, jobs):
    write(Path("a b/plain.ipynb"), declared := f"batch = 10\nsteps = 0\nother = 1\n{line}")
    with pytest.raises(ValueError, match="computes steps from batch"):
        jobs("notebooks: plain.ipynb\nbatch: [20, 50]")
    assert len(jobs("notebooks: plain.ipynb\nother: [20, 50]")) == 2
    assert len(jobs("notebooks: plain.ipynb\nbatch: 20\nsteps: 50")) == 1
    history = [f"# Parameters\n{declared}", "# Parameters\nbatch = 20"]  # as papermill leaves it
    with pytest.raises(ValueError, match="computes steps from batch"):
        experiments.parameters("mine", {"In": history})


@pytest.mark.parametrize(
    "line, is_refused",
    [
        ("os.environ['K'] = str(k)", True),
        ("settings.update(k=k)", True),
        ("def f(n=k): pass", True),
        ("def f(): return k", False),
        ("units = [2**k for k in range(3)]", False),
        ("assert k > 0", False),
    ],
)
def test_any_early_use_of_a_given_value_is_refused(line, is_refused, jobs):
    write(Path("a b/plain.ipynb"), f"k = 10**3\n{line}")
    with pytest.raises(ValueError, match="from k") if is_refused else nullcontext():
        assert len(jobs("notebooks: plain.ipynb\nk: [0, 50]")) == 2


def test_with_no_cell_tagged_sweep_a_list_of_seeds_is_an_axis_like_any_other(jobs):
    write(Path("a b/my own.ipynb"), DECLARED, 'experiments.parameters("mine", globals())')
    found = jobs("notebooks: my own.ipynb\ncheckpoints: 3 4\nseed: [1, 2]")
    assert [job.values for job in found] == [{"checkpoints": [3, 4], "seed": n} for n in (1, 2)]
    assert [job.params.output_dir.name for job in found] == ["seed=1", "seed=2"]


def test_a_plain_notebook_may_mean_something_else_by_our_names(jobs):
    declared = "seed = None\ncheckpoints = 'a/'\noutput_dir = Path('o')\ndecay: float = 0"
    write(Path("a b/plain.ipynb"), declared)
    (job,) = jobs("notebooks: plain.ipynb\ncheckpoints: b/\ndecay: 1e-4")
    assert job.values == {"checkpoints": "b/", "decay": 1e-4, "output_dir": str(job.home)}
    assert "there" in jobs("notebooks: plain.ipynb\noutput_dir: there")[0].values["output_dir"]


def test_an_edited_copy_that_is_not_run_is_named(jobs, capsys):
    Path("p.yaml").write_text("notebooks: theory")
    assert cli.main(["copy", "."]) == cli.main(["run", "p.yaml", "--dry-run"]) == 0
    assert not capsys.readouterr().err
    write(Path("notebooks/theory.ipynb"), "edited")
    assert cli.main(["run", "p.yaml", "--dry-run"]) == 0
    assert "to run notebooks/theory.ipynb, name it" in capsys.readouterr().err


def test_a_bad_notebook_is_named(jobs):
    Path("a b/text.ipynb").write_text("print(1)")
    write(
        Path("a b/computed.ipynb"),
        "seed = int('1')",
        'parameters(notebook="a", namespace=globals())',
    )
    write(Path("my own.ipynb"), "")
    for name, message in {
        "none.ipynb": "is not at",
        "text.ipynb": "is not a notebook",
        "computed.ipynb": "give seed a plain value",
        "my own.ipynb": "could be either of",
        "text.ipynb, ../a b/text.ipynb": "one file twice",
    }.items():
        with pytest.raises(ValueError, match=message):
            jobs(f"notebooks: [{name}]")


def test_notebooks_of_one_name_and_copies_of_ours_get_folders_of_their_own(jobs):
    assert cli.main(["copy", "x"]) == cli.main(["copy", "y"]) == 0
    found = jobs(
        "checkpoints: 5 6 7 8 9\n"
        "notebooks: [mnist, x/notebooks/mnist.ipynb, y/notebooks/mnist.ipynb]"
    )
    assert len({job.executed for job in found}) == 3 * (5 + 1)  # five parts and the whole
    assert len({job.params.output_dir for job in found}) == 3
    with pytest.raises(ValueError, match="at most 4000"):
        jobs("checkpoints: 5000\nnotebooks: x/notebooks/mnist.ipynb")


def test_every_cell_runs_every_time_as_its_tags_say(jobs, monkeypatch):
    monkeypatch.setenv("PYTHONHASHSEED", "42")
    shown = "import os; print(os.environ['PYTHONHASHSEED'], os.environ['GLIBC_TUNABLES'][:12])"
    printed = []
    for tag, allocator in ("skip-execution", None), (None, None), (None, "glibc.mine=1"):
        write(Path("a b/plain.ipynb"), "", ("raises-exception", "1 / 0"), (tag, shown))
        monkeypatch.delenv("GLIBC_TUNABLES", raising=False)
        if allocator:
            monkeypatch.setenv("GLIBC_TUNABLES", allocator)
        (job,) = jobs("notebooks: plain.ipynb")
        assert cli.main(["run", "a b/p.yaml"]) == 0
        printed.append([each.text for each in nbformat.read(job.executed, 4).cells[-1].outputs])
    assert printed == [[], ["42 glibc.malloc\n"], ["42 glibc.mine=1\n"]]


NO_KEY = """
import os, pathlib
from hcnb import experiments

params = experiments.parameters("mine", globals())
os.environ["K"] = str(k)

def logged(name, value):
    with open("calls.log", "a") as log:
        print(name, file=log)
    return value

offset = int(pathlib.Path("offset.txt").read_text())
shift = lambda rows: logged("chunk", rows + offset + draws)
(feature,) = experiments.map_chunks(shift, [100], params)
for factor in 1, 2:
    measure = lambda run: logged("study", {"x": factor * (feature + int(os.environ["K"]))})
    experiments.study("loop", params, measure=measure)
"""


def test_with_no_key_each_call_runs_once_in_each_run(jobs, forked_kernels, capsys):
    def run(text, offset):
        Path("a b/offset.txt").write_text(str(offset))
        Path("a b/calls.log").write_text("")
        jobs(f"notebooks: mine.ipynb\n{text}")
        assert cli.main(["run", "a b/p.yaml", "--out", "out"]) == 0
        assert capsys.readouterr().err.count("an interrupted run will start it again") == 1
        table = pd.read_csv("out/results.csv")
        assert set(table.source) == {"computed"}
        return sorted(table.x), sorted(Path("a b/calls.log").read_text().split())

    write(Path("a b/mine.ipynb"), "checkpoints = [1]\nk = 0\ndraws = 1", ("sweep", NO_KEY))
    assert run("k: [0, 50]", -1) == ([100, 150, 200, 300], ["chunk"] * 2 + ["study"] * 4)
    assert run("draws: [1, 2]", 0)[0] == [101, 102, 202, 204]
    assert run("checkpoints: 1 2", 0) == ([101, 101, 202, 202], ["chunk"] + ["study"] * 4)
