"""A parameter file that names a notebook by its path."""

import json
import os
from pathlib import Path

import nbformat
import pytest

from hcnb._run import cli, file_log, plan
from hcnb._run.jobs import make_jobs

DECLARED = """
checkpoints = [10]
seed = 0
rate = 0.1
steps: int = 5
title = "a"
widths = [8]
quick = False
place = print
"""


def write(file, *sources):
    cells = [nbformat.v4.new_code_cell(source) for source in sources]
    cells[0].metadata["tags"] = ["parameters"]
    file.parent.mkdir(parents=True, exist_ok=True)
    nbformat.write(nbformat.v4.new_notebook(cells=cells), file)


@pytest.fixture
def jobs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    calls = (
        'params = experiments.parameters("mine", globals())',
        "experiments.sweep(params)",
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
    assert (len(parts[0].cells().cells), len(whole.cells().cells)) == (3, 4)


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
        ("title: {a: b}", "text, like its default"),
    ],
)
def test_they_are_checked_before_any_job(text, message, jobs):
    with pytest.raises(ValueError, match=message):
        jobs(f"notebooks:\n  my own.ipynb:\n    {text}")


@pytest.mark.parametrize("line", ["torch.manual_seed(seed)", "split(params.seed[0])"])
def test_cells_that_read_the_seed_never_get_a_list_of_them(line, jobs):
    calls = 'params = experiments.parameters("mine", globals())', "experiments.sweep(params)"
    write(Path("a b/my own.ipynb"), DECLARED, calls[0], line, calls[1])
    found = jobs("notebooks: my own.ipynb\ncheckpoints: 3 4\nseed: [1, 2]")
    assert [job.values["seed"] for job in found] == [1, 1, 2, 2, 1, 2]
    assert [job.parameters.output_dir.name for job in found[4:]] == ["seed1", "seed2"]
    assert [found[4].needs(part) for part in found[:4]] == [True, True, False, False]


def test_a_plain_notebook_may_mean_something_else_by_our_names(jobs):
    declared = "seed = None\ncheckpoints = 'a/'\noutput_dir = Path('o')\ndecay: float = 0"
    write(Path("a b/plain.ipynb"), declared)
    (job,) = jobs("notebooks: plain.ipynb\ncheckpoints: b/\ndecay: 1e-4")
    assert job.values == {"checkpoints": "b/", "decay": 1e-4}
    assert "there" in jobs("notebooks: plain.ipynb\noutput_dir: there")[0].values["output_dir"]
    assert [job.values for job in jobs("notebooks: plain.ipynb\nseed: 1 2")] == [
        {"seed": 1},
        {"seed": 2},
    ]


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
    assert len({job.parameters.output_dir for job in found}) == 3
    assert {job.values["epochs"] for job in found} == {120}
    with pytest.raises(ValueError, match="at most 4000"):
        jobs("checkpoints: 5000\nnotebooks: x/notebooks/mnist.ipynb")


def test_a_plain_notebook_reruns_only_when_something_changed(jobs, capsys):
    body = "import helper, numpy, pathlib\nnumpy.memmap('mapped')\n"
    body += "print(seed, helper.X, *(f.read_text() for f in pathlib.Path('.data').iterdir()))"
    Path("a b/.data").mkdir()
    write(Path("a b/plain one.ipynb"), "seed = 0\nfile = 'big.h5'", body)
    inputs = {"helper.py": "X = 1", ".data/a.txt": "first", "big.h5": "1", "mapped": "1"}
    for name, text in inputs.items():
        Path("a b", name).write_text(text)
    found = jobs("notebooks: plain one.ipynb\nseed: [3, 4]\nfile: big.h5")

    def to_run():
        assert cli.main(["run", "a b/p.yaml", "--dry-run"]) == 0
        return int(capsys.readouterr().out.splitlines()[-1].split()[0])

    assert cli.main(["run", "a b/p.yaml", "--workers", "1"]) == 0
    printed = [nbformat.read(job.executed, 4).cells[-1].outputs[0].text for job in found]
    assert printed == ["3 1 first\n", "4 1 first\n"] and to_run() == 0
    for name, text in inputs.items():
        Path("a b", name).write_text(f"{text}0")
        assert to_run() == 2
        Path("a b", name).write_text(text)
    Path("a b/.data/_b.txt").touch()
    assert to_run() == 2
    Path("a b/.data/_b.txt").rename("a b/unrelated.txt")
    notebook = nbformat.read(file := "a b/plain one.ipynb", 4)
    notebook.cells.append(nbformat.v4.new_markdown_cell("prose"))
    nbformat.write(notebook, file)
    assert to_run() == 0
    notebook.cells[1] = nbformat.v4.new_raw_cell(body)
    nbformat.write(notebook, file)
    assert to_run() == 2
    write(Path("a b/plain one.ipynb"), "seed = 0\nfile = 'big.h5'", f"{body}\n1")
    assert to_run() == 2


def test_an_input_that_was_edited_during_the_job_leaves_no_receipt(tmp_path):
    (helper := tmp_path / "helper.py").touch()
    (log := tmp_path / "log").write_text(json.dumps([str(helper), helper.stat().st_mtime_ns]))
    assert file_log.read(log) == [helper]
    os.utime(helper, (0, 0))
    assert file_log.read(log) is None
