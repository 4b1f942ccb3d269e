"""The constant borders and slices that reconstruction or resampling adds around a CT."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from oncofed_client.radiology.scan import AIR_HU, Scan
from oncofed_client.radiology.segmentation.lungs import AIR_BELOW_HU
from oncofed_client.radiology.segmentation.morphology import Mask

_CORNERS = [0, 0, -1, -1], [0, -1, 0, -1]


def find_padding(plane: NDArray[Any]) -> Mask:
    """Return the runs of one value that start at an edge of `plane`. Noise ends any other run."""
    padding = np.zeros(plane.shape, bool)
    for turns in range(4):
        values = np.rot90(plane, turns)
        run = np.logical_and.accumulate(values == values[0])
        np.rot90(padding, turns)[...] |= run & run[min(1, len(run) - 1)]
    return padding


def replace_dense_padding(scan: Scan) -> Scan:
    """Set padding that would pass for tissue, such as a border of 0 HU, to air."""
    indices = np.flatnonzero((scan.voxels[:, *_CORNERS] > AIR_BELOW_HU).any(axis=1))
    if not indices.size:
        return scan
    voxels = scan.voxels.copy()
    for index in indices:
        plane = voxels[index]
        is_dense = np.isin(plane, plane[_CORNERS]) & (plane > AIR_BELOW_HU)
        plane[find_padding(plane) & is_dense] = AIR_HU
    return Scan(voxels, scan.grid)
