"""Six features of a brain MRI, from intensities relative to the brain's median.

A tumor and its edema are bright on FLAIR and dark on T1. So is the cortex, and so are vessels and
the scalp inside a generous mask, but those are thin: an erosion removes them and keeps a mass.
"""

import numpy as np
from scipy import ndimage

from oncofed_client.radiology.measurements.scales import scale_features
from oncofed_client.radiology.scan import Grid
from oncofed_client.radiology.segmentation.morphology import Mask, components
from oncofed_common.arrays import Floats

# Each feature's value in a typical brain without and with a tumor.
BRAIN_FEATURES = {
    "contrast_over_14_mm": (0.06, 0.36),  # the highest that fills a cube of this side
    "contrast_over_10_mm": (0.16, 0.55),
    "log_anomaly_volume": (0, np.log1p(9)),  # log(1 + ml), of the largest connected one
    "log_flair_anomaly_volume": (0, np.log1p(14)),  # the same without T1
    "anomaly_enhancement": (-0.4, 0.4),  # an unenhanced tumor is no evidence either way
    "log_anomaly_asymmetry": (-np.log1p(9), np.log1p(9)),  # nor is a tumor on the midline
}
_T1_WEIGHT = 0.5
_ANOMALY_CONTRAST = 0.3
_FLAIR_ANOMALY_CONTRAST = 0.22
_MIN_THICKNESS_MM = 6
_SMOOTHING_MM = 1.4
_BORDER_MM = 4
_FLUID_FRACTION = 0.85  # of T2's 99th percentile


def measure_brain(channels: dict[str, Floats], mask: Mask, grid: Grid) -> tuple[Floats, Mask]:
    """Return `BRAIN_FEATURES` on their scales, and the voxels of the largest anomaly.

    Without FLAIR or T2 all features are 0.
    """
    spacing_mm = grid.spacing_mm[::-1]
    depths_mm = ndimage.distance_transform_edt(np.pad(mask, 1), spacing_mm)[1:-1, 1:-1, 1:-1]
    interior = depths_mm > _BORDER_MM
    relative = {
        name: ndimage.gaussian_filter(channel / median - 1, _SMOOTHING_MM / spacing_mm)
        for name, channel in channels.items()
        if interior.any() and (median := np.median(channel[interior])) > 0
    }
    flair = _select_flair(relative, interior)
    if flair is None:
        return np.zeros(len(BRAIN_FEATURES), np.float32), np.zeros_like(mask)
    # An enhancing tumor is bright on t1ce, so only its dark voxels can stand in for T1.
    t1 = relative.get("t1", np.minimum(relative.get("t1ce", 0), 0))
    contrast = flair - _T1_WEIGHT * t1

    def erode_values(values: Floats, side_mm: float) -> Floats:
        eroded: Floats = ndimage.minimum_filter(
            np.where(interior, values, -1), _get_cube_shape(side_mm, grid)
        )
        return eroded

    cores = erode_values(contrast, _MIN_THICKNESS_MM) > _ANOMALY_CONTRAST
    flair_cores = erode_values(flair, _MIN_THICKNESS_MM) > _FLAIR_ANOMALY_CONTRAST
    largest = components(cores)
    anomaly = ndimage.maximum_filter(largest, _get_cube_shape(_MIN_THICKNESS_MM, grid))
    enhancement = 0.0
    if largest.any() and {"t1", "t1ce"} <= relative.keys():
        enhancement = np.quantile((relative["t1ce"] - relative["t1"])[anomaly], 0.9)
    midline = round(ndimage.center_of_mass(mask)[2] + 0.5)
    side_volumes_ml = [side.sum() * grid.voxel_ml for side in np.split(cores, [midline], axis=2)]
    values = (
        erode_values(contrast, 14).max(),
        erode_values(contrast, 10).max(),
        np.log1p(largest.sum() * grid.voxel_ml),
        np.log1p(components(flair_cores).sum() * grid.voxel_ml),
        enhancement,
        np.ptp(np.log1p(side_volumes_ml)),
    )
    return scale_features(list(map(float, values)), BRAIN_FEATURES), anomaly


def _select_flair(relative: dict[str, Floats], interior: Mask) -> Floats | None:
    """Return FLAIR, or else T2 with its brightest voxels, the cerebrospinal fluid, suppressed."""
    if "flair" in relative:
        return relative["flair"]
    if "t2" not in relative:
        return None
    t2 = relative["t2"]
    is_fluid = 1 + t2 > _FLUID_FRACTION * (1 + np.quantile(t2[interior], 0.99))
    return np.where(ndimage.binary_dilation(is_fluid), -1, t2)


def _get_cube_shape(side_mm: float, grid: Grid) -> list[int]:
    return [max(round(side_mm / spacing), 1) for spacing in grid.spacing_mm[::-1]]
