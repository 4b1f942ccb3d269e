"""Scoring one slide with a finished model, and writing its heat map."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from oncofed_client.findings import Finding, UnusableImageError
from oncofed_client.pathology.heat_map import HeatMap
from oncofed_client.pathology.patches import Patches, Pixels
from oncofed_client.pathology.streaming import TileBlock, survey_slide
from oncofed_client.pathology.tiling import Tiling
from oncofed_client.threads import in_threads
from oncofed_client.training.inputs import as_batch, images_at_once
from oncofed_common.arrays import Doubles, Floats
from oncofed_common.models.classifier import Classifier
from oncofed_common.storage import write_atomically


@dataclass(frozen=True)
class SlideScorer:
    model: Classifier
    tiling: Tiling
    threshold: float

    def heat_map(
        self, file: Path, mpp: float | None, advance: Callable[[int, int], None]
    ) -> tuple[HeatMap, list[Finding]]:
        """`advance` takes how many more tiles are done, and the total."""
        slide = survey_slide(file, mpp, self.tiling)
        survey = slide.survey
        tile_count = int(survey.tiles.sum())
        logits = compute_logit_grid(
            self.model, survey.tiles.shape, slide.blocks(), lambda done: advance(done, tile_count)
        )
        heat_map = HeatMap(
            survey, slide.backdrop, logits, self.threshold, slide.mpp, slide.scanned_corner
        )
        return heat_map, slide.findings


def compute_logit_grid(
    model: Classifier,
    grid_shape: tuple[int, ...],
    blocks: Iterable[TileBlock],
    advance: Callable[[int], None] = lambda tile_count: None,
) -> Doubles:
    """Return one slide's [row, column] tile logits, with NaN where `blocks` has no tile."""
    logits = np.full(grid_shape, np.nan)

    def score_block(block: TileBlock) -> int:
        indices, tiles = block
        block_logits = compute_tile_logits(model, tiles)
        if not np.isfinite(block_logits).all():
            raise UnusableImageError("the model's output is not a number")
        logits[*indices.T] = block_logits
        return len(indices)

    for tile_count in in_threads(score_block, blocks, logits.size):
        advance(tile_count)
    return logits


@torch.inference_mode()
def compute_tile_logits(model: Classifier, tiles: Pixels) -> Floats:
    parts = torch.split(as_batch(Patches(tiles), model), images_at_once(model))
    features = torch.cat([model.steady_features(part) for part in parts])
    return model.classify(features).cpu().numpy()


def write_heat_map(heat_map: HeatMap, stem: Path) -> Path:
    """Returns the picture. The regions lie beside it."""
    stem.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    write_atomically(Path(f"{stem}.geojson"), heat_map.geojson(), secret=True)
    write_atomically(picture := Path(f"{stem}.png"), heat_map.png(), secret=True)
    return picture
