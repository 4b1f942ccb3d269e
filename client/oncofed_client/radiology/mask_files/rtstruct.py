"""DICOM RT Structure Sets. A voxel is in the mask if its center is inside or on a contour."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import pairwise

import numpy as np
import shapely
from pydicom import Dataset

from oncofed_client.dicom.series import SAME_POSITION_MM
from oncofed_client.findings import UnusableImageError
from oncofed_client.radiology.mask_files.selection import Segment
from oncofed_client.radiology.scan import Grid, Scan
from oncofed_client.radiology.segmentation.morphology import Mask
from oncofed_common.arrays import Doubles

_XOR = "CLOSEDPLANAR_XOR"
_CLOSED_TYPES = ("CLOSED_PLANAR", _XOR)
_NON_TARGET_TYPES = ("EXTERNAL", "SUPPORT", "FIXATION", "BOLUS", "DOSE_REGION", "CONTROL")
_PLANARITY_MM = 0.25  # how far apart along the normal one contour's points may be
_MAX_SLICE_GAP_MM = 10  # contours further apart are separate lesions, not successive slices
_BOUNDARY_VOXELS = 0.02  # some tools trace voxel centers, and round the coordinates


def list_structures(dataset: Dataset) -> list[Segment]:
    """Return those that enclose a volume, and so no point or empty structure."""
    contours = _get_closed_contours(dataset)
    non_targets = {
        item.get("ReferencedROINumber")
        for item in dataset.get("RTROIObservationsSequence") or ()
        if item.get("RTROIInterpretedType") in _NON_TARGET_TYPES
    }
    return [
        Segment(number, str(item.get("ROIName") or "").strip(), number in non_targets)
        for item in dataset.StructureSetROISequence
        if contours[number := int(item.ROINumber)]
    ]


def rasterize_structures(dataset: Dataset, structures: Sequence[Segment], reference: Grid) -> Scan:
    """Return the union of `structures`, on the voxels of `reference` if the contours are parallel
    to one of its planes."""
    contours = _get_closed_contours(dataset)
    outlines = [list(map(_read_points, contours[own.number])) for own in structures]
    grid = _choose_grid([points for own in outlines for points in own], reference)
    voxels = np.zeros(grid.size[::-1], bool)
    for structure, own in zip(structures, outlines, strict=True):
        is_xor = contours[structure.number][0].ContourGeometricType == _XOR
        _fill_structure(voxels, grid, list(map(grid.index, own)), is_xor=is_xor)
    return Scan(voxels, grid)


def _get_closed_contours(dataset: Dataset) -> defaultdict[int, list[Dataset]]:
    contours = defaultdict(list)
    for roi in dataset.ROIContourSequence:
        for item in roi.get("ContourSequence") or ():
            if item.ContourGeometricType in _CLOSED_TYPES:
                contours[int(roi.ReferencedROINumber)].append(item)
    return contours


def _read_points(contour: Dataset) -> Doubles:
    """Parse the raw bytes: pydicom builds an object per number, and leaves over 64 KiB unparsed."""
    text = contour.get_item("ContourData").value.rstrip(b"\0 ")
    points_mm = np.array(text.split(b"\\"), float).reshape(-1, 3)
    if not np.isfinite(points_mm).all():
        raise UnusableImageError("a contour has coordinates that are not finite")
    return points_mm


def _choose_grid(outlines: list[Doubles], reference: Grid) -> Grid:
    """Return a grid around `outlines` whose slices are parallel to them."""

    def are_planar(normal: Doubles) -> bool:
        return all(np.ptp(points @ normal) <= _PLANARITY_MM for points in outlines)

    for order in ([0, 1, 2], [2, 0, 1], [1, 2, 0]):
        directions = reference.directions[:, order]
        spacing_mm = reference.spacing_mm[order]
        if are_planar(directions[:, 2]):
            break
    else:  # drawn on another series of the study
        centered = np.concatenate([points - points.mean(axis=0) for points in outlines])
        directions = np.linalg.svd(centered, full_matrices=False).Vh.T
        spacing_mm = np.full(3, reference.spacing_mm.min())
        if not are_planar(directions[:, 2]):
            raise UnusableImageError("its contours are not in parallel planes; export it as NIfTI")
    lattice = Grid((1, 1, 1), spacing_mm, reference.origin_mm, directions)
    indices = lattice.index(np.concatenate(outlines))
    margin = np.array([1, 1, _MAX_SLICE_GAP_MM / 2 / spacing_mm[2]])
    start = np.floor(indices.min(axis=0) - margin)
    return lattice.part(start, np.ceil(indices.max(axis=0) + margin) - start + 1)


def _fill_structure(voxels: Mask, grid: Grid, outlines: list[Doubles], *, is_xor: bool) -> None:
    """Add one structure to `voxels`. `outlines` are in the voxel indices of `grid`."""
    outlines = sorted(outlines, key=lambda points: points[:, 2].mean())
    depths = np.array([points[:, 2].mean() for points in outlines])
    slice_mm = grid.spacing_mm[2]
    starts = np.flatnonzero(np.diff(depths, prepend=-np.inf) * slice_mm > SAME_POSITION_MM)
    slabs = _get_slabs(depths[starts], _MAX_SLICE_GAP_MM / slice_mm)
    for (start, end), slab in zip(pairwise([*starts, len(outlines)]), slabs, strict=True):
        region = _combine_outlines(outlines[start:end], is_xor=is_xor)
        if region.is_empty:
            continue
        left, top, right, bottom = np.ceil(region.bounds).astype(int)
        rows, columns = np.ogrid[top:bottom, left:right]
        voxels[slab, top:bottom, left:right] |= shapely.intersects_xy(region, columns, rows)


def _get_slabs(depths: Doubles, max_gap: float) -> list[slice]:
    """Return the grid's slices that each contour plane stands for.

    The contours may have been drawn on thicker slices than the grid's. A gap that equals a
    neighboring gap is taken for that thickness, and any other for empty space.
    """
    gaps = np.diff(depths)
    equals_next = np.isclose(gaps[:-1], gaps[1:], rtol=0.1) & (gaps[1:] <= 1.01 * max_gap)
    is_step = np.zeros(len(gaps), bool)
    is_step[:-1] |= equals_next
    is_step[1:] |= equals_next
    steps = np.pad(np.where(is_step, gaps, 0), 1)
    slabs = []
    for depth, below, above in zip(depths, steps[:-1], steps[1:], strict=True):
        nearest = round(depth)
        first = int(np.ceil(depth - (below or above) / 2 - 0.01))
        end = int(np.ceil(depth + (above or below) / 2 - 0.01))
        slabs.append(slice(max(min(first, nearest), 0), max(end, nearest + 1)))
    return slabs


def _combine_outlines(outlines: list[Doubles], *, is_xor: bool) -> shapely.Geometry:
    """Return the region of one plane. A contour inside another is a hole (PS3.3 C.8.8.6.3)."""
    polygons = [
        shapely.make_valid(shapely.Polygon(points[:, :2]), method="structure", keep_collapsed=False)
        for points in {points.tobytes(): points for points in outlines}.values()  # no duplicates
        if len(points) > 2
    ]
    region = shapely.Polygon()
    for polygon in sorted(polygons, key=shapely.area, reverse=True):
        is_hole = is_xor or region.covers(polygon)
        region = region.symmetric_difference(polygon) if is_hole else region.union(polygon)
    region = region.buffer(_BOUNDARY_VOXELS, quad_segs=1)
    shapely.prepare(region)
    return region
