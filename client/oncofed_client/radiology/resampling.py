"""A scan's values on another grid: linear, and averaged where the new voxels are larger."""

import numpy as np
import SimpleITK as sitk  # noqa: N813

from oncofed_client.radiology.scan import Grid, Scan
from oncofed_common.arrays import Doubles, Floats

_PARALLEL = 1e-4


def resample(
    scan: Scan,
    grid: Grid,
    *,
    clip: tuple[float, float] | None = None,
    transform: sitk.Transform | None = None,
) -> Scan:
    """`transform` takes the grid's points to the scan's. Beyond the scan's edge lies the low end
    of `clip`, or zero."""
    scan, fill = scan.turned(), clip[0] if clip else 0.0
    own = scan.grid
    if transform is None and abs(own.directions - grid.directions).max() < _PARALLEL:
        return _along_axes(scan, grid, clip, fill)
    averaged = _along_axes(scan, own.thinned(grid.spacing_mm), clip, fill).image()
    target = Scan(np.empty(grid.size[::-1], np.uint8), grid).image()
    moved = sitk.Resample(averaged, target, transform or sitk.Transform(), sitk.sitkLinear, fill)
    return Scan(sitk.GetArrayFromImage(moved), grid)


def resample_mask(mask: Scan, grid: Grid) -> Scan:
    return Scan(resample(Scan(mask.voxels != 0, mask.grid), grid).voxels >= 0.5, grid)


def _along_axes(scan: Scan, grid: Grid, clip: tuple[float, float] | None, fill: float) -> Scan:
    """One matrix for each axis, applied a slice at a time so that no float copy is made."""
    first, steps = scan.grid.index(grid.origin_mm), grid.spacing_mm / scan.grid.spacing_mm
    (x, at_x), (y, at_y), (z, at_z) = (
        _weights(first[axis] + steps[axis] * np.arange(grid.size[axis]), steps[axis], cells)
        for axis, cells in enumerate(scan.grid.size)
    )
    source = scan.voxels[at_z, at_y, at_x]
    slices = np.empty((len(source), len(y), len(x)), np.float32)
    for number, values in enumerate(source):
        values = values.astype(np.float32)
        slices[number] = y @ ((values.clip(*clip) if clip else values) - fill) @ x.T
    return Scan(np.tensordot(z, slices, 1) + np.float32(fill), grid)


def _weights(centres: Doubles, step: float, cells: int) -> tuple[Floats, slice]:
    """A triangle filter for each new voxel, over the range of old cells that any of them needs."""
    reach = max(step, 1.0)
    start = int(np.clip(centres[0] - reach, 0, cells - 1))
    end = int(np.clip(centres[-1] + reach + 1, start + 1, cells))
    weights = np.maximum(1 - abs(centres[:, None] - np.arange(start, end)) / reach, 0)
    weights[abs(centres - (cells - 1) / 2) > cells / 2 + 1e-3] = 0
    weights /= np.maximum(weights.sum(axis=1, keepdims=True), 1e-12)
    return weights.astype(np.float32), slice(start, end)
