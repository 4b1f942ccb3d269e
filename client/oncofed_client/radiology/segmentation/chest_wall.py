"""The breasts and axillary tails in an MRI: the body outside a model of the thoracic cavity.

The cavity is a superelliptic cylinder that follows the skin over the sternum, at the depth where
the heart's enhancement begins. So the mask ends on the inner side of the chest wall.
"""

import numpy as np
from scipy import ndimage

from oncofed_client.findings import Finding
from oncofed_client.radiology.scan import Scan
from oncofed_client.radiology.segmentation.breasts import SPACING_MM, check_breasts
from oncofed_client.radiology.segmentation.morphology import Mask, components, dilated
from oncofed_common.arrays import Doubles, Floats

_TISSUE_FRACTION = 0.2  # of the way from air to bright tissue; suppressed fat is barely above it
_SKIN_MARGIN_MM = 6
_MIDLINE_SEARCH_MM = 40
_MIDLINE_DEPTH_MM = 30
_STERNUM_SMOOTHING_MM = 45
_MAX_STERNUM_OFFSET_MM = 20  # of one slice from the median slice
# A small adult's cavity, since a smaller one leaves more of the body in the mask.
_CAVITY_HALF_WIDTH_MM = 115
_CAVITY_HALF_DEPTH_MM = 80
_CAVITY_EXPONENT = 2.3
_AXILLA_DEPTH_MM = 60  # behind the front of the cavity
# From the skin over the sternum to the cavity.
_MIN_WALL_MM = 15
_DEFAULT_WALL_MM = 36
_MAX_WALL_MM = 75
_HEART_HALF_WIDTH_MM = 60
_HEART_QUANTILE = 0.75  # so that a tumor, which fills less of a coronal plane, does not count
_MIN_HEART_ENHANCEMENT = 0.3  # relative to the body's median signal
_HEART_PROTRUSION_MM = 12
_VOLUME_RANGE_ML = (1000, 18_000)  # the chest wall and the axillae are 3 to 6 liters of it


def segment_to_chest_wall(scans: dict[str, Scan]) -> Mask:
    """Return the mask on the coarse RAS grid that the phases in `scans` share."""
    signal = np.maximum.reduce([scan.voxels for scan in scans.values()])
    tissue = _find_tissue(signal)
    if not tissue.any():
        return tissue
    y_mm = np.arange(tissue.shape[1], dtype=float)[:, None] * SPACING_MM
    skin_mm = (tissue * y_mm).max(axis=1, keepdims=True)
    body = (y_mm <= skin_mm) & tissue.any(axis=1, keepdims=True)
    x_mm, sternum_mm = _locate_sternum(skin_mm[:, 0], tissue)
    behind_sternum_mm = sternum_mm[:, None, None] - y_mm
    depth_mm = behind_sternum_mm - _compute_cavity_setback_mm(x_mm)

    wall_mm = _DEFAULT_WALL_MM
    heart = np.zeros_like(tissue)
    if scans.keys() >= {"pre", "post"}:
        difference = scans["post"].voxels - scans["pre"].voxels
        enhancement = difference / np.median(signal[tissue])
        is_central = body & (abs(x_mm) < _HEART_HALF_WIDTH_MM)
        if found := _find_heart(enhancement, depth_mm, is_central):
            wall_mm, heart = found

    mask: Mask = (
        dilated(body, _SKIN_MARGIN_MM / SPACING_MM)
        & ((depth_mm <= wall_mm) | (abs(x_mm) > _CAVITY_HALF_WIDTH_MM))
        & (behind_sternum_mm <= wall_mm + _AXILLA_DEPTH_MM)
        & ~heart
    )
    return mask


def check_chest_wall_mask(mask: Scan, scan: Scan) -> list[Finding]:
    return check_breasts(mask, scan, _VOLUME_RANGE_ML)


def _find_tissue(signal: Floats) -> Mask:
    acquired = signal[signal > 0]
    if not acquired.size:
        return np.zeros(signal.shape, bool)
    air = np.quantile(acquired, 0.1)
    bright = np.median(signal[signal >= signal.mean()])
    tissue = signal > air + _TISSUE_FRACTION * (bright - air)
    return components(ndimage.binary_opening(tissue, np.ones((1, 2, 2))), share=0.1)


def _locate_sternum(skin_mm: Doubles, tissue: Mask) -> tuple[Doubles, Doubles]:
    """Return each column's x from the midline, and the y of the skin over the sternum in each
    slice. `skin_mm` is the y of the anterior skin, indexed [z, x]."""
    x_mm = np.arange(skin_mm.shape[1], dtype=float) * SPACING_MM
    skin_mm = ndimage.median_filter(skin_mm, 3)
    typical_mm = np.median(skin_mm[tissue.any(axis=(1, 2))], axis=0)
    x_mm -= x_mm[tissue.any(axis=(0, 1))][[0, -1]].mean()
    cleft_mm = typical_mm[abs(x_mm) <= _MIDLINE_SEARCH_MM].min()
    x_mm -= x_mm[typical_mm >= cleft_mm - _MIDLINE_DEPTH_MM][[0, -1]].mean()
    sternum_mm = skin_mm[:, abs(x_mm) <= _MIDLINE_SEARCH_MM].min(axis=1)
    window = _STERNUM_SMOOTHING_MM // SPACING_MM
    sternum_mm = ndimage.median_filter(sternum_mm, window, mode="mirror")
    sternum_mm = sternum_mm.clip(
        cleft_mm - _MAX_STERNUM_OFFSET_MM, cleft_mm + _MAX_STERNUM_OFFSET_MM
    )
    return x_mm, ndimage.uniform_filter1d(sternum_mm, window // 2, mode="nearest")


def _compute_cavity_setback_mm(x_mm: Doubles) -> Doubles:
    """Return how far the cavity's surface at `x_mm` lies behind its front at the midline."""
    lateral = np.minimum(abs(x_mm) / _CAVITY_HALF_WIDTH_MM, 1)
    anterior: Doubles = (1 - lateral**_CAVITY_EXPONENT) ** (1 / _CAVITY_EXPONENT)
    return _CAVITY_HALF_DEPTH_MM * (1 - anterior)


def _find_heart(
    enhancement: Floats, depth_mm: Doubles, is_central: Mask
) -> tuple[int, Mask] | None:
    """Return the wall's thickness in mm and the heart's mask, or None if no heart enhances."""
    layers = np.rint(depth_mm[is_central] / SPACING_MM)
    values = enhancement[is_central]
    profile = np.array(
        [
            np.quantile(values[layers == layer], _HEART_QUANTILE) if layer in layers else 0
            for layer in range(_MAX_WALL_MM // SPACING_MM + 1)
        ]
    )
    first_layer = _MIN_WALL_MM // SPACING_MM
    peak_layer = first_layer + profile[first_layer:].argmax()
    threshold = profile[peak_layer] / 2
    wall_layers = np.flatnonzero(profile[1:peak_layer] < threshold) + 1
    if profile[peak_layer] < _MIN_HEART_ENHANCEMENT or not wall_layers.size:
        return None
    wall_mm = max(int(wall_layers[-1]) * SPACING_MM, _MIN_WALL_MM)
    # The wall does not enhance, so the opening separates the heart from a tumor in front of it.
    is_deep = depth_mm > wall_mm - _HEART_PROTRUSION_MM
    enhancing = ndimage.binary_opening((enhancement > threshold) & is_deep, np.ones((3, 3, 3)))
    return wall_mm, components(enhancing)
