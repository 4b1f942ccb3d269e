"""MedMNIST's 3D files (Yang et al. 2023), written out as crops with a manifest."""

import zipfile
import zlib
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from oncofed.simulation.phantoms.shapes import centred_grid
from oncofed_client.radiology.scan import HU_RANGE, Scan
from oncofed_client.radiology.volume_files import write_nifti
from oncofed_common.csv_files import write_table
from oncofed_common.errors import InputError

MAX_BYTES = 2 * 2**30
_CUBE_MM = 28
_SPLITS = ("train", "val", "test")
_FIX = "Give one of MedMNIST's 3D files with two classes, such as nodulemnist3d.npz."


def unpack_medmnist(path: Path, folder: Path) -> Path:
    """The files name no patients, so each image stands as its own. Returns the manifest."""
    splits = _read(path)
    folder.mkdir(exist_ok=True)
    rows = []
    for split, (images, labels) in splits.items():
        size = images.shape[:0:-1]
        grid = centred_grid(size, _CUBE_MM / np.array(size))
        for number, (image, label) in enumerate(zip(images, labels.ravel(), strict=True)):
            # The grey values are spread over the window that the recipe clips to.
            hu = np.interp(image, (0, 255), HU_RANGE).round().astype(np.int16)
            name = f"{split}-{number:05}"
            write_nifti(Scan(hu, grid), folder / f"{name}.nii")
            rows.append((f"{name}.nii", name, int(label), split))
    write_table(folder / "manifest.csv", ("image", "patient_id", "label", "split"), rows)
    return folder / "manifest.csv"


def _read(path: Path) -> dict[str, tuple[NDArray[np.uint8], NDArray[np.uint8]]]:
    try:
        with zipfile.ZipFile(path) as archive:
            if sum(entry.file_size for entry in archive.infolist()) > MAX_BYTES:
                raise InputError(f"{path} unpacks to more than {MAX_BYTES // 2**30} GB. {_FIX}")
        with np.load(path, allow_pickle=False) as arrays:
            splits = {s: (arrays[f"{s}_images"], arrays[f"{s}_labels"]) for s in _SPLITS}
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check the path.") from None
    except (KeyError, ValueError, MemoryError, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(f"{path} is not a MedMNIST file ({error}). {_FIX}") from None
    for images, labels in splits.values():
        if images.ndim != 4 or min(images.shape[1:]) <= 3 or images.dtype != np.uint8:
            raise InputError(f"{path} holds {images.dtype} images of {images.shape[1:]}. {_FIX}")
        if labels.size != len(images) or not np.isin(labels, (0, 1)).all():
            raise InputError(f"{path} does not have one label, 0 or 1, for each image. {_FIX}")
    return splits
