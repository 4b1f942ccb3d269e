"""A T1 and a T2 with a known bias field and a known movement: oncofed beside SimpleITK.

python benchmarks/mri_preprocessing.py HEAD.nii.gz BRAIN.nii.gz

The T2 is synthetic, made from the real T1. All runs are on one thread. Our time is the whole
brain-mri recipe; SimpleITK's is N4 and registration alone.
"""

import argparse
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import SimpleITK as sitk  # noqa: N813

from ct_preprocessing import oncofed, timed, use_one_thread
from oncofed_client.radiology.bias_field import fit_brain_bias_fields, without_bias
from oncofed_client.radiology.registration import register
from oncofed_client.radiology.resampling import resample, resample_mask
from oncofed_client.radiology.scan import Scan
from oncofed_client.radiology.segmentation.brain import SPACING_MM, segment_brain
from oncofed_client.radiology.volume_files import read_volume_file, write_nifti

T1_TO_T2 = ((0, 15, 35, 85, 115, 160, 255), (0, 10, 200, 120, 80, 130, 150))


def stock_n4(scan, shrink):
    image = scan.image()
    small = sitk.Shrink(image, [shrink] * 3)
    n4 = sitk.N4BiasFieldCorrectionImageFilter()
    n4.Execute(small, sitk.OtsuThreshold(small, 0, 1, 200))
    return sitk.GetArrayFromImage(n4.GetLogBiasFieldAsImage(image))


def stock_registration(fixed, moving):
    """SimpleITK has no default. Of three usual optimisers, this one converged soonest."""
    fixed, moving = fixed.image(), moving.image()
    method = sitk.ImageRegistrationMethod()
    method.SetMetricAsMattesMutualInformation(50)
    method.SetMetricSamplingStrategy(method.RANDOM)
    method.SetMetricSamplingPercentage(0.01 * np.prod(fixed.GetSpacing()), 1)  # 1% at 1 mm
    method.SetInterpolator(sitk.sitkLinear)
    method.SetOptimizerAsRegularStepGradientDescent(2.0, 1e-4, 200, 0.5, 1e-8)
    method.SetOptimizerScalesFromPhysicalShift()
    method.SetShrinkFactorsPerLevel([4, 2, 1])
    method.SetSmoothingSigmasPerLevel([2, 1, 0])
    start = sitk.CenteredTransformInitializer(fixed, moving, sitk.Euler3DTransform(), 0)
    method.SetInitialTransform(start, inPlace=False)
    return method.Execute(fixed, moving)


def our_n4(scan):
    ones = Scan(np.ones_like(scan.voxels), scan.grid)
    coarse = {"t1": resample(scan, scan.grid.coarse(SPACING_MM))}
    field = fit_brain_bias_fields(coarse, segment_brain(coarse))["t1"]
    return -np.log(without_bias(ones, field).voxels)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("head", type=Path)
    parser.add_argument("brain", type=Path, help="its reference extraction")
    parser.add_argument("--voxel-mm", type=float, default=2, help="stock N4 is slow at 1 mm")
    options = parser.parse_args()
    use_one_thread()
    head = read_volume_file(options.head).turned()
    head = resample(head, head.grid.thinned(options.voxel_mm))
    grid, brain = head.grid, resample_mask(read_volume_file(options.brain), head.grid).voxels
    z, y, x = np.meshgrid(*(np.linspace(-1, 1, n) for n in brain.shape), indexing="ij")
    field = (0.25 * x + 0.15 * y * z + 0.35 * np.exp(-(x**2 + (y - 0.6) ** 2 + z**2))).astype("f4")
    centre = grid.position_mm(np.divide(grid.size, 2)).tolist()
    movement = sitk.Euler3DTransform(centre, *np.radians((4, -3, 6)), (7, -5, 9))
    contrast = Scan(np.interp(head.voxels, *T1_TO_T2), grid)
    noise = np.random.default_rng(0).normal(0, 3, brain.shape).astype("f4")
    t1 = Scan(head.voxels * np.exp(field), grid)
    t2 = Scan(
        abs(resample(contrast, grid, transform=movement).voxels * np.exp(field) + noise), grid
    )

    def report(name, seconds, found, unbiased, transform):
        left = [np.std((found - own - field)[brain]) / field[brain].std() for own in (unbiased, 0)]
        error = max(
            np.linalg.norm(np.subtract(movement.TransformPoint(transform.TransformPoint(p)), p))
            for p in grid.position_mm(np.argwhere(brain)[::100, ::-1]).tolist()
        )
        print(
            f"{name}: {seconds:.1f} CPU s ({seconds / our_seconds:.1f}x); movement found within "
            f"{error:.2f} mm; bias removed {1 - left[0]:.0%}, or {1 - left[1]:.0%} if the change "
            "to the head as it came counts as error",
            flush=True,
        )

    with tempfile.TemporaryDirectory() as folder:
        paths = {name: Path(folder, f"{name}.nii") for name in ("t1", "t2")}
        for scan, path in zip((t1, t2), paths.values(), strict=True):
            write_nifti(scan, path)
        _, our_seconds = timed(lambda: oncofed("brain-mri", **paths))
    report("oncofed", our_seconds, our_n4(t1), our_n4(head), register(t1, t2).transform)
    for name, shrink in (("SimpleITK, N4 at 4 mm", round(4 / options.voxel_mm)), ("SimpleITK", 1)):
        n4 = partial(stock_n4, shrink=shrink)
        fields, n4_seconds = timed(lambda n4=n4: [n4(t1), n4(t2)])
        pair = [Scan(s.voxels / np.exp(f), grid) for s, f in zip((t1, t2), fields, strict=True)]
        transform, seconds = timed(stock_registration, *pair)
        report(name, n4_seconds + seconds, fields[0], n4(head), transform)


if __name__ == "__main__":
    main()
