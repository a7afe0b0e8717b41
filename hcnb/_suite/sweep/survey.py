"""Which jobs of a plan have to run, given the data, the records and the receipts."""

from pathlib import Path

from hcnb._suite import store
from hcnb._suite.sweep import receipts
from hcnb._suite.sweep.jobs import Job

TO_RUN = "to run"
Place = tuple[str, Path | None]


class Survey:
    def __init__(self, threads: int) -> None:
        self.threads, self.software = threads, receipts.software()
        self._digests: dict[Place, str | None] = {}
        self._failed_downloads: dict[Place, OSError] = {}

    def statuses(self, jobs: list[Job]) -> dict[Job, str]:
        """A notebook runs again after any of its own parts."""
        found: dict[Job, str] = {}
        for job in jobs:
            after = (part for part, status in found.items() if status == TO_RUN)
            is_redrawn = job.whole and any(part.notebook == job.notebook for part in after)
            found[job] = TO_RUN if is_redrawn else self.status(job)
        return found

    def status(self, job: Job) -> str:
        if job.full_dataset:
            digest = self._digest(job) or store.SOURCES[job.full_dataset].OFFICIAL_DIGEST
            if job.is_recorded(digest):
                return "recorded"
        return "up to date" if receipts.is_current(job, self.inputs(job)) else TO_RUN

    def inputs(self, job: Job) -> str:
        return receipts.inputs(job, self._digest(job), self.threads, self.software)

    def fetch(self, part: Job) -> None:
        """Download its data here and once: workers would race, and may have no network."""
        place = _place(part)
        if place is None or self._digest(part):
            return
        if place not in self._failed_downloads:
            try:
                self._digests[place] = store.SOURCES[place[0]].download(place[1]).digest
                return
            except OSError as error:
                self._failed_downloads[place] = error
        raise self._failed_downloads[place]

    def _digest(self, job: Job) -> str | None:
        place = _place(job)
        if place and place not in self._digests:
            try:
                data = store.SOURCES[place[0]].on_disk(place[1])
                self._digests[place] = data.digest if data else None
            except (ValueError, OSError):  # the job will meet this too, and report it
                self._digests[place] = "unreadable"
        return self._digests[place] if place else None


def _place(job: Job) -> Place | None:
    data_dir = getattr(job.parameters, "data_dir", None)
    return (job.full_dataset, data_dir) if job.full_dataset else None
