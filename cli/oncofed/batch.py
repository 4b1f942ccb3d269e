"""The rows that `predict` scores: slides one by one, and all others as workers prepare them."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from rich.console import Console

from oncofed.terminal import progress_bar
from oncofed_client.manifest import Entry
from oncofed_client.pathology.streaming import slide_files
from oncofed_client.preparation.cases import preprocess
from oncofed_client.preparation.recipes import Recipe
from oncofed_common.models.folder import ModelDescription

if TYPE_CHECKING:
    from oncofed_client.prediction import Prediction, Predictor


class Batch:
    """The workers start at once, so the network can be loaded meanwhile."""

    def __init__(
        self,
        model: ModelDescription,
        entries: Sequence[Entry],
        nnunet: Path | None = None,
        workers: int | None = None,
    ) -> None:
        recipe = Recipe.of_model(model, nnunet)
        self._entries, self._is_pathology = entries, recipe.task.is_pathology
        files = slide_files(e.source for e in entries) if self._is_pathology else []
        self.slides = {place: file for place, file in enumerate(files) if file}
        self._others = [place for place in range(len(entries)) if place not in self.slides]
        self._cases = preprocess((entries[p].source for p in self._others), recipe, workers)

    def predict(
        self, console: Console, predictor: Predictor, pictures: Path | None
    ) -> list[Prediction]:
        entries, others, by_place = self._entries, self._others, {}
        stems = [None if self._is_pathology else _stem(pictures, entries[p]) for p in others]
        with progress_bar(console, "Scoring") as advance:
            for place, found in zip(others, predictor.predict(self._cases, stems), strict=True):
                by_place[place] = found
                advance(1, len(others))
        for number, (place, file) in enumerate(self.slides.items(), start=1):
            with progress_bar(console, f"Slide {number} of {len(self.slides)}") as advance:
                mpp, stem = entries[place].source.mpp, _stem(pictures, entries[place])
                by_place[place] = predictor.predict_slide(file, mpp, stem, advance)
        return [by_place[place] for place in range(len(entries))]


def _stem(pictures: Path | None, entry: Entry) -> Path | None:
    name = re.sub(r"[^\w-]", "_", Path(entry.name).stem)[:60]
    return pictures and pictures / f"row-{entry.row.number}-{name}"
