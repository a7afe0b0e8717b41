"""Hand the jobs that have to run to the cluster: first the parts, then the whole notebooks."""

import json
import time
import uuid
from collections.abc import Mapping
from contextlib import ExitStack, closing

import nbformat
from distributed import Client, Future, KilledWorker

from hcnb._suite import index
from hcnb._suite.parameters import Parameters, TheoryParameters, literals
from hcnb._suite.sweep import cluster, folders
from hcnb._suite.sweep.jobs import Job, jobs
from hcnb._suite.sweep.kernel import one_line
from hcnb._suite.sweep.report import Report
from hcnb._suite.sweep.survey import TO_RUN, Survey
from hcnb._suite.sweep.worker import Order, Outcome, perform

_POLL_SECONDS = 0.2
_RESTART_SECONDS = 120  # for a local worker; a batch system may take hours to grant one


def list_jobs(plan: Mapping[str, Parameters]) -> None:
    statuses = Survey(cluster.threads_per_job()).statuses(jobs(plan))
    for notebook, params in plan.items():
        print(f"{notebook}: {json.dumps(literals(params), ensure_ascii=False)}")
    for job, status in statuses.items():
        print(f"{status:>10}  {job.name}")
    print(f"{[*statuses.values()].count(TO_RUN)} of {len(statuses)} jobs would run")


def run(plan: Mapping[str, Parameters], workers: int | None, scheduler: str | None) -> bool:
    """Whether every job succeeded."""
    name, survey = f"hcnb-{uuid.uuid4().hex}", Survey(cluster.threads_per_job())
    every_job = jobs(plan)
    output_dirs = dict.fromkeys(params.output_dir.resolve() for params in plan.values())
    with ExitStack() as stack:
        for folder in output_dirs:
            stack.enter_context(folders.held(folder, name))
        statuses = survey.statuses(every_job)
        pending = [job for job, status in statuses.items() if status == TO_RUN]
        report = stack.enter_context(closing(Report(len(pending))))
        if pending:
            size = min(workers or cluster.usual_workers(pending), len(pending))
            with cluster.connected(size, scheduler) as client:
                client.subscribe_topic(name, report.heard)
                _Run(name, client, survey, report).both_stages(statuses)
        for status in statuses.values():
            if status != TO_RUN:
                report.skipped(status)
        report.close()
        report.summarise()
        for folder in output_dirs:
            index.rebuild(folder)  # notebooks that ran at once may each have missed a figure
            print(
                f"Figures are in {folder / 'figures'}, executed notebooks in {folder / 'executed'}"
            )
    return not report.failed


class _Run:
    def __init__(self, name: str, client: Client, survey: Survey, report: Report) -> None:
        self._name, self._client, self._survey, self._report = name, client, survey, report
        self._failed: set[str] = set()
        self._deserted_at: float | None = None

    def both_stages(self, statuses: dict[Job, str]) -> None:
        """Each notebook but the theory may read any part's record, so it waits for them all."""
        late = [
            job
            for job in statuses
            if job.whole and not isinstance(job.parameters, TheoryParameters)
        ]
        self._stage([job for job in statuses if job not in late and statuses[job] == TO_RUN])
        ready = []
        for job in late:
            if statuses[job] != TO_RUN and self._survey.status(job) == TO_RUN:
                statuses[job] = TO_RUN
                self._report.expected += 1
            if job.notebook in self._failed:
                self._report.held_back(job)
            elif statuses[job] == TO_RUN:
                ready.append(job)
        self._stage(ready)

    def _stage(self, pending: list[Job]) -> None:
        futures: dict[Job, Future] = {}
        for place, job in enumerate(pending):
            try:
                if not job.whole:
                    self._survey.fetch(job)
            except OSError as error:
                self._end(job, Outcome(failure=one_line(error)))
            else:
                futures[job] = self._submit(job, priority=-place)
        while futures:
            time.sleep(_POLL_SECONDS)
            for job in [job for job, future in futures.items() if future.done()]:
                self._end(job, _outcome(futures.pop(job)))
            self._check_cluster()
            self._report.tick()

    def _submit(self, job: Job, priority: int) -> Future:
        cells, survey = nbformat.writes(job.cells()), self._survey
        order = Order(job, cells, survey.inputs(job), self._name, survey.software, survey.threads)
        key = f"hcnb-{uuid.uuid4().hex}"
        self._check_cluster()
        return self._client.submit(perform, order, key=key, priority=priority)

    def _check_cluster(self) -> None:
        if self._client.status != "running":
            raise OSError("the Dask scheduler has gone; the same command resumes from the cache")
        if self._client.scheduler_info()["workers"]:
            self._deserted_at = None
        elif self._deserted_at is None:
            self._deserted_at = time.monotonic()
            self._report.say("The scheduler has no worker: waiting for one")
        elif self._client.cluster and time.monotonic() - self._deserted_at > _RESTART_SECONDS:
            raise OSError("the local workers died, and did not start again")

    def _end(self, job: Job, outcome: Outcome) -> None:
        if outcome.failure:
            self._failed.add(job.notebook)
        self._report.ended(job, outcome)


def _outcome(future: Future) -> Outcome:
    try:
        return future.result()
    except KilledWorker:
        return Outcome(failure="each worker that took it died; a rerun resumes it")
    except Exception as error:  # whatever a worker or the scheduler raises fails this job alone
        return Outcome(failure=one_line(f"{type(error).__name__}: {error}"))
