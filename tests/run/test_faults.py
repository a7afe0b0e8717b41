"""Each fault strikes in mid-job, and ends in a clear error or in the results of a clean run."""

import os
import resource
import shutil
import signal
import socket

import nbformat
import psutil
import pytest

from hcnb import cli
from hcnb.run import workers
from tests.run.harness import finish, is_alive, products, wait_for, write

WAIT_AT_GATE = """
import os, pathlib, time
from hcnb.plumbing import files

out = pathlib.Path(output_dir).parent
while (out / "gate").exists():
    files.write_text(out / "kernel", str(os.getpid()))
    time.sleep(0.1)
"""


def test_a_killed_run_takes_its_kernel_with_it_and_frees_its_folder(lab, tmp_path, capsys):
    write(tmp_path / "waits.ipynb", "output_dir = ''", WAIT_AT_GATE)
    (file := tmp_path / "waits.yaml").write_text("notebooks: waits.ipynb")
    lab.arguments = ["run", str(file), "--out", str(lab.out)]
    driver, _ = lab.start_and_stop_at_gate()
    assert psutil.Process(driver.pid).net_connections() == []
    assert cli.main(lab.arguments) == 1
    assert "another `hcnb run` is using" in capsys.readouterr().err

    driver.kill()
    lab.assert_nothing_is_left()
    lab.open_gate()
    assert cli.main(lab.arguments) == 0
    assert not [*lab.out.rglob("cache/jobs/run-*")]


@pytest.mark.slow
def test_a_local_run_survives_a_killed_kernel_a_killed_driver_and_a_cut_cache(lab, clean):
    driver, kernel = lab.start_and_stop_at_gate("--workers", 2)
    kernel.kill()
    done = finish(driver)
    assert done.returncode == 1 and "1 done, 1 failed, 1 not run" in done.stdout
    assert done.stderr.startswith("hcnb: mnist-5k-40-labels failed: its kernel was killed")
    assert done.stderr.count("\n") == 1
    assert nbformat.read(lab.out / "executed" / "mnist-5k-40-labels.ipynb", 4).cells
    lab.assert_nothing_is_left()

    driver, _ = lab.start_and_stop_at_gate()
    driver.kill()
    lab.assert_nothing_is_left()

    lab.open_gate()
    newest = max((lab.out / "cache").glob("network-*.npz"), key=os.path.getmtime)
    newest.write_bytes(newest.read_bytes()[:-1000])
    (abandoned := lab.out / "results" / ".0.hcnb-partial").write_text("half")
    os.utime(abandoned, (0, 0))
    done = lab.run()
    assert done.returncode == 0 and "3 done" in done.stdout
    assert "computing it again" in done.stderr
    assert products(lab.out) == products(clean.out)
    assert not [*lab.out.glob("cache/jobs/run-*")]


@pytest.mark.slow
def test_a_running_cluster_survives_a_killed_driver_and_a_killed_worker(lab, clean):
    address, _ = lab.cluster(workers=2)
    driver, kernel = lab.start_and_stop_at_gate("--scheduler", address)
    driver.kill()
    wait_for(lambda: not is_alive(kernel), seconds=30)

    driver, kernel = lab.start_and_stop_at_gate("--scheduler", address)
    kernel.parent().kill()
    wait_for(lambda: not is_alive(kernel), seconds=30)
    lab.open_gate()
    done = finish(driver)
    assert (done.returncode, done.stderr) == (0, "")
    assert products(lab.out) == products(clean.out)
    assert len(lab.processes()) == 2, "only the scheduler and the other worker should be left"


@pytest.mark.slow
def test_a_run_waits_for_a_worker_but_not_for_a_dead_scheduler(lab):
    address, scheduler = lab.cluster(workers=0)
    driver = lab.start("--scheduler", address)
    assert "no worker" in driver.stdout.readline()
    scheduler.kill()
    done = finish(driver)
    assert done.returncode == 1 and "hcnb: the Dask scheduler has gone" in done.stderr
    assert "Traceback" not in done.stderr


@pytest.mark.slow
def test_ctrl_c_ends_in_one_line_and_leaves_no_process(lab):
    def as_on_a_terminal():
        os.setsid()
        signal.signal(signal.SIGINT, signal.SIG_DFL)  # a shell's background jobs ignore it

    lab.out.mkdir()
    (lab.out / "spawn").touch()
    driver, kernel = lab.start_and_stop_at_gate("--workers", 1, preexec_fn=as_on_a_terminal)
    assert "sleep" in [child.name() for child in kernel.children()]
    os.killpg(driver.pid, signal.SIGINT)
    done = finish(driver)
    assert done.returncode == 130 and done.stderr.startswith("hcnb: interrupted")
    assert done.stderr.count("\n") == 1
    lab.assert_nothing_is_left()


@pytest.mark.slow
@pytest.mark.parametrize("limit, named", [(10**6, "cache/network-"), (10, "kernel")])
def test_a_full_disk_is_named_and_loses_no_record(limit, named, lab, clean):
    def fill():
        resource.setrlimit(resource.RLIMIT_FSIZE, (limit, limit))

    shutil.copytree(clean.out / "runs", lab.out / "runs")
    before = {file: file.read_bytes() for file in lab.out.rglob("*.npz")}
    done = lab.run(preexec_fn=fill)
    assert done.returncode == 1 and "2 failed, 1 not run" in done.stdout
    assert [named in line for line in done.stderr.splitlines()[:2]] == [True] * 2
    assert {file: file.read_bytes() for file in lab.out.rglob("*.npz")} == before != {}
    assert [*lab.out.rglob("*partial")] == []
    lab.assert_nothing_is_left()


def test_an_unwritable_folder_is_refused_before_any_job(tmp_path, capsys):
    (tmp_path / "cache").write_text("permissions would not stop root")
    assert cli.main(["run", "default", "--out", str(tmp_path)]) == 1
    assert capsys.readouterr() == ("", f"hcnb: cannot write to {tmp_path}: Not a directory\n")


@pytest.mark.parametrize("scheme", ["tcp", "tls", "nonsense"])
def test_an_address_with_no_scheduler_is_named(scheme, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(workers, "_CONNECT_SECONDS", 0.3)
    with socket.socket() as ours:
        ours.bind(("127.0.0.1", 0))
        address = f"{scheme}://127.0.0.1:{ours.getsockname()[1]}"
        assert cli.main(["run", "default", "--out", str(tmp_path), "--scheduler", address]) == 1
    assert capsys.readouterr().err.startswith(f"hcnb: no Dask scheduler answers at '{address}'")
