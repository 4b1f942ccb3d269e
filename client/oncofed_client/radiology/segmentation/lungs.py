"""The lungs in a CT: the air inside the body, closed over vessels and nodules at the wall."""

import numpy as np
from scipy import ndimage

from oncofed_client.findings import Finding
from oncofed_client.radiology.picture import render_slice
from oncofed_client.radiology.resampling import resample
from oncofed_client.radiology.scan import HU_RANGE, Scan
from oncofed_client.radiology.segmentation.morphology import Mask, closed, components, filled

SPACING_MM = 3
AIR_BELOW_HU = -400
_CLOSING_MM = 15
_LITRES = (1, 11)
_SMALLER_LUNG_SHARE = 0.2
_MIN_HEIGHT_MM = 120
_CUT_SHARE = 0.2  # of the widest cross-section, in the scan's first or last slice


def coarse_ct(scan: Scan) -> Scan:
    """What `segment_lungs` works on."""
    return resample(scan, scan.grid.coarse(SPACING_MM), clip=HU_RANGE)


def find_aerated_lungs(scan: Scan) -> tuple[Mask, Mask]:
    """Return the air inside the body, and the body."""
    air = scan.voxels < AIR_BELOW_HU
    # Opening removes the couch's shell, whose foam would otherwise pass for a lung.
    body = filled(components(ndimage.binary_opening(~air, np.ones((1, 2, 2)))))
    return components(air & body, share=0.1), body


def segment_lungs(scan: Scan) -> Mask:
    lungs, _ = find_aerated_lungs(scan)
    return filled(closed(lungs, _CLOSING_MM / SPACING_MM))


def check_lungs(mask: Scan, scan: Scan) -> list[Finding]:
    """Check the size and the coverage of the aerated part of `mask`."""
    is_air = scan.voxels < AIR_BELOW_HU
    lungs = mask.voxels & is_air
    if not lungs.any():
        lungs = mask.voxels
    volume_l = lungs.sum() * mask.grid.voxel_ml / 1000
    areas = lungs.sum(axis=(1, 2))
    by_side = lungs.sum(axis=(0, 1))
    used = np.flatnonzero(by_side)
    left_share = by_side[: (used[0] + used[-1]) // 2].sum() / by_side.sum()
    width_mm = (used[-1] - used[0]) * mask.grid.spacing_mm[0]
    problems = {}
    if not _LITRES[0] <= volume_l <= _LITRES[1]:
        problems["segmentation"] = f"the lungs come to {volume_l:.2f} litres"
    elif min(left_share, 1 - left_share) < _SMALLER_LUNG_SHARE or width_mm < 170:
        problems["segmentation"] = "only one lung was found"
    # Slices of padding hold no tissue, and the slice next to them is blended with them.
    acquired = np.flatnonzero(~is_air.all(axis=(1, 2)))
    first = acquired[0] + (acquired[0] > 0)
    last = acquired[-1] - (acquired[-1] < len(areas) - 1)
    ends = {"bases": areas.take(first, mode="clip"), "apices": areas[last]}
    height_mm = np.count_nonzero(areas) * mask.grid.spacing_mm[2]
    if cut := [name for name, area in ends.items() if area > _CUT_SHARE * areas.max()]:
        problems["coverage"] = f"the scan cuts off the lungs' {' and '.join(cut)}"
    elif height_mm < _MIN_HEIGHT_MM:
        problems["coverage"] = f"the lungs are only {height_mm:.0f} mm tall"
    row = int(lungs.sum(axis=(0, 2)).argmax())
    return [
        Finding(kind, text, evidence=render_slice(scan, row, HU_RANGE, axis=1))
        for kind, text in problems.items()
    ]
