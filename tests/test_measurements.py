"""Physical features, their weight beside the backbone's, and many-image gradients."""

import numpy as np
import pytest
import safetensors.numpy
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage

from oncofed_client.pathology.patches import Patches
from oncofed_client.radiology.measurements import nodule
from oncofed_client.radiology.measurements.brain import BRAIN_FEATURES, measure_brain
from oncofed_client.radiology.scan import Grid, Scan
from oncofed_client.training.gradients import clipped_gradient_sum
from oncofed_client.training.inputs import as_batch, augmented
from oncofed_common.errors import InputError
from oncofed_common.messages import Noised
from oncofed_common.metrics import compute_block_weights
from oncofed_common.models.networks import build_classifier
from oncofed_common.models.pretrained import initial_model
from oncofed_common.tasks import TASKS, resolve_settings
from test_training import EVEN, network_for, patient, volume


def make_grid(size, spacing_mm):
    """Return an RAS grid about the origin, and its voxels' positions as [z, y, x, (x, y, z)]."""
    half_mm = np.multiply(size, spacing_mm) / 2
    positions_mm = (np.indices(size).T + 0.5) * spacing_mm - half_mm
    return Grid.ras((-half_mm, half_mm), size), positions_mm


def make_nodule_crop(radius_mm, pixel_mm=0.7, offset_mm=0, hu=30, cavity_mm=0, has_wall=False):
    size = (round(40 / pixel_mm), round(40 / pixel_mm), 7)
    grid, positions_mm = make_grid(size, (pixel_mm, pixel_mm, 1))
    distances_mm = np.hypot(positions_mm[..., 0] - offset_mm, positions_mm[..., 1])
    values = np.where((distances_mm < radius_mm) & (distances_mm >= cavity_mm), hu, -850.0)
    if has_wall:
        values[positions_mm[..., 1] > 0.8 * radius_mm] = 30
    return Scan(values, grid)


def get_morphometry(crop):
    return nodule.Morphometry(*nodule.measure_nodule(crop) * nodule._SCALE + nodule._TYPICAL)


@pytest.mark.parametrize("radius_mm", [3, 5, 8])
@pytest.mark.parametrize(
    "changes",
    [{}, {"pixel_mm": 0.5}, {"offset_mm": 2}, {"hu": -500}, {"cavity_mm": 2}, {"has_wall": True}],
)
def test_nodule_radius_is_the_true_radius(radius_mm, changes):
    morphometry = get_morphometry(make_nodule_crop(radius_mm, **changes))
    assert np.exp(morphometry.log_median_radius) == pytest.approx(radius_mm, abs=0.8)
    assert (morphometry.attached_fraction > 0.1) == ("has_wall" in changes)


def test_nodule_density_and_calcification_are_measured():
    ground_glass = get_morphometry(make_nodule_crop(6, hu=-500))
    calcified = get_morphometry(make_nodule_crop(6, hu=900))
    assert ground_glass.core_hu == pytest.approx(-500, abs=1)
    assert ground_glass.calcified_fraction == pytest.approx(0, abs=0.01)
    assert calcified.calcified_fraction == pytest.approx(1, abs=0.01)


@given(st.tuples(*[st.integers(1, 12)] * 3), st.floats(0.2, 12), st.integers(0, 99))
def test_nodule_features_of_any_crop_are_finite_and_bounded(size, spacing_mm, seed):
    hu = np.random.default_rng(seed).uniform(-2000, 3000, size[::-1])
    features = nodule.measure_nodule(Scan(hu, make_grid(size, spacing_mm)[0]))
    assert features.shape == (TASKS["lung-nodule"].defaults["measurement_count"],)
    assert (abs(features) <= 3).all()


def make_brain(has_tumor):
    """Return synthetic sequences with a bright cortex and ventricles, the mask, grid and tumor."""
    grid, positions_mm = make_grid((70, 84, 60), 2)
    radii = np.linalg.norm(positions_mm / (66, 80, 56), axis=-1)
    tumor = has_tumor & (np.linalg.norm(positions_mm - (30, 10, 0), axis=-1) < 18)
    regions = [tumor, np.linalg.norm(positions_mm / (10, 40, 20), axis=-1) < 1, radii > 0.94]
    signals = {"t1": (70, 20, 80), "t1ce": (150, 20, 80), "t2": (170, 250, 130)}
    signals["flair"] = (160, 20, 140)
    rng = np.random.default_rng(0)
    channels = {
        name: (np.select(regions, values, 100) + rng.normal(0, 3, radii.shape)).astype("f4")
        for name, values in signals.items()
    }
    return channels, radii < 1, grid, tumor


@pytest.mark.parametrize("names", [("t1", "t1ce", "t2", "flair"), ("flair",), ("t1", "t2")])
def test_brain_features_find_a_tumor_and_ignore_cortex_and_fluid(names):
    features = []
    for has_tumor in (False, True):
        channels, mask, grid, tumor = make_brain(has_tumor)
        values, anomaly = measure_brain({name: channels[name] for name in names}, mask, grid)
        assert not (anomaly & ~ndimage.binary_dilation(tumor)).any()
        assert (anomaly & tumor).sum() >= 0.75 * tumor.sum()
        features.append(dict(zip(BRAIN_FEATURES, values, strict=True)))
    for name in list(BRAIN_FEATURES)[:4]:
        assert features[0][name] < -0.8
        assert features[1][name] > 0.8
    assert features[1]["log_anomaly_asymmetry"] > 0.8
    assert (features[1]["anomaly_enhancement"] > 0.8) == ("t1ce" in names)


def test_brain_features_do_not_depend_on_the_scanner_gain():
    channels, mask, grid, _ = make_brain(True)
    amplified = {name: gain * channels[name] for gain, name in enumerate(channels, start=2)}
    expected = measure_brain(channels, mask, grid)[0]
    assert measure_brain(amplified, mask, grid)[0] == pytest.approx(expected, abs=1e-3)


def test_color_features_match_numpy():
    settings = resolve_settings("lymph-node", None, {"pretrained": "random", "stages": 2})
    tensors = safetensors.numpy.load(initial_model(settings, 0))
    model = build_classifier(settings.architecture, tensors)
    pixels = np.random.default_rng(0).integers((150, 100, 130), 240, (1, 96, 96, 3), np.uint8)
    red, green, blue = pixels.mean(axis=(0, 1, 2)) / 255
    contrast = np.log(pixels.mean(axis=-1).std() / 255 + 0.01)
    raw = np.array([pixels.mean() / 255, red - green, red - blue, contrast])
    expected = (raw - (0.68, 0.17, 0.03, -2)) / (0.12, 0.07, 0.07, 0.35)
    actual = model.steady_features(as_batch(Patches(pixels), model))[0, :4]
    assert actual.cpu().numpy() == pytest.approx(expected, abs=1e-3)


def test_measurements_reach_the_head_unchanged_by_augmentation():
    network = network_for(views=1, rotation_degrees=90, translation_mm=5, intensity_change=0.5)
    sample = volume("a")
    batch = as_batch(sample, network.model)
    view = augmented(sample, batch, network.settings, np.random.default_rng(0))
    assert not torch.allclose(view[:, 0], batch[:, 0])
    features = network.model.features(view)[0, :10]
    assert features.tolist() == pytest.approx(sample.measurements.tolist())


def test_measurements_weigh_more_as_the_count_gets_noisier():
    def compute_weights(patient_count, noise_std):
        counts = Noised(release="train/counts", values=(patient_count, 0), noise_std=noise_std)
        return compute_block_weights([counts], measurement_weight=0.75)

    assert compute_weights(40, 0) == pytest.approx((0.6, 0.8))
    assert compute_weights(40, 6) == pytest.approx(np.array([1.25, 1]) / np.hypot(1.25, 1))
    assert compute_weights(40_000, 6) == pytest.approx((0.6, 0.8), abs=1e-5)


@pytest.mark.parametrize(
    ("changes", "factor"),
    [
        ({}, 3),
        ({"patient_gradient": "mean"}, 1),
        ({"privacy": False}, 1),
        ({"head_widths": (8,)}, 3),
    ],
)
def test_private_gradient_of_k_images_is_scaled_by_sqrt_k_before_the_clip(changes, factor):
    network = network_for(**changes)
    single = clipped_gradient_sum(network, [patient("a")], EVEN, 1e3)
    repeated = clipped_gradient_sum(network, [patient(*"a" * 9)], EVEN, 1e3)
    torch.testing.assert_close(repeated, factor * single, atol=1e-5, rtol=1e-4)
    clip_norm = float(single.norm()) / 2
    clipped = clipped_gradient_sum(network, [patient(*"a" * 9)], EVEN, clip_norm)
    assert float(clipped.norm()) == pytest.approx(clip_norm, rel=1e-3)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"measurement_count": 3}, "task's 10"),
        ({"preprocessing_version": 1}, "measurement_count=0"),
    ],
)
def test_measurements_that_the_recipe_does_not_compute_are_refused(changes, message):
    with pytest.raises(InputError, match=message):
        resolve_settings("lung-nodule", None, changes)


def test_hostile_block_weights_do_not_lengthen_the_head_inputs():
    network = network_for()
    features = network.features(["a"])
    expected = network.model.head_inputs(features)
    network.model.centre[-2:] = 12
    torch.testing.assert_close(network.model.head_inputs(features), expected)
