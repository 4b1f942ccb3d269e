"""DICOM Segmentation objects, with highdicom. A slice without a frame is empty (PS3.3 A.51)."""

from collections.abc import Sequence

import numpy as np
from pydicom import Dataset

from oncofed_client.dicom.series import SAME_POSITION_MM
from oncofed_client.findings import UnusableImageError
from oncofed_client.radiology.affines import build_grid
from oncofed_client.radiology.mask_files.selection import Segment
from oncofed_client.radiology.scan import Scan

_POSITION_TOLERANCE = 0.2  # of the slice spacing


def list_segments(dataset: Dataset) -> list[Segment]:
    """Segment 0 and the padding value are a label map's background."""
    return [
        Segment(int(item.SegmentNumber), str(item.get("SegmentLabel") or "").strip())
        for item in dataset.SegmentSequence
        if item.SegmentNumber not in (0, dataset.get("PixelPaddingValue"))
    ]


def read_segments(dataset: Dataset, segments: Sequence[Segment]) -> Scan:
    """Return the union of `segments`. A fractional segment counts from half its maximum."""
    from highdicom.seg.sop import Segmentation  # slow to import

    _set_slice_spacing(dataset)
    segmentation = Segmentation.from_dataset(dataset, copy=False)
    geometry = segmentation.get_volume_geometry(
        rtol=_POSITION_TOLERANCE, allow_missing_positions=True
    )
    if geometry is None:
        raise UnusableImageError("its frames are not on one regular grid; export it as NIfTI")
    depth, height, width = geometry.spatial_shape
    grid = build_grid((width, height, depth), geometry.affine[:, [2, 1, 0, 3]])
    union = np.zeros(geometry.spatial_shape, bool)
    numbers = sorted({segment.number for segment in segments})
    if dataset.SegmentationType == "FRACTIONAL":
        for number in numbers:
            volume = segmentation.get_volume(
                segment_numbers=[number], rescale_fractional=False, rtol=_POSITION_TOLERANCE
            )
            union |= volume.array[..., 0] >= dataset.MaximumFractionalValue / 2
    else:
        volume = segmentation.get_volume(
            segment_numbers=numbers,
            combine_segments=True,
            skip_overlap_checks=True,
            rtol=_POSITION_TOLERANCE,
        )
        for index, labels in enumerate(volume.array):  # a label map keeps unselected segments
            union[index] = np.isin(labels, numbers)
    return Scan(union, grid)


def _set_slice_spacing(dataset: Dataset) -> None:
    """Write the spacing that fits the frames' positions to SpacingBetweenSlices.

    The stated value can be rounded or absent. highdicom would then refuse the file, or take the
    distance between two separate lesions for the thickness of a slice.
    """
    per_frame = dataset.PerFrameFunctionalGroupsSequence
    groups = [*dataset.SharedFunctionalGroupsSequence, *per_frame]

    def get_items(macro: str) -> list[Dataset]:
        return [group[macro][0] for group in groups if group.get(macro)]

    orientations = get_items("PlaneOrientationSequence")
    if not orientations:
        raise UnusableImageError("its frames have no position in the patient; export it as NIfTI")
    normal = np.cross(*np.reshape(np.array(orientations[0].ImageOrientationPatient, float), (2, 3)))
    positions = [item.ImagePositionPatient for item in get_items("PlanePositionSequence")]
    gaps = np.diff(np.sort(np.array(positions, float) @ normal))
    gaps = gaps[gaps > SAME_POSITION_MM]
    measures = get_items("PixelMeasuresSequence")
    stated = measures[0].get("SpacingBetweenSlices") or measures[0].get("SliceThickness")
    spacing_mm = abs(float(stated or gaps.min()))
    step_count = 0
    total_mm = 0.0
    for gap in np.sort(gaps):  # short gaps first: they refine the estimate that counts long ones
        steps = gap / spacing_mm
        step_count += round(steps) if step_count else max(int(steps + _POSITION_TOLERANCE), 1)
        total_mm += gap
        spacing_mm = total_mm / step_count
    for item in measures:
        item.SpacingBetweenSlices = f"{spacing_mm:.10g}"
