"""A series' pixels as one regular volume, with every slice at its true position."""

import warnings
from collections.abc import Iterator, Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import pydicom
from numpy.typing import NDArray
from pydicom.pixels.utils import pixel_array
from pydicom.uid import ImplicitVRLittleEndian
from scipy import ndimage

from oncofed_client.dicom.frames import Frame, open_dicom_file
from oncofed_client.dicom.series import SAME_POSITION_MM, Series, axes, depths_mm
from oncofed_client.findings import Finding, UnusableImageError
from oncofed_client.radiology.scan import AIR_HU, Grid, Scan, require_within_limits
from oncofed_common.arrays import Doubles, Floats, Integers

MAX_SLICE_ERROR_MM = 0.25
_WIDE_GAP = 1.5  # times the usual gap
_SHIFT_PIXELS = 0.1  # less than this is rounding in the stated positions
_INT16 = np.iinfo(np.int16)


def assemble(series: Series) -> Scan:
    """A regular stack is copied as it is. With gantry tilt, each slice is shifted in its own
    plane; with uneven gaps, planes are interpolated between the measured ones."""
    first = series.frames[0]
    rotation, pixel_mm = axes(first), np.array(first.spacing_mm[::-1])
    offsets = (np.array([f.position_mm for f in series.frames]) - first.position_mm) @ rotation
    shifts = offsets[:, :2] / pixel_mm
    if abs(shifts).max() < _SHIFT_PIXELS:
        shifts[:] = 0
    corner = np.floor(shifts.min(axis=0))
    width, height = first.header.shape[::-1] + np.ceil(shifts.max(axis=0)) - corner
    require_within_limits((width, height, len(offsets)), (*pixel_mm, offsets[-1, 2] / len(offsets)))
    planes = _planes(offsets[:, 2])
    grid = Grid.of(
        size=(int(width), int(height), planes[-1] + 1),
        spacing_mm=(*pixel_mm, offsets[-1, 2] / planes[-1]),
        origin_mm=first.position_mm + rotation[:, :2] @ (corner * pixel_mm),
        directions=rotation,
    )
    is_whole = all(value == round(value) for frame in series.frames for value in frame.rescale)
    voxels: NDArray[Any] = np.empty(grid.size[::-1], np.int16 if is_whole else np.float32)
    slices = (
        _shifted(values, shift - corner, voxels.shape[1:], _background(first))
        for values, shift in zip(_values(series.frames), shifts, strict=True)
    )
    for plane, values in _interpolated(planes, slices):
        if (
            voxels.dtype == np.int16
            and not _INT16.min <= values.min() <= values.max() <= _INT16.max
        ):
            voxels = voxels.astype(np.float32)
        voxels[plane] = np.rint(values) if is_whole else values
    return Scan(voxels, grid)


def stack_findings(series: Series) -> list[Finding]:
    depths, usual = depths_mm(series.frames), series.slice_gap_mm
    gaps, findings = np.diff(depths), []
    wide = gaps > _WIDE_GAP * min(usual, np.quantile(gaps, 0.25))
    if wide.any():
        widest = gaps.argmax()
        text = (
            f"the gaps are {gaps.min():.3g} to {gaps.max():.3g} mm, the widest from "
            f"{depths[widest]:.1f} to {depths[widest + 1]:.1f} mm; planes were interpolated"
        )
        findings.append(Finding("missing slices", text))
    variants = [frame.variant for frame in series.frames]
    alternates = sum(a != b for a, b in pairwise(variants)) > 2 * len(set(variants))
    # MRI often takes odd and even slices in two passes, which then lie evenly.
    if alternates and (series.header.modality == "CT" or np.ptp(gaps) > 0.1 * usual):
        findings.append(Finding("mixed acquisitions", "their slices alternate along the series"))
    if series.duplicates:
        at = depths_mm([series.frames[0], *series.duplicates])[1:]
        kept = [series.frames[i] for i in np.searchsorted(depths, at - 2 * SAME_POSITION_MM)]
        differ = not all(
            map(np.array_equal, _values(kept), _values(series.duplicates), strict=True)
        )
        text = f"{len(at)}, the first at {at.min():.1f} mm, "
        text += "with different pixels" if differ else "identical and used once"
        findings.append(Finding("duplicate slices", text, holds=differ))
    return findings


def _planes(depths: Doubles) -> Integers:
    """Each slice's plane, on the coarsest even grid that has one close to every slice."""
    usual = np.median(np.diff(depths))
    tolerance = min(MAX_SLICE_ERROR_MM, 0.2 * usual)
    steps = min(len(depths) - 1, round(depths[-1] / usual))  # slices that all but touch share one
    while True:  # ends at the latest when a step is twice the tolerance
        step = depths[-1] / steps
        planes: Integers = np.rint(depths / step).astype(np.int64)
        if abs(planes * step - depths).max() <= tolerance:
            return planes
        steps += 1


def _values(frames: Sequence[Frame]) -> Iterator[Floats]:
    """Rescaled, with padding that could pass for tissue or metal set to the background."""
    path, dataset = "", pydicom.Dataset()
    for frame in frames:
        try:
            with warnings.catch_warnings(action="ignore"):
                if frame.path != path:
                    path = frame.path
                    with open_dicom_file(path) as file:
                        dataset = pydicom.dcmread(file, force=True)
                    dataset.file_meta.setdefault("TransferSyntaxUID", ImplicitVRLittleEndian)
                stored = pixel_array(dataset, index=frame.number).reshape(frame.header.shape)
        except Exception:  # each decoder has exceptions of its own
            raise UnusableImageError(
                f"corrupt file: the pixels of {Path(frame.path).name} cannot be decoded"
            ) from None
        slope, intercept = frame.rescale
        values = stored.astype(np.float32) * slope + intercept
        if padding := frame.details.padding:
            padded = (padding[0] <= stored) & (stored <= padding[1])
            values[padded & (values > _background(frame))] = _background(frame)
        yield values


def _background(frame: Frame) -> int:
    return AIR_HU if frame.header.modality == "CT" else 0


def _shifted(values: Floats, shift: Doubles, shape: tuple[int, ...], fill: float) -> Floats:
    if values.shape == shape:
        return values
    moved: Floats = ndimage.affine_transform(
        values, [1, 1], -shift[::-1], shape, order=1, mode="grid-constant", cval=fill
    )
    return moved


def _interpolated(planes: Integers, slices: Iterator[Floats]) -> Iterator[tuple[int, Floats]]:
    for (start, below), (end, above) in pairwise(zip(planes.tolist(), slices, strict=True)):
        if start == 0:
            yield start, below
        for plane in range(start + 1, end):
            yield plane, below + (above - below) * ((plane - start) / (end - start))
        yield end, above
