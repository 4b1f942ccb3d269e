"""Slide AUC, sensitivity and specificity on slides stitched from PatchCamelyon's test patches.

Each slide is a lossless TIFF of 1,000 normal patches, drawn with replacement. Half of the slides
have a focus of 3 x 3 tumor patches. Unlike a real slide's, adjacent tiles are independent.

The slides go through `oncofed.predict`. They repeat 2,000 patches on the tile grid, so the tile
logits are memoized by content. --verify repeats some slides with the unmodified command.
"""

import argparse
import hashlib
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np
import tifffile

import oncofed
from heat_maps import EACH, held_out, predict
from oncofed_client import slide_prediction
from oncofed_common.evidence.scores import exact_auc
from slides import GLASS

GRID_SHAPE = (25, 40)
FOCUS_SIDE = 3
MPP = 0.97


def write_slide(path, patches, has_focus, generator):
    layout = generator.integers(EACH, size=GRID_SHAPE)
    if has_focus:
        top, left = generator.integers(np.array(GRID_SHAPE) - FOCUS_SIDE + 1)
        focus = EACH + generator.integers(EACH, size=(FOCUS_SIDE, FOCUS_SIDE))
        layout[top : top + FOCUS_SIDE, left : left + FOCUS_SIDE] = focus
    tiles = np.concatenate([patches, GLASS[None]])[np.pad(layout, 1, constant_values=-1)]
    tifffile.imwrite(
        path,
        np.concatenate(np.concatenate(tiles, axis=1), axis=1),
        tile=(768, 768),
        resolution=(1e4 / MPP, 1e4 / MPP),
        resolutionunit="centimeter",
    )
    path.with_suffix(".csv").write_text(f"image\n{path.name}\n")


def memoize_tile_logits(compute_tile_logits):
    logits = {}

    def compute_memoized(model, tiles):
        keys = [hashlib.sha256(tile.tobytes()).digest() for tile in tiles]
        missing = {key: tile for key, tile in zip(keys, tiles, strict=True) if key not in logits}
        if missing:
            computed = compute_tile_logits(model, np.stack(list(missing.values())))
            logits.update(zip(missing, computed, strict=True))
        return np.array([logits[key] for key in keys])

    return compute_memoized


def score_slides(options, labels):
    model = oncofed.load_model(options.model)
    patches = held_out(options.manifest)
    generator = np.random.default_rng(options.seed)
    memoized = memoize_tile_logits(slide_prediction.compute_tile_logits)
    probabilities = []
    with (
        tempfile.TemporaryDirectory() as directory,
        mock.patch.object(slide_prediction, "compute_tile_logits", memoized),
    ):
        slide = Path(directory, "slide.tif")
        for index, label in enumerate(labels):
            write_slide(slide, patches, label, generator)
            (prediction,) = oncofed.predict(model, slide.with_suffix(".csv"))
            if prediction.probability is None:
                raise SystemExit(f"Slide {index} is {prediction.status}")
            probabilities.append(prediction.probability)
            if index < options.verify:
                row, _, _ = predict(options.model, slide)
                print(
                    f"Memoized: {prediction.probability}. `oncofed predict`: {row['probability']}"
                )
    return np.array(probabilities), model.description


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, help="the model/ directory of a lymph-node run")
    parser.add_argument("manifest", type=Path, help="PatchCamelyon's, with a split column")
    parser.add_argument("--slides", type=int, default=50, help="of each label")
    parser.add_argument("--verify", type=int, default=0, help="slides to repeat with the command")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    labels = np.tile([1, 0], options.slides)
    probabilities, description = score_slides(options, labels)
    threshold = description.slide_threshold or description.threshold
    is_positive = probabilities >= threshold
    print(
        f"{options.slides} stitched slides with a focus, and {options.slides} without: "
        f"AUC {exact_auc(labels, probabilities):.3f}. At the threshold {threshold:.3f}: "
        f"sensitivity {is_positive[labels == 1].mean():.2f}, "
        f"specificity {1 - is_positive[labels == 0].mean():.2f}"
    )


if __name__ == "__main__":
    main()
