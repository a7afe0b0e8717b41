"""The Dask cluster of a run: one that is already up, or a local one."""

import logging
import os
import shutil
import subprocess
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

import dask
from dask.system import CPU_COUNT
from distributed import Client, LocalCluster, Security
from distributed.system import MEMORY_LIMIT

from hcnb._suite.sweep import worker
from hcnb._suite.sweep.jobs import Job

_JOB_BYTES = 3 * 10**9  # a CIFAR-100 checkpoint, with its data
_CONNECT_SECONDS = 10
_GPU_DRIVERS = ("/dev/nvidiactl", "/dev/kfd", "/dev/dxg")  # CUDA, ROCm, and either under WSL


def threads_per_job() -> int:
    """Never derived from the number of workers: sums round differently on other threads."""
    given = os.environ.get("OMP_NUM_THREADS", "")
    return max(1, int(given)) if given.isdecimal() else 1


def usual_workers(pending: Sequence[Job]) -> int:
    """As many as the cores and the memory allow; one, if they would train on one GPU."""
    devices = {getattr(job.parameters, "device", "cpu") for job in pending}
    if devices - {"cpu", "auto"} or ("auto" in devices and _torch_finds_a_gpu()):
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
        # Otherwise the nannies would write their thread limits into this process's environment.
        stack.enter_context(dask.config.set({"distributed.nanny.pre-spawn-environ": {}}))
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
