"""The breast and lung masks, their physical features, and the quality control of a chest CT."""

import io
import tarfile
from pathlib import Path

import numpy as np
import pytest
import SimpleITK as sitk  # noqa: N813
from PIL import Image

from oncofed.simulation.phantoms.breasts import draw_breasts
from oncofed.simulation.phantoms.chest import draw_chest
from oncofed.simulation.phantoms.shapes import centred_grid, ellipsoid, painted, points_of
from oncofed_client.radiology.ct_artifacts import metal, slice_jumps
from oncofed_client.radiology.measurements.blobs import summarize_blobs
from oncofed_client.radiology.measurements.breasts import measure_breasts
from oncofed_client.radiology.measurements.lungs import measure_lungs
from oncofed_client.radiology.scan import Scan
from organ_masks import (
    HILA_MM,
    NODULE_MM,
    TUMOR_BOXES,
    build_tumor_box,
    compute_fraction_inside,
    is_anomaly_on,
    mirror_right_side,
    paint_sphere,
    read_phases,
    read_scan,
    run_recipe,
)

DATA = Path(__file__).parents[2] / "shared/data"
needs_data = pytest.mark.skipif(not DATA.exists(), reason="../shared/data is absent")
SCANNER = np.array([0.5, 0.5, 0.5])


@pytest.fixture(scope="module", autouse=True)
def use_one_itk_thread():
    sitk.ProcessObject.SetGlobalDefaultNumberOfThreads(1)


@pytest.fixture(scope="module")
def normal_ct():
    scan = draw_chest(np.random.default_rng(0), 0, SCANNER)[0]["image"].turned()
    return Scan(np.where(scan.voxels > 1000, -1000, scan.voxels).round(), scan.grid)


@pytest.fixture(scope="module")
def real_ct(tmp_path_factory):
    directory = tmp_path_factory.mktemp("chest")
    with tarfile.open(DATA / "dicom/chest-ct-ge-lidc0001.tar.bz2") as archive:
        archive.extractall(directory, filter="data")
    return read_scan(directory / "chest-ct-ge-lidc0001/dicom").turned()


def replace_voxels(scan, index, value):
    voxels = scan.voxels.copy()
    voxels[index] = value
    return Scan(voxels, scan.grid)


def test_a_sphere_is_measured_and_a_brighter_vessel_and_sheet_are_not():
    grid = centred_grid((64, 48, 40), (2, 2, 2.5)).coarse(2)
    points = points_of(grid)
    sphere = ellipsoid(points, (30, 0, 0), 12)
    vessel = ellipsoid(points, (-20, 0, 0), (5, 5, 9000))
    sheet = ellipsoid(points, (-50, 0, 0), (3, 9000, 9000))
    values = painted(0, (sphere, 0.8), (vessel, 2), (sheet, 2)).astype("f4")
    blobs = summarize_blobs(
        Scan(values, grid), np.ones_like(values), scales_mm=(4, 7), contrast_range=(0.2, 0.5)
    )
    assert (blobs.max_contrast, blobs.contrast_asymmetry) == pytest.approx((0.8, 0.8), rel=0.1)
    assert np.expm1(blobs.largest.log_volume) == pytest.approx(4 / 3 * np.pi * 1.2**3, rel=0.1)
    assert blobs.largest.thickness_mm == pytest.approx(24, abs=2 * 2)  # a voxel on each side
    assert np.mean(sphere[blobs.largest.mask] > 0.5) > 0.95


@pytest.mark.parametrize("center_mm", [(-122, 0, 0), (22, 12, 20)])
def test_a_mass_on_the_wall_or_hilum_is_kept_and_found(normal_ct, center_mm):
    scan, mass = paint_sphere(normal_ct, np.array(center_mm))
    old, new = (run_recipe({"image": scan}, version) for version in (1, 2))
    assert compute_fraction_inside(mass, old.mask) < 0.6
    assert compute_fraction_inside(mass, new.mask) >= 0.95
    assert is_anomaly_on(mass, new, scan)
    assert new.findings == []


@pytest.mark.parametrize(("seed", "fat"), [(3, "bright"), (17, "suppressed")])
def test_the_breast_mask_keeps_a_posterior_cancer_and_not_the_heart(seed, fat):
    random = np.random.default_rng(seed)
    scanner = np.append(random.random(3)[:2], 0.9 if fat == "bright" else 0.1)
    phases, cancer = draw_breasts(random, 1, scanner)
    new = run_recipe(phases)
    heart = Scan(ellipsoid(points_of(cancer.grid), (20, 62, -10), (52, 40, 43)) > 0.5, cancer.grid)
    assert points_of(cancer.grid)[cancer.voxels][:, 1].mean() > 0  # behind the sternum's skin
    assert compute_fraction_inside(cancer, new.mask) >= 0.95
    assert compute_fraction_inside(heart, new.mask) < 0.02
    assert is_anomaly_on(cancer, new, cancer)
    assert new.findings == []


def test_breast_features_ignore_the_gain_and_are_zero_without_both_phases():
    phases, cancer = draw_breasts(np.random.default_rng(1), 1, SCANNER)
    channels = {name: scan.turned().voxels.astype("f4") for name, scan in phases.items()}
    grid = cancer.turned().grid
    mask = points_of(grid)[..., 1] < 5
    features, _ = measure_breasts(channels, mask, grid)
    amplified, _ = measure_breasts({name: 37 * v for name, v in channels.items()}, mask, grid)
    np.testing.assert_allclose(amplified, features, atol=1e-3)
    assert features.shape == (6,)
    assert features.mean() > 0.5
    for name, channel in channels.items():
        features, anomaly = measure_breasts({name: channel}, mask, grid)
        assert (features.tolist(), anomaly.any()) == ([0] * 6, False)


@pytest.mark.parametrize("size", [(1, 1, 1), (3, 2, 1), (8, 8, 4)])
@pytest.mark.parametrize("measure", [measure_breasts, measure_lungs])
def test_features_are_finite_on_any_grid(measure, size):
    grid = centred_grid(size, (30, 30, 30)).coarse(30)
    noise = np.random.default_rng(0).uniform(1, 900, (3, *size[::-1])).astype("f4")
    channels = {"pre": noise[0], "post": 3 * noise[1], "image": -noise[2]}
    features, anomaly = measure(channels, np.ones(size[::-1], bool), grid)
    assert (abs(features) <= 2).all()
    assert anomaly.shape == size[::-1]


def test_metal_counts_inside_the_body_only():
    grid = centred_grid((256, 256, 12), (1.4, 1.4, 3)).coarse(1.4)
    points = points_of(grid)
    body = painted(-1000, (ellipsoid(points, 0, (160, 110, 900)), 30))

    def check(center_mm, radii_mm):
        insulation = ellipsoid(points, center_mm, np.add(radii_mm, 1.5)) > 0.5
        conductor = ellipsoid(points, center_mm, radii_mm) > 0.5
        return metal(Scan(np.select([conductor, insulation], [3071, 100], body), grid))

    assert check((0, -113, 0), (4, 4, 900)) == []  # a cable on the skin
    assert check((0, -111, 0), (4, 4, 900)) == []  # pressed into it
    assert check((0, -114, 0), (25, 5, 25)) == []  # a buckle
    assert check((165, 0, 0), (4, 4, 900)) == []
    (finding,) = check((0, -95, 0), (20, 4, 12))  # a pacemaker, 11 mm under the skin
    assert float(finding.text.split()[0]) == pytest.approx(4 / 3 * np.pi * 0.96, rel=0.15)
    evidence = np.asarray(Image.open(io.BytesIO(finding.evidence)))
    assert np.argwhere(evidence > 240).mean(axis=0) == pytest.approx((120, 256), abs=4)


@pytest.mark.parametrize("value", [0, -1024, -2048])
@pytest.mark.parametrize("border", [np.s_[:3], np.s_[-3:], np.s_[30:, :, :9], np.s_[:20, :14]])
def test_padding_is_no_motion_and_hides_none(normal_ct, border, value):
    padded = replace_voxels(normal_ct, border, value)
    assert slice_jumps(padded) == []
    moved = replace_voxels(normal_ct, np.s_[25:], np.roll(normal_ct.voxels[25:], 3, axis=1))
    (finding,) = slice_jumps(replace_voxels(moved, border, value))
    assert (finding.kind, finding.evidence[:2]) == ("motion", b"\xff\xd8")


def test_a_blank_slice_within_the_scan_is_reported(normal_ct):
    (finding,) = slice_jumps(replace_voxels(normal_ct, 20, 0))
    assert finding.kind == "missing slices"


def test_a_frame_of_zeros_changes_no_lung_mask(normal_ct):
    voxels = np.pad(normal_ct.voxels, ((0, 0), (6, 6), (6, 6)))
    framed = Scan(voxels, normal_ct.grid.part((-6, -6, 0), voxels.shape[::-1]))
    expected, actual = (run_recipe({"image": scan}) for scan in (normal_ct, framed))
    assert actual.findings == []
    assert actual.mask.voxels.sum() == pytest.approx(expected.mask.voxels.sum(), rel=0.05)


@pytest.mark.parametrize("value", [0, -2048])
def test_padding_hides_no_cut_off_lung(normal_ct, value):
    (finding,) = run_recipe({"image": replace_voxels(normal_ct, np.s_[40:], value)}).findings
    assert str(finding) == "coverage: the scan cuts off the lungs' apices"
    assert finding.evidence


@needs_data
@pytest.mark.parametrize("patient", [*TUMOR_BOXES, "BreastDx-01-0003"])
def test_real_breast_studies_are_used_with_their_tumors(patient):
    phases = read_phases(DATA / "breast-dce/images", patient)
    processed = run_recipe(phases)
    if patient in TUMOR_BOXES:
        box = build_tumor_box(phases["pre"], patient)
        assert compute_fraction_inside(box, processed.mask) >= 0.95
        assert is_anomaly_on(box, processed, box)
    if patient == "Breast_MRI_001":  # the other cancer is too thin to raise the features far
        mirrored = run_recipe({name: mirror_right_side(scan) for name, scan in phases.items()})
        assert (processed.volume.measurements > mirrored.volume.measurements).all()
    assert processed.findings == []


@needs_data
def test_lung_features_fall_without_the_real_nodule(real_ct):
    erased, nodule = paint_sphere(real_ct, NODULE_MM, 18, hu=-850)
    cancer, normal = (run_recipe({"image": scan}) for scan in (real_ct, erased))
    assert is_anomaly_on(nodule, cancer, real_ct)
    assert normal.volume.measurements.max() < -0.8
    assert cancer.volume.measurements.mean() > 0


@needs_data
@pytest.mark.parametrize("center_mm", [*HILA_MM, np.array((-100, 10, -125))])
def test_a_mass_added_to_the_real_chest_is_inside_the_mask(real_ct, center_mm):
    scan, mass = paint_sphere(real_ct, center_mm)
    assert compute_fraction_inside(mass, run_recipe({"image": scan}).mask) >= 0.95


@needs_data
def test_a_cable_on_the_real_chest_is_no_metal(real_ct):
    column = 200
    voxels = real_ct.voxels.copy()
    for plane in voxels[10:90]:
        skin_row = np.flatnonzero(plane[:, column] > -300).max()
        plane[skin_row : skin_row + 6, column - 3 : column + 3] = 3071
    assert metal(Scan(voxels, real_ct.grid)) == []
