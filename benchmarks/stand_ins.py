"""For benchmarks that need no outside data: synthetic CTs, and untrained models."""

from functools import partial

import numpy as np
import safetensors.numpy

from oncofed.simulation.phantoms.chest import chest
from oncofed.simulation.phantoms.dicom import write_series
from oncofed.simulation.phantoms.shapes import centred_grid, ellipsoid, painted, points_of
from oncofed_client.preparation.workers import in_workers
from oncofed_client.radiology.resampling import resample
from oncofed_client.radiology.scan import AIR_HU, Scan
from oncofed_common.csv_files import write_table
from oncofed_common.hashing import file_hash
from oncofed_common.models.folder import DESCRIPTION_FILE, WEIGHTS_FILE, ModelDescription
from oncofed_common.tasks import TASKS, resolve_settings

PIXEL_MM, LENGTH_MM, NOISE_HU = 0.72, 280, 20


def write_chest_ct(folder, slices, seed):
    """As DICOM, at 512 x 512. Odd seeds have a large lesion."""
    random = np.random.default_rng(seed)
    grid = centred_grid((512, 512, slices), (PIXEL_MM, PIXEL_MM, LENGTH_MM / slices))
    scan = resample(chest(random, seed % 2, np.zeros(3))["image"], grid, clip=(AIR_HU, 1000))
    for plane in scan.voxels:
        plane += NOISE_HU * random.standard_normal(plane.shape, np.float32)
    write_series(folder, scan, "CT", f"synthetic-{seed}", "chest")
    return folder


def write_tiny_cohort(folder, numbers, site):
    """Nodules of two small slices, for when their count is what matters. Returns the manifest."""
    rows = list(in_workers(partial(_write_tiny_nodule, folder, site), numbers))
    header = ("image", "patient_id", "label", "site", "synthetic")
    write_table(manifest := folder.with_suffix(".csv"), header, rows)
    return manifest


def _write_tiny_nodule(folder, site, number):
    random, label, patient = np.random.default_rng(number), number % 2, f"synthetic-{number}"
    grid = centred_grid((16, 16, 2), (2, 2, 2))
    hu = painted(-900, (ellipsoid(points_of(grid), 0, random.uniform(4, 8) + 3 * label), 30))
    hu += random.normal(0, NOISE_HU, hu.shape)
    write_series(folder / patient, Scan(hu, grid), "CT", patient, "nodule")
    return folder / patient, patient, label, site, "yes"


def write_random_model(folder, task, **changes):
    """The task's default network. Its head is random too, or every case would score 0.5."""
    from oncofed_common.models.pretrained import initial_model  # not for the workers above

    settings = resolve_settings(task, None, {"pretrained": "random"} | changes)
    tensors = safetensors.numpy.load(initial_model(settings, 0))
    shape = tensors["head.0.weight"].shape
    tensors["head.0.weight"] = np.random.default_rng(0).standard_normal(shape, np.float32) / 4
    folder.mkdir()
    safetensors.numpy.save_file(tensors, folder / WEIGHTS_FILE)
    ModelDescription(
        task=task,
        preprocessing=TASKS[task].get_recipe_name(settings),
        architecture=settings.architecture,
        positive_label="nothing",
        threshold=0.5,
        calibration=None,
        trained_on_synthetic_data=True,
        study="none",
        version=0,
        epsilon=None,
        delta=None,
        weights_sha256=file_hash(folder / WEIGHTS_FILE),
    ).save(folder / DESCRIPTION_FILE)
    return folder
