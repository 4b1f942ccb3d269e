"""The lung-nodule recipe: a crop around one nodule, ready-cut or cut here from a full scan."""

import numpy as np
from scipy import ndimage

from oncofed_client.findings import Finding, UnusableImageError
from oncofed_client.radiology.ct_artifacts import metal, require_hounsfield_units
from oncofed_client.radiology.measurements.nodule import measure_nodule
from oncofed_client.radiology.nodule_extent import check_in_lung, nodule_at
from oncofed_client.radiology.picture import picture
from oncofed_client.radiology.resampling import resample, resample_mask
from oncofed_client.radiology.scan import HU_RANGE, Box, Grid, Scan
from oncofed_client.radiology.segmentation.morphology import components
from oncofed_client.radiology.volume import Inputs, Processed, Volume

# Fixed, not each crop's own mean and spread: those would erase how dense the nodule is.
HU_CENTRE = -300
HU_SCALE = 400
MAX_CROP_MM = 150
# As the public LIDC crops are cut, so that both kinds of case look alike to the network.
_CROP_OVER_NODULE = 1.27
_MIN_CROP_MM = (30, 30, 0)


def process_nodule(inputs: Inputs) -> Processed:
    """Resized rather than padded, since padding would tell the network the crop's depth."""
    (scan,) = (scan.turned() for scan in inputs.scans.values())
    if is_full_scan := scan.grid.extent_mm[:2].max() > MAX_CROP_MM:
        require_hounsfield_units(scan)
    mask = inputs.mask
    findings: list[Finding] = []
    if mask is None and inputs.point_mm:
        mask = nodule_at(scan, inputs.point_mm)
        findings += check_in_lung(scan, mask) if is_full_scan else []
    if mask is not None:
        scan, about_mask = _cut(scan, mask)
        findings += about_mask
    if (width_mm := scan.grid.extent_mm[:2].max()) > MAX_CROP_MM:
        raise UnusableImageError(
            f"it is {width_mm:.0f} mm wide, and a crop is at most {MAX_CROP_MM}. For a full scan, "
            "give one nodule's mask or its x_mm, y_mm and z_mm"
        )
    low, high = scan.voxels.min(), scan.voxels.max()
    if not low < -50 or low == high:
        raise UnusableImageError(
            f"its values, {low:g} to {high:g}, are not those of lung in Hounsfield units"
        )
    crop = resample(scan, scan.grid.part(0, scan.grid.size, inputs.size), clip=HU_RANGE)
    scaled, everywhere = (crop.voxels - HU_CENTRE) / HU_SCALE, np.ones(crop.voxels.shape, bool)
    measurements = measure_nodule(scan) if inputs.version > 1 else None
    volume = Volume(scaled[None], everywhere, crop.grid.extent_mm.astype(np.float32), measurements)
    return Processed(volume, [*findings, *metal(scan)], picture([crop], mask, HU_RANGE), mask)


def _cut(scan: Scan, mask: Scan) -> tuple[Scan, list[Finding]]:
    if not mask.voxels.any():
        raise UnusableImageError("the mask is empty")
    marked = mask.turned().occupied()
    corners = scan.grid.index(marked.corners_mm())
    low, high = corners.min(axis=0), corners.max(axis=0)
    count = np.maximum((high - low) * _CROP_OVER_NODULE, _MIN_CROP_MM / scan.grid.spacing_mm)
    start = np.maximum(np.rint((low + high - count) / 2 + 0.5), 0).astype(int)
    end = np.minimum(np.rint((low + high + count) / 2 + 0.5), scan.grid.size).astype(int)
    if (end <= start).any():
        raise UnusableImageError("the mask lies outside the scan")
    x, y, z = map(slice, start, end, strict=True)
    crop = Scan(scan.voxels[z, y, x], scan.grid.part(start, end - start))
    return crop, _mask_findings(mask, marked, scan.grid, (low, high))


def _mask_findings(mask: Scan, marked: Grid, grid: Grid, box: Box) -> list[Finding]:
    findings = []
    if (box[0] < -1).any() or (box[1] > grid.size).any():
        findings.append(Finding("coverage", "the scan cuts off part of the nodule"))
    joined = ndimage.binary_dilation(resample_mask(mask, marked.thinned(1)).voxels)
    if ndimage.label(components(joined, share=0.1))[1] > 1:
        findings.append(Finding("segmentation", "the mask marks several nodules; give each a row"))
    return findings
