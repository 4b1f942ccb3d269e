"""A finished model's probability for each labelled image or patch."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

import numpy as np
from rich.console import Console

from oncofed.terminal import progress_bar
from oncofed_client.manifest import Case
from oncofed_client.prediction import CASES_AT_ONCE, Predictor
from oncofed_client.preparation.cache import VolumeCache
from oncofed_client.preparation.cases import PreparedCase
from oncofed_client.threads import in_threads
from oncofed_common.csv_files import write_table
from oncofed_common.evidence.scores import Flags, Scores


@dataclass
class ScoredImages:
    cases: list[Case] = field(default_factory=list)  # a slide stands once for each patch
    names: list[str] = field(default_factory=list)
    labels: list[int] = field(default_factory=list)
    probabilities: list[float] = field(default_factory=list)

    @classmethod
    def of(
        cls,
        console: Console,
        predictor: Predictor,
        cohort: Sequence[PreparedCase],
        cache: VolumeCache,
    ) -> Self:
        scored = cls()
        images = [(own.case, *image) for own in cohort if own.is_used for image in own.images]

        def score(key: str) -> float:
            return predictor.probability(sample) if (sample := cache.load(key)) else math.nan

        probabilities = in_threads(score, (key for _, key, _ in images), CASES_AT_ONCE)
        with progress_bar(console, "Scoring") as advance:
            for (case, key, label), probability in zip(images, probabilities, strict=True):
                if not math.isnan(probability):
                    scored.cases.append(case)
                    scored.names.append(case.name + "".join(key.partition(":")[1:]))
                    scored.labels.append(label)
                    scored.probabilities.append(probability)
                advance(1, len(images))
        return scored

    def scores(self, threshold: float) -> Scores:
        return Scores.of(self.labels, self.probabilities, self._patients, threshold)

    def among(self, rows: Collection[int]) -> Flags:
        return np.array([case.row.number in rows for case in self.cases], bool)

    def write(self, path: Path, **further: Sequence[str]) -> None:
        columns = {"image": self.names, **further, "patient": self._patients}
        columns |= {"label": self.labels, "probability": self.probabilities}  # type: ignore[dict-item]
        write_table(path, list(columns), zip(*columns.values(), strict=True), may_leave=False)

    @property
    def _patients(self) -> list[str]:
        return [case.patient for case in self.cases]
