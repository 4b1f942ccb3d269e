"""How much of a cancer the breast and lung masks keep, and whether the features find it.

python benchmarks/organ_masks.py breasts DIRECTORY   (breast-dce/images)
python benchmarks/organ_masks.py lungs DIRECTORY     (the DICOM series of LIDC-IDRI-0001)
python benchmarks/organ_masks.py phantoms            (synthetic)

Each figure is given for recipe versions 1 and 2.
"""

import argparse
from pathlib import Path

import numpy as np
import SimpleITK as sitk  # noqa: N813
from scipy import ndimage, stats

from oncofed.simulation.phantoms.breasts import draw_breasts
from oncofed.simulation.phantoms.chest import draw_chest
from oncofed_client.radiology.chest import process_chest
from oncofed_client.radiology.mri import process_breasts
from oncofed_client.radiology.reading import find_scan
from oncofed_client.radiology.resampling import resample_mask
from oncofed_client.radiology.scan import Grid, Scan
from oncofed_client.radiology.segmentation.lungs import coarse_ct, segment_lungs
from oncofed_client.radiology.volume import Inputs
from oncofed_client.source import Location
from oncofed_common.tasks import TASKS

# The radiologists' boxes in x and y, over the slices that enhance there. Both are on the left.
TUMOR_BOXES = {
    "Breast_MRI_001": np.s_[25:35, 117:136, 154:171],
    "Breast_MRI_002": np.s_[35:51, 83:99, 36:46],
}
# In LIDC-IDRI-0001, as LPS coordinates.
NODULE_MM = np.array((56.3, 86.4, -115.9))
HILA_MM = np.array([(40, 10, -125), (-35, 5, -140)])
MASS_RADIUS_MM = 20
MASS_HU = 40
CROP_MARGIN_MM = 20


def run_recipe(scans, version=2):
    task = TASKS["lung-ct" if "image" in scans else "breast-mri"]
    inputs = Inputs(task, version, task.defaults["input_size"], scans, None, None, None)
    return process_chest(inputs) if "image" in scans else process_breasts(inputs)


def read_scan(path):
    return find_scan(Location(path), None).read()[0]


def read_phases(directory, patient):
    return {name: read_scan(directory / f"{patient}_{name}.nii.gz") for name in ("pre", "post")}


def build_tumor_box(scan, patient):
    box = np.zeros(scan.voxels.shape, bool)
    box[TUMOR_BOXES[patient]] = True
    return Scan(box, scan.grid)


def compute_fraction_inside(lesion, mask):
    lesion = lesion.turned()
    return resample_mask(mask, lesion.grid).voxels[lesion.voxels].mean()


def is_anomaly_on(lesion, processed, scan):
    """Return whether the anomaly overlaps `lesion` on the grid that the recipe crops."""
    low, high = processed.mask.occupied().bounds()
    box = np.clip([low - CROP_MARGIN_MM, high + CROP_MARGIN_MM], *scan.grid.bounds())
    anomaly = processed.volume.anomaly
    return resample_mask(lesion, Grid.ras(box, anomaly.shape[::-1])).voxels[anomaly].any()


def mirror_right_side(scan):
    """Replace the patient's left half with the mirror image of the right half."""
    scan = scan.turned()
    half = scan.grid.size[0] // 2
    voxels = scan.voxels.copy()
    voxels[..., :half] = scan.voxels[..., : -half - 1 : -1]
    return Scan(voxels, scan.grid)


def paint_sphere(scan, center_mm, radius_mm=MASS_RADIUS_MM, hu=MASS_HU):
    """Return `scan` with a sphere in it, and the sphere's mask on the part of the grid near it."""
    center = scan.grid.index(center_mm)
    radii = radius_mm / scan.grid.spacing_mm
    start = np.maximum(center - radii, 0).astype(int)
    count = np.minimum(center + radii + 1, scan.grid.size).astype(int) - start
    grid = scan.grid.part(start, count)
    sphere = np.linalg.norm(grid.position_mm(np.indices(count).T) - center_mm, axis=-1) <= radius_mm
    voxels = scan.voxels.copy()
    voxels[*map(slice, start[::-1], (start + count)[::-1], strict=True)][sphere] = hu
    return Scan(voxels, scan.grid), Scan(sphere, grid)


def choose_mass_centers(scan, count, random):
    """Return `count` points for each kind of position."""
    coarse = coarse_ct(scan)
    lungs = segment_lungs(coarse)
    depths_mm = ndimage.distance_transform_edt(lungs, coarse.grid.spacing_mm[::-1])
    layers = {"on the pleura": lungs & (depths_mm < 4), "under the pleura": abs(depths_mm - 15) < 5}
    centers = {
        name: coarse.grid.position_mm(random.choice(np.argwhere(layer), count)[:, ::-1])
        for name, layer in layers.items()
    }
    hila_mm = np.resize(HILA_MM, (count, 3))
    return centers | {"at a hilum": hila_mm + random.uniform(-15, 15, (count, 3))}


def report_breasts(directory):
    for path in sorted(directory.glob("*_pre.nii.gz")):
        patient = path.name.removesuffix("_pre.nii.gz")
        phases = read_phases(directory, patient)
        old, new = (run_recipe(phases, version) for version in (1, 2))
        print(f"{patient}: findings {list(map(str, new.findings))}")
        print(f"  features {new.volume.measurements}")
        if patient in TUMOR_BOXES:
            box = build_tumor_box(phases["pre"], patient)
            mirrored = run_recipe({name: mirror_right_side(s) for name, s in phases.items()})
            print(f"  with the other side mirrored {mirrored.volume.measurements}")
            print(f"  anomaly on the tumor: {is_anomaly_on(box, new, phases['pre'])}")
            inside = [f"{compute_fraction_inside(box, result.mask):.0%}" for result in (old, new)]
            print(f"  box inside the mask: {inside}")


def report_lungs(directory, count):
    scan = read_scan(directory).turned()
    erased, nodule = paint_sphere(scan, NODULE_MM, 18, hu=-850)
    old, new = (run_recipe({"image": scan}, version) for version in (1, 2))
    print(
        "mask in liters:",
        [f"{r.mask.voxels.sum() * r.mask.grid.voxel_ml / 1e3:.1f}" for r in (old, new)],
    )
    print(f"features {new.volume.measurements}; on the nodule: {is_anomaly_on(nodule, new, scan)}")
    print(f"with the nodule erased {run_recipe({'image': erased}).volume.measurements}")
    for name, centers in choose_mass_centers(scan, count, np.random.default_rng(1)).items():
        results = []
        for center_mm in centers:
            painted, mass = paint_sphere(erased, center_mm)
            coarse = coarse_ct(painted)
            new = run_recipe({"image": painted})
            masks = (Scan(segment_lungs(coarse), coarse.grid), new.mask)
            fractions = [compute_fraction_inside(mass, mask) for mask in masks]
            results.append((*fractions, is_anomaly_on(mass, new, scan)))
        fractions, is_found = np.split(np.array(results), [2], axis=1)
        print(
            f"{count} masses {name}: {np.sum(fractions >= 0.95, axis=0)} at least 95% inside, "
            f"the least {fractions.min(axis=0)}; {is_found.sum():.0f} are the anomaly"
        )


def report_phantoms(count):
    """Each case has a scanner of its own."""
    for draw in (draw_chest, draw_breasts):
        sums, fractions, held_count = ([], []), [], 0
        for seed in range(2 * count):
            random = np.random.default_rng([1, seed])
            label = seed % 2
            scans, lesion = draw(random, label, random.random(3))
            new = run_recipe(scans)
            sums[label].append(new.volume.measurements.sum())
            held_count += any(finding.holds for finding in new.findings)
            if label:
                masks = (run_recipe(scans, version=1).mask, new.mask)
                fractions.append([compute_fraction_inside(lesion, mask) for mask in masks])
        auc = stats.mannwhitneyu(sums[1], sums[0]).statistic / count**2
        print(
            f"{draw.__name__}: {np.sum(np.array(fractions) >= 0.95, axis=0)} of {count} cancers at "
            f"least 95% inside; {held_count} cases held; AUC of the features' sum {auc:.2f}"
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("organ", choices=("breasts", "lungs", "phantoms"))
    parser.add_argument("directory", type=Path, nargs="?")
    parser.add_argument("--count", type=int, default=30, help="of masses or cancers of each kind")
    arguments = parser.parse_args()
    sitk.ProcessObject.SetGlobalDefaultNumberOfThreads(1)
    np.set_printoptions(precision=2, suppress=True)
    if arguments.organ == "phantoms":
        report_phantoms(arguments.count)
    elif arguments.directory is None:
        parser.error(f"{arguments.organ} needs a directory")
    elif arguments.organ == "breasts":
        report_breasts(arguments.directory)
    else:
        report_lungs(arguments.directory, arguments.count)


if __name__ == "__main__":
    main()
