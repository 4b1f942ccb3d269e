"""Real public scans. With -s, each test prints the figure that docs/performance.md gives."""

import shutil
import subprocess
import tarfile
from pathlib import Path

import nibabel
import numpy as np
import pydicom
import pytest
from scipy import ndimage, optimize

from oncofed_client.manifest import read_manifest
from oncofed_client.preparation.cases import preprocess
from oncofed_client.preparation.recipes import Recipe
from oncofed_client.radiology.resampling import resample_mask
from oncofed_client.radiology.scan import Scan
from oncofed_client.radiology.segmentation import lungs
from oncofed_common.tasks import TASKS
from parties import tiny_settings
from scans import pixel_positions, process, read

DATA = Path(__file__).parents[2] / "shared/data"
CROP = DATA / "lung-nodules/images/LIDC-IDRI-0001_R_1.nii.gz"
MASK = DATA / "dicom/chest-ct-ge-lidc0001-nodule-mask.nii.gz"


def present(path):
    if not path.exists():
        pytest.skip(f"{path.name} is not on this machine")
    return path


@pytest.fixture(scope="module")
def series(tmp_path_factory):
    folder = tmp_path_factory.mktemp("real")

    def unpacked(name):
        if not (folder / name).exists():
            with tarfile.open(present(DATA / f"dicom/{name}.tar.bz2")) as archive:
                archive.extractall(folder, filter="data")
        return folder / name / "dicom"

    return unpacked


@pytest.fixture
def converted(run, series, tmp_path):
    def convert(name):
        assert run("convert", series(name), tmp_path / "ours.nii")[0] == 0
        return nibabel.load(tmp_path / "ours.nii")

    return convert


def indices_in(image, ras):
    return nibabel.affines.apply_affine(np.linalg.inv(image.affine), ras)


def test_the_chest_ct_is_voxel_identical_to_its_nodule_crop(converted):
    scan, crop = converted("chest-ct-ge-lidc0001"), nibabel.load(CROP)
    cells = np.moveaxis(np.indices(crop.shape), 0, -1)
    at = indices_in(scan, nibabel.affines.apply_affine(crop.affine, cells))
    assert abs(at - at.round()).max() < 1e-3
    assert np.array_equal(np.asarray(scan.dataobj)[*at.round().astype(int).T].T, crop.dataobj)


def test_each_tilted_slice_is_at_its_true_position(converted, series):
    image = converted("head-ct-ge-tilt")
    voxels, errors = image.get_fdata(dtype="f4"), []
    for file in series("head-ct-ge-tilt").glob("*.dcm"):
        dataset = pydicom.dcmread(file)
        ras = pixel_positions(dataset)[100:400:6, 100:400:6] * (-1, -1, 1)
        pixels = dataset.pixel_array[100:400:6, 100:400:6]

        def misfit(shift, ras=ras, pixels=pixels):
            at = indices_in(image, ras + shift).T
            return abs(
                ndimage.map_coordinates(voxels, at, order=1, mode="nearest").T - pixels
            ).mean()

        # Where in the volume this slice's pixels fit best, searched from 0.3 mm off.
        simplex = 0.3 * np.array([[1, 1, 1], [-1, -1, 1], [-1, 1, -1], [1, -1, -1]])
        options = {"initial_simplex": simplex, "xatol": 0.01, "fatol": 0.01}
        best = optimize.minimize(misfit, simplex[0], method="Nelder-Mead", options=options)
        assert best.fun < 0.05 * pixels.std()
        errors.append(np.linalg.norm(best.x))
    print(f"tilted CT: {len(errors)} slices, the worst {max(errors):.2f} mm off")
    assert len(errors) == 28
    assert max(errors) < 0.5


@pytest.mark.parametrize(
    "name",
    ["chest-ct-ge-lidc0001", "body-ct-siemens-j2k", "breast-mr-siemens-t1", "mr-philips-enhanced"],
)
def test_conversion_agrees_with_dcm2niix_or_the_reference(converted, series, tmp_path, name):
    ours, reference = converted(name), next(series(name).parent.glob("reference/*.gz"), None)
    if reference is None or "philips" in name:  # that reference omits Philips's scale slope
        if not shutil.which("dcm2niix"):
            pytest.skip("dcm2niix is not on this machine")
        command = ["dcm2niix", "-z", "n", "-f", "theirs", "-o", tmp_path, series(name)]
        subprocess.run(command, check=True, capture_output=True)
        reference = tmp_path / "theirs.nii"
    ours, theirs = map(nibabel.as_closest_canonical, (ours, nibabel.load(reference)))
    np.testing.assert_allclose(ours.affine, theirs.affine, atol=1e-3)
    assert np.allclose(
        ours.get_fdata(dtype="f4"), theirs.get_fdata(dtype="f4").squeeze(), rtol=1e-6, atol=0
    )


def test_the_nodule_from_the_full_series_is_the_ready_cut_one(series, tmp_path):
    full, crop = series("chest-ct-ge-lidc0001"), process("lung-nodule", tmp_path, image=CROP)[0]
    by_mask, findings = process("lung-nodule", tmp_path, image=full, mask=MASK)
    by_point, more = process("lung-nodule", tmp_path, image=full, point=(56.3, 86.4, -115.9))
    assert findings == more == {}
    assert np.array_equal(by_mask.voxels, crop.voxels)
    # The radiologists' outline takes in the spicules, which rays pass over.
    np.testing.assert_allclose(by_point.extent_mm, crop.extent_mm, rtol=0.35)
    print(f"nodule crop: {crop.extent_mm} mm by its mask, {by_point.extent_mm} mm by a point")
    in_ras = process("lung-nodule", tmp_path, image=full, point=(-56.3, -86.4, -115.9))[1]
    assert "outside the lungs" in in_ras["segmentation"].text


def test_the_lung_mask_has_both_lungs_and_the_nodule(series):
    scan, nodule = read(series("chest-ct-ge-lidc0001"))[0], read(MASK)[0].turned()
    coarse = lungs.coarse_ct(scan)
    mask = Scan(lungs.segment_lungs(coarse), coarse.grid)
    litres = [half.sum() * mask.grid.voxel_ml / 1000 for half in np.array_split(mask.voxels, 2, 2)]
    inside = resample_mask(mask, nodule.grid).voxels[nodule.voxels > 0].mean()
    print(f"lungs: {litres[0]:.1f} and {litres[1]:.1f} litres; {inside:.0%} of the nodule inside")
    assert 1.5 < min(litres) < max(litres) < 3
    assert inside > 0.99


@pytest.mark.parametrize(
    ("task", "name", "kinds"),
    [
        ("lung-ct", "chest-ct-ge-lidc0001", set()),  # its contrast bolus is no metal
        ("lung-ct", "body-ct-siemens-j2k", {"segmentation", "coverage"}),
        ("lung-ct", "head-ct-ge-tilt", {"missing slices", "segmentation", "coverage"}),
        ("breast-mri", "breast-mr-siemens-t1", {"missing sequence"}),
    ],
)
def test_quality_control_flags_what_is_wrong_and_no_more(series, tmp_path, task, name, kinds):
    assert set(process(task, tmp_path, **{TASKS[task].main_sequence: series(name)})[1]) == kinds


def test_every_real_nodule_passes():
    task = TASKS["lung-nodule"]
    cases = read_manifest(present(DATA / "lung-nodules/labels.csv"), task)
    results = list(
        preprocess(
            (case.source for case in cases), Recipe.of(task, tiny_settings(input_size=(16, 16, 8)))
        )
    )
    assert len(results) > 100
    assert all(volume.voxels.std() > 0 and not findings for volume, findings in results)
