"""Running a hospital's own nnU-Net model folder, as nnU-Net would on converted NIfTI files."""

import contextlib
import importlib.util
import io
import json
import tempfile
import warnings
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any

from oncofed_client.radiology.scan import Scan
from oncofed_client.radiology.volume_files import read_volume_file, write_nifti
from oncofed_client.table import squashed
from oncofed_common.errors import InputError
from oncofed_common.hashing import digest, file_hash
from oncofed_common.tasks import Task

_CHECKPOINTS = "fold_*/checkpoint_final.pth"


def model_digest(folder: Path, task: Task) -> bytes:
    """Also refuses a folder that cannot serve the task."""
    if importlib.util.find_spec("nnunetv2") is None:
        raise InputError("--nnunet needs nnU-Net. From a clone, run: pip install '.[nnunet]'")
    checkpoints = sorted(folder.glob(_CHECKPOINTS))
    if not checkpoints or not (folder / "plans.json").is_file():
        raise InputError(
            f"{folder} lacks plans.json or {_CHECKPOINTS}. Give a trained model's folder, such as "
            "nnUNet_results/Dataset001_Lungs/nnUNetTrainer__nnUNetPlans__3d_fullres."
        )
    if not set(wanted := channel_names(folder)) <= set(task.sequences) and len(wanted) > 1:
        raise InputError(
            f"{folder} takes the channels {wanted}, and the task has {list(task.sequences)}. "
            "Give a model with one channel, or with those names."
        )
    return digest(*map(file_hash, (folder / "plans.json", folder / "dataset.json", *checkpoints)))


def channel_names(folder: Path) -> list[str]:
    try:
        names = json.loads((folder / "dataset.json").read_bytes())["channel_names"]
        return [squashed(names[number]) for number in sorted(names, key=int)]
    except OSError, ValueError, KeyError, TypeError:
        raise InputError(f"{folder} has no readable dataset.json. Copy it there.") from None


def segment_with_nnunet(folder: Path, channels: Sequence[Scan]) -> Scan:
    """Every label but the background. The channels share one grid."""
    with (
        tempfile.TemporaryDirectory() as scratch,
        contextlib.redirect_stdout(io.StringIO()),
        warnings.catch_warnings(action="ignore"),
    ):
        predictor, result = _predictor(folder), Path(scratch, "mask.nii.gz")
        files = [Path(scratch, f"{number}.nii") for number in range(len(channels))]
        for scan, file in zip(channels, files, strict=True):
            write_nifti(scan, file)
        # The model's own reader, since it decides the orientation that the model was trained in.
        reader = predictor.plans_manager.image_reader_writer_class()
        images, properties = reader.read_images(list(map(str, files)))
        labels = predictor.predict_single_npy_array(images, properties)
        reader.write_seg(labels, str(result), properties)
        return read_volume_file(result)


@cache
def _predictor(folder: Path) -> Any:
    import torch
    from nnunetv2.inference.predict_from_raw_data import nnUNetPredictor

    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    predictor = nnUNetPredictor(device=device, allow_tqdm=False)
    folds = sorted(path.parent.name.removeprefix("fold_") for path in folder.glob(_CHECKPOINTS))
    try:
        predictor.initialize_from_trained_model_folder(str(folder), folds)
    except Exception as error:
        raise InputError(f"nnU-Net cannot load {folder} ({error!r:.200}). Copy it again.") from None
    return predictor
