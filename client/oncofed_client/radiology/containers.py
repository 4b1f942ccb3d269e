"""What a NIfTI, NRRD or MetaImage reader gives: one or more volumes on one grid."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, Protocol

from numpy.typing import NDArray

from oncofed_client.findings import Finding
from oncofed_client.radiology.scan import Grid

NO_ORIENTATION = "no orientation"
AMBIGUOUS_GEOMETRY = "ambiguous geometry"
DAMAGED = "the file is damaged or unreadable"


class LayerSegment(NamedTuple):
    """A named segment of a 3D Slicer segmentation."""

    name: str
    layer: int  # the volume's index
    label_value: int | None  # None where the segment has its layer to itself


class Container(Protocol):
    """A file whose header has been read."""

    grid: Grid
    volume_count: int  # phases or layers
    findings: list[Finding]  # about its geometry
    segments: list[LayerSegment]

    def read_volumes(self, indices: Sequence[int]) -> Iterator[NDArray[Any]]:
        """Yield the [z, y, x] voxels of the volumes at the ascending `indices`."""


def report_no_orientation(cause: str) -> Finding:
    text = f"{cause}, so left, right, front and back are a guess; convert the DICOM series again"
    return Finding(NO_ORIENTATION, text)
