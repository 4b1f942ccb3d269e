"""Bayesian inference of a normal distribution from one label's noised histogram, on a grid."""

import math
from dataclasses import dataclass

import numpy as np
from scipy.special import logsumexp, ndtr, softmax

from oncofed_common.arrays import Doubles

_MEAN_OFFSETS = np.linspace(-3.5, 3.5, 101)  # in prior standard deviations, like the next
_LOG_STD_OFFSETS = np.linspace(-3, 3, 41)
_LOG_STD_UNCERTAINTY = 0.5
_COUNT_GRID_SIZE = 25
_OUTLIER_SHARE = 0.01  # spread evenly over the bins
_MIN_VARIANCE = 0.05  # of a bin's count, for a histogram without noise


@dataclass(frozen=True)
class Normal:
    mean: float
    std: float


@dataclass(frozen=True)
class Posterior:
    distribution: Normal
    sample_count: float
    log_bayes_factor: float  # against a histogram that holds only noise


def infer_normal(
    counts: Doubles,
    noise_std: float,
    edges: Doubles,
    prior: Normal,
    *,
    mean_uncertainty: float,
    max_sample_count: float,
) -> Posterior:
    """Return the posterior means. The sample count's prior is uniform up to `max_sample_count`."""
    mean_offsets, log_std_offsets = np.meshgrid(_MEAN_OFFSETS, _LOG_STD_OFFSETS)
    means = prior.mean + mean_uncertainty * mean_offsets
    log_stds = math.log(prior.std) + _LOG_STD_UNCERTAINTY * log_std_offsets
    log_prior = -(mean_offsets**2 + log_std_offsets**2) / 2
    cumulative = ndtr((edges - means[..., None]) / np.exp(log_stds)[..., None])
    shares = np.diff(cumulative, prepend=0, append=1)
    shares = (1 - _OUTLIER_SHARE) * shares + _OUTLIER_SHARE / len(counts)

    def compute_log_likelihood(expected_counts: Doubles) -> Doubles:
        variances = expected_counts + noise_std**2 + _MIN_VARIANCE
        terms: Doubles = (counts - expected_counts) ** 2 / variances + np.log(variances)
        return -terms.sum(axis=-1) / 2

    margin = 4 * noise_std * math.sqrt(len(counts)) + 0.5
    total = max(float(counts.sum()), 0)
    sample_counts = np.linspace(max(total - margin, 0), total + margin, _COUNT_GRID_SIZE)
    log_joint = np.stack([compute_log_likelihood(count * shares) for count in sample_counts])
    log_joint += log_prior - logsumexp(log_prior)
    count_step = sample_counts[1] - sample_counts[0]
    log_joint += math.log(count_step / max(max_sample_count, np.ptp(sample_counts)))
    weights = softmax(log_joint)
    return Posterior(
        Normal(float((weights * means).sum()), math.exp((weights * log_stds).sum())),
        float(weights.sum(axis=(1, 2)) @ sample_counts),
        float(logsumexp(log_joint) - compute_log_likelihood(np.zeros(len(counts)))),
    )
