"""Estimates from the sites' noised releases.

A histogram is [label, bin] over equal bins of probability. Each patient adds 1 to it in all.
"""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Self

import numpy as np

from oncofed_common.arrays import Doubles
from oncofed_common.calibration import Calibration
from oncofed_common.documents import Record
from oncofed_common.evidence.estimates import CLEAR_GAP
from oncofed_common.evidence.scores import Scores
from oncofed_common.messages import Noised
from oncofed_common.settings import Settings

MIN_CLASS_SHARE = 0.05
_MIN_SPREAD = 0.15  # of the mean. It keeps a dead feature from being blown up
# The relative noise on the training count that alone gives both blocks of features equal weight.
_EQUAL_WEIGHT_NOISE = 0.15


class Estimate(Record):
    value: float
    standard_error: float


@dataclass(frozen=True)
class Histogram:
    counts: Doubles
    noise_std: float

    @classmethod
    def pooled(cls, releases: Collection[Noised]) -> Self:
        counts = np.sum([release.values for release in releases], axis=0).reshape(2, -1)
        return cls(counts, math.hypot(*(release.noise_std for release in releases)))

    @property
    def has_both_classes(self) -> bool:
        """Whether each class's total stands clear of the noise on it."""
        noise = self.noise_std * math.sqrt(self.counts.shape[1])
        return bool(self.counts.sum(axis=1).min() > CLEAR_GAP * noise)

    def scores(self, calibration: Calibration | None = None) -> Scores:
        """Its bins are of the balanced probability, so the threshold is its middle edge."""
        bins, odds = self.counts.shape[1], math.exp((calibration or Calibration()).log_odds)
        balanced, cells = np.tile((np.arange(bins) + 0.5) / bins, 2), np.arange(2 * bins)
        return Scores(
            labels=cells // bins,
            probabilities=odds * balanced / (odds * balanced + 1 - balanced),
            called=balanced > 0.5,
            patients=cells,
            counts=self.counts.reshape(-1),
            folds=0 * cells,
            repeats=0 * cells,
            noise_std=self.noise_std,
            is_binned=True,
        )

    def auc(self) -> Estimate | None:
        """The standard error is that of the added noise, by the delta method."""
        scores = self.scores()
        if not self.has_both_classes or not (found := scores.auc()):
            return None
        error = math.sqrt(scores.noise_variance(found[1]))
        return Estimate(value=float(np.clip(found[0], 0, 1)), standard_error=error)

    def unbinned_auc(self) -> Estimate | None:
        """As `auc`, with an error that also covers the unknown order of the scores within a bin."""
        if (auc := self.auc()) is None:
            return None
        error = math.sqrt(auc.standard_error**2 + self.scores().binning_variance())
        return Estimate(value=auc.value, standard_error=error)

    def accuracy(self, patients: float) -> Estimate:
        """At the middle edge. The standard error covers the noise and the sampling."""
        below, above = (half.sum(axis=1) for half in np.split(self.counts, 2, axis=1))
        right_minus_wrong = below[0] + above[1] - below[1] - above[0]
        noise = self.noise_std * math.sqrt(self.counts.size) / (2 * patients)
        return Estimate(
            value=float(np.clip(0.5 + right_minus_wrong / (2 * patients), 0, 1)),
            standard_error=math.sqrt(noise**2 + 0.25 / patients),
        )


def noised_total(counts: Noised) -> float:
    """The number of patients, from their noised shares of each label."""
    return max(1.0, sum(counts.values))


def positive_share(counts: Collection[Noised]) -> float:
    negatives, positives = np.maximum(np.sum([c.values for c in counts], axis=0), 1)
    return float(np.clip(positives / (negatives + positives), MIN_CLASS_SHARE, 1 - MIN_CLASS_SHARE))


def feature_centre(
    statistics: Collection[Mapping[str, Noised]], counts: Collection[Noised], settings: Settings
) -> tuple[float, ...]:
    """The classifier's `centre`, from each site's sums. Empty if it has none."""
    centre: list[float] = []
    if sums := [own["centre"] for own in statistics if "centre" in own]:
        centre += (_denoised_sum(sums) / sum(map(noised_total, counts))).tolist()
    if spreads := [own["spread"] for own in statistics if "spread" in own]:
        centre += _log_gains(spreads).tolist()
    if centre and settings.measurement_count:
        centre += np.log(compute_block_weights(counts, settings.measurement_weight)).tolist()
    return tuple(centre)


def compute_block_weights(counts: Collection[Noised], measurement_weight: float) -> Doubles:
    """Return the weights of the measurements and of the trunk's features, with unit L2 norm.

    The measurements' weight grows with the relative noise on the training count: a few features
    on fixed scales can be learned from a cohort that is too small for the trunk's thousands.
    """
    noise_std = math.hypot(*(count.noise_std for count in counts))
    relative_noise = noise_std / sum(map(noised_total, counts))
    ratio = math.hypot(measurement_weight, relative_noise / _EQUAL_WEIGHT_NOISE)
    return np.array([ratio, 1]) / math.hypot(ratio, 1)


def _denoised_sum(sums: Collection[Noised]) -> Doubles:
    """Entries that do not stand out of the noise go to zero (Breiman's garrote, 1995). At a small
    ε or with few patients, the noise on the centre would otherwise be longer than the features."""
    found = np.sum([own.values for own in sums], axis=0)
    bar = CLEAR_GAP**2 * sum(own.noise_std**2 for own in sums)
    denoised: Doubles = found * (1 - bar / np.maximum(found**2, bar + 1e-30))
    return denoised


def _log_gains(spreads: Collection[Noised]) -> Doubles:
    """Each feature is scaled to about the same spread, as far as the noise lets theirs be told."""
    found = np.sum([spread.values for spread in spreads], axis=0)
    noise, mean = sum(spread.noise_std**2 for spread in spreads), float(found.mean())
    if mean <= 0 or found.var() <= noise:
        return np.zeros(len(found))
    relative = 1 + (1 - noise / found.var()) * (found / mean - 1)
    gains: Doubles = -np.log(relative.clip(_MIN_SPREAD))
    return gains
