"""Copies of a user's model, which is itself never run.

To run the model with other weights, we give them to a fresh copy in train mode, and then put that
copy in eval mode, as at the end of training. Some models derive tensors from their weights in
`eval()` or in a forward pass: a merged adapter, a cached bias, or a renormalised layer. In this
order, they derive them from the new weights.
"""

import copy
import gc
from collections.abc import Callable, Iterator
from itertools import chain
from types import FunctionType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from hcnb.models.batch import Batch

WIDENED = frozenset({torch.float16, torch.bfloat16, torch.float32})  # float32 holds them exactly
# The types of input to convert to the model's own. It may also hold LENGTHS_ON_CPU.
Conversions = frozenset[torch.dtype | str]
LENGTHS_ON_CPU = "lengths"  # torch packs a sequence only if its lengths are on the CPU
WriteWeights = Callable[[np.ndarray], None]  # fills a vector with all the trainable weights


def trainable(model: nn.Module) -> dict[str, nn.Parameter]:
    """The weights that the posterior perturbs. A tied weight appears once."""
    return {name: weight for name, weight in model.named_parameters() if weight.requires_grad}


def device_of(model: nn.Module) -> torch.device:
    """The device of the model's copies. It is never MPS, which several threads cannot share."""
    weight = next(model.parameters(), None)
    if weight is None or weight.is_mps:
        return torch.device("cpu")
    return weight.device


def precision_of(model: nn.Module) -> torch.dtype:
    """The precision of the model's copies. It is never half, which would round the noise away."""
    is_double = any(weight.dtype == torch.float64 for weight in model.parameters())
    return torch.float64 if is_double else torch.float32


def computed_tensors(model: nn.Module) -> Iterator[tuple[str, Tensor]]:
    """The tensors that the model keeps with their graph, as the older weight norm does."""
    for prefix, module in model.named_modules():
        for name, attribute in (vars(module) | dict(module.named_buffers(recurse=False))).items():
            for value in tree_leaves(attribute):
                if isinstance(value, Tensor) and not value.is_leaf:
                    yield f"{prefix}.{name}".lstrip("."), value


def copy_model(model: nn.Module, memo: dict[int, Any] | None = None) -> nn.Module:
    """A deep copy with no gradients, in the same mode. `memo` is filled as by `deepcopy`."""
    memo = {} if memo is None else memo
    # deepcopy refuses a tensor that has a graph.
    memo |= {id(value): value.detach().clone() for _, value in computed_tensors(model)}
    attempt = dict(memo)  # a failed copy leaves half-built objects in its memo
    with torch.no_grad():
        try:
            twin = copy.deepcopy(model, attempt)
        except Exception:  # each library has its own way to refuse a copy
            attempt = memo | _uncopyable(model)
            twin = copy.deepcopy(model, attempt)
    memo |= attempt
    _restore_requires_grad(twin, model)  # TorchScript's copy loses it
    twin.zero_grad()
    return twin


def _uncopyable(model: nn.Module) -> dict[int, Any]:
    """The model's locks, open files and the like, by id. Its copies share them.

    If one of them leads back to the weights, `accepted_cast` refuses the model.
    """
    found: dict[int, Any] = {}
    seen: dict[int, Any] = {id(model): model}
    pending: list[Any] = [model]
    while pending:
        for value in gc.get_referents(pending.pop()):
            if id(value) in seen or isinstance(value, type | FunctionType | Tensor):
                continue
            seen[id(value)] = value
            if hasattr(type(value), "__del__") and not isinstance(value, nn.Module):
                found[id(value)] = value  # a copy would close what it shares with the original
                continue
            try:
                if not isinstance(value, nn.Module):
                    try_copy = copy.deepcopy if hasattr(value, "__deepcopy__") else copy.copy
                    try_copy(value)
                pending.append(value)
            except Exception:
                found[id(value)] = value
    return found


def cast(twin: nn.Module, dtype: torch.dtype) -> nn.Module:
    if any(weight.is_mps for weight in twin.parameters()):
        twin.cpu()
    if dtype == torch.float64:
        return twin.double()
    # Never narrowed: a float64 buffer may hold what float32 cannot, such as a mean of Unix times.
    return twin._apply(lambda tensor: tensor.float() if tensor.dtype in WIDENED else tensor)


def upcast_inputs(dtype: torch.dtype, _model: nn.Module, *arguments: object) -> tuple:
    """A forward hook with which a copy in higher precision takes the model's own inputs."""
    return tree_map_only(Tensor, lambda x: x.to(dtype) if x.dtype in WIDENED else x, arguments)


def train_mode_copy(
    model: nn.Module, dtype: torch.dtype, memo: dict[int, Any] | None = None
) -> nn.Module:
    """A copy that is ready to be given weights: `train()` undoes what `eval()` derived."""
    twin = cast(copy_model(model, memo), dtype)
    twin.train()
    _restore_requires_grad(twin, model)
    return twin


def _restore_requires_grad(twin: nn.Module, model: nn.Module) -> None:
    for weight, original in zip(twin.parameters(), model.parameters(), strict=True):
        weight.requires_grad_(original.requires_grad)


class Replica:
    """Acts as a fresh copy of `template` at each use, with its own weights or with a draw's.

    Copying is slow, so with `reuse` one copy serves for as long as it shows no change of state, and
    each draw overwrites its weights. `PosteriorSampler` verifies that this gives the same logits.
    """

    def __init__(
        self, template: nn.Module, dtype: torch.dtype | None = None, reuse: bool = True
    ) -> None:
        self.template = template
        self.reuse = reuse
        self.device = device_of(template)
        self.dtype = dtype or precision_of(template)
        self._write_weights: WriteWeights | None = None
        self._copy: _Copy | None = None
        self._is_written = False

    def set_weights(self, write: WriteWeights) -> None:
        """From now on, the trainable weights are those that `write` gives."""
        self._write_weights = write
        self._is_written = False

    def release(self) -> None:
        """Free the copy's memory until the next use."""
        self._copy = None

    def __call__(self, /, *inputs: object, **named: object) -> object:
        return self.model()(*inputs, **named)

    def as_inputs(self, inputs: Batch, cast: Conversions) -> Batch:
        """Move the inputs to its device, and convert the types in `cast` to its precision."""

        def convert(tensor: Tensor) -> Tensor:
            if LENGTHS_ON_CPU in cast and tensor.ndim == 1 and not tensor.is_floating_point():
                return tensor.cpu()
            # In two steps, because a copy from MPS straight to float64 can silently write nothing.
            moved = tensor.to(self.device)
            return moved.to(self.dtype) if moved.dtype in cast else moved

        return inputs.map(convert)

    def model(self) -> nn.Module:
        """A copy in eval mode, for one forward pass."""
        if self._copy is not None and self.reuse and self._copy.is_unchanged():
            if not self._is_written:
                self._write(self._copy)
            return self._copy.model
        self.release()
        fresh = _Copy(train_mode_copy(self.template, self.dtype), self.device, self.dtype)
        self._write(fresh)
        fresh.model.eval()
        _restore_requires_grad(fresh.model, self.template)
        for layer in fresh.model.modules():
            if isinstance(layer, nn.RNNBase) and type(layer) in (nn.RNN, nn.LSTM, nn.GRU):
                # It is the same function, and cuDNN gives its gradient only in train mode.
                layer.training = True
                layer.dropout = 0.0
        fresh.remember_state()
        self._copy = fresh
        return fresh.model

    def _write(self, target: "_Copy") -> None:
        if self._write_weights is not None:
            host, live = target.flat_weights()
            self._write_weights(host.numpy())
            if live is not host:
                live.copy_(host)
        self._is_written = True


class _Copy:
    """One copy of a model, and enough of its state to notice most changes within microseconds."""

    def __init__(self, model: nn.Module, device: torch.device, dtype: torch.dtype) -> None:
        self.model = model
        self._device = device
        self._dtype = dtype
        self._flat: tuple[Tensor, Tensor] | None = None

    def flat_weights(self) -> tuple[Tensor, Tensor]:
        """A vector on the host to fill, and the one on the device that the weights now view."""
        if self._flat is None:
            weights = trainable(self.model).values()
            sizes = [weight.numel() for weight in weights]
            host = torch.empty(sum(sizes), dtype=self._dtype, device="cpu")
            live = host.to(self._device)
            for weight, view in zip(weights, live.split(sizes), strict=False):
                weight.data = view.view(weight.shape)
            self._flat = host, live
        return self._flat

    def remember_state(self) -> None:
        attributes = [vars(module) for module in self.model.modules()]
        values = [value for each in attributes for value in each.values()]
        self._containers: list[Any] = [each.values() for each in attributes]
        self._containers += [value.values() for value in values if isinstance(value, dict)]
        self._containers += [value for value in values if isinstance(value, list | set)]
        self._held = list(chain(*self._containers))  # so that no id is given to another object
        self._tensors = [
            value
            for value in self._held
            if isinstance(value, Tensor) and value.layout == torch.strided and not value.is_nested
        ]
        self._state = self._current_state()

    def is_unchanged(self) -> bool:
        return self._current_state() == self._state

    def _current_state(self) -> tuple[list[int], list[tuple[int, int]]]:
        identities = list(map(id, chain(*self._containers)))
        return identities, [(tensor.data_ptr(), tensor._version) for tensor in self._tensors]
