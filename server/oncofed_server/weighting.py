"""Adaptive weights n·q, from noised counts and noised validation accuracies."""

import math
from collections.abc import Collection, Mapping
from typing import NamedTuple, Self

from oncofed_common.evidence.estimates import CLEAR_GAP
from oncofed_common.metrics import Estimate, Histogram
from oncofed_common.secure_sum.protocol import MAX_WEIGHT_OVER_OTHERS
from oncofed_common.settings import Settings

# How far apart sites' true accuracies are expected to lie. Noisier scores shrink to the mean.
EXPECTED_SPREAD = 0.1
MIN_QUALITY = 0.01  # only sitting out gives weight zero


class Quality(NamedTuple):
    accuracy: Estimate
    auc: float | None  # None where there are too few patients to judge a site by

    @classmethod
    def of(cls, validation: Histogram, patients: float) -> Self:
        auc = validation.auc()
        return cls(validation.accuracy(patients), auc.value if auc else None)


def site_weights(
    sizes: Mapping[str, float], qualities: Mapping[str, Quality], version: int, settings: Settings
) -> dict[str, float]:
    accuracies = {site: quality.accuracy for site, quality in qualities.items()}
    if settings.weighting == "size" or not accuracies:
        return dict(sizes)
    mean = _mean(accuracies.values(), EXPECTED_SPREAD).value
    quality = {site: _shrunk(accuracy, mean) for site, accuracy in accuracies.items()}
    weights = {site: n * max(quality.get(site, mean), MIN_QUALITY) for site, n in sizes.items()}
    if version >= settings.warmup_rounds:
        # Other scanners or stains shift a site's scores, and cost accuracy, but leave their order.
        # Such a site has the most to teach. Wrong labels spoil the order too.
        unranked = [
            s
            for s, (_, auc) in qualities.items()
            if auc is not None and auc < settings.quality_threshold
        ]
        poor = [site for site in unranked if _is_poor(site, accuracies, settings)]
        must_stay = max(2, len(sizes) // 2 + 1)
        for site in sorted(poor, key=quality.__getitem__)[: len(sizes) - must_stay]:
            weights[site] = 0.0
    return weights


def cap_heaviest(weights: Mapping[str, float]) -> dict[str, float]:
    """Lower the largest weight until the sites will endorse the sum. No weight is raised."""
    limit = MAX_WEIGHT_OVER_OTHERS * sum(sorted(weights.values())[:-1])
    return {site: float(min(weight, limit)) for site, weight in weights.items()}


def _shrunk(accuracy: Estimate, mean: float) -> float:
    trust = EXPECTED_SPREAD**2 / (EXPECTED_SPREAD**2 + accuracy.standard_error**2)
    return mean + trust * (accuracy.value - mean)


def _is_poor(site: str, accuracies: Mapping[str, Estimate], settings: Settings) -> bool:
    """Below the threshold and also clearly below the others: early on, every site is below it."""
    own = accuracies[site]
    others = [accuracy for other, accuracy in accuracies.items() if other != site]
    if own.value >= settings.quality_threshold or not others:
        return False
    rest = _mean(others, 0)
    return rest.value - own.value > CLEAR_GAP * math.hypot(own.standard_error, rest.standard_error)


def _mean(estimates: Collection[Estimate], spread: float) -> Estimate:
    """Weighted by precision."""
    precisions = [1 / (estimate.standard_error**2 + spread**2) for estimate in estimates]
    weighted = sum(p * estimate.value for p, estimate in zip(precisions, estimates, strict=True))
    return Estimate(value=weighted / sum(precisions), standard_error=sum(precisions) ** -0.5)
