"""The brain mask of recipe version 1, which stored models pin: its output must not change.

It erodes a corrected T1 until the brain parts from the scalp, then regrows it. That drops tumors
that are dark on T1, so version 2 uses `brain.py`.
"""

import numpy as np
from scipy import ndimage

from oncofed_client.radiology.scan import Scan
from oncofed_client.radiology.segmentation.morphology import (
    Mask,
    closed,
    components,
    depth,
    dilated,
    filled,
    foreground,
)
from oncofed_common.arrays import Floats

SPACING_MM = 2
VOLUME_RANGE_ML = (800, 2200)
_TISSUE_SHARE = 0.58  # of white matter's value: between grey matter and fluid or bone
_EROSIONS_MM = (4, 5, 6, 7, 8, 10)
_LEAK_SHARE = 0.002
_CLOSING_MM = 12


def segment_brain_by_threshold(scan: Scan) -> Mask:
    values = scan.voxels
    head = filled(closed(components(foreground(values)), 2))
    below_skin_mm = depth(head) * SPACING_MM
    if not head.any() or _is_stripped(values, below_skin_mm):
        return head
    white = np.quantile(values[below_skin_mm >= 0.5 * below_skin_mm.max()], 0.8)
    tissue = head & (values > _TISSUE_SHARE * white)
    thickness_mm = depth(tissue) * SPACING_MM
    for erosion_mm in _EROSIONS_MM:
        core = components(thickness_mm > erosion_mm)
        # Skin, fat and bone are over 10 mm thick, so a core this near the skin has leaked.
        if np.sum(below_skin_mm[core] < erosion_mm + 5) <= _LEAK_SHARE * core.sum():
            break
    brain = dilated(core, (erosion_mm + 2) / SPACING_MM) & tissue
    whole: Mask = ndimage.binary_fill_holes(filled(closed(brain, _CLOSING_MM / SPACING_MM)))
    return whole


def _is_stripped(values: Floats, below_skin_mm: Floats) -> bool:
    """Archives often hold the brain alone: it is small, and has no dark skull under its surface."""
    head, rim = below_skin_mm > 0, (below_skin_mm > 4) & (below_skin_mm <= 12)
    dark = np.sum(values[rim] < 0.4 * np.median(values[head]))
    return bool(head.sum() * SPACING_MM**3 / 1000 < VOLUME_RANGE_ML[1] and dark < 0.05 * rim.sum())
