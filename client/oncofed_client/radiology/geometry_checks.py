"""Whether a scan's stated size and position can be those of a patient in a scanner."""

import numpy as np

from oncofed_client.findings import Finding
from oncofed_client.radiology.containers import report_no_orientation
from oncofed_client.radiology.scan import Grid, Scan

# Clinical CT and MRI pixels are 0.1 to 1 mm wide at their finest. The same numbers in centimeters
# or meters are smaller.
_MIN_SPACING_MM = 0.095
_SAME_GRID_VOXELS = 0.5


def check_scan_geometry(grid: Grid, *, is_whole_organ: bool) -> list[Finding]:
    """A ready-cut crop may have been resampled to 1 mm and have lost its position harmlessly."""
    if grid.spacing_mm.min() < _MIN_SPACING_MM:
        text = (
            f"it is {grid.extent_mm[:2].max():.2g} mm wide, with voxels of "
            f"{grid.spacing_mm.min():.2g} mm; write the header's spacing in millimeters"
        )
        return [Finding("implausible size", text)]
    if is_whole_organ and has_identity_affine(grid):
        return [report_no_orientation("its affine is the identity")]
    return []


def has_identity_affine(grid: Grid) -> bool:
    """Whether the grid is what nibabel (RAS) or ITK (LPS) gives an array without a header."""
    axes = grid.directions * grid.spacing_mm
    is_identity = any(np.allclose(axes, np.diag([sign, sign, 1])) for sign in (1, -1))
    return is_identity and not grid.origin_mm.any()


def is_same_grid(first: Grid, second: Grid) -> bool:
    """Whether both have the same voxel centers, in any order and direction of their axes."""
    first, second = (
        Scan(np.broadcast_to(0, own.size[::-1]), own).turned().grid for own in (first, second)
    )
    error_voxels = second.index(first.corners_mm()) - second.index(second.corners_mm())
    return first.size == second.size and bool(abs(error_voxels).max() < _SAME_GRID_VOXELS)
