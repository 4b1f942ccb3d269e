"""One chest CT from DICOM to the network's input: oncofed beside MONAI's stock transforms.

python benchmarks/ct_preprocessing.py FOLDER

Both run on one thread. MONAI has no lung segmentation, so it is handed our crop for free.
"""

import argparse
import statistics
import time
from pathlib import Path

import numpy as np
import SimpleITK as sitk  # noqa: N813
import torch
from monai import transforms
from threadpoolctl import threadpool_limits

from oncofed_client.preparation import recipes
from oncofed_client.radiology.organs import LUNGS
from oncofed_client.radiology.reading import find_scan
from oncofed_client.radiology.scan import HU_RANGE, Scan
from oncofed_client.radiology.segmentation.lungs import coarse_ct
from oncofed_client.source import Location, Source
from oncofed_common.tasks import TASKS, resolve_settings

SIZE = TASKS["lung-ct"].defaults["input_size"]


def use_one_thread():
    threadpool_limits(1)
    torch.set_num_threads(1)
    sitk.ProcessObject.SetGlobalDefaultNumberOfThreads(1)


def timed(function, *arguments):
    started = time.process_time()
    result = function(*arguments)
    return result, time.process_time() - started


def oncofed(task, **paths):
    """All that `oncofed prepare` does for a case, but for writing it."""
    recipes._list_folder.clear()
    recipe = recipes.Recipe.of(TASKS[task], resolve_settings(task, None, {}))
    found = recipes.FoundCase(recipe, Source({n: Location(path) for n, path in paths.items()}))
    found.key()
    return found.process()[0].volume.voxels


def lung_corners_ras(folder):
    scan = find_scan(Location(folder), "CT").read()[0]
    coarse = coarse_ct(scan)
    low, high = Scan(LUNGS[2].segment({"image": coarse}), coarse.grid).occupied().bounds()
    corners = np.clip([low - LUNGS[2].margin_mm, high + LUNGS[2].margin_mm], *scan.grid.bounds())
    return np.sort(corners * (-1, -1, 1), axis=0)


def monai(folder, corners):
    image = transforms.Compose(
        [
            transforms.LoadImage(reader="PydicomReader", ensure_channel_first=True),
            transforms.ScaleIntensityRange(*HU_RANGE, *HU_RANGE, clip=True),
            transforms.Orientation("RAS", labels=None),
            transforms.Spacing(1.0),
            transforms.NormalizeIntensity(),
        ]
    )(folder)
    start, end = np.rint(corners - image.affine[:3, 3].numpy() + 0.5).astype(int).tolist()
    crop = transforms.SpatialCrop(roi_start=start, roi_end=end)
    return transforms.Resize(SIZE)(crop(image))[0].numpy().T


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    use_one_thread()
    corners, runs = lung_corners_ras(folder), []
    for _ in range(5):
        ours, our_seconds = timed(lambda: oncofed("lung-ct", image=folder))
        theirs, their_seconds = timed(monai, folder, corners)
        runs.append((our_seconds, their_seconds))
    our_seconds, their_seconds = map(statistics.median, zip(*runs, strict=True))
    print(
        f"oncofed {our_seconds:.2f} CPU s, MONAI {their_seconds:.2f} CPU s: "
        f"{their_seconds / our_seconds:.1f}x; "
        f"the results correlate at {np.corrcoef(ours.ravel(), theirs.ravel())[0, 1]:.4f}"
    )


if __name__ == "__main__":
    main()
