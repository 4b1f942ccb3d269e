"""A model's scored images, and the variance of whatever is computed from them.

Each estimate comes with every row's influence on it. A patient's rows are added before squaring,
which makes the patient the unit (Obuchowski 1997). The rows may also be a noised histogram's cells.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from oncofed_common.arrays import Doubles, Integers

Flags = NDArray[np.bool_]


@dataclass(frozen=True)
class Scores:
    labels: Integers
    probabilities: Doubles
    called: Flags  # positive, at the model's threshold
    patients: Integers
    counts: Doubles  # of images in each row
    folds: Integers  # scores are ranked only against those of the same model
    repeats: Integers
    noise_std: float = 0  # on each count
    is_binned: bool = False

    @classmethod
    def of(
        cls, labels: ArrayLike, probabilities: ArrayLike, patients: ArrayLike, threshold: float
    ) -> Self:
        chances = np.asarray(probabilities, np.float64)
        alike = np.zeros(len(chances), np.int64)
        numbers = np.unique(np.asarray(patients), return_inverse=True)[1]
        rows = (np.asarray(labels, np.int64), chances, chances >= threshold, numbers)
        return cls(*rows, np.ones(len(chances)), alike, alike)

    @classmethod
    def joined(cls, parts: Sequence[Self]) -> Self:
        arrays = [name for name, value in vars(parts[0]).items() if isinstance(value, np.ndarray)]
        joined = {name: np.concatenate([vars(part)[name] for part in parts]) for name in arrays}
        return replace(parts[0], **joined)  # type: ignore[arg-type]

    def __getitem__(self, rows: Flags) -> Self:
        arrays = {name: a[rows] for name, a in vars(self).items() if isinstance(a, np.ndarray)}
        return replace(self, **arrays)  # type: ignore[arg-type]

    def patients_in(self, rows: Flags) -> float:
        if self.is_binned:
            return float(self.counts[rows].sum())
        return len(np.unique(self.patients[rows]))

    def noise_on(self, rows: Flags) -> float:
        return self.noise_std * math.sqrt(rows.sum())

    def by_patient(self, influence: Doubles) -> Doubles:
        return np.bincount(self.patients, influence * np.sqrt(self.counts.clip(0))).astype(float)

    def sampling_variance(self, influence: Doubles) -> float:
        return float(np.square(self.by_patient(influence)).sum())

    def noise_variance(self, influence: Doubles) -> float:
        return float(np.square(self.noise_std * influence).sum())

    def auc(self) -> tuple[float, Doubles] | None:
        """And the influences of DeLong et al. 1988. None if no fold has both labels."""
        wins, rivals = np.zeros((2, len(self.labels)))
        for fold in np.unique(self.folds):
            rows = self.folds == fold
            labels, ranks = self.labels[rows], _ranks(self.probabilities[rows])
            counts = np.zeros((2, ranks.max() + 1))
            np.add.at(counts, (labels, ranks), self.counts[rows])
            totals, below = counts.sum(axis=1), counts.cumsum(axis=1) - counts / 2
            wins[rows] = np.where(labels, below[0, ranks], totals[1] - below[1, ranks])
            rivals[rows] = totals[1 - labels]
        if (pairs := self.counts @ rivals / 2) <= 0:
            return None
        auc = float(self.counts @ wins / 2 / pairs)
        return auc, (wins - auc * rivals) / pairs

    def unbiased(self, influence: Doubles) -> Doubles:
        """With DeLong's n / (n - 1) for each label."""
        sizes = np.array([max(self.patients_in(self.labels == label), 2) for label in (0, 1)])
        corrected: Doubles = influence * np.sqrt(sizes / (sizes - 1))[self.labels]
        return corrected

    def binning_variance(self) -> float:
        """Of the AUC, since the order of the scores within a bin is unknown."""
        if not self.is_binned:
            return 0
        negatives, positives = self.counts.clip(0).reshape(2, -1)
        return float(negatives @ positives / (negatives.sum() * positives.sum())) ** 2 / 12


def exact_auc(labels: ArrayLike, probabilities: ArrayLike) -> float | None:
    """None if a label is absent."""
    found = Scores.of(labels, probabilities, labels, 0).auc()
    return found and found[0]


def _ranks(values: Doubles) -> Integers:
    return np.unique(values, return_inverse=True)[1]
