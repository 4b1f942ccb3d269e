"""Checks on a CT's values. Each is a simple rule that asks a person to look."""

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

from oncofed_client.findings import Finding, UnusableImageError
from oncofed_client.radiology.padding import find_padding
from oncofed_client.radiology.picture import render_slice
from oncofed_client.radiology.scan import AIR_HU, HU_RANGE, Scan
from oncofed_client.radiology.segmentation.morphology import components

_METAL_HU = 2900
_METAL_ML = 0.5
_CONTRAST_HU = 1000
_VEIN_MM = 80
_VEIN_HEIGHT = 0.6  # as a share of the scan
_METAL_WINDOW_HU = (AIR_HU, _METAL_HU)
_MIN_BODY_MM = 150  # a scan no wider is a crop, all of which lies inside the body
_TISSUE_ABOVE_HU = -300
_TISSUE_SAMPLE_MM = 2.5
_JUMP_RATIO = 2
_JUMP_HU = 8


def require_hounsfield_units(scan: Scan) -> None:
    """Any CT of a body has both air and soft tissue."""
    values = scan.voxels[:, ::4, ::4]
    if min(np.mean(abs(values - centre) < 150) for centre in (AIR_HU, 0)) < 0.01:
        raise UnusableImageError(
            f"its values, {values.min():g} to {values.max():g}, are not Hounsfield units: "
            "there is no air near -1000 or no tissue near 0"
        )


def metal(scan: Scan) -> list[Finding]:
    """Report metal inside the body of an RAS `scan`. Injected contrast is as dense, so a long
    streak that is densest at the top is let pass."""
    values = scan.voxels[:, ::2, ::2]
    is_metal = values >= _METAL_HU
    voxel_ml = 4 * scan.grid.voxel_ml
    if np.count_nonzero(is_metal) * voxel_ml <= _METAL_ML:
        return []
    parts, _ = ndimage.label(values >= _CONTRAST_HU)
    boxes = ndimage.find_objects(parts)
    for number in np.unique(parts[is_metal]):
        box = boxes[number - 1]
        own = is_metal[box] & (parts[box] == number)
        sides_mm = own.shape * scan.grid.spacing_mm[::-1] * (1, 2, 2)
        height = (box[0].start + np.nonzero(own)[0].mean()) / len(values)
        if np.linalg.norm(sides_mm) >= _VEIN_MM and height >= _VEIN_HEIGHT:
            is_metal[box] &= ~own
    counts = np.zeros(len(values), int)
    for index in np.flatnonzero(is_metal.any(axis=(1, 2))).tolist():
        counts[index] = _count_inside_body(scan, index, 2 * np.argwhere(is_metal[index]))
    if (volume_ml := counts.sum() * voxel_ml) > _METAL_ML:
        evidence = render_slice(scan, int(counts.argmax()), _METAL_WINDOW_HU)
        return [Finding("metal", f"{volume_ml:.1f} ml is above {_METAL_HU} HU", evidence=evidence)]
    return []


def _count_inside_body(scan: Scan, index: int, pixels: NDArray[np.intp]) -> int:
    """Count the `pixels` (row, column) of a slice that have tissue on all four sides. A cable or
    an electrode has air on one side, beyond an insulation that is too thin to count."""
    if scan.grid.extent_mm[:2].max() <= _MIN_BODY_MM:
        return len(pixels)
    steps = np.maximum(np.rint(_TISSUE_SAMPLE_MM / scan.grid.spacing_mm[1::-1]), 1).astype(int)
    plane = scan.voxels[index, :: steps[0], :: steps[1]]
    tissue = (plane > _TISSUE_ABOVE_HU) & (plane < _CONTRAST_HU) & ~find_padding(plane)
    tissue = components(ndimage.binary_opening(tissue, np.ones((2, 2))), share=0.1)
    is_enclosed = np.ones_like(tissue)
    for turns in range(4):
        np.rot90(is_enclosed, turns)[...] &= np.logical_or.accumulate(np.rot90(tissue, turns))
    # A cable dents the skin, and a pixel's sample lies up to one step from it.
    is_enclosed = ndimage.binary_erosion(is_enclosed, np.ones((3, 3)), border_value=1)
    return int(is_enclosed[*(pixels // steps).T].sum())


def slice_jumps(scan: Scan) -> list[Finding]:
    """Anatomy changes gradually along a CT, while breathing or moving makes a step. The edge of
    padding makes one too, so padding and the slices' pixels next to it are not compared."""
    thinned = scan.voxels[:, ::4, ::4]
    padding = np.stack([find_padding(plane) for plane in thinned])
    acquired = np.flatnonzero(~padding.all(axis=(1, 2)))
    if (gaps := np.flatnonzero(np.diff(acquired) > 1)).size:
        index = int(acquired[gaps[0]]) + 1
        return [_report_slice(scan, "missing slices", "a slice is blank", index)]
    padding = ndimage.maximum_filter1d(padding, 3, axis=0)
    differences = abs(np.diff(thinned.clip(*HU_RANGE).astype(np.float32), axis=0))
    differences[padding[1:] | padding[:-1]] = 0
    change = differences.mean(axis=(1, 2))
    usual = ndimage.median_filter(change, 7, mode="mirror")
    if (steps := np.flatnonzero(change > _JUMP_RATIO * usual + _JUMP_HU)).size:
        return [_report_slice(scan, "motion", "the body jumps between slices", steps[0] + 0.5)]
    return []


def _report_slice(scan: Scan, kind: str, text: str, index: float) -> Finding:
    """The evidence is the sagittal plane through a lung, where a step across slices shows."""
    z_mm = scan.grid.position_mm((0, 0, index))[2]
    evidence = render_slice(scan, scan.grid.size[0] * 2 // 3, HU_RANGE, axis=2)
    return Finding(kind, f"{text} at z = {z_mm:.0f} mm", evidence=evidence)
