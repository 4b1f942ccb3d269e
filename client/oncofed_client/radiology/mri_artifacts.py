"""Checks on an MRI's values. Each is a simple rule that asks a person to look."""

import numpy as np
from scipy import ndimage

from oncofed_client.findings import Finding, UnusableImageError
from oncofed_client.radiology.picture import render_slice
from oncofed_client.radiology.resampling import resample
from oncofed_client.radiology.scan import AIR_HU, Scan
from oncofed_client.radiology.segmentation.morphology import Mask, components, filled, foreground
from oncofed_common.arrays import Floats

_GHOST_SPACING_MM = 4
# These three are fractions of the tissue's median signal.
_BODY_THRESHOLD = 0.45  # above a ghost of the fat under the skin
_MAX_GHOST_AMPLITUDE = 0.11  # pulsation and eye movement give up to about 0.1 in a sound scan
_EVIDENCE_WINDOW = 0.5
_MIN_AIR_FRACTION = 0.02
_MIN_COPY_OVERLAP = 0.03  # of the body's edges, that a shift must move into the air
_MAX_BLANK_MM = 10


def is_blank(scan: Scan) -> bool:
    values = scan.voxels[:, ::2, ::2]
    return bool(values.max() <= max(values.min(), 0))


def require_mri_values(scan: Scan) -> None:
    if np.mean(scan.voxels[:, ::2, ::2] < AIR_HU / 2) > 0.1:
        raise UnusableImageError("wrong modality: its values look like CT, and the task takes MR")


def check_blank_slices(scan: Scan, name: str) -> list[Finding]:
    """Report zero-filled slices between slices with signal. Those at the ends are padding."""
    has_signal = scan.voxels.any(axis=(1, 2))
    blank_count = np.sum(ndimage.binary_fill_holes(has_signal) & ~has_signal)
    blank_mm = blank_count * scan.grid.spacing_mm[2]
    if blank_mm <= _MAX_BLANK_MM:
        return []
    scan = scan.turned()
    evidence = render_slice(scan, scan.voxels.shape[1] // 2, axis=1)
    text = f"{name} has {blank_mm:.0f} mm of zero-filled slices"
    return [Finding("coverage", text, evidence=evidence)]


def check_ghosting(scan: Scan, name: str) -> list[Finding]:
    """Report motion, which repeats the body in the air around it: smeared, or as a sharp copy."""
    scan = scan.turned()
    values = resample(scan, scan.grid.thinned(_GHOST_SPACING_MM)).voxels
    if not (tissue := foreground(values)).any():
        return []
    tissue_median = float(np.median(values[tissue]))
    values /= tissue_median
    body = components(ndimage.binary_opening(values > _BODY_THRESHOLD), share=0.1)
    body = filled(ndimage.binary_dilation(body, iterations=2))
    distance = ndimage.distance_transform_cdt(~body, "taxicab")
    # Only what lies in front or beside: behind a breast coil, the chest is as dark as a ghost.
    is_behind = np.logical_or.accumulate(body[:, ::-1], axis=1)[:, ::-1]
    air = (distance > 2) & ~is_behind
    near_air = air & (distance <= 5)
    if air.mean() < _MIN_AIR_FRACTION or not near_air.any():
        return []
    # Scanners zero or filter the air far from the body, so the noise level is taken near it.
    smear = np.quantile(values[air], 0.9) - np.quantile(values[near_air], 0.25)
    amplitude = max(smear, _measure_copy_amplitude(values, body, air))
    if amplitude <= _MAX_GHOST_AMPLITUDE:
        return []
    position = ((values * air).sum(axis=(1, 2)).argmax() + 0.5) / len(values)
    window = (0, _EVIDENCE_WINDOW * tissue_median)
    evidence = render_slice(scan, int(position * len(scan.voxels)), window)
    text = f"ghosts around {name} reach {amplitude:.0%} of its signal"
    return [Finding("motion", text, evidence=evidence)]


def _measure_copy_amplitude(values: Floats, body: Mask, air: Mask) -> float:
    """Return the largest regression slope of the air's edges on the body's, over all circular
    shifts along y or x, which are the phase-encoding directions of an axial scan."""
    edges = ndimage.gaussian_filter(values, (0, 0.7, 0.7)) - ndimage.gaussian_filter(
        values, (0, 1.5, 1.5)
    )
    body_edges = edges * body
    air = ndimage.binary_erosion(air)
    slopes = [0.0]
    for axis in (1, 2):
        covariance = _correlate_circularly(edges * air, body_edges, axis)
        variance = _correlate_circularly(air.astype(np.float32), body_edges**2, axis)
        overlaps = variance > _MIN_COPY_OVERLAP * np.sum(body_edges**2)
        slopes.extend(covariance[overlaps] / variance[overlaps])
    return float(max(slopes))


def _correlate_circularly(first: Floats, second: Floats, axis: int) -> Floats:
    """Return sum(first * roll(second, shift, axis)) for each shift."""
    spectrum = np.fft.rfft(first, axis=axis) * np.fft.rfft(second, axis=axis).conj()
    other_axes = tuple(other for other in range(3) if other != axis)
    return np.fft.irfft(spectrum.sum(axis=other_axes), first.shape[axis]).astype(np.float32)
