"""The guides' own examples of a new study, each swept over a grid."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import nbformat
import pandas as pd

from hcnb.plumbing import files
from hcnb.run import plan
from hcnb.run.notebooks import read_notebook
from hcnb.run.parts import make_jobs
from tests.run.harness import write

# Runs each job's cells in this one process, since a kernel for each would take a minute.
RUN_JOBS = """
from hcnb.run import plan
from hcnb.run.parts import make_jobs
import matplotlib.pyplot as plt

for job in make_jobs(plan.read_plan("narrow.yaml", {"output_dir": "scratch"})):
    cells = job.notebook.to_execute(job.values, job.whole).cells
    exec("\\n".join(cell.source for cell in cells), {"plt": plt})
    print(job.name)
"""


def examples(page, heading):
    text = (files.SHIPPED / "docs" / page).read_text("utf-8")
    section = text.partition(f"\n## {heading}\n")[2].partition("\n## ")[0]
    return re.findall(r"```\w+\n(.*?)```", section, re.S)


def test_a_study_takes_one_entry_and_two_cells(tmp_path):
    entry, computing, drawing, grid = examples("contributing.md", "Adding a study")
    shutil.copytree(files.SHIPPED / "hcnb", tmp_path / "hcnb")
    table = tmp_path / "hcnb" / "experiments" / "studies" / "table.py"
    start = "\nSTUDIES = _by_name(\n"
    entry = entry.partition("...,\n")[2].removesuffix(")\n")
    table.write_text(table.read_text("utf-8").replace(start, start + entry), "utf-8")

    notebook = read_notebook("ablations")
    parameters, setup = [cell for cell in notebook.cells if cell.cell_type == "code"][:2]
    part = nbformat.v4.new_code_cell(computing, metadata={"tags": ["sweep"]})
    notebook.cells = [parameters, setup, part, nbformat.v4.new_code_cell(drawing)]
    (tmp_path / "notebooks").mkdir()
    nbformat.write(notebook, tmp_path / "notebooks" / "ablations.ipynb")
    (tmp_path / "narrow.yaml").write_text(grid)

    environment = os.environ | {"PYTHONPATH": str(tmp_path), files.SHARED_CACHE: "cache"}
    command = [sys.executable, "-c", RUN_JOBS]
    jobs = subprocess.check_output(command, cwd=tmp_path, env=environment, text=True).split()
    assert len(jobs) == 6 and "ablations-narrow-300-labels-delta=0.01" in jobs
    assert len(list(tmp_path.glob("cache/network-*"))) == 4
    for delta in 0.05, 0.01:
        folder = tmp_path / "scratch" / f"delta={delta}"
        rows = pd.read_csv(folder / "results.csv")
        assert sorted(zip(rows.labels, rows.width, strict=True)) == [
            (100, 50),
            (100, 100),
            (300, 50),
            (300, 100),
        ]
        assert (rows.delta == delta).all() and (rows.direct > rows.EER).all()
        assert (rows.error < 0.4).all(), "the example's networks learn nothing"
        assert (folder / "figures" / "ablation-narrow.png").exists()


def test_a_study_of_ones_own_takes_only_a_notebook(tmp_path, monkeypatch):
    (cell,) = examples("experiments.md", "A study of your own")
    monkeypatch.chdir(tmp_path)
    write(Path("decay.ipynb"), "checkpoints = [4]\nseed = 0\nrate = 1.0\noutput_dir = ''", cell)
    Path("decay.yaml").write_text("notebooks: decay.ipynb\nrate: [0.5, 1]")
    errors = []
    for job in make_jobs(plan.read_plan("decay.yaml", {"output_dir": "out"})):
        exec(cell, names := job.notebook.defaults | job.values)
        errors += names["table"].error.tolist()
    assert errors == [0.5, 0.25]
