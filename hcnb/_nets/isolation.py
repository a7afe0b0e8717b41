"""Evaluate a user's model without changing it, or any global state."""

import copy
import random
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from torch import nn


def evaluation_copy(model: nn.Module) -> nn.Module:
    """A copy in eval mode, in float32 or better: half precision cannot resolve a small sigma."""
    if not isinstance(model, nn.Module):
        raise ValueError(f"model is a {type(model).__name__}: model must be a torch.nn.Module")
    # deepcopy refuses computed tensors, such as the one that the older weight norm keeps.
    memo: dict[int, Any] = {
        id(value): value.detach().clone()
        for module in model.modules()
        for value in vars(module).values()
        if isinstance(value, torch.Tensor) and not value.is_leaf
    }
    twin = copy.deepcopy(model, memo).eval()
    twin.zero_grad()
    is_double = any(weight.dtype == torch.float64 for weight in twin.parameters())
    return twin.double() if is_double else twin.float()


def trainable(model: nn.Module) -> dict[str, nn.Parameter]:
    """The weights that the posterior perturbs. A tied weight appears once."""
    return {name: weight for name, weight in model.named_parameters() if weight.requires_grad}


def placement(model: nn.Module) -> tuple[torch.device, torch.dtype]:
    weight = next(model.parameters(), torch.empty(0, dtype=torch.float32))
    return weight.device, weight.dtype


@contextmanager
def isolated() -> Iterator[None]:
    """Turn autocast and TF32 off. On leaving, restore them and the global random states."""
    backends: Any = torch.backends
    switches = [backends.cuda.matmul, backends.cudnn.conv, backends.cudnn.rnn]
    switches += [backends.mkldnn.matmul, backends.mkldnn.conv, backends.mkldnn.rnn]
    gpus = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else ()
    with ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())  # noqa: NPY002
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.random.fork_rng(devices=gpus))
        for device_type in ("cpu", "cuda"):
            if torch.is_autocast_enabled(device_type):
                stack.enter_context(torch.autocast(device_type, enabled=False))
        for switch in switches:
            stack.callback(setattr, switch, "fp32_precision", switch.fp32_precision)
            switch.fp32_precision = "ieee"
        yield
