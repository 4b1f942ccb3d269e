"""The report's statistics, against R's pROC, scikit-learn and statsmodels."""

import shutil
import subprocess

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import norm, t
from sklearn.calibration import calibration_curve
from sklearn.metrics import confusion_matrix, roc_auc_score, roc_curve
from statsmodels.api import OLS
from statsmodels.stats.contingency_tables import mcnemar
from statsmodels.stats.proportion import proportion_confint

from interval_coverage import coverage, noised_aucs, patients, released
from oncofed_common.calibration import Calibration
from oncofed_common.calibration_fit import fit_calibration
from oncofed_common.evidence import estimates
from oncofed_common.evidence.evaluation import Evaluation
from oncofed_common.evidence.intervals import Interval, NotEstimable
from oncofed_common.evidence.scores import Scores
from oncofed_common.messages import Noised
from oncofed_common.metrics import Histogram

PROC = """
suppressMessages(library(pROC)); d <- read.csv(file("stdin"))
a <- roc(d$y, d$a, quiet=TRUE, direction="<"); b <- roc(d$y, d$b, quiet=TRUE, direction="<")
cat(sprintf("%.15g", c(auc(a), var(a), roc.test(a, b, method="delong")$p.value)))
"""


def two_models(size=120):
    """With many ties."""
    random = np.random.default_rng(0)
    labels = (random.random(size) < 0.4).astype(int)
    shared = random.normal(size=size)
    logits = [gap * (labels - 0.5) + shared + random.normal(size=size) for gap in (2.4, 1.2)]
    chances = [(1 / (1 + np.exp(-own))).round(1).clip(0.1, 0.9) + 0.05 for own in logits]
    return [Scores.of(labels, own, range(size), 0.5) for own in chances]


@pytest.mark.skipif(not shutil.which("Rscript"), reason="R and its pROC are not installed")
def test_the_auc_its_variance_and_delongs_test_equal_procs():
    first, second = two_models()
    lines = zip(first.labels, first.probabilities, second.probabilities, strict=True)
    table = "\n".join(["y,a,b", *(",".join(map(str, line)) for line in lines), ""])
    answer = subprocess.check_output(["Rscript", "-e", PROC], input=table, text=True)
    auc, influence = first.auc()
    variance = first.sampling_variance(first.unbiased(influence))
    ours = [auc, variance, estimates.delong(first, second).p_value]
    assert ours == pytest.approx(list(map(float, answer.split())), rel=1e-9)


def test_shares_curves_and_mcnemars_test_equal_scikit_learns_and_statsmodels():
    first, second = two_models()
    found = Evaluation.of(first)
    tn, fp, fn, tp = confusion_matrix(first.labels, first.called).ravel()
    assert tuple(dict(found.confusion).values()) == (tp, fn, fp, tn)
    counts = {"sensitivity": (tp, fn), "specificity": (tn, fp), "ppv": (tp, fp), "npv": (tn, fn)}
    for name, (right, wrong) in (counts | {"accuracy": (tp + tn, fp + fn)}).items():
        expected = (
            right / (right + wrong),
            *proportion_confint(right, right + wrong, 0.05, "wilson"),
        )
        assert tuple(dict(found.figures[name]).values()) == pytest.approx(expected)
    curve = roc_curve(first.labels, first.probabilities, drop_intermediate=False)[:2]
    np.testing.assert_allclose(found.roc, np.transpose(curve))
    observed, predicted = calibration_curve(first.labels, first.probabilities, n_bins=10)
    shares = np.unique(first.probabilities, return_counts=True)[1] / len(first.labels)
    assert found.figures["ece"].value == pytest.approx(shares @ abs(observed - predicted))
    assert [b.observed.value for b in found.reliability] == pytest.approx(
        observed[shares >= 5 / 120]
    )
    agreement = confusion_matrix(*(own.called == own.labels for own in (first, second)))
    expected = mcnemar(agreement, exact=False, correction=False).pvalue
    assert estimates.mcnemar(first, second).p_value == pytest.approx(expected)


def test_a_shares_variance_by_patient_equals_statsmodels_clustered_one():
    scores = patients(np.random.default_rng(0), 80, most_images=6)
    right = scores.called == scores.labels
    options = {"groups": scores.patients, "use_correction": True}
    fit = OLS(right * 1.0, np.ones(len(right))).fit(cov_type="cluster", cov_kwds=options)
    trials = (
        right.mean() * (1 - right.mean()) / (fit.bse[0] * t.ppf(0.975, 79) / norm.ppf(0.975)) ** 2
    )
    expected = proportion_confint(right.mean() * trials, trials, method="wilson")
    found = Evaluation.of(scores).figures["accuracy"]
    assert trials < 0.9 * len(right)
    assert (found.low, found.high) == pytest.approx(expected)


def test_copies_of_a_patients_image_add_no_evidence():
    once = two_models()
    thrice = [Scores.joined([own] * 3) for own in once]
    for name, figure in Evaluation.of(once[0]).figures.items():
        copied = Evaluation.of(thrice[0]).figures[name]
        assert copied.value == pytest.approx(figure.value)
        assert 0.99 < (copied.high - copied.low) / (figure.high - figure.low) < 1.08
    for test in (estimates.delong, estimates.mcnemar):
        assert test(*thrice).p_value == pytest.approx(test(*once).p_value)


def test_scores_are_ranked_only_within_their_fold():
    first, second = two_models()
    second = Scores.of(second.labels, second.probabilities / 10, second.patients, 0.5)
    second.folds[:] = 1
    expected = np.mean([roc_auc_score(own.labels, own.probabilities) for own in (first, second)])
    assert Scores.joined([first, second]).auc()[0] == pytest.approx(expected)


def test_intervals_cover_with_several_images_a_patient():
    covered = coverage(150, most_images=5, draws=1500, with_ece=False)
    assert len(covered) == 6
    assert all(0.93 <= share <= 0.97 for share in covered.values()), covered


def test_the_noised_auc_of_500_patients_is_close_and_its_interval_covers():
    error, covered = noised_aucs(500, draws=1000)
    assert error <= 0.015
    assert 0.93 <= covered <= 0.985


@given(
    st.lists(st.tuples(st.integers(0, 1), st.sampled_from([0, 0.3, 0.5, 1]), st.integers(0, 30)))
)
def test_any_cohort_gives_numbers_or_reasons(rows):
    scores = Scores.of(*(list(zip(*rows, strict=True)) or [[]] * 3), 0.5)
    evaluation = Evaluation.of(scores)  # a record refuses NaN
    for figure in evaluation.figures.values():
        assert (
            isinstance(figure, NotEstimable) or 0 <= figure.low <= figure.value <= figure.high <= 1
        )
    assert sum(dict(evaluation.confusion).values()) == len(rows)


@given(st.lists(st.floats(-20, 60), min_size=8, max_size=8), st.sampled_from([0, 1, 5]))
def test_any_noised_histogram_gives_numbers_or_reasons(values, noise):
    release = Noised(release="test/final", values=values, noise_std=noise)
    calibration = fit_calibration([release], [release.model_copy(update={"values": values[:2]})])
    figures = Evaluation.of(Histogram.pooled([release]).scores(calibration)).figures
    for figure in figures.values():
        assert (
            isinstance(figure, NotEstimable) or 0 <= figure.low <= figure.value <= figure.high <= 1
        )


def test_one_label_or_few_patients_are_not_estimable_with_the_reason():
    figures = Evaluation.of(Scores.of([1] * 20, np.linspace(0, 1, 20), range(20), 0.5)).figures
    assert figures["auc"] == figures["ppv"] == NotEstimable(reason="no patients with label 0")
    assert figures["sensitivity"].value == 0.5
    few = Scores.of([0, 1] * 20, np.linspace(0, 1, 40), [0, 1, 2, 3] * 10, 0.5)
    assert "fewer than 5 patients" in Evaluation.of(few).figures["auc"].reason
    perfect = Evaluation.of(Scores.of([0, 1] * 10, [0.1, 0.9] * 10, range(20), 0.5))
    assert perfect.figures["auc"] == Interval.wilson(1, 10)


@pytest.mark.parametrize(("slope", "shift"), [(0.4, 0.3), (1, 0), (2.5, -0.4)])
def test_calibration_recovers_a_known_distortion_from_noised_histograms(slope, shift):
    random = np.random.default_rng(0)
    truth = patients(random, 4000, most_images=1)
    balanced = np.log(truth.probabilities / (1 - truth.probabilities) * 0.6 / 0.4)
    raw = 1 / (1 + np.exp(-(balanced - shift) / slope))
    counts = Noised(release="train/counts", values=(600, 400), noise_std=0)
    found = fit_calibration([released(random, truth.labels, raw, 32, noise=2)], [counts])
    assert found.slope == pytest.approx(slope, rel=0.15)
    assert found.shift == pytest.approx(shift, abs=0.15)
    assert found.threshold == pytest.approx(0.4)
    nothing = Noised(release="validation/final", values=(0,) * 8, noise_std=0)
    assert fit_calibration([nothing], [counts]) == Calibration(log_odds=found.log_odds)
