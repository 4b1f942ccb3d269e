"""The peer in prediction.py: MONAI's dictionary transforms, Dataset and DataLoader, and our model.

MONAI has no lung segmentation, so each case comes with our crop, mask and measurements.
"""

import argparse
import json
import os
from pathlib import Path

import numpy as np
import torch
from monai import transforms
from monai.data import DataLoader, Dataset

from oncofed_common.models.folder import load_model
from oncofed_common.models.networks import build_classifier

HU_RANGE = (-1000, 400)


def crop_to_lungs(case):
    image = case["image"]
    voxels = np.linalg.solve(image.affine, np.c_[case["corners_ras"], [1, 1]].T)[:3].T
    start, end = np.rint(voxels + 0.5).astype(int).tolist()
    cropped = transforms.SpatialCrop(roi_start=start, roi_end=end)(image)
    return {"image": cropped, "lungs": np.load(case["lungs"])}


def chain(size, spacing_mm):
    return transforms.Compose(
        [
            transforms.LoadImaged("image", reader="PydicomReader", ensure_channel_first=True),
            transforms.ScaleIntensityRanged("image", *HU_RANGE, *HU_RANGE, clip=True),
            transforms.Orientationd("image", "RAS", labels=None),
            *([transforms.Spacingd("image", spacing_mm)] if spacing_mm else []),
            crop_to_lungs,
            transforms.Resized("image", size),
            transforms.NormalizeIntensityd("image", subtrahend=-350, divisor=500),
        ]
    )


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("model", "cases", "out"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--spacing", type=float, help="first resample to this many mm")
    options = parser.parse_args()
    description, tensors = load_model(options.model)
    model = build_classifier(description.architecture, tensors)
    cases = Dataset(
        json.loads(options.cases.read_text()),
        chain(description.architecture.input_size, options.spacing),
    )
    probabilities, images = [], []
    workers = min(len(os.sched_getaffinity(0)), 8)
    # Forked, or each worker would import MONAI again.
    for batch in DataLoader(cases, num_workers=workers, multiprocessing_context="fork"):
        image = batch["image"].as_tensor().permute(0, 1, 4, 3, 2)
        inputs = torch.cat([image, batch["lungs"]], dim=1).to(next(model.parameters()))
        probabilities += model(inputs).sigmoid().tolist()
        images += list(image.numpy())
    np.savez(options.out, probabilities=probabilities, images=images)


if __name__ == "__main__":
    main()
