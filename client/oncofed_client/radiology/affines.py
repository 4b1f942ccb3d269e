"""From a volume file's 4 x 4 affine, which maps voxel indices to LPS millimeters, to a grid."""

import math
from itertools import product

import numpy as np

from oncofed_client.findings import UnusableImageError
from oncofed_client.radiology.scan import Grid, Size
from oncofed_common.arrays import Doubles

_FLOAT32_COSINE = 1e-6  # single precision leaves this much between orthogonal axes
_ROUNDED_COSINE = 0.002  # and writing the affine with three decimals leaves this much


def is_invertible(affine: Doubles) -> bool:
    return bool(np.isfinite(affine).all() and np.linalg.matrix_rank(affine[:3, :3]) == 3)


def get_spacing_mm(affine: Doubles) -> Doubles:
    spacing_mm: Doubles = np.linalg.norm(affine[:3, :3], axis=0)
    return spacing_mm


def get_corner_indices(size: Size) -> Doubles:
    """Return the eight corner voxels' indices as rows, in homogeneous coordinates."""
    return np.array(list(product(*((0, length - 1) for length in size), [1])), float)


def build_grid(size: Size, affine: Doubles) -> Grid:
    """Return the nearest grid with orthogonal axes.

    Raises:
        UnusableImageError: If the affine is singular, or is sheared by more than rounding and by
            enough to move a voxel into its neighbor.
    """
    if not is_invertible(affine):
        raise UnusableImageError("its header gives a voxel size or an axis that is zero or invalid")
    spacing_mm = get_spacing_mm(affine)
    stated = affine[:3, :3] / spacing_mm
    cosine = abs(stated.T @ stated - np.eye(3)).max()
    left, _, right = np.linalg.svd(stated)
    directions = left @ right if cosine > _FLOAT32_COSINE else stated
    grid = Grid.of(size=size, spacing_mm=spacing_mm, origin_mm=affine[:3, 3], directions=directions)
    corners = get_corner_indices(size)
    error_voxels = abs(grid.index(corners @ affine[:3].T) - corners[:, :3]).max()
    if cosine > _ROUNDED_COSINE and error_voxels > 0.5:
        raise UnusableImageError(
            f"its axes are sheared by {math.degrees(math.asin(min(cosine, 1))):.1f} degrees, as "
            "by gantry tilt; give the DICOM series instead"
        )
    return grid
