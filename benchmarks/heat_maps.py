"""Heat maps of slides stitched from PatchCamelyon's held-out patches: whether a small focus is
found, the speed against a plain loop, and the memory for 100,000 x 100,000 pixels."""

import argparse
import csv
import json
import time
from pathlib import Path

import numpy as np
import openslide
import shapely
import torch
from PIL import Image
from shapely.geometry import shape
from torchvision.transforms.functional import to_tensor

from oncofed_client.preparation.recipes import Recipe
from oncofed_client.preparation.workers import usable_cores
from oncofed_client.slide_prediction import SlideScorer, compute_tile_logits
from oncofed_common.models.folder import load_model
from oncofed_common.models.networks import build_classifier
from simulation import measure
from slides import square, write_geojson, write_mosaic

EACH = 1000  # patches of each label: first the normal ones
FOCUS = 4  # patches each way


def held_out(manifest):
    with manifest.open() as file:
        rows = [row for row in csv.DictReader(file) if row["split"] == "test"]
    by_label = [[row["image"] for row in rows if row["label"] == label] for label in "01"]
    names = [name for names in by_label for name in np.resize(names, EACH)]
    return np.stack([np.asarray(Image.open(manifest.parent / name)) for name in names])


def node(side, random):
    """A round lymph node with one small focus, and that focus's top left place."""
    y, x = np.indices((side, side)) - side / 2
    layout = np.where(np.hypot(x, y) < 0.45 * side, random.integers(EACH, size=x.shape), -1)
    at = side // 3
    layout[at : at + FOCUS, at : at + FOCUS] = EACH + random.integers(EACH, size=(FOCUS, FOCUS))
    return layout, at


def predict(model, slide):
    manifest, out = slide.with_suffix(".csv"), slide.with_suffix(".scores.csv")
    manifest.write_text(f"image\n{slide.name}\n")
    cost = measure(
        ["predict", "--model", model, "--manifest", manifest, "--out", out, "--overwrite"]
    )
    with out.open() as file:
        (row,) = csv.DictReader(file)
    return row, out.with_name(f"{out.stem}-heat-maps") / row["heat_map"], cost


def focus(model, patches, out):
    layout, at = node(40, np.random.default_rng(0))
    row, picture, _ = predict(model, write_mosaic(out / "focus.tif", patches, layout))
    truth = shapely.Polygon(square(at * 96, at * 96, FOCUS * 96))
    regions = [
        shape(f["geometry"])
        for f in json.loads(picture.with_suffix(".geojson").read_text())["features"]
    ]
    print(
        f"{row}\nThe largest of {len(regions)} regions covers "
        f"{regions[0].intersection(truth).area / truth.area:.0%} of the focus, which is "
        f"{FOCUS * 96 * 0.97e-3 * 2**0.5:.2f} mm across. See {picture}"
    )
    layout[layout >= EACH] -= EACH
    print(
        "Without the focus:", predict(model, write_mosaic(out / "normal.tif", patches, layout))[0]
    )


class Tiles(torch.utils.data.Dataset):
    """As tutorials do it, but given our tissue tiles and the best level."""

    def __init__(self, file, corners, side):
        self.file, self.corners, self.side, self.slide = file, corners, side, None

    def __len__(self):
        return len(self.corners)

    def __getitem__(self, index):
        self.slide = self.slide or openslide.OpenSlide(self.file)
        level = self.slide.get_best_level_for_downsample(self.side / 96 * 1.1)
        size = round(self.side / self.slide.level_downsamples[level])
        region = self.slide.read_region(self.corners[index], level, (size, size)).convert("RGB")
        return to_tensor(region.resize((96, 96)))


def speed(model_folder, patches, out):
    file = write_mosaic(
        out / "speed.tif", patches, node(64, np.random.default_rng(1))[0], 0.97 / 4, 4
    )
    description, tensors = load_model(model_folder)
    model = build_classifier(description.architecture, tensors)
    scorer = SlideScorer(model, Recipe.of_model(description).tiling, description.threshold)
    compute_tile_logits(model, patches[:32])
    started = time.perf_counter()
    heat_map, _ = scorer.heat_map(file, None, lambda *_: None)
    ours, side = time.perf_counter() - started, heat_map.survey.tile_side
    corners = [(round(x * side), round(y * side)) for y, x in np.argwhere(heat_map.survey.tiles)]
    print(f"oncofed: {len(corners) / ours:.0f} tiles/s, with finding the tissue and the stain")
    for batch in (8, 64):
        started = time.perf_counter()
        loader = torch.utils.data.DataLoader(
            Tiles(file, corners, side),
            batch,
            num_workers=usable_cores(),
            multiprocessing_context="fork",
        )
        with torch.no_grad():
            theirs = torch.cat([model.classify(model.steady_features(x)).sigmoid() for x in loader])
        seconds = time.perf_counter() - started
        agreement = np.corrcoef(theirs, heat_map.probabilities[heat_map.survey.tiles])[0, 1]
        print(
            f"plain loop, batch {batch}: {len(corners) / seconds:.0f} tiles/s; we are "
            f"{seconds / ours:.2f}x; the scores correlate at {agreement:.3f}"
        )


def huge(model, patches, out):
    layout, (own, at) = np.full((261, 261), -1), node(120, np.random.default_rng(2))
    layout[100:220, 100:220] = own
    slide = write_mosaic(out / "huge.tif", patches, layout, 0.97 / 4, 4)
    write_geojson(out / "huge.json", ("Tumor", square(*[(100 + at) * 384] * 2, FOCUS * 384)))
    (manifest := out / "cases.csv").write_text(
        "image,patient_id,label,annotation\nhuge.tif,p,1,huge.json"
    )
    print(f"{openslide.OpenSlide(slide).dimensions}, with {(layout >= 0).sum()} tiles of tissue")
    command = ["prepare", "--task", "lymph-node", "--manifest", manifest, "--out", out / "prepared"]
    for step, (seconds, peak) in (
        ("prepare", measure(command)),
        ("predict", predict(model, slide)[2]),
    ):
        print(f"{step}: {seconds:.0f} s, {peak / 1e9:.2f} GB")


if __name__ == "__main__":
    parts = {"focus": focus, "speed": speed, "huge": huge}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts)
    parser.add_argument("model", type=Path, help="of a lymph-node run")
    parser.add_argument("manifest", type=Path, help="PatchCamelyon's, with a split column")
    parser.add_argument("out", type=Path, help="an existing folder, for the slides and pictures")
    options = parser.parse_args()
    parts[options.part](options.model, held_out(options.manifest), options.out)
