"""`hcnb run` in a process of its own, on the MNIST notebook's sweep, with a gate in mid-job."""

import json
import os
import subprocess
import sys
import time
from contextlib import suppress

import nbformat
import psutil

from hcnb.run.notebooks import read_notebook

PARAMETERS = "checkpoints: [20, 40]\nepochs: 3\ndraws: 1\nsigma: 0.01\n"
# While the file `gate` exists, the larger checkpoint stops after its first epoch's snapshot.
GATE = """
import os, pathlib, subprocess, time
from hcnb.plumbing import files

def save_and_wait(*arguments, save=files.Snapshot.save):
    save(*arguments)
    if (params.output_dir / "gate").exists() and (params.output_dir / "spawn").exists():
        subprocess.Popen(["sleep", "600"], start_new_session=True)
    while (params.output_dir / "gate").exists() and params.checkpoints == (40,):
        files.write_text(params.output_dir / "kernel", str(os.getpid()))
        time.sleep(0.1)

files.SNAPSHOT_SECONDS, files.Snapshot.save = 0, save_and_wait
"""
DRIVER = """
import pathlib, sys
from hcnb.plumbing import files
from hcnb import cli
files.NOTEBOOKS = pathlib.Path(sys.argv.pop(1))
sys.exit(cli.main())
"""


def write_notebook(folder):
    notebook = read_notebook("mnist")
    wanted = [c for c in notebook.cells if {"parameters", "sweep"} & {*c.metadata.get("tags", ())}]
    gate = nbformat.v4.new_code_cell(GATE, metadata={"tags": ["sweep"]})
    figure = next(c for c in notebook.cells if "if len(sweep) > 1" in c.source)
    imports = (
        "from hcnb.experiments import plot_bounds, save_figure\nimport matplotlib.pyplot as plt\n"
    )
    figure.source = f"{imports}{figure.source}\ndraw_sweep(sweep)"
    notebook.cells = [*wanted[:2], gate, *wanted[2:], figure]
    nbformat.write(notebook, folder / "mnist.ipynb")
    (folder / "sweep.yaml").write_text(PARAMETERS)


def write(file, *sources):
    """A notebook whose first cell holds the parameters. A cell may be a pair (tag, source)."""
    pairs = [("parameters", sources[0]), *((None, s) if type(s) is str else s for s in sources[1:])]
    cells = [
        nbformat.v4.new_code_cell(source, metadata={"tags": [tag] if tag else []})
        for tag, source in pairs
    ]
    file.parent.mkdir(parents=True, exist_ok=True)
    nbformat.write(nbformat.v4.new_notebook(cells=cells), file)


def wait_for(condition, seconds=180):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.1)
    return found


def is_alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def products(out):
    files = [*(out / "results").iterdir(), *(out / "figures").iterdir(), out / "index.md"]
    return {file.name: file.read_bytes() for file in files}


class Lab:
    """Marks every process that it starts, and theirs, through the environment."""

    def __init__(self, notebooks, out):
        self.notebooks, self.out = notebooks, out
        self.arguments = ["run", str(notebooks / "sweep.yaml"), "--out", str(out)]

    def spawn(self, *arguments, **options):
        environment = os.environ | {"HCNB_TEST_LAB": str(self.out)}
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True} | options
        return subprocess.Popen([sys.executable, *map(str, arguments)], env=environment, **options)

    def start(self, *flags, **options):
        # Not from the checkout, whose mnist.ipynb would be named as an edited copy of the lab's.
        arguments = "-c", DRIVER, self.notebooks, *self.arguments, *flags
        return self.spawn(*arguments, cwd=self.notebooks, **options)

    def run(self, *flags, **options):
        return finish(self.start(*flags, **options))

    def start_and_stop_at_gate(self, *flags, **options):
        """The driver, and the kernel that waits."""
        self.out.mkdir(exist_ok=True)
        (self.out / "kernel").unlink(missing_ok=True)
        (self.out / "gate").touch()
        driver = self.start(*flags, **options)
        wait_for(lambda: (self.out / "kernel").exists() or driver.poll() is not None)
        assert driver.poll() is None, finish(driver)
        return driver, psutil.Process(int((self.out / "kernel").read_text()))

    def open_gate(self):
        (self.out / "gate").unlink()

    def cluster(self, workers):
        """A real scheduler and workers on loopback: its address, and its process."""
        file, quiet = self.out.parent / "scheduler.json", {"stdout": None, "stderr": None}
        local = "--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"
        scheduler = self.spawn(
            "-m", "dask", "scheduler", *local, "--port", 0, "--scheduler-file", file, **quiet
        )
        wait_for(lambda: file.exists() and file.read_text().rstrip().endswith("}"))
        address = json.loads(file.read_text())["address"]
        for _ in range(workers):
            self.spawn(
                "-m", "dask", "worker", address, *local, "--nthreads", 1, "--no-nanny", **quiet
            )
        return address, scheduler

    def processes(self):
        everyone = psutil.process_iter(["environ"])
        marked = [
            p for p in everyone if (p.info["environ"] or {}).get("HCNB_TEST_LAB") == str(self.out)
        ]
        return [process for process in marked if is_alive(process)]

    def assert_nothing_is_left(self):
        wait_for(lambda: not self.processes(), seconds=30)


def finish(process):
    stdout, stderr = process.communicate(timeout=300)
    return subprocess.CompletedProcess(process.args[3:], process.returncode, stdout, stderr)
