"""The breasts in a prone MRI: the body in front of a plane just behind the breastbone."""

import numpy as np
from scipy import ndimage

from oncofed_client.findings import Finding
from oncofed_client.radiology.picture import render_slice
from oncofed_client.radiology.scan import Scan
from oncofed_client.radiology.segmentation.morphology import (
    Mask,
    closed,
    components,
    filled,
    foreground,
)

SPACING_MM = 3
_BEHIND_SKIN_MM = 15  # from the skin over the breastbone
_MIDLINE_WITHIN_MM = 40
_STANDS_OUT_MM = 10
_MILLILITRES = (150, 9000)
_MIN_HEIGHT_MM = 100
_CUT_SHARE = 0.1


def segment_breasts(scan: Scan) -> Mask:
    tissue = ndimage.binary_opening(foreground(scan.voxels), np.ones((1, 2, 2)))
    body = filled(closed(components(tissue, share=0.1), 2))
    if not body.any():
        return body
    rows = np.arange(body.shape[1])[:, None]
    breastbone, _ = _skin_rows(body)
    breasts: Mask = body & (rows > breastbone - _BEHIND_SKIN_MM / SPACING_MM)
    return breasts


def check_breasts(
    mask: Scan, scan: Scan, volume_range_ml: tuple[float, float] = _MILLILITRES
) -> list[Finding]:
    """Check the size, the shape and the coverage of `mask`."""
    volume_ml = mask.voxels.sum() * mask.grid.voxel_ml
    problems = {}
    if not volume_range_ml[0] <= volume_ml <= volume_range_ml[1]:
        problems["segmentation"] = f"the breasts come to {volume_ml:.0f} ml"
    elif np.diff(_skin_rows(mask.voxels))[0] * SPACING_MM < _STANDS_OUT_MM:
        problems["segmentation"] = "no breast stands out from the chest"
    areas = mask.voxels.sum(axis=(0, 2))
    height_mm = mask.grid.extent_mm[2]
    if areas[-1] > _CUT_SHARE * areas.max():
        problems["coverage"] = "the scan cuts off the front of the breasts"
    elif height_mm < _MIN_HEIGHT_MM:
        problems["coverage"] = f"the scan is only {height_mm:.0f} mm tall"
    index = int(mask.voxels.sum(axis=(1, 2)).argmax())
    return [
        Finding(kind, text, evidence=render_slice(scan, index)) for kind, text in problems.items()
    ]


def _skin_rows(body: Mask) -> tuple[float, float]:
    """How far forward the skin lies: at its deepest near the midline, and at the sides."""
    front = np.median((body * np.arange(body.shape[1])[:, None]).max(axis=1), axis=0)
    columns = np.flatnonzero(body.any(axis=(0, 1)))
    from_middle = abs(np.arange(len(front)) - (columns[0] + columns[-1]) / 2)
    is_middle = from_middle <= _MIDLINE_WITHIN_MM / SPACING_MM
    return front[is_middle].min(), front[~is_middle].max(initial=0)
