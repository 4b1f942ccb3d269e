"""Fitting a calibration to a histogram of validation scores, which may be small and noised."""

import math
from collections.abc import Collection

import numpy as np
from scipy.optimize import least_squares
from scipy.special import expit, logit, ndtri

from oncofed_common.arrays import Doubles
from oncofed_common.calibration import MAX_SHIFT, MAX_SLOPE, Calibration
from oncofed_common.messages import Noised
from oncofed_common.metrics import Histogram, positive_share

# What is expected before any evidence: a slope within a factor of two of 1, and a small shift.
_PRIOR_SPREADS = np.array([0.7, 0.5])
_END_BIN_DOUBT = 0.25  # the relative error of the logit that stands for an open bin
_REWEIGHTINGS = 6


def fit_calibration(histograms: Collection[Noised], counts: Collection[Noised]) -> Calibration:
    """Logistic regression by reweighted least squares, with the noise in each bin's variance."""
    log_odds = float(logit(positive_share(counts)))
    histogram = Histogram.pooled(histograms)
    negatives, positives = histogram.counts
    totals = (negatives + positives).clip(0)
    logits = _typical_logits(totals)

    def chances(values: Doubles) -> Doubles:
        found: Doubles = expit(math.exp(values[0]) * logits + values[1] + log_odds)
        return found

    def residuals(values: Doubles, spreads: Doubles) -> Doubles:
        excess = positives - (negatives + positives) * chances(values)
        return np.concatenate([excess / spreads, values / _PRIOR_SPREADS])

    fitted, limits = np.zeros(2), 0.99 * np.array([math.log(MAX_SLOPE), MAX_SHIFT])
    for _ in range(_REWEIGHTINGS):
        p = chances(fitted)
        variances = totals * p * (1 - p) + histogram.noise_std**2 * (p**2 + (1 - p) ** 2)
        doubt = _END_BIN_DOUBT * math.exp(fitted[0]) * logits * totals * p * (1 - p)
        variances[[0, -1]] += doubt[[0, -1]] ** 2
        spreads = np.sqrt(variances + 0.01)
        fitted = least_squares(residuals, fitted, bounds=(-limits, limits), args=(spreads,)).x
    return Calibration(slope=math.exp(fitted[0]), shift=fitted[1], log_odds=log_odds)


def _typical_logits(totals: Doubles) -> Doubles:
    """The end bins are open, so their medians follow from their counts, given normal tails."""
    bins = len(totals)
    logits: Doubles = logit((np.arange(bins) + 0.5) / bins)
    in_ends = np.clip((totals[0] + totals[-1]) / max(totals.sum(), 1), 0.01, 0.8)
    edge = math.log(bins - 1)
    logits[[0, -1]] = np.array([-1, 1]) * edge * ndtri(in_ends / 4) / ndtri(in_ends / 2)
    return logits
