"""Replay a function's GPU kernels as one CUDA graph, since launching each one takes Python long."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor


class Graphed:
    """Calls `function` once, and replays its kernels for each later call. A CPU always calls it.

    The function takes tensors, whose shapes must stay the same from call to call.
    Any other tensor that it reads must be changed only in place.
    A call may overwrite the tensors that the previous call returned.
    """

    def __init__(self, function: Callable[..., Sequence[Tensor]]) -> None:
        self._function = function
        self._graph: torch.cuda.CUDAGraph | None = None

    def __call__(self, *inputs: Tensor) -> Sequence[Tensor]:
        device = inputs[0].device
        if device.type != "cuda":
            return self._function(*inputs)
        with torch.cuda.device(device):
            if self._graph is None:
                return self._run_and_record(inputs)
            for recorded, given in zip(self._inputs, inputs, strict=True):
                recorded.copy_(given)
            self._graph.replay()
            return self._outputs

    def _run_and_record(self, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        """Recording runs no kernel. It needs a stream of its own, and an earlier run there."""
        self._inputs = [tensor.clone() for tensor in inputs]
        stream = torch.cuda.Stream()
        torch.cuda.synchronize()
        with torch.cuda.stream(stream):
            outputs = self._function(*inputs)
        torch.cuda.synchronize()
        self._graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(self._graph, stream=stream):
            self._outputs = self._function(*self._inputs)
        return outputs
