"""Digests and versions: what a stored result was computed from."""

import hashlib
import platform
from collections.abc import Iterable
from importlib.metadata import version

import torch

from hcnb import __version__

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
