"""`oncofed convert`."""

from pathlib import Path

from oncofed.outputs import require_new_file
from oncofed.terminal import plain_console, printable
from oncofed_client.findings import STAYS_IN_HOSPITAL, Finding, UnusableImageError
from oncofed_client.preparation.case_mask import CaseMask
from oncofed_client.radiology.geometry_checks import check_scan_geometry
from oncofed_client.radiology.mask_files.checks import check_mask_geometry, require_labels
from oncofed_client.radiology.mask_files.dicom_masks import DicomMask
from oncofed_client.radiology.reading import (
    IDENTIFYING_HEADERS,
    StoredScan,
    find_referenced_series,
    find_scan,
)
from oncofed_client.radiology.scan import Scan
from oncofed_client.radiology.volume_files import NIFTI_SUFFIXES, write_nifti
from oncofed_client.source import Location
from oncofed_common.errors import InputError


def convert_series(source: str, out: Path, *, reference: str | None, overwrite: bool) -> None:
    location = Location.of(source, Path())
    if not out.name.lower().endswith(NIFTI_SUFFIXES):
        raise InputError(f"{out} is refused. End its name in {' or '.join(NIFTI_SUFFIXES)}.")
    for text in filter(None, (source, reference)):
        require_new_file(out, Location.of(text, Path()).path, overwrite=overwrite)
    try:
        stored = find_scan(location, modality=None, is_mask=reference is not None)
        if reference_scan := _find_reference(stored, location, reference):
            scan, findings = _read_mask(stored, reference_scan)
        else:
            scan, findings = stored.read()
            findings += check_scan_geometry(scan.grid, is_whole_organ=False)
    except UnusableImageError as error:
        raise InputError(f"Cannot convert {source}: {error}.") from None
    out.parent.mkdir(parents=True, exist_ok=True)
    write_nifti(scan, out)
    console, size = plain_console(), " x ".join(map(str, scan.grid.size))
    spacing = " x ".join(f"{side:.3g}" for side in scan.grid.spacing_mm)
    console.print(f"Wrote {out}: {size} voxels of {spacing} mm. {STAYS_IN_HOSPITAL}.")
    for finding in (*findings, *stored.findings):
        if finding.kind != IDENTIFYING_HEADERS:
            console.print(printable(f"Flagged, {finding}"))


def _find_reference(
    stored: StoredScan, location: Location, reference: str | None
) -> StoredScan | None:
    """Return the scan whose grid a mask is written on, or None to keep the source's own grid."""
    mask = stored.content if isinstance(stored.content, DicomMask) else None
    if reference is None:
        if not mask or not mask.needs_reference:
            return None
        directory = location.path if location.path.is_dir() else location.path.parent
        if found := find_referenced_series(mask, directory):
            return found
        raise UnusableImageError(
            "an RTSTRUCT needs the scan that it was drawn on; name that with --reference"
        )
    given = Location.of(reference, Path())
    can_search = given.path.is_dir() and not given.series
    if mask and can_search and (found := find_referenced_series(mask, given.path)):
        return found
    try:
        return find_scan(given, modality=None)
    except UnusableImageError as error:
        raise InputError(f"Cannot read --reference {reference}: {error}.") from None


def _read_mask(stored: StoredScan, reference: StoredScan) -> tuple[Scan, list[Finding]]:
    grid = reference.read()[0].grid
    mask, findings = stored.read(grid)
    require_labels(mask.voxels)
    findings += stored.check_drawn_on(reference)
    findings += check_mask_geometry(mask, grid, [grid])
    return CaseMask(mask, grid).resample_to_reference(), findings
