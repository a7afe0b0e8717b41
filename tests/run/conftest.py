import psutil
import pytest

from tests.run.harness import Lab, write_notebook


@pytest.fixture(scope="session")
def notebooks(tmp_path_factory):
    write_notebook(folder := tmp_path_factory.mktemp("notebooks"))
    return folder


@pytest.fixture(scope="session")
def clean(notebooks, tmp_path_factory):
    """An undisturbed run on one worker, into a folder whose name must stay text."""
    name = """a "b" {c} $HOME \\n %time '); import os #é"""
    lab = Lab(notebooks, tmp_path_factory.mktemp("clean") / name)
    lab.first = lab.run("--workers", 1)
    assert (lab.first.returncode, lab.first.stderr) == (0, "")
    lab.assert_nothing_is_left()
    return lab


@pytest.fixture
def lab(notebooks, tmp_path):
    yield (lab := Lab(notebooks, tmp_path / "out"))
    for process in (left := lab.processes()):
        process.kill()
    psutil.wait_procs(left, timeout=5)
