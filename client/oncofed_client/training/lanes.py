"""The sum of clipped gradients through a network, one patient to a pass.

A lane holds one patient's gradient at a time, so memory does not grow with the batch. Several
lanes run side by side, as streams on a GPU or threads on a CPU, and each rounds as the others do.

This, the networks, the noise and the optimisers need only torch and, for MobileNetV2, timm.
"""

import threading
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import Tensor

from oncofed_client.training.flat import per_parameter
from oncofed_client.training.lane import Lane, Piece
from oncofed_client.training.working_copy import trunk_precision, working_copy
from oncofed_common.models.classifier import Classifier

# More gain little. A 3D pass fills a processor's cores by itself.
_GPU_LANES = {"resnet3d": 4, "mobilenet": 8, "head": 1}
_CPU_LANES = {"resnet3d": 1, "mobilenet": 8, "head": 1}


class Lanes:
    def __init__(self, model: Classifier, precision: torch.dtype | None = None) -> None:
        self._model = model
        self._kind = "head" if model.has_frozen_trunk else model.architecture.network
        self._twin = working_copy(model, precision or trunk_precision(model))
        self._lanes = [Lane(self._twin)]

    def clipped_sum(self, patients: Iterable[Iterable[Piece]], clip: float) -> Tensor:
        """Flat, at the model's present weights. A patient's pieces are read by their lane."""
        twin, model = ([*m.trained_parameters(), *m.buffers()] for m in (self._twin, self._model))
        with torch.no_grad():
            for copied, source in zip(twin, model, strict=True):
                copied.copy_(source)
        first = self._lanes[0]
        (self._on_streams if first.stream else self._on_threads)(iter(patients), torch.tensor(clip))
        for lane in self._lanes[1:]:
            first.total += lane.total
        # The lanes keep each tensor in the order of the working copy's memory.
        total = torch.empty_like(first.total)
        parts = per_parameter(total, self._model.trained_parameters())
        torch._foreach_copy_(parts, first.total_parts)
        return total

    def _on_streams(self, patients: Iterator[Iterable[Piece]], clip: Tensor) -> None:
        """While the GPU works on one patient, the next is read and augmented."""
        for lane in self._lanes:
            lane.begin()
        for place, pieces in enumerate(patients):
            if place == len(self._lanes) < _GPU_LANES[self._kind] and _gpu_is_half_free():
                self._lanes.append(Lane(self._twin))
                self._lanes[-1].begin()
            self._lanes[place % len(self._lanes)].add(pieces, clip)
        for lane in self._lanes:
            lane.end()

    def _on_threads(self, patients: Iterator[Iterable[Piece]], clip: Tensor) -> None:
        threads, lock = torch.get_num_threads(), threading.Lock()
        count = min(threads, _CPU_LANES[self._kind])
        self._lanes += [Lane(self._twin) for _ in range(count - len(self._lanes))]

        def take() -> Iterable[Piece] | None:
            with lock:
                return next(patients, None)

        def work(lane: Lane) -> None:
            lane.begin()
            while (pieces := take()) is not None:
                lane.add(pieces, clip)

        if len(self._lanes) == 1:
            return work(self._lanes[0])
        share = (max(threads // len(self._lanes), 1),)
        try:
            with ThreadPoolExecutor(len(self._lanes), "lane", _use_threads, share) as pool:
                list(pool.map(work, self._lanes))
        finally:
            torch.set_num_threads(threads)
        return None


def _use_threads(count: int) -> None:
    torch.get_num_threads()  # or a thread's first operation would undo the next line
    torch.set_num_threads(count)


def _gpu_is_half_free() -> bool:
    """The rest is for the lanes' own growth, and for other sites of a simulation."""
    free, total = torch.cuda.mem_get_info()
    return 2 * free > total
