"""`oncofed predict` on chest CTs from DICOM, beside a MONAI script with the same model. Each is a
whole process, with its start-up, on all cores. Also how soon the command answers a question.

python benchmarks/prediction.py [FOLDER ...]
"""

import argparse
import json
import statistics
import subprocess
import tempfile
from itertools import cycle
from pathlib import Path

import numpy as np

from ct_preprocessing import lung_corners_ras
from oncofed_client.preparation.cases import preprocess
from oncofed_client.preparation.recipes import Recipe
from oncofed_client.source import Location, Source
from oncofed_client.table import read_table
from oncofed_client.training.inputs import as_batch
from oncofed_common.csv_files import write_table
from oncofed_common.models.folder import load_model
from oncofed_common.models.networks import build_classifier
from side_by_side import print_comparison, require_agreement, run_python
from stand_ins import write_chest_ct, write_random_model

SLICES = 133
# The sides crop to different voxels, and smooth differently. Random weights make much of that.
INPUT_TOLERANCE, PROBABILITY_TOLERANCE = 0.1, 0.1
PEERS = {
    "MONAI, through 1 mm as in the paper": ["--spacing", 1],
    "MONAI, resized straight from the scan": [],
}


def time_answers():
    print("The command's answer, as the median of 5")
    for arguments, code in (("--help", 0), ("predict --wrong", 2), ("simulate --task wrong", 2)):
        command = ["-m", "oncofed", *arguments.split()]
        runs = [run_python(*command, output=subprocess.DEVNULL, code=code)[0] for _ in range(5)]
        print(f"  oncofed {arguments:<44}{statistics.median(runs):10.3f} s", flush=True)


def write_cases(scans, inputs, count, folder):
    """Our manifest, and the peer's list. Both go through the scans in turn."""
    corners, cases = [lung_corners_ras(scan).tolist() for scan in scans], []
    for number in range(count):
        which = number % len(scans)
        # Under a new name, or we would remember its headers.
        (image := folder / f"case-{number}").symlink_to(scans[which])
        np.save(lungs := folder / f"lungs-{number}.npy", inputs[which][0, 1:].cpu().numpy())
        cases.append({"image": str(image), "lungs": str(lungs), "corners_ras": corners[which]})
    (listed := folder / "cases.json").write_text(json.dumps(cases))
    write_table(manifest := folder / "cases.csv", ["image"], ([case["image"]] for case in cases))
    return manifest, listed


def input_error(volumes, images):
    """The largest RMS difference, in the scan's standard deviations."""
    return max(np.mean((v.voxels - image) ** 2) ** 0.5 for v, image in zip(cycle(volumes), images))


def compare(scans, count, kind, folder):
    description, tensors = load_model(model := write_random_model(folder / "model", "lung-ct"))
    sources = (Source({"image": Location(scan)}) for scan in scans)
    volumes = [volume for volume, _ in preprocess(sources, Recipe.of_model(description))]
    network = build_classifier(description.architecture, tensors)
    inputs = [as_batch(volume, network) for volume in volumes]
    manifest, listed = write_cases(scans, inputs, count, folder)

    scores, script = folder / "scores.csv", Path(__file__).with_name("monai_prediction.py")
    command = ["predict", "--model", model, "--manifest", manifest, "--out", scores]
    sides = {"oncofed predict": run_python("-m", "oncofed", *command, output=subprocess.DEVNULL)}
    for name, options in PEERS.items():
        sides[name] = run_python(script, model, listed, folder / f"{name}.npz", *options)
    print_comparison(f"{count} {kind} chest CTs, from DICOM to probabilities", sides)

    ours = np.array(
        [float(row.cells["probability"]) for row in read_table(scores, ["probability"])]
    )
    plain = np.resize([network(batch).sigmoid().item() for batch in inputs], count)
    require_agreement("Our probabilities against a plain loop's", abs(ours - plain).max(), 1e-4)
    for name in PEERS:
        theirs = np.load(folder / f"{name}.npz")
        images, error = theirs["images"], abs(ours - theirs["probabilities"]).max()
        require_agreement(f"{name}: inputs", input_error(volumes, images), INPUT_TOLERANCE)
        require_agreement(f"{name}: probabilities", error, PROBABILITY_TOLERANCE)
    print(f"  For scale, the inputs if mirrored: {input_error(volumes, images[..., ::-1]):.3g}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folders", type=Path, nargs="*", help="each with one series' files in it")
    parser.add_argument("--scans", type=int, default=16)
    options = parser.parse_args()
    time_answers()
    with tempfile.TemporaryDirectory() as name:
        folder, real = Path(name), [scan.absolute() for scan in options.folders]
        scans = real or [write_chest_ct(folder / f"ct-{n}", SLICES, n) for n in range(4)]
        compare(scans, options.scans, "real" if real else "synthetic", folder)


if __name__ == "__main__":
    main()
