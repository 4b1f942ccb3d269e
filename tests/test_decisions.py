"""The server's decisions, and the estimates that they rest on."""

from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import roc_auc_score

from oncofed_common.evidence.scores import exact_auc
from oncofed_common.messages import Noised
from oncofed_common.metrics import Estimate, Histogram, feature_centre
from oncofed_common.secure_sum.protocol import hides_the_heaviest
from oncofed_server.driver import MAX_CONSECUTIVE_ABORTS
from oncofed_server.invitations import invite, next_suspects
from oncofed_server.progress import Progress
from oncofed_server.validation import version_to_stop_at
from oncofed_server.weighting import Quality, cap_heaviest, site_weights
from parties import tiny_settings

SIZES = dict.fromkeys("abcde", 100.0)


def weights(accuracies, error, version=10, auc=None, **changes):
    estimates = {
        site: Quality(Estimate(value=value, standard_error=error), auc or value)
        for site, value in zip(SIZES, accuracies, strict=True)
    }
    return site_weights(SIZES, estimates, version, tiny_settings(**changes))


def validation(accuracy, noise):
    right, wrong = 100 * accuracy, 100 * (1 - accuracy)
    return {"a": Noised(release="v/v", values=(right, wrong, wrong, right), noise_std=noise)}


@given(st.lists(st.tuples(st.integers(0, 1), st.integers(0, 5)), min_size=1, max_size=40))
def test_auc_equals_scikit_learns_with_ties(cases):
    labels, scores = zip(*cases, strict=True)
    counts = np.histogram2d(labels, scores, [range(3), range(7)])[0]
    if len(set(labels)) == 1:
        assert exact_auc(labels, scores) is Histogram(counts, 0).auc() is None
    else:
        expected = pytest.approx(roc_auc_score(labels, scores))
        assert exact_auc(labels, scores) == expected
        assert Histogram(counts, 0).auc().value == expected


def test_standard_errors_match_the_spread_under_noise():
    counts, random = np.array([[90.0, 50, 30, 10], [10, 20, 30, 60]]), np.random.default_rng(0)
    noised = [Histogram(counts + random.normal(0, 4, (2, 4)), 4) for _ in range(2000)]
    aucs = [histogram.auc() for histogram in noised]
    assert np.std([auc.value for auc in aucs]) == pytest.approx(aucs[0].standard_error, rel=0.15)
    accuracies = [histogram.accuracy(300) for histogram in noised]
    assert np.mean([a.value for a in accuracies]) == pytest.approx(230 / 300, abs=0.002)
    noise_variance = accuracies[0].standard_error ** 2 - 0.25 / 300
    assert np.var([a.value for a in accuracies]) == pytest.approx(noise_variance, rel=0.15)


def test_the_reported_error_covers_what_coarse_bins_hide():
    random = np.random.default_rng(0)
    labels = random.integers(0, 2, 5000)
    scores = 1 / (1 + np.exp(-random.normal(2 * labels - 1, 1)))
    for bins in (2, 4, 16):
        counts = np.histogram2d(labels, scores, [2, bins], [(0, 2), (0, 1)])[0]
        estimate = Histogram(counts, 0).unbinned_auc()
        assert abs(estimate.value - roc_auc_score(labels, scores)) < 2 * estimate.standard_error


def test_exact_accuracies_give_the_papers_weights():
    found = weights([0.9, 0.8, 0.85, 0.95, 0.76], error=1e-6)
    assert list(found.values()) == pytest.approx([90, 80, 85, 95, 76])


def test_a_site_sits_out_only_after_warm_up_and_when_clearly_below_the_rest():
    poor = [0.9, 0.9, 0.9, 0.9, 0.5]
    assert weights(poor, 0.05)["e"] == 0
    assert 0 < weights(poor, 0.05, version=4)["e"] < 65
    assert weights(poor, 0.25)["e"] == pytest.approx(weights(poor, 0.25)["a"], rel=0.1)
    assert min(weights([0.55, 0.5, 0.52, 0.56, 0.5], 0.05).values()) > 0
    assert weights(poor, 0.05, weighting="size") == SIZES


def test_a_site_whose_scores_are_shifted_but_in_order_or_too_few_stays():
    shifted = Histogram(np.array([[2.0, 18, 70, 10], [0, 2, 18, 80]]), 0)
    flipped = Histogram(np.array([[30.0, 25, 25, 20], [20, 25, 25, 30]]), 0)
    good = Quality.of(Histogram(np.array([[80.0, 10, 5, 5], [5, 5, 10, 80]]), 0), 200)
    few = Histogram(np.array([[1.0, 0, 2, -1], [0, 1, -1, 1]]), 1)
    for histogram, stays in ((shifted, True), (flipped, False), (few, True)):
        qualities = dict.fromkeys("abcd", good) | {"e": Quality.of(histogram, 200)}
        assert qualities["e"].accuracy.value < 0.6
        assert (site_weights(SIZES, qualities, 10, tiny_settings())["e"] > 0) == stays


def test_a_majority_always_stays():
    assert sum(weight > 0 for weight in weights([0.3, 0.3, 0.3, 1, 1], 0.01).values()) == 3


@given(st.lists(st.floats(1e-3, 1e6), min_size=2, max_size=8))
def test_capped_weights_are_endorsable_and_never_raised(sizes):
    capped = list(cap_heaviest(dict(enumerate(sizes))).values())
    assert hides_the_heaviest(capped)
    assert sum(after < before for after, before in zip(capped, sizes, strict=True)) <= 1
    assert all(after <= before for after, before in zip(capped, sizes, strict=True))


@pytest.mark.parametrize(
    ("accuracies", "noise", "expected"),
    [
        ([0.7, 0.8, 0.9], 0, None),
        ([0.9, 0.9, 0.9], 0, 5),
        ([0.7, 0.9, 0.8], 0, None),  # the best is too recent
        ([0.9, 0.8, 0.7], 2, 5),
        ([0.9, 0.8, 0.85], 8, None),  # within the noise
    ],
)
def test_early_stopping_needs_patience_and_a_clear_gap(accuracies, noise, expected):
    validations = {
        5 * (i + 1): validation(accuracy, noise) for i, accuracy in enumerate(accuracies)
    }
    assert version_to_stop_at(validations, patience=10) == expected


@pytest.mark.parametrize("sites", [3, 5, 9, 20, 100])
def test_leaving_suspects_out_finds_any_one_culprit_before_the_cap(sites):
    names = [f"site-{number}" for number in range(sites)]
    settings = tiny_settings()
    study = SimpleNamespace(
        roster=names, settings=settings, threshold=settings.threshold_for(sites)
    )
    for culprit in names:
        progress, aborts = Progress(suspects_until=99), 0
        while culprit in (invited := invite(study, progress, names, names)):
            assert len(invited) >= study.threshold
            assert (aborts := aborts + 1) < MAX_CONSECUTIVE_ABORTS
            progress.suspects = next_suspects(invited, progress.tried_without, study)
            progress.tried_without |= set(progress.suspects)


def test_a_centre_and_gains_follow_the_sums_only_as_far_as_the_noise_allows():
    counts = [Noised(release="train/counts", values=(5, 5), noise_std=0)]

    def centre(noise):
        sums = {"centre": (8, 0.5), "spread": (3, 1)}
        found = {
            n: Noised(release=f"train/{n}", values=v, noise_std=noise) for n, v in sums.items()
        }
        return feature_centre([found], counts, tiny_settings(measurement_count=0))

    assert centre(0) == pytest.approx((0.8, 0.05, -np.log(1.5), -np.log(0.5)))
    assert centre(1) == pytest.approx((0.8 * (1 - 4 / 64), 0, 0, 0))


def test_a_count_below_its_noise_weighs_as_the_noise():
    noised = {"a": (-3, 1), "b": (6, 6)}
    counts = {s: {"train": Noised(release="t/c", values=v, noise_std=3)} for s, v in noised.items()}
    found = Progress(counts=counts).weights("ab", 0, tiny_settings())
    assert found == pytest.approx({"a": 3 * 2**0.5, "b": 12})
