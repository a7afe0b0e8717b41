"""Where the jobs run: in threads that each wait for a kernel, or on a Dask cluster."""

import logging
import os
import shutil
import subprocess
import sys
import threading
import uuid
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from importlib.metadata import version
from pathlib import Path

from dask.system import CPU_COUNT
from distributed import Client, get_worker
from distributed.system import MEMORY_LIMIT

import hcnb
from hcnb.experiments.cache import source_digest
from hcnb.plumbing.files import RUN_FOLDER
from hcnb.run.kernel import Say, Task, execute

Submit = Callable[[Task], Future[float]]
_JOB_BYTES = 3 * 10**9  # a CIFAR-100 checkpoint, with its data
_CONNECT_SECONDS = 10
_GPU_DRIVERS = ("/dev/nvidiactl", "/dev/kfd", "/dev/dxg")  # CUDA, ROCm, and either under WSL
_LIBRARIES = ("matplotlib", "numba", "numpy", "pandas", "scipy", "torch")


def threads_per_job() -> int:
    """It never depends on the workers, because sums round differently with more threads."""
    given = os.environ.get("OMP_NUM_THREADS", "")
    return max(1, int(given)) if given.isdecimal() else 1


def usual_workers(devices: Sequence[str]) -> int:
    """As many as the cores and the memory allow; one, if they would train on one GPU."""
    if any(name.startswith("cuda") for name in devices) or ("auto" in devices and _finds_a_gpu()):
        return 1
    return max(1, min(CPU_COUNT // threads_per_job(), MEMORY_LIMIT // _JOB_BYTES))


def _finds_a_gpu() -> bool:
    """Loading torch takes seconds, so it is asked only where there is a sign of a driver."""
    if not (shutil.which("nvidia-smi") or any(Path(file).exists() for file in _GPU_DRIVERS)):
        return False
    question = "import torch; print(torch.cuda.is_available())"
    return subprocess.run([sys.executable, "-c", question], capture_output=True).stdout == b"True\n"


@contextmanager
def local(count: int, say: Say) -> Iterator[Submit]:
    ended = threading.Event()
    pool = ThreadPoolExecutor(count)
    try:
        yield lambda task: pool.submit(execute, task, say, lambda: not ended.is_set())
    finally:
        ended.set()
        pool.shutdown(cancel_futures=True)


@contextmanager
def cluster(address: str, say: Say) -> Iterator[Submit]:
    with ExitStack() as stack:
        # Dask logs a traceback for each fault, which the run reports in one line.
        stack.callback(logging.disable, logging.root.manager.disable)
        logging.disable(logging.CRITICAL)
        try:
            client = stack.enter_context(
                Client(address, timeout=_CONNECT_SECONDS, set_as_default=False)
            )
        except (OSError, ValueError, TypeError) as error:
            raise OSError(f"no Dask scheduler answers at {address!r} ({error})") from None
        if not client.nthreads():
            print("The scheduler has no worker: waiting for one", flush=True)
        topic = f"hcnb-{uuid.uuid4().hex}"
        client.subscribe_topic(topic, lambda event: say(*event[1]))
        executor = client.get_executor(pure=False)
        yield lambda task: executor.submit(_execute_on_worker, task, topic, _software())


def _execute_on_worker(task: Task, topic: str, software: list[str]) -> float:
    worker = get_worker()
    if _software() != software:
        raise OSError(f"hcnb or its libraries on {worker.address} differ from the command's")
    if not Path(task.variables[RUN_FOLDER]).is_dir():
        raise OSError(
            f"the worker {worker.address} does not share the folder {task.copy.parents[1]}"
        )
    os.environ.pop("MALLOC_TRIM_THRESHOLD_", None)  # Dask's setting makes every tensor a new mmap
    # Dask lets a task run on after its command has gone, and only marks it.
    state = worker.state.tasks[worker.get_current_task()]
    return execute(
        task,
        say=lambda name, text: worker.log_event(topic, (name, text)),
        is_wanted=lambda: state.state != "cancelled",
    )


def _software() -> list[str]:
    return [source_digest(hcnb), *map(version, _LIBRARIES)]
