"""N4 (Tustison et al. 2010). The field is smooth, so it is fitted on a coarse grid."""

import numpy as np
import SimpleITK as sitk  # noqa: N813
from scipy import ndimage

from oncofed_client.radiology.resampling import resample
from oncofed_client.radiology.scan import Scan
from oncofed_client.radiology.segmentation.morphology import Mask, dilated, foreground

_SAMPLES = 14_000
# A wider kernel than ITK's 0.15 takes longer strides, so fewer iterations do. Wider still, it
# starts to remove anatomy.
_KERNEL_WIDTH = 0.25
_ITERATIONS = (20, 20, 22)
_MIN_VOXELS = 100
_BRAIN_ITERATIONS = (12, 16)
_BRAIN_SAMPLES = 5_000
# Whether a glioma is bright or dark, from the sequence that shows it best to the worst.
_LESION_SIGNS = {"flair": 1, "t2": 1, "t1": -1, "t1ce": -1}
_LESION_MADS = 3  # median absolute deviations: two standard deviations of normal tissue
_LESION_MARGIN_MM = 8


def log_bias_field(
    scan: Scan,
    mask: Mask | None = None,
    iterations: tuple[int, ...] = _ITERATIONS,
    sample_count: int = _SAMPLES,
) -> Scan:
    """Fit the field within `mask`, by default the body. Each entry of `iterations` is one level,
    with twice the previous level's resolution."""
    # Sampled, not averaged: N4 sharpens the tissues' histogram, which averaging would blur.
    sample_mm = np.cbrt(scan.grid.extent_mm.prod() / sample_count)
    steps = np.maximum(np.rint(sample_mm / scan.grid.spacing_mm).astype(int), 1)
    samples = tuple(slice(None, None, step) for step in steps[::-1])
    values = scan.voxels[samples].astype(np.float32)
    size = values.shape[::-1]
    grid = scan.grid.part((1 - steps) / 2, steps * size, size)
    image = Scan(values, grid).image()
    body = (foreground(values) if mask is None else mask[samples]) & (values > 0)
    if body.sum() < _MIN_VOXELS or min(size) < 2:
        return Scan(np.zeros_like(values), grid)
    n4 = sitk.N4BiasFieldCorrectionImageFilter()
    n4.SetMaximumNumberOfIterations(iterations)
    n4.SetBiasFieldFullWidthAtHalfMaximum(_KERNEL_WIDTH)
    n4.SetConvergenceThreshold(0)
    n4.Execute(image, Scan(body, grid).image())
    return Scan(sitk.GetArrayFromImage(n4.GetLogBiasFieldAsImage(image)), grid)


def fit_brain_bias_fields(scans: dict[str, Scan], brain: Mask) -> dict[str, Scan]:
    """Return the log field of each of the aligned `scans`, fitted to normal-appearing brain.

    N4 takes a large tumor for bias, and would remove up to half of its contrast.
    """
    name = next(name for name in _LESION_SIGNS if name in scans)
    normal = brain & ~_find_lesions(scans[name], brain, _LESION_SIGNS[name])
    return {
        name: log_bias_field(scan, normal, _BRAIN_ITERATIONS, _BRAIN_SAMPLES)
        for name, scan in scans.items()
    }


def _find_lesions(scan: Scan, brain: Mask, sign: int) -> Mask:
    """Return the thick regions that deviate from the median in the direction of `sign`."""
    if not brain.any():
        return brain
    # One level is too smooth to fit a tumor.
    stiff_field = log_bias_field(scan, brain, _BRAIN_ITERATIONS[:1], _BRAIN_SAMPLES)
    values = ndimage.gaussian_filter(without_bias(scan, stiff_field).voxels, 1)
    deviation = sign * (values - np.median(values[brain]))
    threshold = _LESION_MADS * np.median(abs(deviation[brain]))
    lesions = ndimage.binary_opening(brain & (deviation > threshold), iterations=2)
    return dilated(lesions, _LESION_MARGIN_MM / scan.grid.spacing_mm.mean())


def without_bias(scan: Scan, log_field: Scan, transform: sitk.Transform | None = None) -> Scan:
    """`transform` takes the scan's points to the field's, if the scan has been moved."""
    field = log_field.grid
    # One voxel more on each side, so that the field reaches the scan's edge.
    wider = Scan(np.pad(log_field.voxels, 1, "edge"), field.part(-1, np.add(field.size, 2)))
    on_grid = resample(wider, scan.grid, transform=transform)
    return Scan(scan.voxels / np.exp(on_grid.voxels), scan.grid)
