"""From a manifest's cell to a scan, whatever the format."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from oncofed_client.dicom.folder import Listing, choose_series, list_series
from oncofed_client.dicom.frames import Header
from oncofed_client.dicom.series import Series
from oncofed_client.dicom.stack import assemble, stack_findings
from oncofed_client.findings import Finding, UnusableImageError
from oncofed_client.radiology.mask_files.checks import References, check_references
from oncofed_client.radiology.mask_files.dicom_masks import (
    MASK_MODALITIES,
    DicomMask,
    find_dicom_mask,
)
from oncofed_client.radiology.scan import Grid, Scan
from oncofed_client.radiology.volume_files import VolumeFile, find_volume_file, is_volume_file
from oncofed_client.source import Location
from oncofed_common.hashing import digest, file_hash

IDENTIFYING_HEADERS = "identifying headers"
_HU_NAMES = ("", "HU", "US", "HOUNSFIELD UNITS")  # US is "unspecified"


@dataclass(frozen=True)
class StoredScan:
    """A scan or mask that has been found but not yet decoded."""

    content: VolumeFile | DicomMask | Series
    findings: tuple[Finding, ...] = ()  # about its headers and the folder that it lies in

    @property
    def header(self) -> Header | None:
        return None if isinstance(self.content, VolumeFile) else self.content.header

    @property
    def patient_id(self) -> str:
        return self.header.patient_id if self.header else ""

    def read(self, reference: Grid | None = None) -> tuple[Scan, list[Finding]]:
        """An RTSTRUCT's contours are rasterized on `reference`."""
        if isinstance(self.content, VolumeFile):
            return self.content.read()
        if isinstance(self.content, DicomMask):
            return self.content.read(reference)
        return assemble(self.content), stack_findings(self.content)

    def check_drawn_on(self, scan: StoredScan) -> list[Finding]:
        """Compare this mask's DICOM identifiers with those of `scan`, where both have any."""
        if isinstance(self.content, VolumeFile) or scan.header is None:
            return []
        if isinstance(self.content, DicomMask):
            return check_references(self.content.read_references(), scan.header)
        header = self.content.header
        references = References(header.study_uid, {header.frame_of_reference} - {""}, set())
        return check_references(references, scan.header)

    def digest(self) -> bytes:
        """Of the content alone, so that files can be moved and renamed."""
        try:
            if not isinstance(self.content, Series):
                return digest(self.content.selector, *map(file_hash, self.content.list_files()))
            frames = (*self.content.frames, *self.content.duplicates)
            hashes = {path: file_hash(Path(path)) for path in {frame.path for frame in frames}}
        except OSError as error:
            raise UnusableImageError(f"a file cannot be read ({error.strerror})") from None
        return digest(*(f"{hashes[frame.path]}/{frame.number}" for frame in frames))


def find_scan(
    location: Location,
    modality: str | None,
    list_folder: Callable[[Path], Listing] = list_series,
    *,
    is_mask: bool = False,
) -> StoredScan:
    """Without a `modality`, the result can also be a SEG or an RTSTRUCT. `is_mask` prefers one to
    the image series beside it, and joins a volume file's layers."""
    path, selector = location.path, location.series
    if not location.exists():
        raise UnusableImageError("the file does not exist")
    if is_volume_file(path):
        return StoredScan(VolumeFile(path, selector, modality, is_mask))
    if not path.is_dir() and not path.is_file():
        raise UnusableImageError("it is neither a file nor a folder")
    is_dicomdir = path.name.upper() == "DICOMDIR"
    listing = list_folder(path.parent if is_dicomdir else path)
    if not listing.series and not listing.damaged:
        return StoredScan(VolumeFile(find_volume_file(path), selector, modality, is_mask))
    is_file = path.is_file() and not is_dicomdir
    if modality is None and (
        mask := find_dicom_mask(listing, selector, is_file=is_file, prefers_image=not is_mask)
    ):
        return StoredScan(mask, tuple(_header_findings(listing.by_file[str(mask.path)])))
    if is_file and [len(series.frames) for series in listing.series] == [1]:
        listing = list_folder(path.parent)  # one slice stands for its series
        selector = own.id if (own := listing.by_file.get(str(path))) else selector
    series = choose_series(listing, selector, modality)
    return StoredScan(series, (*_header_findings(series), *_damage_findings(series, listing)))


def find_referenced_series(mask: DicomMask, directory: Path) -> StoredScan | None:
    """Return the series under `directory` that `mask` was drawn on, if exactly one fits."""
    references = mask.read_references()
    volumes = [
        series
        for series in list_series(directory).series
        if not series.problem and series.header.modality not in MASK_MODALITIES
    ]
    fitting = [own for own in volumes if own.header.series_uid in references.series_uids] or [
        own
        for own in volumes
        if own.header.frame_of_reference in references.frame_of_reference_uids
    ]
    return StoredScan(fitting[0]) if len(fitting) == 1 else None


def _header_findings(series: Series) -> list[Finding]:
    details, findings = {frame.details for frame in series.frames}, []
    if keywords := sorted({keyword for found in details for keyword in found.identifiers}):
        text = f"{', '.join(keywords)} (headers are not copied to the cache)"
        findings.append(Finding(IDENTIFYING_HEADERS, text, holds=False))
    if any(found.declares_burned_in_text for found in details):
        findings.append(Finding("burned-in text", "the header declares it"))
    unit = series.details.rescale_type
    if series.header.modality == "CT" and unit.upper() not in _HU_NAMES:
        findings.append(Finding("not HU", f"the header gives the unit as '{unit}'"))
    return findings


def _damage_findings(series: Series, listing: Listing) -> list[Finding]:
    if not listing.damaged:
        return []
    folders = sorted({Path(frame.path).parent for frame in series.frames})
    beside = [damage for folder in folders if (damage := listing.damage_by_folder.get(folder))]
    if not beside:
        return []
    count = sum(len(damage.files) for damage in beside)
    text = f"{count} beside the series cannot be read, such as {beside[0].files[0].name}"
    # A file that may be another patient's must not decide whether this one is used.
    holds = any(series.header.series_uid.encode() in damage.uids for damage in beside)
    return [Finding("corrupt files", text, holds)]
