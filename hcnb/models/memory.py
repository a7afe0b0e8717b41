"""Share a memory budget between the weights' copies, a batch, gradients and noise."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import torch
from torch import nn

from hcnb.models.batch import Batch, logits
from hcnb.models.observers import Costs, tensor_bytes
from hcnb.models.replica import trainable

# Sampling holds five more copies of the trainable weights: the widths, their flat form, the flat
# mean, one draw, and a spare for temporaries. The Hessian needs fewer.
_WEIGHT_COPIES = 5
_DEFAULT_BYTES = 2 * 10**9
MIN_BATCH = 4  # points, for the probes and for a backward pass on one point
_LOGIT_COPIES = 12  # masks, probabilities and one-hot rows, in units of the logits


@dataclass(frozen=True)
class MemoryBudget:
    """The bytes that each use may take. The rest is left to temporaries and the allocator."""

    batches: int  # the activations of one batch, or all threads' copies of the weights and batches
    gradient_batch: int  # per-point gradients computed together
    gradients: int  # those that the linearised stage keeps
    noise: int  # the draws that the linearised stage multiplies together
    predictions: int  # the margins that it predicts
    data: int  # for each data set read from a loader; a larger one goes to disk

    @classmethod
    def of(cls, free: int) -> Self:
        return cls(
            batches=free // 8,
            gradient_batch=free // 32,
            gradients=free // 4,
            noise=free // 16,
            predictions=free // 64,
            data=free // 16,
        )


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
    """The memory for the copies of the weights, which smaller batches cannot save."""
    return model_bytes(model) + _WEIGHT_COPIES * trainable_bytes(model)


def bytes_per_point(build: Callable[[], nn.Module], probe: Batch) -> int:
    """All that a forward pass allocates for one more point, which a backward pass may keep."""

    def allocated(count: int, with_gradient: bool) -> int:
        model = build()
        inputs = probe.take([0] * count)
        with torch.set_grad_enabled(with_gradient), Costs() as costs:
            logit_bytes = logits(model, inputs).nbytes
        own = sum(tensor.nbytes for tensor in inputs.tensors)
        return own + costs.allocated + _LOGIT_COPIES * logit_bytes

    try:  # not 1 point, which batch norm without running statistics refuses
        return max(1, allocated(3, True) - allocated(2, True))
    except RuntimeError:  # it may run only without gradients
        return max(1, allocated(3, False) - allocated(2, False))
