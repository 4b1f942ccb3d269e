"""Operations on masks, with radii in voxels."""

import numpy as np
import SimpleITK as sitk  # noqa: N813
from numpy.typing import NDArray
from scipy import ndimage

from oncofed_common.arrays import Floats

Mask = NDArray[np.bool_]

# Joins voxels within an axial slice only.
IN_PLANE = np.pad(ndimage.generate_binary_structure(2, 1)[None], ((1, 1), (0, 0), (0, 0)))


def components(mask: Mask, share: float = 1) -> Mask:
    """The largest connected part, and those of at least this share of its size."""
    labels, _ = ndimage.label(mask)
    sizes = np.bincount(labels.ravel())
    sizes[0] = 0
    kept: Mask = (sizes >= max(share * sizes.max(), 1))[labels]
    return kept


def filled(mask: Mask) -> Mask:
    """Without the holes of each axial slice. What reaches a slice's front or back is no hole,
    while what reaches only its side is: a tight field of view cuts the body there."""
    labels, count = ndimage.label(~mask, IN_PLANE)
    is_outside = np.zeros(count + 1, bool)
    is_outside[labels[:, [0, -1]]] = True
    solid: Mask = mask | ~is_outside[labels]
    return solid


def depth(mask: Mask) -> Floats:
    """Each voxel's distance to the nearest one outside the mask."""
    if mask.all():
        return np.full(mask.shape, np.inf, np.float32)
    outside = sitk.GetImageFromArray((~mask).astype(np.uint8))
    distances = sitk.SignedMaurerDistanceMap(outside, squaredDistance=False)
    inside: Floats = np.maximum(sitk.GetArrayViewFromImage(distances), 0)
    return inside


def dilated(mask: Mask, radius: float) -> Mask:
    grown = np.zeros_like(mask)
    if mask.any():
        near = around(mask, radius)
        grown[near] = depth(~mask[near]) <= radius
    return grown


def closed(mask: Mask, radius: float) -> Mask:
    result = mask.copy()
    if mask.any():
        near, pad = around(mask, 0), int(radius) + 2
        grown = dilated(np.pad(mask[near], pad), radius)
        result[near] |= (depth(grown) > radius)[pad:-pad, pad:-pad, pad:-pad]
    return result


def foreground(values: Floats) -> Mask:
    """The body in an MRI: brighter than a fixed share of its typical bright tissue."""
    bright = np.quantile(values[values >= values.mean()], 0.5)
    body: Mask = values > 0.25 * bright
    return body


def around(mask: Mask, radius: float) -> tuple[slice, ...]:
    (box,) = ndimage.find_objects(mask.view(np.uint8))
    reach = int(np.ceil(radius))
    return tuple(slice(max(side.start - reach, 0), side.stop + reach) for side in box)
