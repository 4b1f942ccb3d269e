"""Finding and opening a DICOM SEG or RTSTRUCT, which the code for image series cannot read."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import pydicom
from pydicom import Dataset
from pydicom.dataelem import RawDataElement

from oncofed_client.dicom.folder import Listing
from oncofed_client.dicom.frames import Header, open_dicom_file
from oncofed_client.findings import Finding, UnusableImageError
from oncofed_client.radiology.mask_files.checks import References
from oncofed_client.radiology.mask_files.dicom_seg import list_segments, read_segments
from oncofed_client.radiology.mask_files.rtstruct import list_structures, rasterize_structures
from oncofed_client.radiology.mask_files.selection import (
    Segment,
    check_one_kind,
    match_segments,
    select_segments,
)
from oncofed_client.radiology.scan import Grid, Scan

MASK_MODALITIES = ("SEG", "RTSTRUCT")
_UNDEFINED_LENGTH = 0xFFFFFFFF
_MAX_LISTED = 6


@dataclass(frozen=True)
class DicomMask:
    path: Path
    header: Header
    selector: str  # the names or numbers of segments

    @property
    def needs_reference(self) -> bool:
        """Whether it has contours, and so no grid of its own."""
        return self.header.modality == "RTSTRUCT"

    def list_files(self) -> list[Path]:
        return [self.path]

    def list_segments(self) -> list[Segment]:
        with self._open() as dataset:
            return self._list_segments(dataset)

    def read_references(self) -> References:
        with self._open() as dataset:
            structures = dataset.get("StructureSetROISequence") or ()
            frames = {item.get("ReferencedFrameOfReferenceUID") for item in structures}
            series = [*(dataset.get("ReferencedSeriesSequence") or ())]
            for frame in dataset.get("ReferencedFrameOfReferenceSequence") or ():
                for study in frame.get("RTReferencedStudySequence") or ():
                    series += study.get("RTReferencedSeriesSequence") or ()
            return References(
                self.header.study_uid,
                set(filter(None, frames)) or set(filter(None, [self.header.frame_of_reference])),
                set(filter(None, (item.get("SeriesInstanceUID") for item in series))),
            )

    def read(self, reference: Grid | None) -> tuple[Scan, list[Finding]]:
        with self._open() as dataset:
            segments, findings = select_segments(self._list_segments(dataset), self.selector)
            if not self.needs_reference:
                return read_segments(dataset, segments), findings
            if reference is None:
                raise UnusableImageError("an RTSTRUCT has no voxels without its image series")
            findings += [] if self.selector else check_one_kind(segments)
            return rasterize_structures(dataset, segments, reference), findings

    def _list_segments(self, dataset: Dataset) -> list[Segment]:
        return list_structures(dataset) if self.needs_reference else list_segments(dataset)

    @contextmanager
    def _open(self) -> Iterator[Dataset]:
        """Also translates the block's exceptions, since pydicom parses an element on access."""
        try:
            with open_dicom_file(str(self.path)) as file, warnings.catch_warnings(action="ignore"):
                dataset = pydicom.dcmread(file, force=True)
                if any(map(_is_truncated, dataset.elements())):
                    raise UnusableImageError("the file is cut short")
                yield dataset
        except UnusableImageError:
            raise
        except Exception as error:  # a damaged file can make pydicom or highdicom raise anything
            raise UnusableImageError(
                f"the {self.header.modality} is damaged or invalid ({error!s:.200}); "
                "export it again, or as NIfTI"
            ) from None


def find_dicom_mask(
    listing: Listing, selector: str, *, is_file: bool, prefers_image: bool
) -> DicomMask | None:
    """Return the SEG or RTSTRUCT that is meant, or None if an image series is.

    `selector` is a series' id, UID or number, or else the names of segments. Where the path is a
    file, a number is a segment's. `prefers_image` decides where `selector` is empty.
    """
    named = listing.by_selector.get(selector.lower(), [])
    if is_file and selector:
        named = [own for own in named if selector != own.header.series_number]
    candidates = named or listing.series
    images = [own for own in candidates if own.header.modality not in MASK_MODALITIES]
    if prefers_image and named and any(not own.problem for own in images):
        return None
    masks = [
        DicomMask(Path(path), header, "" if named else selector)
        for path, header in {
            frame.path: frame.header
            for series in candidates
            if series.header.modality in MASK_MODALITIES
            for frame in series.frames
        }.items()
    ]
    if len(masks) > 1 and not named:
        masks = [own for own in masks if match_segments(own.list_segments(), selector)] or masks
    if len(masks) > 1:
        names = ", ".join(str(own.path) for own in masks[:_MAX_LISTED])
        raise UnusableImageError(
            f"{len(masks)} SEG or RTSTRUCT files could be meant, such as {names}. Give one's path"
        )
    return masks[0] if masks else None


def _is_truncated(element: object) -> bool:
    """pydicom keeps the start of an element that the end of the file cuts, without an error."""
    if not isinstance(element, RawDataElement) or element.length == _UNDEFINED_LENGTH:
        return False
    return len(element.value or b"") < element.length
