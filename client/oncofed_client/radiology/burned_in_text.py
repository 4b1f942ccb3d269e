"""Detection of text that was drawn into a scan's pixels."""

import numpy as np
from scipy import ndimage

from oncofed_client.findings import Finding
from oncofed_client.radiology.picture import render_slice
from oncofed_client.radiology.scan import AIR_HU, Scan
from oncofed_client.radiology.segmentation.morphology import around

_TEXT_PIXELS = 40
_MIN_CONTRAST = 0.1  # of the scan's range. A slice of noise has a few values, each of them common


def burned_in_text(scan: Scan) -> list[Finding]:
    """Text is drawn in thin strokes of one value, the slice's highest, straight onto the air."""
    min_contrast = _MIN_CONTRAST * float(
        np.ptp(np.quantile(scan.voxels[:, ::4, ::4], (0.01, 0.99)))
    )
    for number, plane in enumerate(scan.voxels):
        highest = float(plane.max())
        strokes = plane == highest
        count, lowest = np.count_nonzero(strokes), max(float(plane.min()), AIR_HU)
        if count < _TEXT_PIXELS or highest - lowest <= min_contrast:
            continue
        near = around(strokes, 1)
        beside_air = ndimage.binary_dilation(plane[near] < lowest + 0.05 * (highest - lowest))
        if np.count_nonzero(strokes[near] & beside_air) > max(0.3 * count, _TEXT_PIXELS):
            text = f"slice {number + 1} seems to have writing on it"
            evidence = _render_stored_slice(scan, number, (lowest, highest))
            return [Finding("burned-in text", text, evidence=evidence)]
    return []


def _render_stored_slice(scan: Scan, index: int, window: tuple[float, float]) -> bytes:
    """Return a JPEG of `scan.voxels[index]`, oriented as it was when the text was drawn on it."""
    grid = scan.grid.part((0, 0, index), (*scan.grid.size[:2], 1))
    plane = Scan(scan.voxels[index : index + 1], grid).turned()
    return render_slice(plane, 0, window, axis=plane.voxels.shape.index(1))
