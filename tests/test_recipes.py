"""Each task's recipe and quality checks, on synthetic phantoms."""

import numpy as np
import pytest
import SimpleITK as sitk  # noqa: N813
import torch
from PIL import Image, ImageDraw
from scipy.spatial.transform import Rotation

from oncofed.simulation.phantoms.breasts import breasts
from oncofed.simulation.phantoms.chest import chest
from oncofed.simulation.phantoms.shapes import centred_grid, ellipsoid, painted, points_of
from oncofed_client.findings import UnusableImageError
from oncofed_client.radiology.burned_in_text import burned_in_text
from oncofed_client.radiology.chest import process_chest
from oncofed_client.radiology.resampling import resample
from oncofed_client.radiology.scan import Grid, Scan
from oncofed_client.radiology.volume import Inputs
from oncofed_common.tasks import TASKS
from scans import process, ramp

SCANNER = np.array([0.5, 0.5, 0.5])
NODULE = np.array((-80, 10, 20))


def made(phantom, label=1, scanner=SCANNER):
    scans = phantom(np.random.default_rng(0), label, scanner)
    return {name: Scan(s.voxels.round().astype(np.int16), s.grid) for name, s in scans.items()}


@pytest.fixture(scope="module")
def ct():
    return made(chest)["image"]


def edited(scan, edit):
    voxels = scan.voxels.copy()
    edit(voxels)
    return Scan(voxels, scan.grid)


def slab(scan, start, end):
    size = (*scan.grid.size[:2], end - start)
    return Scan(scan.voxels[start:end], scan.grid.part((0, 0, start), size))


def moved(scan, offset_mm):
    return Scan(scan.voxels, scan.grid.part(offset_mm / scan.grid.spacing_mm, scan.grid.size))


def correlation(first, second):
    return np.corrcoef(first.ravel(), second.ravel())[0, 1]


def test_resizing_equals_torch_and_thinning_averages():
    voxels = np.random.default_rng(0).normal(size=(5, 40, 30)).astype("f4")
    scan = Scan(voxels, centred_grid((30, 40, 5), (1, 1, 3))).turned()
    source, interpolate = torch.tensor(scan.voxels.copy())[None], torch.nn.functional.interpolate
    larger = resample(scan, scan.grid.part(0, scan.grid.size, (64, 64, 16))).voxels
    expected = interpolate(source[None], (16, 64, 64), mode="trilinear")[0, 0]
    np.testing.assert_allclose(larger, expected, atol=1e-4)
    smaller = resample(scan, scan.grid.part(0, scan.grid.size, (7, 9, 5))).voxels
    expected = interpolate(source, (9, 7), mode="bilinear", antialias=True)[0]
    np.testing.assert_allclose(smaller, expected, atol=1e-4)


def test_an_oblique_scan_is_resampled_to_true_ras_positions():
    rotation = Rotation.from_euler("xyz", (20, -70, 130), degrees=True).as_matrix()
    origin = rotation @ (-40, -40, -40)
    grid = Grid.of(size=(80, 54, 40), spacing_mm=(1, 1.5, 2), origin_mm=origin, directions=rotation)
    target = Grid.ras((np.full(3, -15.0), np.full(3, 15.0)), (30, 30, 15))
    result = resample(Scan(ramp(points_of(grid)), grid), target)
    z, y, x = np.indices((15, 30, 30))
    lps = np.stack([14.5 - x, 14.5 - y, 2 * z - 14], axis=-1)
    np.testing.assert_allclose(result.voxels, ramp(lps), atol=1)


def test_lung_ct_is_the_lung_envelope_and_20_mm_on_a_fixed_scale(tmp_path):
    grid = centred_grid((120, 100, 80), (3.2, 3.2, 4))
    points = points_of(grid)
    lungs = [(ellipsoid(points, (x, 0, 0), (55, 70, 110)), -850) for x in (-70, 70)]
    couch = [
        (ellipsoid(points, (0, 140, 0), (r + 160, r, 900)), hu) for r, hu in ((14, 0), (11, -950))
    ]
    hu = painted(-1000, (ellipsoid(points, 0, (165, 115, 900)), 30), *lungs, *couch)
    volume, findings = process("lung-ct", tmp_path, image=Scan(hu, grid))
    assert (volume.voxels.shape, findings) == ((1, 64, 128, 128), {})
    np.testing.assert_allclose(volume.extent_mm, np.add((290, 180, 260), 2 * 12), atol=6)
    assert volume.voxels[0, 32, 64, [35, 64]] == pytest.approx([-1, 0.76], abs=0.01)

    scans = {"image": Scan(hu, grid)}
    old = process_chest(Inputs(TASKS["lung-ct"], 1, (128, 128, 64), scans, None, None, None)).volume
    np.testing.assert_allclose(old.extent_mm, (290, 180, 260), atol=6)
    assert (old.voxels.mean(), old.voxels.std()) == pytest.approx((0, 1), abs=1e-3)
    assert old.measurements is None


def write_on(voxels):
    page = Image.new("1", voxels.shape[:0:-1])
    ImageDraw.Draw(page).text((1, 0), "DOE JANE 1961", fill=1)
    voxels[20][np.asarray(page)] = 2000


def implant(voxels):
    voxels[25:28, 52:56, 46:50] = 3071


def breathe(voxels):
    voxels[30:] = np.roll(voxels[30:], 3, axis=1)


def remove_a_lung(voxels):
    side = voxels[:, 12:60, 48:84]
    side[side < -500] = 30


@pytest.mark.parametrize(
    ("change", "kind"),
    [
        (lambda scan: edited(scan, write_on), "burned-in text"),
        (lambda scan: edited(scan, implant), "metal"),
        (lambda scan: edited(scan, breathe), "motion"),
        (lambda scan: edited(scan, remove_a_lung), "segmentation"),
        (lambda scan: slab(scan, 20, 50), "coverage"),
    ],
)
def test_each_fault_in_a_ct_holds_it_back(tmp_path, ct, change, kind):
    assert process("lung-ct", tmp_path, image=ct)[1] == {}
    assert process("lung-ct", tmp_path, image=change(ct))[1][kind].holds


@pytest.mark.parametrize("values", [lambda hu: hu + 1024, lambda hu: hu / 1000])
def test_a_ct_that_is_not_in_hounsfield_units_is_rejected(tmp_path, ct, values):
    with pytest.raises(UnusableImageError, match="not Hounsfield units"):
        process("lung-ct", tmp_path, image=Scan(values(ct.voxels), ct.grid))


def test_the_sites_own_mask_sets_the_crop_on_any_grid(tmp_path, ct):
    mask = Scan(np.ones((4, 4, 4), np.uint8), Grid.ras((NODULE - 10.0, NODULE + 10.0), (4, 4, 4)))
    volume, findings = process("lung-ct", tmp_path, image=ct, mask=mask)
    assert (volume.extent_mm.tolist(), findings) == (pytest.approx([60, 60, 60]), {})
    with pytest.raises(UnusableImageError, match="outside the scan"):
        process("lung-ct", tmp_path, image=ct, mask=moved(mask, 500))
    with pytest.raises(UnusableImageError, match="not labels"):
        process("lung-ct", tmp_path, image=ct, mask=ct)


def test_a_slice_of_padding_is_no_text(ct):
    assert burned_in_text(edited(ct, lambda voxels: voxels[0].fill(-1024))) == []


def test_a_slice_of_quantized_noise_is_no_text(ct):
    noise = np.random.default_rng(0).integers(-1000, -997, ct.voxels[0].shape)
    assert burned_in_text(edited(ct, lambda voxels: np.copyto(voxels[0], noise))) == []


def test_a_nodule_is_cut_alike_at_its_mask_and_at_a_point(tmp_path):
    grid = centred_grid((220, 130, 60), (1.4, 1.4, 2))
    points = points_of(grid)
    nodule = ellipsoid(points, NODULE, (14, 9, 8))
    hu = painted(
        -1000,
        (ellipsoid(points, 0, (150, 85, 900)), 30),
        (ellipsoid(points, (-70, 10, 0), (55, 50, 900)), -850),
        (ellipsoid(points, NODULE, (2, 2, 900)), 30),  # a vessel runs through it
        (nodule, 30),
    )
    scan, mask = Scan(hu, grid), Scan(nodule > 0.5, grid)
    by_mask, findings = process("lung-nodule", tmp_path, image=scan, mask=mask)
    by_point, more = process("lung-nodule", tmp_path, image=scan, point=tuple(NODULE + 3))
    assert findings == more == {}
    np.testing.assert_allclose(by_mask.extent_mm, (28 * 1.27, 30, 16 * 1.27), atol=2.1)
    np.testing.assert_allclose(by_point.extent_mm, by_mask.extent_mm, rtol=0.3)
    assert correlation(by_mask.voxels, by_point.voxels) > 0.8

    two = Scan(mask.voxels | np.roll(mask.voxels, 25, axis=1), grid)
    assert (
        "several" in process("lung-nodule", tmp_path, image=scan, mask=two)[1]["segmentation"].text
    )
    assert "segmentation" in process("lung-nodule", tmp_path, image=scan, point=(-70, -55, 0))[1]
    for point, reason in (((0, 0, 400), "outside the scan"), ((-50, 20, -30), "no nodule")):
        with pytest.raises(UnusableImageError, match=reason):
            process("lung-nodule", tmp_path, image=scan, point=point)


def test_breast_phases_keep_their_enhancement_and_lose_the_coils_bias(tmp_path):
    sitk.ProcessObject.SetGlobalDefaultNumberOfThreads(1)
    phases = made(breasts, scanner=np.array([1.0, 0, 0.5]))  # 65% brighter on one side
    volume, findings = process("breast-mri", tmp_path, **phases)
    pre, post = volume.voxels
    assert findings == {}
    heart = post > 0.8 * post.max()
    assert np.median(post[heart] / pre[heart]) == pytest.approx(3.2, rel=0.1)
    tissue = np.where(volume.organ & (pre > 0.5), pre, np.nan)
    left, right = (np.nanmedian(side) for side in np.split(tissue, 2, axis=2))
    assert left == pytest.approx(right, rel=0.05)
