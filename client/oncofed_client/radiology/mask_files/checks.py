"""Whether the mask that a site gives was drawn on the case's scan, judged by geometry alone."""

from collections.abc import Collection
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from oncofed_client.dicom.frames import Header
from oncofed_client.findings import Finding, UnusableImageError
from oncofed_client.radiology.affines import get_corner_indices
from oncofed_client.radiology.geometry_checks import has_identity_affine, is_same_grid
from oncofed_client.radiology.scan import Grid, Scan

_MASK_GEOMETRY = "mask geometry"
_MAX_LABELS = 200
_MIN_SHARE_IN_SCAN = 0.9


class References(NamedTuple):
    """What a DICOM mask's header says of the images that it was drawn on."""

    study_uid: str
    frame_of_reference_uids: set[str]
    series_uids: set[str]


def require_labels(voxels: NDArray[Any]) -> None:
    if voxels.dtype != bool and len(np.unique(voxels[:, ::4, ::4])) > _MAX_LABELS:
        raise UnusableImageError("the mask is an image or a probability map, not labels")


def check_mask_geometry(mask: Scan, reference: Grid, grids: Collection[Grid]) -> list[Finding]:
    """`grids` are those of all the case's sequences, `reference` among them."""
    if not any(is_same_grid(mask.grid, grid) for grid in grids):
        advice = "save it with the scan's header"
        if has_identity_affine(mask.grid) and not has_identity_affine(reference):
            text = f"the mask has an identity affine, which the scan has not; {advice}"
            return [Finding(_MASK_GEOMETRY, text)]
        if any(sorted(mask.grid.size) == sorted(grid.size) for grid in grids):
            text = f"the mask has the scan's array shape, but another affine; {advice}"
            return [Finding(_MASK_GEOMETRY, text)]
    if (share := _measure_share_inside(mask, reference)) < _MIN_SHARE_IN_SCAN:
        text = f"only {share:.0%} of the mask is within the scan; check that it is this scan's"
        return [Finding(_MASK_GEOMETRY, text)]
    return []


def check_references(mask: References, scan: Header) -> list[Finding]:
    """Coordinates are comparable only within one Frame of Reference (PS3.3 C.7.4.1).

    A de-identifier can blank that UID or make it constant, so the study is compared as well.
    """
    frame_uids = mask.frame_of_reference_uids
    if frame_uids and scan.frame_of_reference not in ("", *frame_uids):
        cause = "has another Frame of Reference UID than the scan"
    elif (
        mask.series_uids
        and scan.series_uid not in ("", *mask.series_uids)
        and scan.study_uid not in ("", mask.study_uid)
    ):
        cause = "references a series of another study"
    else:
        return []
    return [Finding(_MASK_GEOMETRY, f"the mask {cause}; give the scan that it was drawn on")]


def _measure_share_inside(mask: Scan, grid: Grid) -> float:
    """Return the share of the mask's voxel centers that are within `grid`, or 1 if it is empty."""

    def is_inside(indices: NDArray[Any]) -> NDArray[np.bool_]:
        offsets = grid.index(mask.grid.position_mm(indices)) - (np.array(grid.size) - 1) / 2
        inside: NDArray[np.bool_] = (abs(offsets) <= np.array(grid.size) / 2).all(axis=1)
        return inside

    if is_inside(get_corner_indices(mask.grid.size)[:, :3]).all() or not mask.voxels.any():
        return 1.0
    inside_count = 0
    for depth, plane in enumerate(mask.voxels):
        rows, columns = np.nonzero(plane)
        inside_count += int(is_inside(np.c_[columns, rows, np.full(len(rows), depth)]).sum())
    return float(inside_count / np.count_nonzero(mask.voxels))
