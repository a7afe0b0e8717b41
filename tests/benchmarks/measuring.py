"""Time, peak resident memory (Linux only), and the plain loop to compare with."""

import ctypes
import gc
import re
import time
from pathlib import Path

import pandas as pd

import hcnb
from hcnb.experiments import datasets
from hcnb.experiments.readers import data_folder
from tests.reference import plain_margins


def timed(function, *arguments, **options):
    started = time.perf_counter()
    result = function(*arguments, **options)
    return result, time.perf_counter() - started


def megabytes(field):
    return int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) / 976.5


def measured(function, *arguments, **options):
    """The result, the seconds, and the peak memory in MB beyond what was already resident."""
    # Freed memory that glibc happens to keep would be reused unseen, and lower the figure.
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # resets this process's peak
    before = megabytes("VmRSS")
    return *timed(function, *arguments, **options), megabytes("VmHWM") - before


def plain_seconds_per_draw(posterior, data, draws, batches):
    """The margins on these draws, and the fastest of the batch sizes and our own plain method."""
    trial = [part[:10_000] for part in data]
    seconds = {size: timed(plain_margins, posterior, trial, [0], batch=size)[1] for size in batches}
    best = min(seconds, key=seconds.get)
    margins, loop = timed(plain_margins, posterior, data, range(draws), batch=best)
    _, packaged = timed(hcnb.loss_matrix, posterior, data, draws, method="plain")
    return margins, min(loop, packaged) / draws


def disagreements(losses, margins):
    return int(((losses != (margins <= 0)) & (abs(margins) > 1e-4)).sum())


def full_data(dataset):
    folder = data_folder("")
    return datasets.on_disk(dataset, folder) or datasets.download(dataset, folder)


def show(rows, digits=".4f"):
    print(pd.DataFrame(rows).to_string(index=False, float_format=lambda x: format(x, digits)))
