"""All that a report says of one model on one group of patients."""

from typing import Self

import numpy as np

from oncofed_common.documents import Record
from oncofed_common.evidence import estimates
from oncofed_common.evidence.intervals import Figure, Interval
from oncofed_common.evidence.scores import Scores

_ROC_POINTS = 200
FIGURES = {
    "auc": "AUC",
    "sensitivity": "Sensitivity",
    "specificity": "Specificity",
    "ppv": "PPV",
    "npv": "NPV",
    "accuracy": "Accuracy",
    "ece": "ECE",
}


class Confusion(Record):
    true_positives: int
    false_negatives: int
    false_positives: int
    true_negatives: int


class ReliabilityBin(Record):
    predicted: float
    observed: Interval


class Evaluation(Record):
    is_noised: bool
    patients: int
    confusion: Confusion
    figures: dict[str, Figure]
    roc: tuple[tuple[float, float], ...]  # 1 - specificity, and sensitivity
    reliability: tuple[ReliabilityBin, ...]

    @classmethod
    def of(cls, scores: Scores) -> Self:
        positive, called, everyone = scores.labels == 1, scores.called, scores.labels >= 0
        right = called == positive
        shares = {
            "sensitivity": (positive, "with label 1"),
            "specificity": (~positive, "with label 0"),
            "ppv": (called, "called positive"),
            "npv": (~called, "called negative"),
            "accuracy": (everyone, "in all"),
        }
        figures = {
            "auc": estimates.auc(scores),
            **{name: estimates.share(scores, right, *among) for name, among in shares.items()},
            "ece": estimates.calibration_error(scores),
        }
        if lack := estimates.lacks_a_label(scores):  # they would only repeat the one label's share
            figures |= {"ppv": lack, "npv": lack}
        cells = (positive & right, positive & ~right, ~positive & ~right, ~positive & right)
        repeats = max(len(np.unique(scores.repeats)), 1)
        counts = (max(round(scores.counts[cell].sum() / repeats), 0) for cell in cells)
        return cls(
            is_noised=scores.noise_std > 0,
            patients=max(round(scores.patients_in(everyone)), 0),
            confusion=Confusion(**dict(zip(Confusion.model_fields, counts, strict=True))),
            figures=figures,
            roc=() if lack else _roc(scores),
            reliability=() if lack else _reliability(scores),
        )


def _roc(scores: Scores) -> tuple[tuple[float, float], ...]:
    """Noised counts may be negative, so the curve is kept from turning back."""
    ranks = np.unique(-scores.probabilities, return_inverse=True)[1]
    rates = []
    for label in (0, 1):
        counts = np.bincount(ranks + 1, scores.counts * (scores.labels == label))
        rates.append(np.maximum.accumulate(counts.cumsum() / counts.sum()).clip(0, 1))
    along = rates[0] + rates[1]
    kept = np.unique(np.searchsorted(along, np.linspace(0, along[-1], _ROC_POINTS)))
    return tuple((float(rates[0][at]), float(rates[1][at])) for at in kept)


def _reliability(scores: Scores) -> tuple[ReliabilityBin, ...]:
    bins, found = estimates.calibration_bins(scores), []
    for rows in (bins == number for number in np.unique(bins)):
        if isinstance(observed := estimates.share(scores, scores.labels == 1, rows, ""), Interval):
            predicted = np.average(scores.probabilities[rows], weights=scores.counts[rows].clip(0))
            found.append(ReliabilityBin(predicted=float(predicted), observed=observed))
    return tuple(found)
