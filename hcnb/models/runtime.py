"""What a torch result depends on: the global settings that it runs under, digests and versions."""

import hashlib
import platform
import random
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from importlib import metadata
from typing import Any

import numpy as np
import torch

from hcnb import __version__
from hcnb.plumbing.checks import refuse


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
        _turn_reduced_precision_off(stack)
        _mask_older_cudnn_switch(stack)
        cudnn = torch.backends.cudnn
        _override(stack, cudnn, "enabled", cudnn.enabled)  # threads leave `flags()` in any order
        _override(stack, cudnn, "benchmark", False)
        _override(stack, cudnn, "deterministic", True)
        yield


def _override(stack: ExitStack, owner: object, name: str, value: object) -> None:
    stack.callback(setattr, owner, name, getattr(owner, name))
    setattr(owner, name, value)


def _turn_reduced_precision_off(stack: ExitStack) -> None:
    """Set both of torch's interfaces, because the older one raises when they disagree."""
    backends: Any = torch.backends
    cudnn = backends.cudnn
    mkldnn = backends.mkldnn
    parents = backends, cudnn
    children = backends.cuda.matmul, cudnn.conv, cudnn.rnn, mkldnn.matmul, mkldnn.conv, mkldnn.rnn
    # A switch reads as its parent's value while it inherits, so the parents are cleared first.
    for parent in parents:
        _override(stack, parent, "fp32_precision", "none")
    # Every child is restored, since the user's code may write one that we leave alone.
    for child in children:
        stack.callback(_set_precision, child, child.fp32_precision)
    for parent in parents:
        stack.callback(setattr, parent, "fp32_precision", "none")  # before the children are read
        parent.fp32_precision = "ieee"
    for child in children:
        _set_precision(child, "ieee")
    # Only now can this be read, whichever mix of the two interfaces the caller used.
    stack.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
    torch.set_float32_matmul_precision("highest")


def _set_precision(switch: Any, precision: str) -> None:
    """Write only a change, because a switch that is written stops inheriting from its parent."""
    if switch.fp32_precision != precision:
        switch.fp32_precision = precision


def _mask_older_cudnn_switch(stack: ExitStack) -> None:
    """Make `cudnn.allow_tf32` read as False and ignore writes, also within `cudnn.flags()`.

    It cannot simply be set and restored. Any write ends the inheritance of cuDNN's newer switches,
    and torch has no way to bring that back, so the caller's later `fp32_precision = "ieee"` would
    leave TF32 on for convolutions.
    """
    attribute = vars(type(torch.backends.cudnn))["allow_tf32"]
    _override(stack, attribute, "getter", lambda: False)
    _override(stack, attribute, "setter", lambda _: None)
    _override(stack, torch._C, "_get_cudnn_allow_tf32", lambda: False)
    _override(stack, torch._C, "_set_cudnn_allow_tf32", lambda _: None)


_BLOCK_BYTES = 2**20


def digest(tensors: Iterable[torch.Tensor]) -> str:
    """SHA-256 of the types, shapes and values, whatever their device or layout in memory."""
    content = hashlib.sha256()
    for tensor in tensors:
        content.update(f"{tensor.dtype}{tuple(tensor.shape)}".encode())
        rows = torch.atleast_1d(tensor.detach().to_dense())
        blocks = rows.split(max(1, _BLOCK_BYTES // max(1, rows[:1].nbytes)))
        # Allocated once: glibc often cannot give a freed tensor's memory to the next of its size.
        buffer = torch.empty(blocks[0].shape, dtype=rows.dtype, device="cpu")
        for block in blocks:
            flat = buffer[: len(block)].copy_(block).view(-1)
            content.update(flat.view(torch.uint8).numpy().data)
    return content.hexdigest()


_version = cache(metadata.version)  # each look-up searches the disk


def environment(device: torch.device) -> dict[str, str]:
    processor = f"{platform.machine()} {torch.backends.cpu.get_cpu_capability()}"
    return {
        "hcnb": __version__,
        "python": platform.python_version(),
        **{library: _version(library) for library in ("numpy", "scipy", "numba", "torch")},
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else processor,
    }


def pick_device(name: str) -> torch.device:
    """It starts CUDA for a GPU, since `isolated` can restore its random state only after that."""
    gpus = torch.cuda.device_count() if name != "cpu" and torch.cuda.is_available() else 0
    device = torch.device(("cuda" if gpus else "cpu") if name == "auto" else name)
    if device.type == "cuda":
        if (device.index or 0) >= gpus:
            raise refuse(
                "device", name, f"'auto', 'cpu' or a GPU that torch finds (it finds {gpus})"
            )
        torch.cuda.init()
    return device
