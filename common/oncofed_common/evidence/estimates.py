"""AUC, shares and calibration error, each with its interval, and tests between two models."""

import math

import numpy as np
from scipy.special import ndtri, stdtrit

from oncofed_common.arrays import Doubles, Integers
from oncofed_common.documents import Record
from oncofed_common.evidence.intervals import CONFIDENCE, Figure, Interval, NotEstimable
from oncofed_common.evidence.scores import Flags, Scores

MIN_PATIENTS = 5
CALIBRATION_BINS = 10
# A difference counts as real beyond this many standard errors.
CLEAR_GAP = 2
_DRAWS = 2000


class Difference(Record):
    """The first model's figure less the second's."""

    value: float
    p_value: float


def too_few(scores: Scores, rows: Flags, who: str) -> NotEstimable | None:
    patients = scores.patients_in(rows)
    if scores.noise_std and patients < max(MIN_PATIENTS, CLEAR_GAP * scores.noise_on(rows)):
        return NotEstimable(reason=f"too few patients {who}, given the noise")
    if patients < MIN_PATIENTS:
        amount = f"fewer than {MIN_PATIENTS}" if patients else "no"
        return NotEstimable(reason=f"{amount} patients {who}")
    return None


def lacks_a_label(scores: Scores) -> NotEstimable | None:
    rarer, commoner = sorted((0, 1), key=lambda label: scores.patients_in(scores.labels == label))
    return too_few(scores, scores.labels == rarer, f"with label {rarer}") or too_few(
        scores, scores.labels == commoner, f"with label {commoner}"
    )


def auc(scores: Scores) -> Figure:
    if lack := lacks_a_label(scores):
        return lack
    if (found := scores.auc()) is None:
        return NotEstimable(reason="no fold has both labels")
    value, influence = found
    variance = scores.sampling_variance(scores.unbiased(influence))
    # With no pair out of order, the evidence is that of as many pairs as share no patient.
    fewest = min(scores.patients_in(scores.labels == label) for label in (0, 1))
    variance *= _small_sample_factor(scores, scores.labels >= 0, fewest)
    trials = value * (1 - value) / variance if variance > 1e-15 and 0 < value < 1 else fewest
    added = scores.noise_variance(influence) + scores.binning_variance()
    return Interval.wilson(value, trials, added)


def share(scores: Scores, hits: Flags, among: Flags, who: str) -> Figure:
    """A patient's images count as few or as many trials as their agreement warrants."""
    if lack := too_few(scores, among, who):
        return lack
    total = float(scores.counts[among].sum())
    value = float(np.clip(scores.counts[hits & among].sum() / total, 0, 1))
    influence, trials = (hits - value) * among / total, scores.patients_in(among)
    if not scores.is_binned and (variance := scores.sampling_variance(influence)) > 1e-15:
        if trials < total:
            variance *= trials / (trials - 1) * _small_sample_factor(scores, among, trials)
        trials = min(value * (1 - value) / variance, total)
    return Interval.wilson(value, trials, scores.noise_variance(influence))


def _small_sample_factor(scores: Scores, rows: Flags, patients: float) -> float:
    """Student's t for z, where the variance rests on how far a few patients' images agree."""
    if scores.is_binned or scores.patients_in(rows) == rows.sum():
        return 1
    reach = (1 + CONFIDENCE) / 2
    return float(stdtrit(patients - 1, reach) / ndtri(reach)) ** 2


def calibration_bins(scores: Scores) -> Integers:
    return np.minimum(scores.probabilities * CALIBRATION_BINS, CALIBRATION_BINS - 1).astype(int)


def calibration_error(scores: Scores) -> Figure:
    """The mean gap between probability and outcome over equal bins (Naeini et al. 2015).

    Chance alone makes it positive, so a symmetric interval would not cover. This one scales the
    observed gaps, and keeps each scale at which chance could have given the observed error.
    """
    if lack := lacks_a_label(scores):
        return lack
    cells = calibration_bins(scores) + CALIBRATION_BINS * scores.repeats
    total = scores.counts.sum()
    errors = (scores.labels - scores.probabilities) / total
    parts = [errors * (cells == cell) for cell in np.unique(cells)]
    gaps = np.array([scores.counts @ part for part in parts])
    by_patient = np.array(
        [scores.by_patient(part - gap / total) for part, gap in zip(parts, gaps, strict=True)]
    )
    covariance = by_patient @ by_patient.T + np.diag([scores.noise_variance(p) for p in parts])
    chance = np.random.default_rng(0).multivariate_normal(0 * gaps, covariance, _DRAWS)
    value, tail = float(np.abs(gaps).sum()), (1 - CONFIDENCE) / 2
    truths = np.linspace(0, value + 4 * np.sqrt(covariance.diagonal()).sum(), 100)
    seen = [np.abs(truth * gaps / (value or 1) + chance).sum(axis=1) for truth in truths]
    largest, smallest = np.quantile(seen, [1 - tail, tail], axis=1)
    low, high = (float(np.interp(value, bound, truths)) for bound in (largest, smallest))
    value = min(value, 1)
    return Interval(value=value, low=min(low, value), high=min(max(high, value), 1))


def delong(first: Scores, second: Scores) -> Difference | NotEstimable:
    """Of two models' AUCs on the same rows."""
    if lack := lacks_a_label(first):
        return lack
    if not (ours := first.auc()) or not (theirs := second.auc()):
        return NotEstimable(reason="no fold has both labels")
    return _difference(first, ours[0] - theirs[0], first.unbiased(ours[1] - theirs[1]))


def mcnemar(first: Scores, second: Scores) -> Difference | NotEstimable:
    """Of their accuracies, with each patient's discordant images netted, and no correction."""
    if lack := too_few(first, first.counts > 0, "in all"):
        return lack
    ours, theirs = (scores.called == scores.labels for scores in (first, second))
    influence = (ours.astype(float) - theirs) / len(ours)
    return _difference(first, float(influence.sum()), influence)


def _difference(scores: Scores, value: float, influence: Doubles) -> Difference | NotEstimable:
    if (variance := scores.sampling_variance(influence)) > 1e-18:
        return Difference(value=value, p_value=math.erfc(abs(value) / math.sqrt(2 * variance)))
    if abs(value) < 1e-9:
        return Difference(value=0, p_value=1)
    return NotEstimable(reason="the difference is the same for every patient")
