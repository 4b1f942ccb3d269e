"""A nodule's morphometric features, from rays cast in the middle axial planes of its crop.

No feature uses the crop's depth, which would give away the size that whoever cut it had outlined.
"""

from typing import NamedTuple

import numpy as np
from scipy import ndimage
from scipy.special import expit

from oncofed_client.radiology.resampling import resample
from oncofed_client.radiology.scan import AIR_HU, Scan
from oncofed_client.radiology.segmentation.morphology import Mask
from oncofed_common.arrays import Doubles, Floats

_PLANE_COUNT = 7
_MIDDLE_PLANES = slice(2, 5)
_RAY_COUNT = 32
_ANGLES = np.arange(_RAY_COUNT) * 2 * np.pi / _RAY_COUNT
_DIRECTIONS = np.column_stack([np.sin(_ANGLES), np.cos(_ANGLES)])  # y, x
_STEP_MM = 0.25
_BONE_HU = 1500
_TISSUE_HU = 100
_CALCIUM_HU = 200
_EDGE_FRACTION = 0.35  # of the way from the lung's value to the core's
_LEAK_RATIO = 2.2  # a ray this much longer than a typical one has entered a vessel or the wall


class Morphometry(NamedTuple):
    log_rms_radius: float  # radii are in mm
    log_median_radius: float
    log_long_radius: float
    calcified_fraction: float
    attached_fraction: float  # of the rays
    halo_hu: float  # above the lung, from 1 to 3 mm outside the edge
    core_hu: float
    irregularity: float
    elongation: float
    vessel_fraction: float  # from 2 to 6 mm outside the edge


# Each scale's sign makes a higher value more suspicious.
_TYPICAL = Morphometry(1.5, 1.5, 1.7, 0, 0.05, 75, -150, 0.07, 0.12, 0.06)
_SCALE = Morphometry(0.25, 0.25, 0.3, -0.4, -0.2, 60, 400, 0.05, -0.1, 0.2)


def measure_nodule(crop: Scan) -> Floats:
    """Return the features of the nodule at the center of `crop`, scaled and clipped to ±3."""
    grid = crop.grid.part(0, crop.grid.size, (*crop.grid.size[:2], _PLANE_COUNT))
    planes = resample(crop, grid, clip=(AIR_HU, _BONE_HU)).voxels[_MIDDLE_PLANES]
    per_plane = [_measure_plane(plane, grid.spacing_mm[1::-1]) for plane in planes]
    # The plane through the nodule's widest part counts most.
    weights = np.exp([4 * plane.log_rms_radius for plane in per_plane])
    scaled: Doubles = (np.average(per_plane, axis=0, weights=weights) - _TYPICAL) / _SCALE
    return scaled.clip(-3, 3).astype(np.float32)


def _measure_plane(plane: Floats, spacing_mm: Doubles) -> Morphometry:
    radii_mm = np.arange(0, (plane.shape * spacing_mm).max() / 2 + 3, _STEP_MM)
    ray_offsets = _DIRECTIONS[:, None] * radii_mm[:, None] / spacing_mm
    solid, center, lung_hu = _find_nodule(plane, spacing_mm)
    for _ in range(2):
        lengths_mm, _, _ = _trace_edge(_sample_rays(solid, center + ray_offsets), radii_mm)
        center = center + 1.6 * (_DIRECTIONS * lengths_mm[:, None]).mean(axis=0) / spacing_mm
    lengths_mm, is_attached, irregularity = _trace_edge(
        _sample_rays(solid, center + ray_offsets), radii_mm
    )

    hu = _sample_rays(plane, center + ray_offsets)
    tissue_hu = hu.clip(max=_TISSUE_HU)
    is_core = radii_mm < 0.7 * lengths_mm[:, None]
    outside_mm = np.where(is_attached[:, None], -1, radii_mm - lengths_mm[:, None])

    def compute_area_mean(values: Floats | Mask, selected: Mask) -> float:
        areas = selected * (radii_mm + 0.1)
        return float((values * areas).sum() / max(areas.sum(), 1e-9))

    return Morphometry(
        log_rms_radius=np.log(np.square(lengths_mm).mean()) / 2,
        log_median_radius=np.log(np.median(lengths_mm)),
        log_long_radius=np.log(lengths_mm.reshape(2, -1).mean(axis=0).max()),
        calcified_fraction=compute_area_mean(expit((hu - _CALCIUM_HU) / 40), is_core),
        attached_fraction=float(is_attached.mean()),
        halo_hu=compute_area_mean(tissue_hu - lung_hu, (outside_mm > 1) & (outside_mm < 3)),
        core_hu=compute_area_mean(tissue_hu, is_core),
        irregularity=irregularity,
        elongation=np.log(lengths_mm).std(),
        vessel_fraction=compute_area_mean(hu > -500, (outside_mm > 2) & (outside_mm < 6)),
    )


def _find_nodule(plane: Floats, spacing_mm: Doubles) -> tuple[Mask, Doubles, float]:
    """Return what is denser than lung, the index of a point deep in the nodule, and lung's HU."""
    middle = (np.array(plane.shape) - 1) / 2
    distances_mm = np.hypot(*((np.indices(plane.shape).T - middle) * spacing_mm).T)
    distances_mm -= distances_mm.min()
    smooth = ndimage.gaussian_filter(plane.clip(max=_TISSUE_HU), 0.4 / spacing_mm)
    lung_hu = min(float(np.quantile(smooth, 0.15)), -600)
    contrast_hu = max(np.quantile(smooth[distances_mm <= 4], 0.9) - lung_hu, 150)
    solid = ndimage.binary_fill_holes(smooth > lung_hu + _EDGE_FRACTION * contrast_hu)  # cavities
    depths_mm = ndimage.distance_transform_edt(np.pad(solid, 1), spacing_mm)[1:-1, 1:-1]
    # Depth grows by at most 1 mm per mm, so the point cannot slide into the chest wall.
    scores = np.where(solid, depths_mm, -3) - 1.05 * distances_mm
    # A nearby peak of depth is the middle of a nodule that the crop does not center.
    scores += solid & (depths_mm == ndimage.maximum_filter(depths_mm, 3)) & (distances_mm <= 3)
    return solid, np.array(np.unravel_index(scores.argmax(), scores.shape), float), lung_hu


def _trace_edge(solid_rays: Floats, radii_mm: Doubles) -> tuple[Doubles, Mask, float]:
    """Return each ray's length to the edge, which rays found no edge, and the irregularity."""
    is_outside = (solid_rays < 0.5) & (radii_mm >= 1)
    raw_mm = np.where(is_outside.any(axis=1), radii_mm[is_outside.argmax(axis=1)], radii_mm[-1])
    lengths_mm = ndimage.median_filter(raw_mm, 3, mode="wrap")
    limit_mm = _LEAK_RATIO * np.quantile(lengths_mm, 0.35)
    is_attached = (lengths_mm > limit_mm) | (lengths_mm >= radii_mm[-1])
    if not is_attached.all():
        lengths_mm[is_attached] = np.median(lengths_mm[~is_attached])
    capped_mm = raw_mm.clip(max=limit_mm)
    ripple = np.log(capped_mm / ndimage.uniform_filter1d(capped_mm, 5, mode="wrap"))
    return lengths_mm, is_attached, float(abs(ripple).mean())


def _sample_rays(plane: Floats | Mask, indices: Doubles) -> Floats:
    """Interpolate `plane` at `indices`, which are [ray, radius, (y, x)]."""
    values: Floats = ndimage.map_coordinates(plane, indices.T, np.float32, 1, mode="nearest").T
    return values
