"""What a torch result depends on: the global settings that it runs under, digests and versions."""

import hashlib
import platform
import random
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from importlib.metadata import version
from typing import Any

import numpy as np
import torch

from hcnb import __version__


@contextmanager
def isolated() -> Iterator[None]:
    """Turn autocast and TF32 off and make cuDNN deterministic, then restore all that was global."""
    gpus = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else ()
    with ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())  # noqa: NPY002
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.random.fork_rng(devices=gpus))
        for device_type in ("cpu", "cuda"):
            if torch.is_autocast_enabled(device_type):
                stack.enter_context(torch.autocast(device_type, enabled=False))
        _override_backends(stack)
        yield


def _override_backends(stack: ExitStack) -> None:
    def override(owner: object, name: str, value: object) -> None:
        stack.callback(setattr, owner, name, getattr(owner, name))
        setattr(owner, name, value)

    backends: Any = torch.backends
    cudnn, mkldnn = backends.cudnn, backends.mkldnn
    # A switch reads as its parent's value while it inherits, and stops inheriting once written.
    # So parents go first, and a child is written only where it has a value of its own.
    override(backends, "fp32_precision", "none")
    override(cudnn, "fp32_precision", "ieee")
    backends.fp32_precision = "ieee"
    children = backends.cuda.matmul, cudnn.conv, cudnn.rnn, mkldnn.matmul, mkldnn.conv, mkldnn.rnn
    for switch in children:
        if switch.fp32_precision != "ieee":
            override(switch, "fp32_precision", "ieee")
    # A model's `cudnn.flags()` uses the older TF32 switch. Reading it raises when it disagrees with
    # those above, and writing it would turn TF32 on and end their inheritance for good.
    override(torch._C, "_get_cudnn_allow_tf32", lambda: False)
    override(torch._C, "_set_cudnn_allow_tf32", lambda _: None)
    override(cudnn, "enabled", cudnn.enabled)  # threads may leave `flags()` in any order
    override(cudnn, "benchmark", False)
    override(cudnn, "deterministic", True)


_BLOCK_BYTES = 2**24


def digest(tensors: Iterable[torch.Tensor]) -> str:
    """SHA-256 of the types, shapes and values, whatever their device or layout in memory."""
    content = hashlib.sha256()
    for tensor in tensors:
        content.update(f"{tensor.dtype}{tuple(tensor.shape)}".encode())
        rows = torch.atleast_1d(tensor.detach().to_dense())
        for block in rows.split(max(1, _BLOCK_BYTES // max(1, rows[:1].nbytes))):
            flat = torch.empty(block.shape, dtype=block.dtype, device="cpu").copy_(block).view(-1)
            content.update(flat.view(torch.uint8).numpy().data)
    return content.hexdigest()


def environment(device: torch.device) -> dict[str, str]:
    processor = f"{platform.machine()} {torch.backends.cpu.get_cpu_capability()}"
    return {
        "hcnb": __version__,
        "python": platform.python_version(),
        **{library: version(library) for library in ("numpy", "scipy", "numba", "torch")},
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else processor,
    }
