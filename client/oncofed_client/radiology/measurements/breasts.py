"""Six features of the enhancement in a dynamic breast MRI."""

import numpy as np
from scipy import ndimage

from oncofed_client.radiology.measurements.blobs import summarize_blobs
from oncofed_client.radiology.measurements.scales import scale_features
from oncofed_client.radiology.scan import Grid, Scan
from oncofed_client.radiology.segmentation.morphology import Mask, foreground
from oncofed_common.arrays import Floats

# Each feature's value in a typical normal case and in a typical cancer. Enhancement is the
# signal's increase relative to the phase before contrast.
BREAST_FEATURES = {
    "max_blob_contrast": (0.25, 0.8),
    "blob_contrast_asymmetry": (0.05, 0.4),
    "log_anomaly_volume": (0, np.log1p(4)),  # log(1 + ml)
    "anomaly_thickness_mm": (0, 14),
    "anomaly_enhancement": (0, 1),
    "log_enhancing_volume_asymmetry": (0.1, 1.3),
}
_SCALES_MM = (3, 4.5, 7, 11)
_CONTRAST_RANGE = (0.2, 0.6)
_MIN_BASELINE = 0.6  # of the tissue's median, so that noise in dark voxels is no enhancement
_MAX_ENHANCEMENT = 2  # only blood reaches more
_MIN_ENHANCEMENT = 0.2
_STRONG_ENHANCEMENT = 0.5
_BORDER_MM = 10  # holds the air, the skin and the nipple in front, and the ribs behind
# Beside the heart lie its motion ghosts, the axillary vessels and normal lymph nodes.
_PRIOR_BESIDE_HEART = 1 / 3
_PRIOR_RAMP_MM = 20


def measure_breasts(channels: dict[str, Floats], mask: Mask, grid: Grid) -> tuple[Floats, Mask]:
    """Return `BREAST_FEATURES` on their scales, and the voxels of the largest enhancing mass."""
    tissue = mask & foreground(channels.get("pre", np.zeros(mask.shape, np.float32)))
    if "post" not in channels or not tissue.any():
        return np.zeros(len(BREAST_FEATURES), np.float32), np.zeros_like(mask)
    pre = channels["pre"]
    # Relative to the voxel alone, a tumor that is bright before contrast hardly enhances; relative
    # to the median alone, neither does one in unsuppressed fat. So take their geometric mean.
    median = np.median(pre[tissue])
    baseline = np.sqrt(median * np.maximum(pre, _MIN_BASELINE * median))
    enhancement = (channels["post"] - pre) / baseline
    enhancement = (enhancement - np.median(enhancement[tissue])).clip(0, _MAX_ENHANCEMENT)
    priors = _compute_priors(mask, grid)
    blobs = summarize_blobs(
        Scan(enhancement, grid),
        np.where(enhancement > _MIN_ENHANCEMENT, priors, 0),
        scales_mm=_SCALES_MM,
        contrast_range=_CONTRAST_RANGE,
    )
    # The opening removes vessels.
    strong = ndimage.binary_opening(enhancement * priors > _STRONG_ENHANCEMENT, np.ones((2, 2, 2)))
    volumes_ml = [side.sum() * grid.voxel_ml for side in np.array_split(strong, 2, axis=2)]
    values = (*blobs.get_values(), np.ptp(np.log1p(volumes_ml)))
    return scale_features(values, BREAST_FEATURES), blobs.largest.mask


def _compute_priors(mask: Mask, grid: Grid) -> Floats:
    """Return 1 in front of the heart, less beside it, and 0 at the border of `mask` and outside."""
    depths_mm = ndimage.distance_transform_edt(np.pad(mask, 1), grid.spacing_mm[::-1])
    interior = depths_mm[1:-1, 1:-1, 1:-1] > min(_BORDER_MM, depths_mm.max() / 2)
    midline = mask[:, :, mask.shape[2] // 2]
    back_rows = midline.argmax(axis=1)[midline.any(axis=1)]
    heart_row = np.median(back_rows) if back_rows.size else -np.inf
    ahead_mm = (np.arange(mask.shape[1]) - heart_row) * grid.spacing_mm[1]
    by_row = np.interp(ahead_mm, (0, _PRIOR_RAMP_MM), (_PRIOR_BESIDE_HEART, 1))
    priors: Floats = np.where(interior, by_row[:, None], 0).astype(np.float32)
    return priors
