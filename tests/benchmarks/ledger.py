"""The time and peak memory of each `hcnb audit` command on a large pool.

python -m tests.benchmarks.ledger

Each command runs in a process of its own. Its time leaves out the imports, and its memory does not.
"""

import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd

import hcnb
from tests.benchmarks.measuring import measured, show, timed

BATCH = 1000
ADD_TARGETS = {10**6: (1, 1500), 10**7: (10, 1500)}  # seconds and MB, by the number of items
MEASURE = """
import re, sys, time
from hcnb.labels import commands
from hcnb import cli
started = time.perf_counter()
assert cli.main(sys.argv[1:]) == 0
peak = re.search(r"VmHWM:\\s+(\\d+)", open("/proc/self/status").read())[1]
print(time.perf_counter() - started, int(peak) / 976.5)
"""


def run(folder, *words):
    command = sys.executable, "-c", MEASURE, "audit", *map(str, words)
    seconds, peak = subprocess.check_output(command, cwd=folder, text=True).split()[-2:]
    return {"command": words[0], "seconds": float(seconds), "MB": round(float(peak))}


def write_predictions(file, size):
    """The ids have 20 characters, of which 16 are random."""
    rng = np.random.default_rng(0)
    ids = [f"img-{number:016x}" for number in rng.integers(2**63, size=size).tolist()]
    classes = np.array(["cat", "dog"])[rng.integers(2, size=size)]
    table = pd.DataFrame({"id": ids, "prediction": classes, "confidence": rng.random(size)})
    table.to_csv(file, index=False, float_format="%.4f")


def measure(folder, size):
    write_predictions(folder / "predictions.csv", size)
    rows = [run(folder, "start", "predictions.csv", "audit.json", "--target", 0.55)]
    rows.append(run(folder, "next", "audit.json", BATCH, "batch.csv"))
    batch = pd.read_csv(folder / "batch.csv")
    batch.assign(label="cat").to_csv(folder / "batch.csv", index=False)
    rows.append(run(folder, "add", "audit.json", "batch.csv"))
    rows.append(run(folder, "status", "audit.json"))
    file_size = round((folder / "audit.json").stat().st_size / 10**6)
    return [{"items": size, **row, "file MB": file_size} for row in rows]


def measure_in_python():
    confidence = np.random.default_rng(0).random(10**7)
    audit, start, peak = measured(hcnb.Audit, confidence, target=0.05)
    for _ in range(2):  # the first batch also unpacks the order
        _, batch = timed(lambda: audit.record(dict.fromkeys(audit.next(BATCH), 0)) or audit.upper)
    print(
        f"hcnb.Audit on 10 million items: start {start:.1f} s, {peak:.0f} MB; batch {batch:.2f} s"
    )


def main():
    measure_in_python()
    rows = []
    for size in ADD_TARGETS:
        with tempfile.TemporaryDirectory() as folder:
            rows += measure(Path(folder), size)
    show(rows, ".2f")
    for row in rows:
        seconds, megabytes = ADD_TARGETS[row["items"]]
        if row["command"] == "add" and (row["seconds"] >= seconds or row["MB"] >= megabytes):
            return "A target was missed."
    return 0


if __name__ == "__main__":
    sys.exit(main())
