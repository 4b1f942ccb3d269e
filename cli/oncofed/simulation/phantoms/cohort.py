"""A synthetic cohort and its manifest: one case for each patient, and one scanner for each site."""

from collections.abc import Callable, Mapping
from functools import partial
from itertools import product
from pathlib import Path

import numpy as np
from PIL import Image

from oncofed.simulation.phantoms.brain import brain
from oncofed.simulation.phantoms.breasts import breasts
from oncofed.simulation.phantoms.chest import chest
from oncofed.simulation.phantoms.dicom import write_series
from oncofed.simulation.phantoms.nodule import nodule
from oncofed.simulation.phantoms.tissue import tissue
from oncofed_client.preparation.workers import in_workers
from oncofed_client.radiology.scan import Scan
from oncofed_common.arrays import Doubles
from oncofed_common.csv_files import write_table
from oncofed_common.tasks import find_task

_POSITIVE_SHARE = 0.4
# Each takes the label, and three numbers from 0 to 1 that stand for the scanner.
_PHANTOMS: Mapping[str, Callable[[np.random.Generator, int, Doubles], dict[str, Scan]]] = {
    "lung-nodule": nodule,
    "lung-ct": chest,
    "breast-mri": breasts,
    "brain-mri": brain,
}


def write_phantoms(folder: Path, task: str, sites: int, per_site: int, seed: int) -> Path:
    """Returns the manifest."""
    folder.mkdir(parents=True, exist_ok=True)
    patients, rows = product(range(1, sites + 1), range(per_site)), []
    for row in in_workers(partial(_write_patient, folder.absolute(), task, seed), patients):
        if isinstance(row, Exception):
            raise row
        rows.append(row)
    header = (*find_task(task).sequences, "patient_id", "label", "site", "synthetic")
    write_table(folder / "manifest.csv", header, rows)
    return folder / "manifest.csv"


def _write_patient(folder: Path, task: str, seed: int, place: tuple[int, int]) -> list[object]:
    site, number = place
    label = int((number * _POSITIVE_SHARE) % 1 < _POSITIVE_SHARE - 1e-9)
    patient, scanner = (
        f"synthetic-{site}-{number:05}",
        np.random.default_rng([seed, site]).random(3),
    )
    random, facts = (
        np.random.default_rng([seed, site, number + 1]),
        [patient, label, f"site-{site}", "yes"],
    )
    if find_task(task).is_pathology:
        Image.fromarray(tissue(random, label, scanner)).save(folder / f"{patient}.png")
        return [f"{patient}.png", *facts]
    scans = _PHANTOMS[task](random, label, scanner)
    for name, scan in scans.items():
        write_series(folder / patient / name, scan, find_task(task).modality, patient, name)
    return [*(f"{patient}/{name}" for name in scans), *facts]
