"""Two one-thread workers against one, on the loss matrices of the four MNIST checkpoints.

Each side is the whole of `hcnb run`'s first stage: the cluster, the kernels and the jobs. Both
start from the same cached networks, Hessians and pools, which the first run computes if it must.
"""

import shutil
import sys
import tempfile
from dataclasses import replace
from pathlib import Path
from unittest import mock

from hcnb import _files
from hcnb._run import plan, runner
from hcnb._run.jobs import make_jobs
from tests.benchmarks.measuring import timed

TARGET = 1.7


def run_parts(params, workers):
    with mock.patch.object(runner, "make_jobs", lambda plan: make_jobs(plan)[:-1]):
        succeeded, seconds = timed(runner.run, {"mnist": params}, workers, None)
    assert succeeded
    records = (params.output_dir / "records").iterdir()
    return seconds, {record.name: record.read_bytes() for record in records}


def main():
    params = plan.read_plan("paper", {"device": "cpu", "seed": 0})["mnist"]
    with tempfile.TemporaryDirectory() as name:
        params = replace(params, output_dir=Path(name))
        cache, kept = Path(name) / "cache", _files.default_output_dir() / "cache"
        shutil.copytree(kept, cache) if kept.is_dir() else cache.mkdir()
        run_parts(replace(params, draws=1), workers=2)
        measured = []
        for workers in 1, 2:
            shutil.rmtree(Path(name) / "records")
            for matrix in cache.glob("losses-*"):
                matrix.unlink()
            measured.append(run_parts(params, workers))
    (one, records), (two, others) = measured
    print(f"1 worker: {one:.0f} s; 2 workers: {two:.0f} s; {one / two:.2f} times (target {TARGET})")
    print(f"the records are identical: {records == others}")
    committed = [
        content == (_files.RECORDS / name).read_bytes() for name, content in records.items()
    ]
    print(f"{sum(committed)} of {len(committed)} are also identical to the committed ones")
    return one / two >= TARGET and records == others


if __name__ == "__main__":
    sys.exit(not main())
