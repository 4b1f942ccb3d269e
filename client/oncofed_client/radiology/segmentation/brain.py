"""The brain mask of recipe version 2: the union of a learned mask over all sequences."""

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

from oncofed_client.findings import Finding
from oncofed_client.radiology.picture import render_slice
from oncofed_client.radiology.resampling import resample
from oncofed_client.radiology.scan import Grid, Scan
from oncofed_client.radiology.segmentation.deepbet import predict_brain_probability
from oncofed_client.radiology.segmentation.morphology import Mask, components, dilated
from oncofed_common.arrays import Floats

SPACING_MM = 2
_NETWORK_SIZE = (96, 96, 96)
_PADDING_MM = 8  # the network ends a brain early at the edge of its input
_MARGIN_MM = 2
_VOLUME_RANGE_ML = (750, 3000)  # half and twice an adult's intracranial volume
_CUT_INSET_MM = 4  # the outermost voxels are blurred with the zeros beyond them
_MAX_CUT_AREA = 0.65  # of the widest cross-section: an ellipsoid cut there loses about a tenth


def segment_brain(scans: dict[str, Scan]) -> Mask:
    """Return what any sequence shows as brain: a tumor may look like fluid on one of them."""
    probability = np.max([_predict_probability(scan) for scan in scans.values()], axis=0)
    brain = ndimage.binary_fill_holes(components(probability > 0.5))
    return dilated(brain, _MARGIN_MM / SPACING_MM)


def check_brain(
    mask: Scan, reference: Scan, volume_range_ml: tuple[int, int] = _VOLUME_RANGE_ML
) -> list[Finding]:
    """Report a mask that cannot be a brain, and a brain that the scan's data ends inside."""
    findings = []
    volume_ml = mask.voxels.sum() * mask.grid.voxel_ml
    if not volume_range_ml[0] <= volume_ml <= volume_range_ml[1]:
        text = f"the brain comes to {volume_ml:.0f} ml; if the mask fits, check the voxel size"
        findings.append(Finding("segmentation", text, evidence=_render_widest(mask, reference, 0)))
    for axis in range(3):
        if _measure_cut_area(mask.voxels, reference, axis) > _MAX_CUT_AREA:
            evidence = _render_widest(mask, reference, 1 if axis == 0 else 0)
            text = "the scan cuts off part of the brain"
            return [*findings, Finding("coverage", text, evidence=evidence)]
    return findings


def _measure_cut_area(mask: Mask, reference: Scan, axis: int) -> float:
    """Return the brain's cross-section where the data ends on `axis`, relative to its widest.

    Zero-filled slices at either end are no data.
    """
    areas = _count_per_slice(mask, axis)
    first, last = np.flatnonzero(_count_per_slice(reference.voxels != 0, axis))[[0, -1]]
    inset = min(round(_CUT_INSET_MM / reference.grid.spacing_mm[2 - axis]), last - first)
    return float(max(areas[first + inset], areas[last - inset]) / areas.max())


def _count_per_slice(mask: Mask, axis: int) -> NDArray[np.intp]:
    counts: NDArray[np.intp] = mask.sum(axis=tuple(other for other in range(3) if other != axis))
    return counts


def _render_widest(mask: Scan, reference: Scan, axis: int) -> bytes:
    return render_slice(reference, int(_count_per_slice(mask.voxels, axis).argmax()), axis=axis)


def _predict_probability(scan: Scan) -> Floats:
    low, high = scan.grid.bounds()
    grid = Grid.ras((low - _PADDING_MM, high + _PADDING_MM), _NETWORK_SIZE)
    probability = predict_brain_probability(resample(scan, grid).voxels)
    return resample(Scan(probability, grid), scan.grid).voxels
