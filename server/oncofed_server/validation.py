"""Decisions from the sites' noised validation histograms: how fine to ask, and when to stop."""

import math
from collections.abc import Collection, Mapping
from typing import Self

from oncofed_common.documents import Record
from oncofed_common.errors import ProtocolError
from oncofed_common.evidence.estimates import CLEAR_GAP
from oncofed_common.messages import MAX_BINS, Noised
from oncofed_common.metrics import Estimate, Histogram, noised_total


class Bins(Record):
    """More bins resolve the scores better, but each adds noise. Their number costs no privacy."""

    scheduled: int = 2
    validation: int = 4
    test: int = 4

    @classmethod
    def of(cls, validation: Collection[Noised], test: Collection[Noised]) -> Self:
        """A final histogram has more budget than a scheduled one, so it can be finer."""
        return cls(
            scheduled=_bins(validation, fineness=0.5, fewest=2),
            validation=_bins(validation, fineness=1, fewest=4),
            test=_bins(test, fineness=1, fewest=4),
        )


def _bins(counts: Collection[Noised], *, fineness: float, fewest: int) -> int:
    noise = math.hypot(*(count.noise_std for count in counts))
    if noise == 0:
        return MAX_BINS
    per_side = fineness * math.sqrt(sum(map(noised_total, counts)) / noise)
    return min(max(2 * round(per_side), fewest), MAX_BINS)


def require_size(statistic: Noised | None, size: int) -> None:
    found = len(statistic.values) if statistic else 0
    if found != size:
        raise ProtocolError(f"a statistic has {found} values, not {size}")


def pooled_auc(histograms: Mapping[str, Noised]) -> Estimate | None:
    return Histogram.pooled(histograms.values()).unbinned_auc() if histograms else None


def version_to_stop_at(
    validations: Mapping[int, Mapping[str, Noised]], patience: int
) -> int | None:
    """The best version, once the latest, `patience` or more versions on, is clearly no better."""
    validations = {version: by_site for version, by_site in validations.items() if by_site}
    if not validations:
        return None
    latest = max(validations)
    # Two versions are comparable only on the same patients.
    sites = set.intersection(*(set(histograms) for histograms in validations.values()))
    aucs = {
        version: auc
        for version, histograms in sorted(validations.items())
        if sites and (auc := Histogram.pooled([histograms[site] for site in sites]).auc())
    }
    if latest not in aucs:
        return None
    best = max(aucs, key=lambda version: aucs[version].value)
    gap = aucs[best].value - aucs[latest].value
    noise = math.hypot(aucs[best].standard_error, aucs[latest].standard_error)
    return best if latest - best >= patience and gap >= CLEAR_GAP * noise else None
