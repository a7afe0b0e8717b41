"""Two one-thread workers against one, on the loss matrices of the four MNIST checkpoints.

Each side is the whole of `hcnb run`'s first stage: the kernels and the jobs. Both
start from the same cached networks, Hessians and pools, which the first run computes if it must.
"""

import shutil
import sys
import tempfile
from pathlib import Path

from hcnb.plumbing import files
from hcnb.run import plan, runner
from hcnb.run.parts import make_jobs, only_matching
from tests.benchmarks.measuring import timed
from tests.parameters import params_of

TARGET = 1.7


def run_parts(folder, workers, **changes):
    given = {"device": "cpu", "output_dir": folder} | changes
    jobs = only_matching(make_jobs(plan.read_plan("paper", given)[:1]), ["mnist-*-seed0"])
    succeeded, seconds = timed(runner.run, jobs, workers)
    assert succeeded
    return seconds, {record.name: record.read_bytes() for record in folder.glob("records/*")}


def main():
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        cache, kept = folder / "cache", files.cache_dir(params_of("paper", "mnist").output_dir)
        shutil.copytree(kept, cache) if kept.is_dir() else cache.mkdir()
        run_parts(folder, workers=2, draws=1)
        measured = []
        for workers in 1, 2:
            shutil.rmtree(folder / "records")
            for matrix in cache.glob("losses-*"):
                matrix.unlink()
            measured.append(run_parts(folder, workers))
    (one, records), (two, others) = measured
    print(f"1 worker: {one:.0f} s; 2 workers: {two:.0f} s; {one / two:.2f} times (target {TARGET})")
    print(f"the records are identical: {records == others}")
    return one / two >= TARGET and records == others


if __name__ == "__main__":
    sys.exit(not main())
