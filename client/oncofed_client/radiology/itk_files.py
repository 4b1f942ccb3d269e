"""NRRD and MetaImage, with ITK. The voxels follow the header or are in a separate data file."""

import itertools
import os
import re
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import SimpleITK as sitk  # noqa: N813
from numpy.typing import NDArray

from oncofed_client.findings import Finding, UnusableImageError
from oncofed_client.radiology.affines import build_grid
from oncofed_client.radiology.containers import LayerSegment, report_no_orientation
from oncofed_client.radiology.scan import require_within_limits

NRRD_SUFFIXES = (".nrrd", ".nhdr")
METAIMAGE_SUFFIXES = (".mha", ".mhd")
_MAX_HEADER_BYTES = 2**22
_CHUNK_BYTES = 2**16
_ZLIB_OR_GZIP = zlib.MAX_WBITS + 32
_DATA_FILE_FIELDS = ("elementdatafile", "datafile")
_MM_PER_UNIT = {"m": 1000.0, "cm": 10.0, "um": 0.001, "microns": 0.001}
_ANATOMICAL_SPACE = re.compile(r"(left|right)-|(ras|las|lps)t?$", re.IGNORECASE)


class ItkContainer:
    def __init__(self, path: Path) -> None:
        fields, header_bytes = _read_header(path)
        data_file = find_data_file(path)
        self._data_start = (data_file, 0) if data_file else (path, header_bytes)
        self._has_checksum = _is_deflated(fields)
        self._reader = sitk.ImageFileReader()
        self._reader.SetImageIO("NrrdImageIO" if _is_nrrd(path) else "MetaImageIO")
        self._reader.SetFileName(str(path))
        self._reader.ReadImageInformation()
        size = self._reader.GetSize()
        extra_lengths = (*size[3:], self._reader.GetNumberOfComponents())
        is_complex = "complex" in sitk.GetPixelIDValueAsString(self._reader.GetPixelID())
        if len(size) not in (3, 4) or sum(n > 1 for n in extra_lengths) > 1 or is_complex:
            raise UnusableImageError(f"it is not one 3D grey volume (its size is {size})")
        self.volume_count: int = max(extra_lengths)
        require_within_limits((*size[:3], self.volume_count), 0)  # ITK reads every volume at once
        directions = np.reshape(self._reader.GetDirection(), (len(size), len(size)))
        affine = np.eye(4)
        affine[:3, :3] = directions[:3, :3] * self._reader.GetSpacing()[:3]
        affine[:3, 3] = self._reader.GetOrigin()[:3]
        unit = next(iter(re.findall(r"\w+", fields.get("spaceunits", ""))), "mm")
        self.grid = build_grid(size[:3], _MM_PER_UNIT.get(unit, 1.0) * affine)
        self.findings = _check_orientation(path, fields)
        self.segments = list(_parse_segments(fields))

    def read_volumes(self, indices: Sequence[int]) -> Iterator[NDArray[Any]]:
        if self._has_checksum:
            _verify_checksum(*self._data_start)
        voxels = sitk.GetArrayFromImage(self._reader.Execute())
        if self._reader.GetNumberOfComponents() > 1:
            voxels = np.moveaxis(voxels, -1, 0)
        volumes = voxels.reshape(self.volume_count, *self.grid.size[::-1])
        return (np.ascontiguousarray(volumes[index]) for index in indices)


def find_data_file(path: Path) -> Path | None:
    """Return the file that holds the voxels of the header at `path`, if it is another file."""
    fields, _ = _read_header(path)
    name = next((fields[key] for key in _DATA_FILE_FIELDS if key in fields), "LOCAL")
    if name in ("LOCAL", "Local", "local"):
        return None
    if name.startswith("LIST") or "%" in name:
        raise UnusableImageError("its voxels are in a list of files; save it as one file")
    if not os.path.isfile(data_file := path.parent / name):  # noqa: PTH113  (as Location.exists)
        raise UnusableImageError(f"its data file, {name!r:.200}, does not exist")
    return data_file


def _is_nrrd(path: Path) -> bool:
    return path.name.lower().endswith(NRRD_SUFFIXES)


def _read_header(path: Path) -> tuple[dict[str, str], int]:
    """Return the values by name, in lower case and without spaces, and the length in bytes."""
    is_nrrd = _is_nrrd(path)
    fields = {}
    with path.open("rb") as file:
        while file.tell() < _MAX_HEADER_BYTES and (line := file.readline(_MAX_HEADER_BYTES)):
            name, *values = re.split(r":=|[:=]", os.fsdecode(line), maxsplit=1)
            name = "".join(name.lower().split())
            if values:
                fields[name] = values[0].strip()
            if name == ("" if is_nrrd else "elementdatafile"):  # the header's last line
                break
        return fields, file.tell()


def _is_deflated(fields: dict[str, str]) -> bool:
    """Whether a zlib or gzip stream starts at the first byte of the data."""
    has_prefix = any(fields.get(name, "0") != "0" for name in ("lineskip", "headersize"))
    method = fields.get("encoding") or fields.get("compresseddata", "")
    return method.lower() in ("gzip", "gz", "true") and not has_prefix


def _verify_checksum(path: Path, offset: int) -> None:
    """ITK ignores it, and returns wrong voxels from a corrupt stream."""
    decompressor = zlib.decompressobj(_ZLIB_OR_GZIP)
    with path.open("rb") as file:
        file.seek(offset)
        while not decompressor.eof and (chunk := file.read(_CHUNK_BYTES)):
            decompressor.decompress(chunk)
    if not decompressor.eof:
        raise UnusableImageError("the file is cut short")


def _check_orientation(path: Path, fields: dict[str, str]) -> list[Finding]:
    if _is_nrrd(path):
        if "spacedirections" not in fields or not _ANATOMICAL_SPACE.match(fields.get("space", "")):
            return [report_no_orientation("the header has no anatomical 'space' with directions")]
    elif not fields.keys() & {"transformmatrix", "rotation", "orientation"}:
        return [report_no_orientation("the header has no TransformMatrix")]
    return []


def _parse_segments(fields: dict[str, str]) -> Iterator[LayerSegment]:
    """Before version 4.11, 3D Slicer gave each segment a layer, and stated no label value."""
    for index in itertools.count():
        prefix = f"segment{index}_"
        if f"{prefix}name" not in fields:
            return
        label_value = fields.get(f"{prefix}labelvalue")
        yield LayerSegment(
            fields[f"{prefix}name"],
            int(fields.get(f"{prefix}layer", index)),
            int(label_value) if label_value else None,
        )
