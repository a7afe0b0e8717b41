"""Share a memory budget between the weights' copies, a batch, gradients and noise."""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from hcnb._posterior.batch import Batch, logits
from hcnb._posterior.replica import trainable

# Of the trainable weights, beside the model's own copy: the widths, their flat form, the flat
# mean, one draw, and a spare for temporaries. The Hessian needs fewer.
_WEIGHT_COPIES = 5
_DEFAULT_BYTES = 2 * 10**9
MIN_BATCH = 4  # points, for the probes and for a backward pass on one point
_LOGIT_COPIES = 12  # masks, probabilities and one-hot rows, in units of the logits


@dataclass(frozen=True)
class MemoryBudget:
    """In bytes. They leave the rest of the free memory to temporaries and the allocator."""

    batches: int  # the activations of one batch, or all threads' copies of the weights and batches
    gradient_batch: int  # per-point gradients computed together
    gradients: int  # those that the linearised stage keeps
    noise: int
    predictions: int
    data: int  # for each data set read from a loader; a larger one goes to disk

    @classmethod
    def of(cls, free: int) -> Self:
        return cls(*(free // parts for parts in (8, 32, 4, 16, 64, 16)))


def default_budget(device: torch.device) -> MemoryBudget:
    """2 GB, or a quarter of a GPU's memory if that is more.

    The GPU's total memory counts, and not what is free, so that every run makes the same choices.
    """
    if device.type != "cuda":
        return MemoryBudget.of(_DEFAULT_BYTES)
    total = torch.cuda.get_device_properties(device).total_memory
    return MemoryBudget.of(max(_DEFAULT_BYTES, total // 4))


def trainable_bytes(model: nn.Module) -> int:
    return sum(tensor_bytes(weight) for weight in trainable(model).values())


def model_bytes(model: nn.Module) -> int:
    return sum(map(tensor_bytes, (*model.parameters(), *model.buffers())))


def fixed_bytes(model: nn.Module) -> int:
    """What no chunking can save."""
    return model_bytes(model) + _WEIGHT_COPIES * trainable_bytes(model)


def tensor_bytes(tensor: Tensor) -> int:
    """Once half precision is upcast. A sparse tensor counts its values and their indices."""
    if tensor.is_nested or tensor.is_mkldnn or tensor.layout == torch.strided:
        return tensor.numel() * max(4, tensor.element_size())
    return tensor._nnz() * 8 * (1 + tensor.ndim)


class Observer(TorchDispatchMode):
    """Sees each operation of a forward pass."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """To be hidden from torch's compiler it would import it, which takes seconds."""
        return "torch._dynamo" in sys.modules


class _Allocations(Observer):
    total = 0

    def __torch_dispatch__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if not (func.is_view or func._schema.is_mutable):
            self.total += sum(tensor_bytes(t) for t in tree_leaves(result) if isinstance(t, Tensor))
        return result


def bytes_per_point(build: Callable[[], nn.Module], probe: Batch) -> int:
    """All that a forward pass allocates for one more point, which a backward pass may keep."""

    def allocated(count: int, with_gradient: bool) -> int:
        model, inputs = build(), probe.take([0] * count)  # their own allocations do not count
        with torch.set_grad_enabled(with_gradient), _Allocations() as allocations:
            logit_bytes = logits(model, inputs).nbytes
        own = sum(tensor.nbytes for tensor in inputs.tensors)
        return own + allocations.total + _LOGIT_COPIES * logit_bytes

    try:  # not 1 point, which batch norm without running statistics refuses
        return max(1, allocated(3, True) - allocated(2, True))
    except RuntimeError:  # it may run only without gradients
        return max(1, allocated(3, False) - allocated(2, False))
