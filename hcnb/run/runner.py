"""Run each job once those that it needs have ended, and report on them."""

import os
import shutil
import sys
import time
import uuid
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path

from filelock import FileLock, Timeout

from hcnb.experiments import datasets, results, selection
from hcnb.experiments.figures import rebuild_index
from hcnb.plumbing import files
from hcnb.plumbing.checks import one_line
from hcnb.run import workers
from hcnb.run.jobs import Job
from hcnb.run.kernel import Task

_THREAD_LIMITS = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS")
_SILENT_SECONDS = 60  # before a line says that the run goes on


def run(jobs: list[Job], count: int | None = None, scheduler: str | None = None) -> bool:
    """Returns whether every job succeeded."""
    started = time.monotonic()
    pending = [job for job in jobs if not job.is_recorded]
    count = count or workers.usual_workers([getattr(job.params, "device", "") for job in pending])
    run_id = f"run-{uuid.uuid4().hex}"
    with ExitStack() as stack:
        for home in {job.home.resolve() for job in jobs}:
            stack.enter_context(_lock(home, run_id))
        # The data is downloaded here and once: workers would race, and may have no network.
        ours = [
            job.params for job in pending if not job.whole and selection.of_notebook(job.params)
        ]
        for dataset, folder in dict.fromkeys((each.dataset, each.data_dir) for each in ours):
            datasets.on_disk(dataset, folder) or datasets.download(dataset, folder)
        with (
            workers.cluster(scheduler, _say) if scheduler else workers.local(count, _say) as submit
        ):
            ended = _run_in_order(pending, submit, run_id)
        statuses = Counter(ended.get(job, "recorded").partition(":")[0] for job in jobs)
        summary = ", ".join(f"{number} {status}" for status, number in sorted(statuses.items()))
        print(f"{len(jobs)} jobs in {time.monotonic() - started:.0f} s: {summary}", flush=True)
        for job, status in ended.items():
            if status.startswith("failed"):
                print(f"hcnb: {job.name} {status}", file=sys.stderr)
        _gather([job for job in jobs if job.whole], ended, run_id)
    return statuses.keys() <= {"done", "recorded"}


@contextmanager
def _lock(home: Path, run_id: str) -> Iterator[None]:
    """The system frees the lock when its process ends, so a killed run leaves none."""
    folder = home / "cache" / "jobs"
    try:
        folder.mkdir(parents=True, exist_ok=True)
        held = FileLock(folder / "lock").acquire(timeout=0)
    except Timeout:
        raise OSError(f"another `hcnb run` is using {home}: wait, or pass another --out") from None
    except OSError as error:
        raise OSError(f"cannot write to {home}: {error.strerror}") from None
    with held:
        files.remove_abandoned_files(home)
        (folder / run_id).mkdir()
        try:
            yield
        finally:
            for each in folder.glob("run-*"):  # a killed run has left its folder too
                shutil.rmtree(each, ignore_errors=True)


def _run_in_order(jobs: list[Job], submit: workers.Submit, run_id: str) -> dict[Job, str]:
    """Returns how each job ended."""
    ended: dict[Job, str] = {}
    running: dict[Future[float], Job] = {}
    unfinished = set(jobs)
    waiting = list(jobs)

    def end(job: Job, status: str, detail: str = "") -> None:
        ended[job] = status
        unfinished.remove(job)
        print(f"[{len(ended)}/{len(jobs)}] {job.name}: {status}{detail}\n", end="", flush=True)

    while unfinished:
        for job in [job for job in waiting if unfinished.isdisjoint((*job.needs, *job.after))]:
            waiting.remove(job)
            if all(ended.get(part, "done") == "done" for part in job.needs):
                running[submit(_task(job, run_id))] = job
            else:
                end(job, "not run", ", because a part that it needs failed")
        done, _ = wait(running, _SILENT_SECONDS, FIRST_COMPLETED)
        if running and not done:
            print(
                f"      still at work, with {len(unfinished)} of {len(jobs)} jobs left", flush=True
            )
        for future in done:
            if future.cancelled():
                raise OSError("the Dask scheduler has gone; the same command resumes")
            if future.exception():
                end(running.pop(future), f"failed: {one_line(future.exception())}")
            else:
                end(running.pop(future), "done", f" in {future.result():.0f} s")
    return ended


def _say(name: str, text: str | None) -> None:
    """Several threads call this, so each line is one write."""
    if text is None:
        print(f"      {name}: started\n", end="", flush=True)
    elif text.strip():
        print(f"{name}: {text.strip()}\n", end="", file=sys.stderr)


def _task(job: Job, run_id: str) -> Task:
    variables = dict.fromkeys(_THREAD_LIMITS, str(workers.threads_per_job())) | {
        "TQDM_DISABLE": "1",
        # A loop over a set must have the same order in a part as in its whole notebook.
        "PYTHONHASHSEED": os.environ.get("PYTHONHASHSEED", "0"),
        files.RUN_FOLDER: str(_rows_file(job, run_id).parent),
        files.JOB_ROWS: str(_rows_file(job, run_id)),
        files.SHARED_CACHE: str(job.home / "cache"),
        # A user's notebook need not declare these two as parameters.
        "_HCNB_OUTPUT_DIR": str(job.params.output_dir),
        "HCNB_DATA": str(getattr(job.params, "data_dir", None) or ""),
    }
    if job.remake:
        variables[files.REMAKE] = "1"
    build = partial(job.notebook.to_execute, job.values, job.whole)
    working_dir = job.notebook.file.parent if job.notebook.file else None
    return Task(job.name, build, job.executed, variables, working_dir)


def _rows_file(job: Job, run_id: str) -> Path:
    return job.home / "cache" / "jobs" / run_id / f"{job.name}.csv"


def _gather(wholes: list[Job], ended: dict[Job, str], run_id: str) -> None:
    for folder in dict.fromkeys(job.params.output_dir for job in wholes):
        rebuild_index(folder)  # notebooks that ran at once may each have missed a figure
        print(f"The figures and the executed notebooks are in {folder}")
    for top in dict.fromkeys(job.top for job in wholes):
        done = [job for job in wholes if job.top == top and ended[job] == "done"]
        results.gather(top / results.FILE_NAME, [_rows_file(job, run_id) for job in done])
        print(f"A row for each network is in {top / results.FILE_NAME}")
