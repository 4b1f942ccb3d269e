"""How far a nodule reaches around a point in it, by rays cast outward."""

import numpy as np
from scipy import ndimage

from oncofed_client.findings import Finding, UnusableImageError
from oncofed_client.radiology.resampling import resample, resample_mask
from oncofed_client.radiology.scan import HU_RANGE, Grid, Scan
from oncofed_client.radiology.segmentation import lungs
from oncofed_common.arrays import Doubles

_REACH_MM = 40
_STEP_MM = 0.5
_RAYS = 400
_NEIGHBOURS = 21
_LUNG_BELOW_HU = -500
_MIN_CONTRAST_HU = 100
_EDGE_SHARE = 0.35  # of the way from the lung's value to the nodule's
# A ray this much longer than the typical one has run into the chest wall.
_LEAK_RATIO = 1.7
_MIN_SHARE_IN_LUNG = 0.3
_FIX = "x_mm, y_mm and z_mm are DICOM's LPS coordinates; from RAS, negate x and y"


def nodule_at(scan: Scan, point_mm: tuple[float, ...]) -> Scan:
    """A mask: the ellipsoid that fills the nodule's bounds."""
    centre = np.array(point_mm)
    if (
        abs(scan.grid.index(centre) + 0.5 - np.divide(scan.grid.size, 2)) * 2 > scan.grid.size
    ).any():
        raise UnusableImageError(f"the point lies outside the scan. {_FIX}")
    box = (centre - _REACH_MM, centre + _REACH_MM)
    around = resample(scan, Grid.ras(box, [2 * _REACH_MM] * 3), clip=HU_RANGE)
    radii = np.arange(0, _REACH_MM, _STEP_MM)
    directions = _directions()
    offsets = directions[:, None] * radii[:, None]
    neighbours = np.argsort(-directions @ directions.T)[:, :_NEIGHBOURS]

    def profiles() -> Doubles:
        indices = around.grid.index(centre + offsets)[..., ::-1]
        hu: Doubles = ndimage.map_coordinates(around.voxels, indices.T, order=1, mode="nearest").T
        return hu

    hu = profiles()
    lung = hu[(hu < _LUNG_BELOW_HU) & (hu > HU_RANGE[0])]
    core = np.quantile(hu[:, radii <= 1.5], 0.75)
    if lung.size < 0.02 * hu.size or core - np.median(lung) < _MIN_CONTRAST_HU:
        raise UnusableImageError(f"there is no nodule in lung at the point. {_FIX}")
    edge = np.median(lung) + _EDGE_SHARE * (core - np.median(lung))
    for _ in range(3):  # each time from a better centre
        outside = (profiles() < edge) & (radii >= 1)
        lengths = np.where(outside.any(axis=1), outside.argmax(axis=1), len(radii) - 1)
        lengths = np.sort(lengths[neighbours])[:, _NEIGHBOURS // 2]  # a vessel is a narrow spike
        kept = lengths <= _LEAK_RATIO * np.quantile(lengths, 0.4)
        ends = centre + offsets[kept, lengths[kept]]
        low, high = ends.min(axis=0), ends.max(axis=0)
        centre = (low + high) / 2
    cells = np.indices((16, 16, 16)) - 7.5
    low, high = np.minimum(low, centre - 1), np.maximum(high, centre + 1)
    return Scan((cells**2).sum(axis=0) < 8**2, Grid.ras((low, high), (16, 16, 16)))


def check_in_lung(scan: Scan, nodule: Scan) -> list[Finding]:
    """A point in the chest wall also has dense tissue around it, and lung nearby."""
    coarse = lungs.coarse_ct(scan)
    in_lung = resample_mask(Scan(lungs.segment_lungs(coarse), coarse.grid), nodule.grid)
    if in_lung.voxels[nodule.voxels].mean() < _MIN_SHARE_IN_LUNG:
        return [Finding("segmentation", f"the point seems to lie outside the lungs. {_FIX}")]
    return []


def _directions() -> Doubles:
    """Spread evenly over the sphere, on a Fibonacci spiral."""
    numbers = np.arange(_RAYS) + 0.5
    z, turn = 1 - 2 * numbers / _RAYS, np.pi * (1 + 5**0.5) * numbers
    return np.column_stack([np.sqrt(1 - z**2) * np.cos(turn), np.sqrt(1 - z**2) * np.sin(turn), z])
