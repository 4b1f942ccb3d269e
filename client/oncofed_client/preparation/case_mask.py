"""A case's mask, as the cache stores it."""

import math
import zlib
from collections.abc import Callable
from dataclasses import astuple, dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from oncofed_client.radiology.resampling import resample_mask
from oncofed_client.radiology.scan import Grid, Scan

MASK_TENSOR = "mask.bits"


@dataclass(frozen=True)
class CaseMask:
    """It stays on its own grid, which is usually coarser, until someone asks for a file."""

    mask: Scan
    reference_grid: Grid  # of the scan that the case's other sequences are aligned to

    def to_tensors(self) -> dict[str, NDArray[Any]]:
        bits = zlib.compress(np.packbits(self.mask.voxels != 0).tobytes(), level=1)
        return {
            MASK_TENSOR: np.frombuffer(bits, np.uint8),
            "mask.grid": _pack_grid(self.mask.grid),
            "mask.reference_grid": _pack_grid(self.reference_grid),
        }

    @classmethod
    def from_tensors(cls, get_tensor: Callable[[str], NDArray[Any]]) -> Self:
        grid = _unpack_grid(get_tensor("mask.grid"))
        bits = np.frombuffer(zlib.decompress(get_tensor(MASK_TENSOR).tobytes()), np.uint8)
        voxels = np.unpackbits(bits, count=math.prod(grid.size)).reshape(grid.size[::-1])
        return cls(Scan(voxels, grid), _unpack_grid(get_tensor("mask.reference_grid")))

    def resample_to_reference(self) -> Scan:
        """Return the mask as 0 and 1 on `reference_grid`, in that grid's own axis order."""
        result = Scan(np.zeros(self.reference_grid.size[::-1], np.uint8), self.reference_grid)
        ras_view = result.turned()  # resampling is separable, and so faster, between RAS grids
        ras_view.voxels[...] = resample_mask(self.mask, ras_view.grid).voxels
        return result


def _pack_grid(grid: Grid) -> NDArray[np.float64]:
    """In C order: safetensors writes an array's memory whatever its strides."""
    return np.ascontiguousarray(np.vstack(astuple(grid)), np.float64)


def _unpack_grid(rows: NDArray[np.float64]) -> Grid:
    return Grid.of(size=rows[0], spacing_mm=rows[1], origin_mm=rows[2], directions=rows[3:])
