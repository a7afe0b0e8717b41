"""Hand the jobs that have to run to a Dask cluster, and report on them."""

import csv
import json
import logging
import os
import shutil
import subprocess
import sys
import time
import uuid
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import dask
import nbformat
from dask.system import CPU_COUNT
from distributed import Client, Future, KilledWorker, LocalCluster, Security
from distributed.system import MEMORY_LIMIT

from hcnb._checks import one_line
from hcnb._progress import format_duration
from hcnb._run import worker
from hcnb._run.grids import Combination
from hcnb._run.jobs import Job, make_jobs
from hcnb._run.locks import lock
from hcnb._run.plan import Plan
from hcnb._run.status import TO_RUN, JobStatus
from hcnb._run.worker import Outcome, Task
from hcnb.experiments._parameters import literals

_POLL_SECONDS = 0.25
_LOG_SECONDS = 60  # of silence, before a line says what is still running
_RESTART_SECONDS = 120  # for a local worker; a batch system may take hours to grant one
_JOB_BYTES = 3 * 10**9  # a CIFAR-100 checkpoint, with its data
_CONNECT_SECONDS = 10
_LOCAL_CONFIG = {
    # Otherwise the nannies would write their thread limits into this process's environment.
    "distributed.nanny.pre-spawn-environ": {},
    # The workers only wait for kernels, and watching themselves would take a tenth of a core each.
    "distributed.worker.profile.enabled": False,
    "distributed.admin.tick.interval": "1s",
    "distributed.admin.system-monitor.interval": "10s",
    "distributed.admin.system-monitor.gil.enabled": False,
}
_GPU_DRIVERS = ("/dev/nvidiactl", "/dev/kfd", "/dev/dxg")  # CUDA, ROCm, and either under WSL


def list_jobs(plan: Plan) -> None:
    statuses = JobStatus(threads_per_job()).of_all(make_jobs(plan))
    for notebook, params in plan.items():
        source = notebook.notebook if isinstance(notebook, Combination) else notebook
        values = literals(params) if isinstance(source, str) else source.values(params)
        print(f"{notebook}: {json.dumps(values, ensure_ascii=False)}")
    for job, status in statuses.items():
        print(f"{status:>10}  {job.name}")
    print(f"{list(statuses.values()).count(TO_RUN)} of {len(statuses)} jobs would run")


def run(plan: Plan, workers: int | None, scheduler: str | None) -> bool:
    """Returns whether every job succeeded."""
    started = time.monotonic()
    jobs = make_jobs(plan)
    run_id = f"hcnb-{uuid.uuid4().hex}"
    with ExitStack() as stack:
        for folder in dict.fromkeys(job.home.resolve() for job in jobs):
            stack.enter_context(lock(folder, run_id))
        driver = _Driver(run_id, jobs)
        pending = driver.pending()
        if pending:
            size = min(workers or usual_workers(pending), len(pending))
            with connected(size, scheduler) as client:
                driver.run(client, max_submitted=len(jobs) if scheduler else size)
        counts = sorted(Counter(driver.statuses.values()).items())
        summary = ", ".join(f"{count} {status}" for status, count in counts)
        print(f"{len(jobs)} jobs in {time.monotonic() - started:.0f} s: {summary}", flush=True)
        for job, cause in driver.failures.items():
            print(f"hcnb: {job.name} failed: {cause}", file=sys.stderr)
        _index_figures(jobs)
        _gather_results(driver.statuses)
    return not driver.failures


def _index_figures(jobs: list[Job]) -> None:
    """Notebooks that ran at once may each have missed a figure of the other's."""
    from hcnb.experiments._figures import rebuild_index  # Matplotlib, which a dry run spares

    for folder in dict.fromkeys(job.parameters.output_dir.resolve() for job in jobs):
        rebuild_index(folder)
        for title, name in (("Figures", "figures"), ("Executed notebooks", "executed")):
            if (folder / name).is_dir():
                print(f"{title} are in {folder / name}")


def _gather_results(statuses: Mapping[Job, str]) -> None:
    """Write results.csv in each output folder, from the whole notebooks that are finished."""
    from hcnb.experiments import _results  # pandas, which a dry run spares

    rows_by_folder: dict[Path, list[dict[str, Any]]] = {}
    for job, status in statuses.items():
        rows = rows_by_folder.setdefault(job.results_folder.resolve(), [])
        if not (job.whole and status in ("done", "up to date") and job.rows_file.is_file()):
            continue
        with job.rows_file.open(newline="", encoding="utf-8") as content:
            rows += csv.DictReader(content)
    for folder, rows in rows_by_folder.items():
        _results.write_table(folder / _results.FILE_NAME, rows)
        print(f"A row for each network is in {folder / _results.FILE_NAME}")


class _Driver:
    """Submits each job when those that it needs have ended, and prints what happens."""

    def __init__(self, run_id: str, jobs: list[Job]) -> None:
        self._run_id = run_id
        self._status = JobStatus(threads_per_job())
        self.statuses = self._status.of_all(jobs)
        self.failures: dict[Job, str] = {}
        self._ended = 0
        self._printed_at = time.monotonic()
        self._started_at: dict[str, float] = {}
        self._deserted_at: float | None = None  # since when the scheduler has had no worker

    def pending(self) -> list[Job]:
        return [job for job, status in self.statuses.items() if status == TO_RUN]

    def run(self, client: Client, max_submitted: int) -> None:
        """Run the pending jobs, and give Dask at most `max_submitted` of them at a time.

        Given all the jobs at once, Dask would share them out without knowing how long each takes.
        """
        client.subscribe_topic(self._run_id, self._on_log)
        parts = [job for job in self.pending() if not job.whole]
        # The shipped parameter files list the slowest notebook last.
        # Reversing the notebooks starts that one first.
        waiting = [*parts, *(job for job in reversed(self.statuses) if job.whole)]
        futures: dict[Job, Future] = {}
        while waiting or futures:
            ended = [job for job, future in futures.items() if future.done()]
            # A lost scheduler also ends every future.
            # So check the cluster before any of these jobs is reported as failed.
            self._check_cluster(client)
            for job in ended:
                self._end(job, _outcome(futures.pop(job)))
            ready = (job for job in waiting if not any(map(job.needs, (*futures, *waiting))))
            first = next(ready, None) if len(futures) < max_submitted else None
            if first is None:
                time.sleep(_POLL_SECONDS)
                self._show_running(futures)
                continue
            waiting.remove(first)
            task = self._task(first)
            if task:
                futures[first] = client.submit(worker.perform, task, key=f"hcnb-{uuid.uuid4().hex}")

    def _task(self, job: Job) -> Task | None:
        """None if the job turns out not to run."""
        # A notebook that was up to date at the start may read a record that a part has since made.
        if self.statuses[job] != TO_RUN and self._status.of(job) != TO_RUN:
            return None
        self.statuses[job] = TO_RUN
        if job.whole and any(failed.family == job.family for failed in self.failures):
            self._report(job, "not run", "not run, because one of its parts failed")
            return None
        try:
            if not job.whole:
                self._status.fetch(job)
        except OSError as error:
            self._end(job, Outcome(failure=one_line(error)))
            return None
        cells = nbformat.writes(job.cells())
        status = self._status
        return Task(job, cells, status.inputs(job), self._run_id, status.software, status.threads)

    def _check_cluster(self, client: Client) -> None:
        if client.status != "running":
            raise OSError("the Dask scheduler has gone; the same command resumes from the cache")
        if client.scheduler_info()["workers"]:
            self._deserted_at = None
        elif self._deserted_at is None:
            self._deserted_at = time.monotonic()
            self._print("The scheduler has no worker: waiting for one")
        elif client.cluster and time.monotonic() - self._deserted_at > _RESTART_SECONDS:
            raise OSError("the local workers died, and did not start again")

    def _on_log(self, event: tuple[float, tuple[str, str | None]]) -> None:
        """A worker sends a job's name with each of its warnings, and with None as it starts."""
        _time, (name, text) = event
        if text is None:
            self._started_at[name] = time.monotonic()
            self._print(f"      {name}: started")
        elif text.strip():
            print(f"{name}: {text.strip()}", file=sys.stderr)

    def _show_running(self, futures: Mapping[Job, Future]) -> None:
        now = time.monotonic()
        started = self._started_at
        names = [job.name for job in futures if job.name in started]
        if names and now - self._printed_at > _LOG_SECONDS:
            times = (
                f"{name}: running for {format_duration(now - started[name])}" for name in names
            )
            self._print(f"      {'; '.join(times)}")

    def _end(self, job: Job, outcome: Outcome) -> None:
        if outcome.failure:
            self.failures[job] = outcome.failure
            self._report(job, "failed", f"failed: {outcome.failure}")
        else:
            self._report(job, "done", f"done in {outcome.seconds:.0f} s")

    def _report(self, job: Job, status: str, text: str) -> None:
        self.statuses[job] = status
        self._ended += 1
        total = self._ended + len(self.pending())
        self._print(f"[{self._ended}/{total}] {job.name}: {text}")

    def _print(self, line: str) -> None:
        print(f"{line}\n", end="", flush=True)  # one write, because two threads print
        self._printed_at = time.monotonic()


def _outcome(future: Future) -> Outcome:
    try:
        return future.result()
    except KilledWorker:
        return Outcome(failure="each worker that took it died; a rerun resumes it")
    except Exception as error:  # whatever a worker or the scheduler raises fails this job alone
        return Outcome(failure=one_line(f"{type(error).__name__}: {error}"))


def threads_per_job() -> int:
    """It never depends on the workers, because sums round differently with more threads."""
    given = os.environ.get("OMP_NUM_THREADS", "")
    return max(1, int(given)) if given.isdecimal() else 1


def usual_workers(pending: Sequence[Job]) -> int:
    """As many as the cores and the memory allow; one, if they would train on one GPU."""
    devices = {getattr(job.parameters, "device", "cpu") for job in pending}
    names_a_gpu = any(device.startswith("cuda") for device in devices)
    if names_a_gpu or ("auto" in devices and _torch_finds_a_gpu()):
        return 1
    return max(1, min(CPU_COUNT // threads_per_job(), MEMORY_LIMIT // _JOB_BYTES))


def _torch_finds_a_gpu() -> bool:
    """Loading torch takes seconds, so it is asked only where there is a sign of a driver."""
    if not (shutil.which("nvidia-smi") or any(Path(file).exists() for file in _GPU_DRIVERS)):
        return False
    question = "import torch; print(torch.cuda.is_available())"
    answer = subprocess.run([sys.executable, "-c", question], capture_output=True, text=True)
    return answer.stdout.endswith("True\n")


@contextmanager
def connected(workers: int, scheduler: str | None) -> Iterator[Client]:
    with ExitStack() as stack:
        # Dask logs a traceback for each fault, which the run reports in one line.
        stack.callback(logging.disable, logging.root.manager.disable)
        logging.disable(logging.CRITICAL)
        if scheduler is not None:
            yield stack.enter_context(_reach(scheduler))
            return
        stack.enter_context(dask.config.set(_LOCAL_CONFIG))
        cluster = stack.enter_context(_local(workers))
        yield stack.enter_context(Client(cluster, set_as_default=False))


def _local(workers: int) -> LocalCluster:
    try:
        return LocalCluster(
            n_workers=workers,
            threads_per_worker=1,
            host="127.0.0.1",
            dashboard_address=None,
            scheduler_kwargs={"dashboard_address": "127.0.0.1:0"},  # it serves HTTP regardless
            memory_limit=0,  # the memory is the kernels', which Dask does not see
            silence_logs=logging.CRITICAL,
            preload=[worker.__name__],
        )
    except RuntimeError as error:
        raise OSError(f"the local Dask cluster did not start ({error})") from None


def _reach(scheduler: str) -> Client:
    try:
        is_secure = scheduler.startswith(("tls://", "wss://"))
        if is_secure and not Security().get_connection_args("client")["ssl_context"]:
            raise ValueError("distributed.comm.tls is not set in Dask's configuration")
        return Client(scheduler, timeout=_CONNECT_SECONDS, set_as_default=False)
    except (OSError, ValueError) as error:
        raise OSError(f"no Dask scheduler answers at {scheduler!r} ({error})") from None
