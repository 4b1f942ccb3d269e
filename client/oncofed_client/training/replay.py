"""A function of tensors, recorded on a GPU once for each shape and then replayed.

One patient's pass is hundreds of small kernels, and Python launches them more slowly than they run.
"""

from collections.abc import Callable

import torch
from torch import Tensor


class Replayed:
    """The function works by side effects on tensors that outlive it."""

    def __init__(self, stream: torch.cuda.Stream | None) -> None:
        self._stream = stream
        self._pool = torch.cuda.graph_pool_handle() if stream else None
        self._recordings: dict[object, tuple[torch.cuda.CUDAGraph, list[Tensor]]] = {}

    def __call__(self, function: Callable[..., None], *inputs: Tensor) -> None:
        """On the current stream, which is this one's own."""
        if self._stream is None:
            function(*inputs)
        elif recording := self._recordings.get(
            key := (function.__name__, *(i.shape for i in inputs))
        ):
            graph, slots = recording
            for slot, values in zip(slots, inputs, strict=True):
                slot.copy_(values, non_blocking=True)
            graph.replay()
        else:
            slots = [values.to(self._stream.device, copy=True) for values in inputs]
            function(*slots)  # recording runs nothing, and needs the libraries warmed up
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph, self._pool, self._stream):
                function(*slots)
            self._recordings[key] = graph, slots
