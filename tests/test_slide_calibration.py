"""The slide score and its calibration, on simulated tile logits."""

import numpy as np
import pytest
from scipy import ndimage
from scipy.special import logit

from oncofed_client.cohort import Image, Patient
from oncofed_client.privacy.accounting import epsilon
from oncofed_client.privacy.budget import Budget
from oncofed_client.privacy.measurements import compute_slide_histogram
from oncofed_common.calibration import Calibration
from oncofed_common.messages import Noised
from oncofed_common.slide_calibration import SlideCalibration
from oncofed_common.slide_calibration_fit import SlideScoreModel
from oncofed_common.tasks import resolve_settings

NORMAL_MEAN = -2.4
TUMOR_MEAN = 2.4
TILE_STD = 2.1
NOISE_STD = 2.0  # about that of three sites at ε = 8


@pytest.fixture
def generator():
    return np.random.default_rng(0)


def build_histogram(samples_by_label, edges, noise_std, generator):
    bins = [-np.inf, *edges, np.inf]
    counts = np.concatenate([np.histogram(samples, bins)[0] for samples in samples_by_label])
    values = counts + generator.normal(0, noise_std, len(counts))
    return Noised(release="validation/test", values=tuple(values), noise_std=noise_std)


@pytest.fixture
def prior(generator):
    """From patches whose uncalibrated logits are (balanced - 1) / 2."""
    balanced = [generator.normal(mean, TILE_STD, 600) for mean in (NORMAL_MEAN, TUMOR_MEAN)]
    edges = logit(np.arange(1, 20) / 20)
    histogram = build_histogram([(own - 1) / 2 for own in balanced], edges, NOISE_STD, generator)
    return SlideScoreModel.from_patches([histogram], Calibration(slope=2, shift=1))


def simulate_logits(generator, shape=(25, 40), tumor_shape=(0, 0)):
    logits = generator.normal(NORMAL_MEAN, TILE_STD, shape)
    logits[: tumor_shape[0], : tumor_shape[1]] += TUMOR_MEAN - NORMAL_MEAN
    return logits


def compute_positive_rate(calibration, grids):
    return np.mean([calibration.compute_probability(g) >= calibration.threshold for g in grids])


def test_the_score_is_the_highest_window_mean_above_the_median():
    calibration = SlideCalibration(max_baseline=0, tile_std=2, midpoint=0, slope=1, log_odds=0)
    logits = np.full((30, 30), -3.0)
    logits[4:6, 7:9] = [[5, 7], [9, 11]]
    logits[20, 20] = 20  # a lone tile
    logits[25:] = np.nan
    higher = logits.copy()
    higher[4:6, 7:9] += 1.5
    # The 2 x 2 mean is 11 above the median, and its standard error is 1.
    score = calibration.compute_score(logits)
    assert 9.5 < score < 11
    assert calibration.compute_score(higher) == pytest.approx(score + 1.5)
    assert calibration.compute_score(logits + 2) == pytest.approx(score)


def test_the_prior_recovers_the_tile_distribution_and_finds_a_small_focus(prior, generator):
    assert prior.normal_tiles.mean == pytest.approx(NORMAL_MEAN, abs=0.3)
    assert prior.normal_tiles.std == pytest.approx(TILE_STD, rel=0.12)
    calibration = prior.fit_calibration()
    with_focus = (simulate_logits(generator, tumor_shape=(3, 3)) for _ in range(100))
    assert compute_positive_rate(calibration, with_focus) > 0.9


@pytest.mark.parametrize("shape", [(1, 3), (8, 8), (25, 40), (150, 200)])
def test_normal_slides_of_any_size_are_negative(prior, generator, shape):
    grids = (simulate_logits(generator, shape) for _ in range(40))
    assert compute_positive_rate(prior.fit_calibration(), grids) <= 0.15


def test_a_stain_offset_with_correlated_errors_leaves_normal_slides_negative(prior, generator):
    def simulate_shifted_logits():
        field = ndimage.gaussian_filter(generator.normal(size=(25, 40)), 1, mode="wrap")
        return 0.8 * (simulate_logits(generator) - NORMAL_MEAN) + 0.6 * field / field.std() - 1.2

    grids = (simulate_shifted_logits() for _ in range(100))
    assert compute_positive_rate(prior.fit_calibration(), grids) <= 0.1


@pytest.mark.parametrize("scale", [0.6, 2, 10])
def test_a_prior_without_evidence_tolerates_another_logit_scale(generator, scale):
    calibration = SlideScoreModel.from_patches((), Calibration()).fit_calibration()
    normal, tumor = (
        [scale * simulate_logits(generator, tumor_shape=shape) for _ in range(50)]
        for shape in ((0, 0), (4, 4))
    )
    assert compute_positive_rate(calibration, normal) <= 0.15
    assert compute_positive_rate(calibration, tumor) >= 0.9


@pytest.mark.parametrize("tumor_column_count", [4, 12, 20, 30, 40])
def test_a_large_tumor_is_positive(prior, generator, tumor_column_count):
    grids = [simulate_logits(generator, tumor_shape=(25, tumor_column_count)) for _ in range(20)]
    calibration = prior.fit_calibration()
    assert compute_positive_rate(calibration, grids) == 1
    assert max(map(calibration.compute_probability, grids)) < 1


def test_a_uniform_slide_of_tumor_logits_is_positive(prior):
    assert compute_positive_rate(prior.fit_calibration(), [np.full((25, 40), 0.5)]) == 1


@pytest.mark.parametrize("noise_std", [0, NOISE_STD])
def test_a_study_without_slides_keeps_the_prior(prior, generator, noise_std):
    for _ in range(5):
        histogram = build_histogram([[], []], prior.edges, noise_std, generator)
        calibration = prior.fit_calibration([histogram], patient_count=800)
        assert calibration.midpoint == pytest.approx(prior.fit_calibration().midpoint, abs=0.1)
        assert calibration.threshold == pytest.approx(0.5, abs=0.02)


def test_validation_slides_move_the_threshold_and_set_the_prevalence(prior, generator):
    scores = [generator.normal(2.2, 0.6, 90), generator.normal(6, 1.5, 30)]
    histogram = build_histogram(scores, prior.edges, NOISE_STD, generator)
    calibration = prior.fit_calibration([histogram], patient_count=120)
    assert np.mean(scores[0] < prior.fit_calibration().midpoint) < 0.3
    assert np.mean(scores[0] < calibration.midpoint) > 0.9
    assert np.mean(scores[1] >= calibration.midpoint) > 0.85
    assert calibration.threshold == pytest.approx(0.25, abs=0.08)


def test_one_low_scoring_normal_slide_keeps_other_normal_slides_negative(prior, generator):
    histogram = build_histogram([[0.2], [30]], prior.edges, 0, generator)
    calibration = prior.fit_calibration([histogram], patient_count=2)
    grids = (simulate_logits(generator) for _ in range(50))
    assert compute_positive_rate(calibration, grids) <= 0.1


def test_large_validation_tumors_do_not_hide_a_small_focus(prior, generator):
    scores = [generator.normal(0.3, 0.35, 60), generator.normal(30, 5, 60)]
    histogram = build_histogram(scores, prior.edges, NOISE_STD, generator)
    calibration = prior.fit_calibration([histogram], patient_count=120)
    with_focus = (simulate_logits(generator, tumor_shape=(3, 3)) for _ in range(100))
    assert compute_positive_rate(calibration, with_focus) > 0.9


@pytest.mark.parametrize("value", [-1e9, 0, 1e9])
def test_extreme_histograms_give_a_valid_calibration(value):
    patches = Noised(release="validation/final", values=(value, 0, 0, 1) * 2, noise_std=1)
    prior = SlideScoreModel.from_patches([patches], Calibration(slope=50, shift=-50))
    slides = Noised(release="validation/slides", values=(value,) * 14, noise_std=1)
    assert 0 < prior.fit_calibration([slides], patient_count=1).threshold < 1


def test_each_patient_adds_at_most_1_to_the_slide_histogram():
    def build_patient(*slides):
        images = tuple(Image(key=key, label=label) for key, label in slides)
        return Patient(pseudonym="", split="validation", images=(), slides=images)

    patients = [
        build_patient(*[("5", 1)] * 100),
        build_patient(("-1", 0), ("1.5", 1)),
        build_patient(("nan", 1)),
        build_patient(),
    ]
    histogram = compute_slide_histogram(patients, float, edges=(2, 0))
    assert histogram.tolist() == pytest.approx([0.5, 0, 0, 0, 0.5, 1])
    assert compute_slide_histogram([], float, edges=(0, 2)).tolist() == [0] * 6


@pytest.mark.parametrize("rounds", [3, 20])
def test_the_slide_histogram_fits_the_validation_budget_and_format_1_has_none(rounds):
    format_1 = {"preprocessing_version": 1, "measurement_count": 0}
    old, new = (
        Budget(resolve_settings("lymph-node", None, {"rounds": rounds} | changes))
        for changes in (format_1, {})
    )
    old_plan, new_plan = (budget.plan(100)["validation"] for budget in (old, new))
    radiology = Budget(resolve_settings("lung-nodule", None, {"rounds": rounds}))
    assert old.final("validation") == radiology.final("validation")
    assert new_plan[-1] == new.slide_histogram
    assert len(new_plan) == len(old_plan) + 1
    for plan in (old_plan, new_plan):
        assert 7.95 < epsilon(plan, 1e-5) <= 8
