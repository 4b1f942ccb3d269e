"""Scoring new cases with a finished model."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch

from oncofed_client.findings import Finding, UnusableImageError
from oncofed_client.manifest import Entry
from oncofed_client.preparation.cache import Sample
from oncofed_client.preparation.cases import Preprocessed, preprocess
from oncofed_client.preparation.recipes import Recipe
from oncofed_client.radiology.reading import IDENTIFYING_HEADERS
from oncofed_client.radiology.volume import Volume
from oncofed_client.slide_prediction import SlideScorer, write_heat_map
from oncofed_client.threads import in_threads
from oncofed_client.training.inputs import as_batch
from oncofed_common.arrays import Floats
from oncofed_common.errors import InputError
from oncofed_common.models.folder import load_model
from oncofed_common.models.networks import build_classifier
from oncofed_common.storage import write_atomically
from oncofed_common.tasks import find_task

CASES_AT_ONCE = 4  # each may need a gigabyte


@dataclass(frozen=True)
class Prediction:
    probability: float | None
    status: str  # "ok", or "flagged: " or "rejected: " and the reason
    largest_lesion_mm: float | None = None  # of a slide
    picture: Path | None = None  # its heat map, or a volume's saliency


class Predictor:
    def __init__(self, model_folder: Path) -> None:
        self.description, tensors = load_model(model_folder)
        try:
            self._model = build_classifier(self.description.architecture, tensors)
        except RuntimeError:
            raise InputError(
                f"The weights in {model_folder} do not fit its model.json. Copy the folder again."
            ) from None

    def predict(
        self, cases: Iterable[Preprocessed], stems: Sequence[Path | None]
    ) -> Iterator[Prediction]:
        """Of volumes or ready-cut patches. A volume with a stem gets its saliency in STEM.png."""
        pairs = zip(cases, stems, strict=True)
        return in_threads(lambda pair: self._predict(*pair), pairs, min(len(stems), CASES_AT_ONCE))

    def inputs(self, entries: Sequence[Entry]) -> Floats:
        sources, batch = (entry.source for entry in entries), []
        results = preprocess(sources, Recipe.of_model(self.description))
        for entry, result in zip(entries, results, strict=True):
            if isinstance(result, UnusableImageError):
                raise InputError(f"Row {entry.row.number} cannot be used: {result}. Remove it.")
            batch.append(as_batch(result[0], self._model).cpu())
        return torch.cat(batch).contiguous().numpy()

    def predict_slide(
        self, file: Path, mpp: float | None, stem: Path | None, advance: Callable[[int, int], None]
    ) -> Prediction:
        """Writes the heat map to `stem`.png and .geojson."""
        tiling = Recipe.of_model(self.description).tiling
        scorer = SlideScorer(self._model, tiling, self.description.threshold)
        try:
            heat_map, findings = scorer.heat_map(file, mpp, advance)
        except UnusableImageError as error:
            return Prediction(None, f"rejected: {error}")
        except (OSError, ValueError, LookupError) as error:  # it costs only its own row
            return Prediction(None, f"rejected: it could not be processed ({error!r:.200})")
        largest = round(heat_map.lesions[0].size_mm, 2) if heat_map.lesions else 0.0
        picture = stem and write_heat_map(heat_map, stem)
        probability = heat_map.compute_slide_probability(self.description.slide_calibration)
        return Prediction(probability, _status(findings), largest, picture)

    @torch.no_grad()
    def probability(self, sample: Sample) -> float:
        features = self._model.steady_features(as_batch(sample, self._model))
        return float(self._model.classify(features).double().sigmoid())

    def _predict(self, case: Preprocessed, stem: Path | None) -> Prediction:
        if isinstance(case, UnusableImageError):
            return Prediction(None, f"rejected: {case}")
        sample, findings = case
        if math.isnan(probability := self.probability(sample)):
            return Prediction(None, "rejected: the model's output is not a number")
        picture = self._explain(sample, stem) if stem and isinstance(sample, Volume) else None
        return Prediction(probability, _status(findings), picture=picture)

    def _explain(self, volume: Volume, stem: Path) -> Path:
        from oncofed_client.radiology.saliency import overlay, saliency  # slow to import

        task = find_task(self.description.task)
        strengths = saliency(self._model, as_batch(volume, self._model), volume)
        present = [place for place, values in enumerate(volume.voxels) if values.any()] or [0]
        main = task.sequences.index(task.main_sequence)
        stem.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        picture = overlay(volume, strengths, main if main in present else present[0])
        write_atomically(file := Path(f"{stem}.png"), picture, secret=True)
        return file


def _status(findings: Iterable[Finding]) -> str:
    flags = "; ".join(str(found) for found in findings if found.kind != IDENTIFYING_HEADERS)
    return f"flagged: {flags}" if flags else "ok"
