"""Fitting the slide calibration: a prior from the validation patches, updated by the slides.

A study of ready-cut patches has no validation slide, and a small study's slides are lost in the
noise. Both keep the prior, which separates normal slides from slides with one small focus.
"""

import math
from collections.abc import Collection
from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy.special import expit, logit, ndtr

from oncofed_common.calibration import Calibration
from oncofed_common.histogram_posterior import Normal, Posterior, infer_normal
from oncofed_common.messages import Noised
from oncofed_common.metrics import Histogram
from oncofed_common.slide_calibration import WINDOW_SIDES, SlideCalibration, compute_median_maximum

# Balanced logits of normal and of tumor tiles, before any evidence: calibrated, with AUC 0.92.
_TILE_PRIORS = (Normal(-2, 2), Normal(2, 2))
_TILE_MEAN_UNCERTAINTY = 1.5
_MAX_BASELINE_STDS = 0.75  # above the mean logit of normal tiles
# The score of slides stitched from held-out normal PatchCamelyon training patches.
_NORMAL_SLIDE_SCORE = Normal(0.35, 0.35)
_REFERENCE_TILE_COUNT = 1000  # of the slide on which the prior's focus fills the largest window
_MIN_SEPARATION = 2.0  # between the prior's mean scores
_RELATIVE_EDGES = np.array([0, 0.15, 0.3, 0.6, 1, 2])  # 0 and 1 are the prior's mean scores
# Large tumors among the validation slides must not lift the threshold above a small focus.
_MAX_THRESHOLD_STDS = 2.5
_PRIOR_SLIDE_COUNT = 5  # of each label, for the prevalence


@dataclass(frozen=True)
class SlideScoreModel:
    """The distributions of normal tiles' logits, and of each label's slide scores."""

    calibration: Calibration
    normal_tiles: Normal  # in balanced logits
    normal_slides: Normal
    tumor_slides: Normal

    @classmethod
    def from_patches(cls, histograms: Collection[Noised], calibration: Calibration) -> Self:
        """Build the prior from the final validation histograms of uncalibrated logits."""
        normal, tumor = _infer_tiles(histograms, calibration) if histograms else _TILE_PRIORS
        focus_mean = max(WINDOW_SIDES) * (tumor.mean - normal.mean) / normal.std
        focus_mean -= compute_median_maximum(_REFERENCE_TILE_COUNT)
        focus_mean = max(focus_mean, _NORMAL_SLIDE_SCORE.mean + _MIN_SEPARATION)
        focus = Normal(focus_mean, max(tumor.std / normal.std, 1))
        return cls(calibration, normal, _NORMAL_SLIDE_SCORE, focus)

    @property
    def edges(self) -> tuple[float, ...]:
        """The edges between the bins of the slide histogram."""
        return tuple((self.normal_slides.mean + self._separation * _RELATIVE_EDGES).tolist())

    def fit_calibration(
        self, histograms: Collection[Noised] = (), patient_count: float = 0
    ) -> SlideCalibration:
        """Update the prior by the slide histograms of `patient_count` validation patients."""
        normal = self.normal_slides
        tumor = self.tumor_slides
        max_stds = max(_find_threshold_stds(normal, tumor, math.inf), _MAX_THRESHOLD_STDS)
        slide_counts = np.full(2, float(_PRIOR_SLIDE_COUNT))
        if histograms:
            posteriors = self._infer_slides(Histogram.pooled(histograms), patient_count)
            # The probability that the sites have any validation slide, from even odds.
            weight = float(expit(sum(posterior.log_bayes_factor for posterior in posteriors)))
            normal = _interpolate(normal, posteriors[0].distribution, weight)
            tumor = _interpolate(tumor, posteriors[1].distribution, weight)
            slide_counts += [weight * posterior.sample_count for posterior in posteriors]
        # The prior has independent tiles. Real slides can only score higher, and vary more.
        normal = Normal(
            max(normal.mean, self.normal_slides.mean), max(normal.std, self.normal_slides.std)
        )
        tumor = Normal(max(tumor.mean, normal.mean + 2 * normal.std), tumor.std)
        max_baseline = min(self.normal_tiles.mean + _MAX_BASELINE_STDS * self.normal_tiles.std, 0)
        return SlideCalibration(
            max_baseline=max_baseline + self.calibration.log_odds,
            tile_std=self.normal_tiles.std,
            midpoint=normal.mean + normal.std * _find_threshold_stds(normal, tumor, max_stds),
            slope=(tumor.mean - normal.mean) / ((normal.std + tumor.std) / 2) ** 2,
            log_odds=float(np.log(slide_counts[1] / slide_counts[0]).clip(-3, 3)),
        )

    @property
    def _separation(self) -> float:
        return self.tumor_slides.mean - self.normal_slides.mean

    def _infer_slides(self, histogram: Histogram, patient_count: float) -> list[Posterior]:
        priors = (self.normal_slides, self.tumor_slides)
        uncertainties = (self._separation / 2, self._separation)
        return [
            infer_normal(
                counts,
                histogram.noise_std,
                np.array(self.edges),
                prior,
                mean_uncertainty=uncertainty,
                max_sample_count=patient_count,
            )
            for counts, prior, uncertainty in zip(
                histogram.counts, priors, uncertainties, strict=True
            )
        ]


def _infer_tiles(histograms: Collection[Noised], calibration: Calibration) -> list[Normal]:
    histogram = Histogram.pooled(histograms)
    bin_count = histogram.counts.shape[1]
    edges = calibration.slope * logit(np.arange(1, bin_count) / bin_count) + calibration.shift
    return [
        infer_normal(
            counts,
            histogram.noise_std,
            edges,
            prior,
            mean_uncertainty=_TILE_MEAN_UNCERTAINTY,
            max_sample_count=histogram.counts.sum(),
        ).distribution
        for counts, prior in zip(histogram.counts, _TILE_PRIORS, strict=True)
    ]


def _interpolate(start: Normal, end: Normal, weight: float) -> Normal:
    return Normal(
        start.mean + weight * (end.mean - start.mean), start.std + weight * (end.std - start.std)
    )


def _find_threshold_stds(normal: Normal, tumor: Normal, max_stds: float) -> float:
    """Return the threshold with the fewest errors, in standard deviations above `normal.mean`."""
    stds = np.linspace(0, min((tumor.mean - normal.mean) / normal.std, max_stds), 500)
    miss_rates = ndtr((normal.mean + normal.std * stds - tumor.mean) / tumor.std)
    return float(stds[np.argmin(ndtr(-stds) + miss_rates)])
