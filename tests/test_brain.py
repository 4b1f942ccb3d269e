"""The brain recipe and the MRI quality checks, on a synthetic phantom and on real scans."""

from pathlib import Path

import numpy as np
import pytest
import SimpleITK as sitk  # noqa: N813

from brain_masks import measure_kept_fraction
from oncofed.simulation.phantoms.brain import draw_brain
from oncofed.simulation.phantoms.breasts import breasts
from oncofed.simulation.phantoms.shapes import centred_grid, ellipsoid, points_of
from oncofed_client.findings import UnusableImageError
from oncofed_client.radiology.bias_field import fit_brain_bias_fields, log_bias_field, without_bias
from oncofed_client.radiology.mri import process_brain
from oncofed_client.radiology.mri_artifacts import check_ghosting
from oncofed_client.radiology.resampling import resample, resample_mask
from oncofed_client.radiology.scan import Scan
from oncofed_client.radiology.segmentation import deepbet
from oncofed_client.radiology.segmentation.brain import SPACING_MM, segment_brain
from oncofed_client.radiology.segmentation.brain_threshold import segment_brain_by_threshold
from oncofed_client.radiology.volume import Inputs
from oncofed_common.errors import InputError
from oncofed_common.tasks import TASKS
from scans import process, read

SCANNER = np.array([0.5, 0.6, 0.5])  # zeroes the air outside a halo
DATA = Path(__file__).parents[2] / "shared/data"
HEAD = Path("/usr/share/mricron/templates/ch2.nii.gz")
JPEG_SIGNATURE = b"\xff\xd8"


@pytest.fixture(scope="module")
def phantom():
    sitk.ProcessObject.SetGlobalDefaultNumberOfThreads(1)
    return draw_brain(np.random.default_rng(0), 1, SCANNER)


@pytest.fixture(scope="module")
def head(phantom):
    return phantom[0]


def process_head(*, version=2, mask=None, **scans):
    return process_brain(Inputs(TASKS["brain-mri"], version, (40, 48, 32), scans, mask, None, None))


def read_real_scan(path):
    if not path.exists():
        pytest.skip(f"{path.name} is not on this machine")
    return read(path)[0].turned()


def crop_slices(scan, start, end):
    size = (*scan.grid.size[:2], end - start)
    return Scan(scan.voxels[start:end], scan.grid.part((0, 0, start), size))


def zero_region(scan, region):
    voxels = scan.voxels.copy()
    voxels[region] = 0
    return Scan(voxels, scan.grid)


def translate_scan(scan, offset_mm):
    return Scan(scan.voxels, scan.grid.part(offset_mm / scan.grid.spacing_mm, scan.grid.size))


def add_ghost(scan, axis=2):
    copy = np.roll(scan.voxels, scan.voxels.shape[axis] // 2, axis)
    return Scan(scan.voxels + copy / 6, scan.grid)


def shuffle_voxels(scan):
    voxels = np.random.default_rng(0).permutation(scan.voxels.ravel())
    return Scan(voxels.reshape(scan.voxels.shape), scan.grid)


def test_sequences_become_aligned_channels_relative_to_the_median(phantom):
    head, tumor = phantom
    still = process_head(t1=head["t1"], flair=head["flair"])
    voxels = still.volume.voxels
    assert still.findings == []
    assert np.median(voxels[:, still.volume.organ], axis=1) == pytest.approx(0, abs=0.03)
    assert not voxels[:, ~still.volume.organ].any()
    assert not voxels[[1, 2]].any()
    assert measure_kept_fraction(still.mask, tumor) > 0.99

    moved = translate_scan(Scan(7 * head["flair"].voxels, head["flair"].grid), (9, -14, 60))
    shifted = process_head(t1=head["t1"], flair=moved)
    assert shifted.findings == []
    assert abs(shifted.volume.voxels - voxels).mean() < 0.01


def test_version_1_keeps_min_max_scaling_and_its_mask_that_drops_the_tumor(phantom):
    head, tumor = phantom
    processed = process_head(version=1, t1=head["t1"])
    assert (processed.volume.voxels.min(), processed.volume.voxels.max()) == (0, 1)
    assert measure_kept_fraction(processed.mask, tumor) < 0.8


@pytest.mark.parametrize("name", ["flair", "t2"])
def test_one_sequence_without_t1_is_usable(phantom, name):
    head, tumor = phantom
    processed = process_head(**{name: head[name]})
    assert processed.findings == []
    assert measure_kept_fraction(processed.mask, tumor) > 0.95


def test_bias_correction_keeps_the_contrast_of_a_large_tumor():
    grid = centred_grid((80, 90, 70), (2, 2, 2))
    points = points_of(grid)
    brain = ellipsoid(points, 0, (70, 85, 62)) > 0.5
    tumor = ellipsoid(points, (32, 10, 10), 32) > 0.5
    noise = np.random.default_rng(0).normal(0, 4, brain.shape)
    scan = Scan((100 * brain + 50 * tumor + noise) * np.exp(points[..., 1] / 500), grid)
    corrected = without_bias(scan, fit_brain_bias_fields({"flair": scan}, brain)["flair"]).voxels
    normal = corrected[brain & ~tumor]
    assert np.median(corrected[tumor]) / np.median(normal) == pytest.approx(1.5, abs=0.04)
    assert normal.std() / normal.mean() < 0.05  # the noise is 0.04, and the bias 0.08


@pytest.mark.parametrize(
    ("inject_fault", "kind"),
    [
        (lambda t1, t2: {"t1": add_ghost(t1)}, "motion"),
        (lambda t1, t2: {"t1": crop_slices(t1, 16, 38)}, "coverage"),
        (lambda t1, t2: {"t1": zero_region(t1, np.s_[22:])}, "coverage"),
        (lambda t1, t2: {"t1": zero_region(t1, np.s_[20:24])}, "coverage"),
        (lambda t1, t2: {"t1": t1, "t2": crop_slices(t2, 5, 22)}, "coverage"),
        (lambda t1, t2: {"t1": t1, "t2": zero_region(t2, np.s_[24:])}, "coverage"),
        (lambda t1, t2: {"t1": zero_region(t1, np.s_[:]), "t2": t2}, "coverage"),
        (lambda t1, t2: {"t1": t1, "t2": shuffle_voxels(t2)}, "registration"),
        (lambda *_: {"t1": breasts(np.random.default_rng(0), 1, SCANNER)["pre"]}, "segmentation"),
    ],
)
def test_each_fault_holds_the_case_back_with_a_slice(head, inject_fault, kind):
    findings = {f.kind: f for f in process_head(**inject_fault(head["t1"], head["t2"])).findings}
    assert findings[kind].holds
    assert findings[kind].evidence.startswith(JPEG_SIGNATURE)


def test_a_few_missing_slices_are_routine(head):
    assert process_head(t1=crop_slices(head["t1"], 8, 30)).findings == []


def test_a_given_mask_may_mark_a_tumor_but_not_lie_outside_the_brain(phantom):
    head, tumor = phantom
    processed = process_head(flair=head["flair"], mask=tumor)
    assert processed.findings == []
    assert np.median(processed.volume.voxels[3, processed.volume.organ]) > 0.2
    neck = Scan(ellipsoid(points_of(tumor.grid), (0, 50, -80), 12) > 0.5, tumor.grid)
    (finding,) = process_head(flair=head["flair"], mask=neck).findings
    assert "outside the brain" in finding.text


@pytest.mark.parametrize(("value", "reason"), [(-1000, "wrong modality"), (0, "blank")])
def test_values_that_are_no_mri_are_rejected(head, value, reason):
    with pytest.raises(UnusableImageError, match=reason):
        process_head(t1=Scan(np.full_like(head["t1"].voxels, value), head["t1"].grid))


def test_weights_with_another_hash_are_refused(monkeypatch):
    monkeypatch.setattr(deepbet, "_ARCHIVE_HASH", "0" * 64)
    with pytest.raises(InputError, match="is not the file of deepbet"):
        deepbet.load_network.__wrapped__()


@pytest.mark.parametrize(
    "name",
    [
        "brain-lgg/images/TCGA_DU_5872_flair",  # a zero border around strong noise
        "breast-dce/images/Breast_MRI_002_pre",  # a noise halo in zeroed air
        "breast-dce/images/BreastDx-01-0003_post",
    ],
)
def test_real_air_is_not_motion_but_an_added_ghost_is(name):
    scan = read_real_scan(DATA / f"{name}.nii.gz")
    assert check_ghosting(scan, "scan") == []
    assert [f.kind for f in check_ghosting(add_ghost(scan, axis=1), "scan")] == ["motion"]


@pytest.mark.parametrize("patient", ["CS_5396", "HT_8105"])
def test_a_real_glioma_is_inside_the_mask(patient):
    scan = read_real_scan(DATA / f"brain-lgg/images/TCGA_{patient}_flair.nii.gz")
    outline = read_real_scan(DATA / f"brain-lgg/images/TCGA_{patient}_outline.nii.gz")
    assert measure_kept_fraction(process_head(flair=scan).mask, outline) >= 0.95


@pytest.mark.parametrize("variant", ["original", "degraded", "stripped"])
def test_both_masks_agree_with_the_reference_extraction(variant):
    reference = read_real_scan(HEAD.with_name("ch2bet.nii.gz"))
    scan = reference if variant == "stripped" else read_real_scan(HEAD)
    if variant == "degraded":  # 5 mm slices, noise, and one side twice as bright as the other
        scan = resample(scan, scan.grid.thinned(np.array((1, 1, 5))))
        noise = np.random.default_rng(0).normal(0, 6, scan.voxels.shape)
        scan = Scan(abs(scan.voxels * np.geomspace(1, 2, scan.grid.size[0]) + noise), scan.grid)
    coarse = resample(scan, scan.grid.coarse(SPACING_MM))
    expected = resample_mask(reference, coarse.grid).voxels
    learned = segment_brain({"t1": coarse})
    thresholded = segment_brain_by_threshold(without_bias(coarse, log_bias_field(scan)))
    dice = 2 * np.sum(thresholded & expected) / (thresholded.sum() + expected.sum())
    volume_ratio = learned.sum() / expected.sum()
    print(
        f"{variant} head: version 2 keeps {learned[expected].mean():.1%} of the brain in "
        f"{volume_ratio:.2f} times its volume; version 1 has Dice {dice:.3f}"
    )
    assert learned[expected].mean() > 0.99
    assert volume_ratio < 1.3
    assert dice >= 0.93


def test_a_repeated_sequence_holds_the_case_back_and_a_missing_one_does_not(tmp_path, head):
    _, findings = process("brain-mri", tmp_path, t1=head["t1"], t2=head["t1"])
    assert findings["same scan"].holds
    assert findings["missing sequence"].text == "t1ce, flair set to zero"
    assert not findings["missing sequence"].holds
