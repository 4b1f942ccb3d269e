"""Each image's rows of features, in one buffer.

Kept as separate tensors, each would pin a hole among the trunk's large allocations, and memory
would grow by megabytes for every case.
"""

from collections.abc import Sequence

import torch
from torch import Tensor


class FeatureStore:
    def __init__(self, rows: int, width: int) -> None:
        self._shape = (rows, width)
        self._buffer = bytearray()
        self._places: dict[str, int] = {}
        self.put("", torch.full(self._shape, torch.nan))

    def __contains__(self, key: str) -> bool:
        return key in self._places

    def put(self, key: str, features: Tensor) -> None:
        self._places[key] = len(self._buffer) // (4 * features.numel())
        self._buffer += features.float().cpu().numpy().tobytes()

    def get(self, keys: Sequence[str]) -> Tensor:
        """[image, row, feature]. An image that is not stored is all NaN."""
        stored = torch.frombuffer(self._buffer, dtype=torch.float32).view(-1, *self._shape)
        return stored[[self._places.get(key, 0) for key in keys]]
