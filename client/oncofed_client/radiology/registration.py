"""Rigid registration of one MRI sequence to another, by Mattes mutual information."""

from dataclasses import dataclass

import numpy as np
import SimpleITK as sitk  # noqa: N813
from scipy import ndimage

from oncofed_client.radiology.resampling import resample
from oncofed_client.radiology.scan import Scan
from oncofed_client.radiology.segmentation.morphology import foreground
from oncofed_common.arrays import Doubles, Floats

_LEVELS = ((8, 4, 0.3), (4, 2, 0.1), (2, 0.5, 0.03))  # mm: voxel size, first step, last step
_LEVER_MM = 60  # weighs radians against millimetres
_RELAXATION = 0.7
_SAMPLES = 8_000
_BINS = 32
_SEED = 1  # the same case must always give the same input
_SAME_PLACE_MM = 40


@dataclass(frozen=True)
class Alignment:
    transform: sitk.Transform  # from the fixed scan's points to the moving one's
    similarity: float  # mutual information within the body, as a share of the most there can be


def register(fixed: Scan, moving: Scan) -> Alignment:
    transform = sitk.Euler3DTransform()
    for level, (voxel_mm, first_step, last_step) in enumerate(_LEVELS):
        target, source = (resample(s, s.grid.coarse(voxel_mm)) for s in (fixed, moving))
        body = foreground(target.voxels)
        if level == 0:
            centre = _centre_mm(target)
            apart = _centre_mm(source) - centre
            transform.SetCenter(centre.tolist())
            # One session's scans share their coordinates, though their fields of view may differ.
            if np.linalg.norm(apart) > _SAME_PLACE_MM:
                transform.SetTranslation(apart.tolist())
        method = sitk.ImageRegistrationMethod()
        method.SetMetricAsMattesMutualInformation(_BINS)
        method.SetMetricSamplingStrategy(method.RANDOM)
        method.SetMetricSamplingPercentage(min(1.0, _SAMPLES / max(int(body.sum()), 1)), _SEED)
        method.SetMetricFixedMask(Scan(ndimage.binary_dilation(body), target.grid).image())
        method.SetMetricUseFixedImageGradientFilter(False)
        method.SetMetricUseMovingImageGradientFilter(False)
        method.SetInterpolator(sitk.sitkLinear)
        method.SetOptimizerAsRegularStepGradientDescent(
            first_step, last_step, 100, _RELAXATION, 1e-8
        )
        method.SetOptimizerScales([_LEVER_MM**2] * 3 + [1] * 3)
        method.SetInitialTransform(transform, inPlace=True)
        try:
            method.Execute(target.image(), source.image())
        except RuntimeError:  # the scans do not overlap
            return Alignment(sitk.Euler3DTransform(), 0.0)
    moved = resample(source, target.grid, transform=transform)
    return Alignment(transform, _similarity(target.voxels[body], moved.voxels[body]))


def _centre_mm(scan: Scan) -> Doubles:
    return scan.grid.position_mm(np.argwhere(foreground(scan.voxels)).mean(axis=0)[::-1])


def _similarity(first: Floats, second: Floats) -> float:
    joint = np.histogram2d(first, second, _BINS)[0] / len(first)
    parts = (joint.sum(axis=0), joint.sum(axis=1), joint.ravel())
    one, other, both = (-(p[p > 0] * np.log(p[p > 0])).sum() for p in parts)
    return float((one + other - both) / max(one, other, 1e-9))
