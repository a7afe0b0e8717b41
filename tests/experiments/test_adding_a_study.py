"""The guides' own examples of a new study."""

import os
import re
import shutil
import subprocess
import sys
from itertools import product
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


def test_a_study_takes_two_cells_and_one_entry(tmp_path):
    computing, drawing, entry, grid = examples("contributing.md", "Adding a study")
    shutil.copytree(files.SHIPPED / "hcnb", tmp_path / "hcnb")
    table = tmp_path / "hcnb" / "experiments" / "studies.py"
    start = "\nSTUDIES = _by_name(\n"
    entry = entry.partition("...,\n")[2].removesuffix(")\n")
    table.write_text(table.read_text("utf-8").replace(start, start + entry), "utf-8")

    notebook = read_notebook("ablations")
    needed = "# Parameters", "experiments.parameters(", "def runs(", "def margins_of("
    kept = [cell for cell in notebook.cells if any(text in cell.source for text in needed)]
    part = nbformat.v4.new_code_cell(computing, metadata={"tags": ["sweep"]})
    notebook.cells = [*kept, part, nbformat.v4.new_code_cell(drawing)]
    (tmp_path / "notebooks").mkdir()
    nbformat.write(notebook, tmp_path / "notebooks" / "ablations.ipynb")
    (tmp_path / "narrow.yaml").write_text(grid)

    environment = os.environ | {"PYTHONPATH": str(tmp_path), files.SHARED_CACHE: "cache"}
    command = [sys.executable, "-c", RUN_JOBS]
    jobs = subprocess.check_output(command, cwd=tmp_path, env=environment, text=True).split()
    assert "ablations-narrow-300-labels" in jobs
    assert len(list(tmp_path.glob("cache/network-*"))) == 4
    rows = pd.read_csv(tmp_path / "scratch" / "results.csv")
    assert set(zip(rows.labels, rows.width, strict=True)) == set(product((100, 300), (50, 100)))
    assert (rows.error < 0.4).all(), "the example's networks learn nothing"
    assert (tmp_path / "scratch" / "figures" / "ablation-narrow.png").exists()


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
