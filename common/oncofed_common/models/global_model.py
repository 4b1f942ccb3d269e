"""The global model as every party holds it: the initial tensors plus the updates so far.

This needs no torch, so neither does the server.
"""

import copy
from collections.abc import Sequence
from pathlib import Path
from typing import Protocol, Self

import numpy as np
from safetensors import safe_open

from oncofed_common.arrays import Floats
from oncofed_common.calibration import Calibration
from oncofed_common.codec.blocks import Blocks
from oncofed_common.codec.update import SparseUpdate
from oncofed_common.envelope import unpack
from oncofed_common.errors import InputError, ProtocolError
from oncofed_common.hashing import digest, file_hash
from oncofed_common.models.names import BLOCK_COUNT, CENTRE, trained_names
from oncofed_common.settings import Settings

# As for five sites. Stored updates rest on the blocks, so these must not move with the roster.
_VALUES_PER_CIPHERTEXT = 155_648


class Pinning(Protocol):
    """As much of a study as its model needs."""

    @property
    def settings(self) -> Settings: ...

    @property
    def initial_model(self) -> str: ...


class GlobalModel:
    def __init__(self, study: Pinning, initial_file: Path) -> None:
        if file_hash(initial_file) != study.initial_model:
            raise InputError(f"{initial_file} is not the model that the study pins. Restore it.")
        self._initial_file = initial_file
        self._initial_hash = study.initial_model
        with safe_open(initial_file, "numpy") as file:
            names = file.keys()
            self._shapes = {name: file.get_slice(name).get_shape() for name in names}
        self._output = f"head.{3 * len(study.settings.head_widths)}"
        self._trained = trained_names(self._shapes, study.settings.trainable)
        sizes = {name: int(np.prod(self._shapes[name])) for name in self._trained}
        self.blocks = Blocks(
            tensor_sizes=tuple(sizes.values()),
            head_values=sum(size for name, size in sizes.items() if name.startswith("head.")),
            keep_fraction=study.settings.keep_fraction,
            values_per_ciphertext=_VALUES_PER_CIPHERTEXT,
        )
        self.centre: Floats = np.zeros(self._shapes.get(CENTRE, 0), np.float32)
        block_count = BLOCK_COUNT if study.settings.measurement_count else 0
        statistic_count = max(len(study.settings.feature_statistics), 1)
        # The number of values in each feature statistic that a site releases.
        self.statistic_size = max(len(self.centre) - block_count, 0) // statistic_count
        self.reset()

    @property
    def parameters(self) -> int:
        return sum(int(np.prod(shape)) for name, shape in self._shapes.items() if name != CENTRE)

    def reset(self) -> None:
        self.version = 0
        self.last_update = b""  # packed
        with safe_open(self._initial_file, "numpy") as file:
            tensors = [file.get_tensor(name).reshape(-1) for name in self._trained]
        self.weights: Floats = np.concatenate(tensors)

    def set_centre(self, centre: Sequence[float]) -> None:
        if len(centre) != len(self.centre):
            raise ProtocolError(f"the centre has {len(centre)} values, not {len(self.centre)}")
        self.centre = np.array(centre, np.float32)

    def apply(self, packed_update: bytes) -> None:
        unpack(SparseUpdate, packed_update).apply(self.blocks, self.weights)
        self.version += 1
        self.last_update = packed_update

    def calibrated(self, calibration: Calibration) -> Self:
        """A copy with it folded into the last layer, so that whatever runs the weights has it."""
        twin = copy.copy(self)
        twin.weights = self.weights.copy()
        trained = twin._trained_tensors()
        for name in ("weight", "bias"):
            trained[f"{self._output}.{name}"] *= np.float32(calibration.slope)
        trained[f"{self._output}.bias"] += np.float32(calibration.intercept)
        return twin

    def last_change(self) -> Floats | None:
        """What the latest update added to the weights."""
        if not self.last_update:
            return None
        change = np.zeros_like(self.weights)
        unpack(SparseUpdate, self.last_update).apply(self.blocks, change)
        return change

    def digest(self) -> bytes:
        return digest(
            "model", self._initial_hash, self.version, self.centre.tobytes(), self.weights.data
        )

    def tensors(self) -> dict[str, Floats]:
        """The whole network. The trained tensors are views of `weights`."""
        tensors = self._trained_tensors()
        if CENTRE in self._shapes:
            tensors[CENTRE] = self.centre
        with safe_open(self._initial_file, "numpy") as file:
            return {n: tensors[n] if n in tensors else file.get_tensor(n) for n in self._shapes}

    def _trained_tensors(self) -> dict[str, Floats]:
        parts = zip(self._trained, np.split(self.weights, self.blocks.tensor_ends), strict=False)
        return {name: part.reshape(self._shapes[name]) for name, part in parts}
