"""What a run prints: a line for each job, a live bar on a terminal, and a summary."""

import os
import re
import sys
import time
from collections import Counter

from tqdm import tqdm

from hcnb._suite.sweep.jobs import Job
from hcnb._suite.sweep.worker import Outcome

_CURSOR_UP = re.compile(r"\x1b\[A\n?")  # between nested bars
_LOG_SECONDS = 60  # between lines of progress, where there is no terminal


class Report:
    def __init__(self, expected: int) -> None:
        self._counts: Counter[str] = Counter()
        self._failures: list[str] = []
        self._running: dict[str, str] = {}
        self._started = self._logged = time.monotonic()
        is_live = sys.stderr.isatty() and not os.environ.get("TQDM_DISABLE")
        self._bar = tqdm(disable=not is_live, leave=False, bar_format="{elapsed} {desc}")
        self.expected, self._ended = expected, 0

    @property
    def failed(self) -> bool:
        return bool(self._failures)

    def heard(self, event: tuple[float, tuple[str, str]]) -> None:
        """A job's stderr: the stages' bars, and warnings, which end their line."""
        name, text = event[1]
        for piece in filter(str.strip, _CURSOR_UP.sub("", text).split("\r")):
            if "\n" in piece:
                tqdm.write(f"{name}: {piece.strip()}", file=sys.stderr)
            elif piece == "started":
                self._running[name] = "running"
                self.say(f"      {name}: started")
            elif name in self._running:  # a bar's last word can arrive after its job has ended
                self._running[name] = " ".join(piece.partition("|")[0].split())

    def tick(self) -> None:
        status = "; ".join(f"{name}: {stage}" for name, stage in [*self._running.items()])
        self._bar.set_description_str(status)
        if self._bar.disable and status and time.monotonic() - self._logged > _LOG_SECONDS:
            self.say(f"      {status}")

    def say(self, line: str) -> None:
        tqdm.write(line)
        sys.stdout.flush()
        self._logged = time.monotonic()

    def ended(self, job: Job, outcome: Outcome) -> None:
        self._running.pop(job.name, None)
        if outcome.failure:
            self._failures.append(f"{job.name} failed: {outcome.failure}")
            self._line(job, "failed", f"failed: {outcome.failure}")
        else:
            self._line(job, "done", f"done in {outcome.seconds:.0f} s")

    def held_back(self, job: Job) -> None:
        self._line(job, "not run", "not run, because one of its parts failed")

    def skipped(self, reason: str) -> None:
        self._counts[reason] += 1

    def close(self) -> None:
        self._bar.close()

    def summarise(self) -> None:
        counts = ", ".join(f"{count} {kind}" for kind, count in sorted(self._counts.items()))
        self.say(
            f"{self._counts.total()} jobs in {time.monotonic() - self._started:.0f} s: {counts}"
        )
        for failure in self._failures:
            print(f"hcnb: {failure}", file=sys.stderr)

    def _line(self, job: Job, kind: str, text: str) -> None:
        self._counts[kind] += 1
        self._ended += 1
        self.say(f"[{self._ended}/{self.expected}] {job.name}: {text}")
