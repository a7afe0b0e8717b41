"""Watch what a model does as it runs: its memory, its operations, and which tensors it reads."""

import sys
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import flop_registry
from torch.utils.weak import WeakIdKeyDictionary

from hcnb.models.batch import Batch, RefusedModelError, logits
from hcnb.models.replica import trainable

_FLOAT32_BYTES = 4
_SPARSE_ENTRY_BYTES = 8  # for a value, and for each of its indices


def tensor_bytes(tensor: Tensor) -> int:
    """The size of a tensor once half precision is upcast to float32."""
    if tensor.is_nested or tensor.is_mkldnn or tensor.layout == torch.strided:
        return tensor.numel() * max(_FLOAT32_BYTES, tensor.element_size())
    return tensor._nnz() * _SPARSE_ENTRY_BYTES * (1 + tensor.ndim)


def is_compiler_loaded() -> bool:
    """Until torch's compiler is imported, nothing is compiled. Importing it takes seconds."""
    return "torch._dynamo" in sys.modules


def _tensors(tree: Any) -> list[Tensor]:
    return [value for value in tree_leaves(tree) if isinstance(value, Tensor)]


def _storages(tree: Any) -> list[torch.UntypedStorage]:
    return [each.untyped_storage() for each in _tensors(tree) if each.layout == torch.strided]


def leaf_reads(tree: Any) -> Iterator[Tensor]:
    """The weights that autograd traces these tensors to, once for each operation that read one."""
    pending: list[Any] = [tensor.grad_fn for tensor in _tensors(tree)]
    seen = set()
    while pending:
        node = pending.pop()
        if hasattr(node, "variable"):
            yield node.variable
        elif node is not None and node not in seen:
            seen.add(node)
            pending += [earlier for earlier, _ in node.next_functions]


class _Observer(TorchDispatchMode):
    """A context in which torch passes each operation through `__torch_dispatch__`."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return is_compiler_loaded()


class Costs(_Observer):
    """Counts the bytes that the operations allocate, and optionally their arithmetic."""

    def __init__(self, count_arithmetic: bool = False) -> None:
        super().__init__()
        self._count_arithmetic = count_arithmetic  # torch's formulas raise on some shapes
        self.allocated = 0
        self.arithmetic = 0

    def __torch_dispatch__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        if not (func.is_view or func._schema.is_mutable):
            self.allocated += sum(map(tensor_bytes, _tensors(result)))
        formula = flop_registry.get(func.overloadpacket)
        if formula and self._count_arithmetic:
            self.arithmetic += formula(*args, **kwargs, out_val=result)
        return result


class Tracer(_Observer):
    """Follows each tensor's memory, which its views share, through the operations of a model.

    `derived` holds the memory that is still alive and was computed from weights alone, with the
    name of one of those weights.
    """

    def __init__(self) -> None:
        super().__init__()
        self.derived: Any = WeakIdKeyDictionary()
        self._weights: Any = WeakIdKeyDictionary()
        self._from_inputs: Any = WeakIdKeyDictionary()
        self._forbidden: Any = WeakIdKeyDictionary()
        self._refusal: str | None = None

    def __exit__(self, kind: Any, error: Any, traceback: Any) -> None:
        super().__exit__(kind, error, traceback)
        # TorchScript replaces our error with an empty one, and the user's code may catch it.
        if self._refusal and not isinstance(error, RefusedModelError):
            raise RefusedModelError(self._refusal) from None

    def forbid(self, tensor: Tensor, message: str) -> None:
        """Refuse, with this message, any operation that reads the tensor."""
        self._forbidden.update(dict.fromkeys(_storages(tensor), message))

    def run(self, model: nn.Module, inputs: Batch) -> None:
        """Follow `model.eval()` and one forward pass."""
        for name, weight in trainable(model).items():
            self._weights.update(dict.fromkeys(_storages(weight), name))
        self._from_inputs.update(dict.fromkeys(_storages(inputs.tensors)))
        with self:
            model.eval()
            logits(model, inputs)

    def __torch_dispatch__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        arguments = args, kwargs
        read = _storages(arguments)
        for storage in read + _storages(list(leaf_reads(arguments))):
            if storage in self._forbidden:
                self._refusal = self._forbidden[storage]
                raise RefusedModelError(self._refusal)
        result = func(*args, **(kwargs or {}))
        names = [self._weights.get(storage) or self.derived.get(storage) for storage in read]
        for written in _storages(result):
            if any(storage in self._from_inputs for storage in read):
                self._from_inputs[written] = None
                self.derived.pop(written, None)
            elif any(names) and written not in self._weights:
                self.derived[written] = next(filter(None, names))
        return result
