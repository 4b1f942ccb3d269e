"""NIfTI-1 and NIfTI-2, with nibabel. ITK's reader hides a header's contradictions and NaN."""

import gzip
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from io import BufferedIOBase
from pathlib import Path
from typing import Any

import numpy as np
from nibabel.nifti1 import Nifti1Header
from nibabel.nifti2 import Nifti2Header
from nibabel.orientations import aff2axcodes
from nibabel.volumeutils import array_from_file
from numpy.typing import NDArray

from oncofed_client.findings import Finding, UnusableImageError
from oncofed_client.radiology.affines import (
    build_grid,
    get_corner_indices,
    get_spacing_mm,
    is_invertible,
)
from oncofed_client.radiology.containers import (
    AMBIGUOUS_GEOMETRY,
    DAMAGED,
    LayerSegment,
    report_no_orientation,
)
from oncofed_client.radiology.scan import Size
from oncofed_common.arrays import Doubles

_GZIP_MAGIC = b"\x1f\x8b"
_RAS_TO_LPS = np.diag([-1.0, -1.0, 1.0, 1.0])
_SPATIAL_UNIT_BITS = 0b111
_MM_PER_UNIT = {1: 1000.0, 3: 0.001}  # by the code in xyzt_units. Any other is read as mm
_SAME_POSITION_MM = 1.0  # a float32 quaternion near a half turn is accurate to about 0.001 rad
_SAME_SPACING = 0.01  # relative


class NiftiContainer:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._header = _read_header(path)
        self._dtype = self._header.get_data_dtype()
        shape = self._header.get_data_shape()
        if len(shape) < 3 or self._dtype.kind not in "iuf" or sum(n > 1 for n in shape[3:]) > 1:
            raise UnusableImageError(f"it is not one 3D grey volume (its size is {shape})")
        if min(shape) < 1:
            raise UnusableImageError(DAMAGED)
        self.volume_count: int = math.prod(shape[3:])
        self.segments: list[LayerSegment] = []
        pixdim = self._header["pixdim"][1:4].astype(float)
        affine, self.findings = _choose_affine(self._header, shape[:3], pixdim)
        unit_mm = _MM_PER_UNIT.get(int(self._header["xyzt_units"]) & _SPATIAL_UNIT_BITS, 1.0)
        self.grid = build_grid(shape[:3], unit_mm * _RAS_TO_LPS @ affine)
        # An oblique axis' length carries the rounding of three numbers, and pixdim that of one.
        if np.allclose(self.grid.spacing_mm, unit_mm * pixdim, rtol=1e-5, atol=0):
            self.grid = replace(self.grid, spacing_mm=unit_mm * pixdim)

    def read_volumes(self, indices: Sequence[int]) -> Iterator[NDArray[Any]]:
        shape = self.grid.size[::-1]
        byte_count = math.prod(shape) * self._dtype.itemsize
        start = max(self._header.get_data_offset(), self._header.single_vox_offset)
        with _open(self._path) as file:
            for index in indices:
                offset = start + index * byte_count
                stored = array_from_file(shape, self._dtype, file, offset, order="C", mmap=False)
                yield self._rescale(stored.astype(self._dtype.newbyteorder("="), copy=False))
            # Reading past the end verifies gzip's checksum. A backward seek would decompress again.
            file.seek(start + self.volume_count * byte_count)
            file.read(1)

    def _rescale(self, stored: NDArray[Any]) -> NDArray[Any]:
        slope, intercept = (
            float(np.nan_to_num(self._header[name], posinf=0, neginf=0))
            for name in ("scl_slope", "scl_inter")
        )
        if slope == 0 or (slope, intercept) == (1, 0):
            return stored
        values = np.empty(stored.shape, float if stored.dtype == float else np.float32)
        for index, plane in enumerate(stored):  # in double precision, one slice at a time
            values[index] = plane * np.float64(slope) + intercept
        return values


def _open(path: Path) -> BufferedIOBase:
    """Decompress according to the content, since a download may have changed it or the name."""
    with path.open("rb") as file:
        is_compressed = file.read(2) == _GZIP_MAGIC
    return gzip.open(path) if is_compressed else path.open("rb")


def _read_header(path: Path) -> Nifti1Header:
    """nibabel's checks are off, since they replace invalid values with defaults."""
    with _open(path) as file:
        block = file.read(Nifti2Header.sizeof_hdr)
    for header_class in (Nifti1Header, Nifti2Header):
        if len(block) >= header_class.sizeof_hdr:
            header = header_class(block[: header_class.sizeof_hdr], check=False)  # type: ignore[no-untyped-call]
            if header["magic"] == header.single_magic and header["dim"][0] in range(1, 8):
                return header
    raise UnusableImageError(DAMAGED)


def _choose_affine(
    header: Nifti1Header, size: Size, pixdim: Doubles
) -> tuple[Doubles, list[Finding]]:
    """Return the RAS affine: the sform if there is one, as nibabel, FSL and SPM do."""
    sform = header.get_sform()
    qform = _get_qform(header) if header["qform_code"] > 0 else None
    if header["sform_code"] > 0 and is_invertible(sform):
        findings = [] if qform is None else _compare_with_qform(sform, qform, size)
        return sform, findings or _compare_with_pixdim(sform, pixdim)
    if qform is not None:
        return qform, []
    if header["sform_code"] > 0 or header["qform_code"] > 0:
        raise UnusableImageError("its sform and qform are invalid; convert the DICOM series again")
    finding = report_no_orientation("qform_code and sform_code are both 0")
    return _RAS_TO_LPS @ np.diag([*abs(pixdim), 1]), [finding]


def _get_qform(header: Nifti1Header) -> Doubles | None:
    """Return None if it is invalid."""
    if not (header["pixdim"][1:4] > 0).all():
        return None
    header = header.copy()
    header["pixdim"][0] = -1 if header["pixdim"][0] < 0 else 1  # the standard reads 0 as 1
    names = ("quatern_b", "quatern_c", "quatern_d")
    norm = math.hypot(*(header[name] for name in names))
    if not norm < 1.01:
        return None
    for name in names:  # rounding can put a half turn outside the unit sphere
        header[name] = header[name] / max(norm, 1)
    qform: Doubles = header.get_qform()
    return qform if is_invertible(qform) else None


def _compare_with_qform(sform: Doubles, qform: Doubles, size: Size) -> list[Finding]:
    """A rigid registration changes the sform alone, and leaves the anatomy as it is."""
    distance_mm = np.linalg.norm(get_corner_indices(size) @ (sform - qform).T, axis=1).max()
    if distance_mm <= _SAME_POSITION_MM:
        return []
    is_rigid = aff2axcodes(sform) == aff2axcodes(qform) and np.allclose(
        get_spacing_mm(sform), get_spacing_mm(qform), rtol=_SAME_SPACING, atol=0
    )
    difference = f"by up to {distance_mm:.0f} mm" if is_rigid else "in axis direction or voxel size"
    text = f"the sform and the qform differ {difference}; the sform was used"
    return [Finding(AMBIGUOUS_GEOMETRY, text, holds=not is_rigid)]


def _compare_with_pixdim(sform: Doubles, pixdim: Doubles) -> list[Finding]:
    spacing_mm = get_spacing_mm(sform)
    is_unset = np.isin(pixdim, (0, 1)).all()
    if is_unset or np.allclose(spacing_mm, abs(pixdim), rtol=_SAME_SPACING, atol=0):
        return []
    in_sform, in_pixdim = (" x ".join(f"{n:.3g}" for n in own) for own in (spacing_mm, pixdim))
    text = f"voxels are {in_sform} in the sform and {in_pixdim} in pixdim; the sform was used"
    return [Finding(AMBIGUOUS_GEOMETRY, text)]
