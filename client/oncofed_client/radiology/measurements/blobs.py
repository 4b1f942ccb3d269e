"""Compact bright regions, by the eigenvalues of the scale-normalized Hessian (Lindeberg 1998).

A mass falls off in every direction. A vessel, the skin and an organ's surface are level in at
least one, so the eigenvalue nearest to zero tells them from a mass. A blob's contrast is that of
the isolated sphere which would give the same eigenvalue.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

from oncofed_client.radiology.scan import Scan
from oncofed_client.radiology.segmentation.morphology import Mask, components
from oncofed_common.arrays import Floats

_SPHERE_RESPONSE = 0.3  # of a sphere of contrast 1 at its best scale, its radius over sqrt(3)
_REACH_SCALES = 2.4  # the limit of a blob's region around its center
_CORE_QUANTILE = 0.75
_BACKGROUND_QUANTILE = 0.1


@dataclass(frozen=True)
class Blob:
    """Its size and intensity are weighted from 0, at the contrast of normal anatomy, to 1."""

    mask: Mask
    log_volume: float = 0  # log(1 + ml)
    thickness_mm: float = 0  # the diameter of the largest sphere inside it
    intensity: float = 0


@dataclass(frozen=True)
class BlobSummary:
    largest: Blob
    max_contrast: float
    contrast_asymmetry: float  # the strongest blob of one side minus that of the other

    def get_values(self) -> tuple[float, ...]:
        """Return the first five features of an organ."""
        size = (self.largest.log_volume, self.largest.thickness_mm)
        return (self.max_contrast, self.contrast_asymmetry, *size, self.largest.intensity)


def summarize_blobs(
    scan: Scan,
    priors: Floats,
    *,
    scales_mm: Sequence[float],
    contrast_range: tuple[float, float],
) -> BlobSummary:
    """Measure the blobs of an RAS `scan`.

    `priors` multiplies the contrast of a blob centered on each voxel; 0 excludes the voxel.
    `contrast_range` runs from the most that normal anatomy gives to that of a clear lesion.
    """
    largest = Blob(np.zeros(priors.shape, bool))
    centers = np.argwhere(priors)
    is_left = centers[:, 2] < priors.shape[2] / 2
    side_contrasts = np.zeros(2)
    for scale_mm in scales_mm:
        contrasts = _compute_contrasts(scan, centers, scale_mm) * priors[*centers.T]
        maxima = [contrasts[side].max(initial=0) for side in (is_left, ~is_left)]
        side_contrasts = np.maximum(side_contrasts, maxima)
        if weight := float(np.interp(max(maxima), contrast_range, (0, 1))):
            blob = _measure_blob(scan, centers[contrasts.argmax()], scale_mm, weight)
            largest = max(largest, blob, key=lambda found: found.log_volume)
    return BlobSummary(largest, float(side_contrasts.max()), float(np.ptp(side_contrasts)))


def _compute_contrasts(scan: Scan, centers: NDArray[np.intp], scale_mm: float) -> Floats:
    sigmas = scale_mm / scan.grid.spacing_mm[::-1]
    smooth = ndimage.gaussian_filter(scan.voxels, sigmas, mode="nearest", truncate=3)
    hessians = _compute_hessians(smooth, centers) * np.outer(sigmas, sigmas)
    is_concave = (hessians.diagonal(axis1=1, axis2=2) < 0).all(axis=1)
    contrasts = np.zeros(len(centers), np.float32)
    contrasts[is_concave] = -np.linalg.eigvalsh(hessians[is_concave])[:, -1] / _SPHERE_RESPONSE
    return contrasts


def _compute_hessians(values: Floats, centers: NDArray[np.intp]) -> Floats:
    """Return the central second differences at each of `centers`, indexed [center, axis, axis]."""
    padded = np.pad(values, 1, "edge")
    indices = np.ravel_multi_index(tuple(centers.T + 1), padded.shape)
    strides = (padded.shape[1] * padded.shape[2], padded.shape[2], 1)
    doubled = 2 * padded.take(indices)

    def compute_difference(stride: int) -> Floats:
        difference: Floats = padded.take(indices + stride) + padded.take(indices - stride) - doubled
        return difference

    hessians = np.empty((len(centers), 3, 3), np.float32)
    for row, stride in enumerate(strides):
        hessians[:, row, row] = compute_difference(stride)
        for column, other in enumerate(strides[:row]):
            mixed = (compute_difference(stride + other) - compute_difference(stride - other)) / 4
            hessians[:, row, column] = mixed
            hessians[:, column, row] = mixed
    return hessians


def _measure_blob(scan: Scan, center: NDArray[np.intp], scale_mm: float, weight: float) -> Blob:
    """Segment the blob at half of its height above the background."""
    spacing_mm = scan.grid.spacing_mm[::-1]
    reach_mm = _REACH_SCALES * scale_mm
    radii = np.ceil(reach_mm / spacing_mm).astype(int)
    starts = np.maximum(center - radii, 0)
    box = tuple(map(slice, starts, center + radii + 1, strict=True))
    values = scan.voxels[box]
    offsets = np.moveaxis(np.indices(values.shape), 0, -1) + starts - center
    distances_mm = np.linalg.norm(offsets * spacing_mm, axis=-1)
    core = np.quantile(values[distances_mm <= scale_mm], _CORE_QUANTILE)
    threshold = (core + np.quantile(values, _BACKGROUND_QUANTILE)) / 2
    mask = np.zeros(scan.voxels.shape, bool)
    region = components((values >= threshold) & (distances_mm <= reach_mm))
    if not region.any():
        return Blob(mask)
    region = ndimage.binary_fill_holes(region)  # a necrotic center does not enhance
    mask[box] = region
    depths_mm = ndimage.distance_transform_edt(np.pad(region, 1), spacing_mm)
    return Blob(
        mask,
        log_volume=weight * float(np.log1p(region.sum() * scan.grid.voxel_ml)),
        thickness_mm=weight * 2 * float(depths_mm.max()),
        intensity=weight * float(np.median(values[region])),
    )
