"""Six features of the opacities in a chest CT."""

import numpy as np
from scipy import ndimage

from oncofed_client.radiology.measurements.blobs import summarize_blobs
from oncofed_client.radiology.measurements.scales import scale_features
from oncofed_client.radiology.resampling import resample, resample_mask
from oncofed_client.radiology.scan import Grid, Scan
from oncofed_client.radiology.segmentation.morphology import Mask
from oncofed_common.arrays import Floats

# Each feature's value in a typical normal case and in a typical cancer. Density runs from 0 in
# aerated lung to 1 in soft tissue.
LUNG_FEATURES = {
    "max_blob_contrast": (0.33, 0.65),
    "blob_contrast_asymmetry": (0.03, 0.3),
    "log_anomaly_volume": (0, np.log1p(8)),  # log(1 + ml)
    "anomaly_thickness_mm": (0, 20),
    "anomaly_density": (0, 0.9),
    "aeration_asymmetry": (0.04, 0.2),  # by collapse, effusion or a mass too large for a blob
}
_SPACING_MM = 4
_SCALES_MM = (4, 6.5, 10, 15)
_CONTRAST_RANGE = (0.33, 0.48)  # the hila and the dome of the liver reach the lower one
_DENSITY_RANGE_HU = (-850, -50)  # contrast and bone count no more than soft tissue
_MIN_DENSITY = 0.3
_ORGAN_RADIUS_MM = 30
_NORMAL_RIGHT_FRACTION = 0.53  # of the aerated volume


def measure_lungs(channels: dict[str, Floats], mask: Mask, grid: Grid) -> tuple[Floats, Mask]:
    """Return `LUNG_FEATURES` on their scales, and the voxels of the largest nodule or mass."""
    coarse_grid = grid.thinned(_SPACING_MM)
    hu = resample(Scan(channels["image"], grid), coarse_grid).voxels
    inside = resample_mask(Scan(mask, grid), coarse_grid).voxels
    density = np.interp(hu, _DENSITY_RANGE_HU, (0, 1)).astype(np.float32)
    is_dense = density > _MIN_DENSITY
    blobs = summarize_blobs(
        Scan(density, coarse_grid),
        (inside & is_dense & ~_find_large_organs(is_dense, coarse_grid)).astype(np.float32),
        scales_mm=_SCALES_MM,
        contrast_range=_CONTRAST_RANGE,
    )
    left, right = (side.sum() + 1 for side in np.array_split(inside & ~is_dense, 2, axis=2))
    values = (*blobs.get_values(), 2 * abs(right / (left + right) - _NORMAL_RIGHT_FRACTION))
    anomaly = resample_mask(Scan(blobs.largest.mask, coarse_grid), grid).voxels
    return scale_features(values, LUNG_FEATURES), anomaly


def _find_large_organs(is_dense: Mask, grid: Grid) -> Mask:
    """Return the heart and the upper abdomen: the thick tissue whose core crosses the midline.
    The core of a large mass in one lung does not."""
    sampled = is_dense[::2, ::2, ::2]
    spacing_mm = 2 * grid.spacing_mm[::-1]
    is_core = ndimage.distance_transform_edt(sampled, spacing_mm) > _ORGAN_RADIUS_MM
    labels, _ = ndimage.label(is_core)
    is_core &= np.isin(labels, labels[:, :, labels.shape[2] // 2])
    if not is_core.any():
        return np.zeros_like(is_dense)
    distances_mm = ndimage.distance_transform_edt(~is_core, spacing_mm)
    indices = np.ix_(*(np.arange(length) // 2 for length in is_dense.shape))
    organs: Mask = distances_mm[indices] <= _ORGAN_RADIUS_MM
    return organs
