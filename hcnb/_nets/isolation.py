"""Evaluate a user's model without changing it, or any global state."""

import copy
import random
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


def check_module(model: object) -> None:
    if not isinstance(model, nn.Module):
        raise ValueError(f"model is a {type(model).__name__}: model must be a torch.nn.Module")


def evaluation_copy(model: nn.Module, share_memory: bool = False) -> nn.Module:
    """A copy in eval mode, in float32 or better: half precision cannot resolve a small sigma.

    With `share_memory`, its weights are new objects that view the model's. Gradients are taken on
    such a copy, because a model that keeps its activations cannot be copied after that.
    """
    check_module(model)
    # deepcopy refuses computed tensors, such as the one that the older weight norm keeps.
    memo: dict[int, Any] = {
        id(value): value.detach().clone()
        for module in model.modules()
        for value in tree_leaves(vars(module))
        if isinstance(value, torch.Tensor) and not value.is_leaf
    }
    if share_memory:
        memo |= {id(w): nn.Parameter(w.data, w.requires_grad) for w in model.parameters()}
    with torch.no_grad():  # TorchScript clones its weights, which then lose `requires_grad`
        twin = copy.deepcopy(model, memo)
    for weight, original in zip(twin.parameters(), model.parameters(), strict=True):
        weight.requires_grad_(original.requires_grad)
    twin.eval()
    for layer in twin.modules():
        if isinstance(layer, nn.RNNBase) and type(layer) in (nn.RNN, nn.LSTM, nn.GRU):
            layer.training, layer.dropout = True, 0.0  # the same function, which cuDNN can derive
    twin.zero_grad()
    is_double = any(weight.dtype == torch.float64 for weight in twin.parameters())
    return twin.double() if is_double else twin.float()


class WithoutOriginal(TorchDispatchMode):
    """Stop a copy that still runs the original's layers: they would get no noise."""

    def __init__(self, original: nn.Module) -> None:
        super().__init__()
        tensors = *original.named_parameters(), *original.named_buffers()
        self._names = {id(tensor): name for name, tensor in tensors}

    def __torch_dispatch__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        for value in tree_leaves((args, kwargs)):
            if id(value) in self._names:
                raise ValueError(
                    f"model reaches {self._names[id(value)]} through a lambda, a closure or a "
                    "global, so a copy of it would skip the noise: use a method or a submodule"
                )
        return func(*args, **(kwargs or {}))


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
