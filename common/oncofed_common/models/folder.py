"""The `model/` folder: weights and a description, which is all that `predict` needs."""

from pathlib import Path

import safetensors.numpy
from pydantic import Field

from oncofed_common.arrays import Floats
from oncofed_common.calibration import Calibration
from oncofed_common.documents import Document
from oncofed_common.errors import InputError
from oncofed_common.hashing import file_hash
from oncofed_common.models.global_model import GlobalModel
from oncofed_common.settings import Architecture
from oncofed_common.slide_calibration import OptionalSlideCalibration, SlideCalibration
from oncofed_common.storage import write_atomically
from oncofed_common.study import Study
from oncofed_common.tasks import find_task

WEIGHTS_FILE = "model.safetensors"
DESCRIPTION_FILE = "model.json"


class ModelDescription(Document):
    format_version = 2

    task: str
    preprocessing: str
    architecture: Architecture
    positive_label: str
    threshold: float = Field(ge=0, le=1)  # for a scan, a patch or a tile
    # For a whole slide. A model without one applies `threshold` to slides too.
    slide_threshold: float | None = Field(None, ge=0, le=1, exclude_if=lambda value: value is None)
    slide_calibration: OptionalSlideCalibration = None
    calibration: Calibration | None  # already in the weights; only a final model has one
    trained_on_synthetic_data: bool
    study: str
    version: int
    epsilon: float | None  # the study's cap; None with privacy off
    delta: float | None
    weights_sha256: str


def save_model(
    folder: Path,
    study: Study,
    model: GlobalModel,
    calibration: Calibration | None,
    slide_calibration: SlideCalibration | None = None,
) -> None:
    applied = calibration or Calibration()
    folder.mkdir(parents=True, exist_ok=True)
    write_atomically(
        folder / WEIGHTS_FILE, safetensors.numpy.save(model.calibrated(applied).tensors())
    )
    settings = study.settings
    if settings.has_slide_calibration and slide_calibration is None:  # not the final model
        from oncofed_common.slide_calibration_fit import SlideScoreModel  # slow to import

        slide_calibration = SlideScoreModel.from_patches((), applied).fit_calibration()
    ModelDescription(
        task=study.task,
        preprocessing=find_task(study.task).get_recipe_name(settings),
        architecture=settings.architecture,
        positive_label=study.positive_label,
        threshold=applied.threshold,
        slide_threshold=slide_calibration.threshold if slide_calibration else None,
        slide_calibration=slide_calibration,
        calibration=calibration,
        trained_on_synthetic_data=study.synthetic,
        study=study.id,
        version=model.version,
        epsilon=settings.epsilon if settings.privacy else None,
        delta=settings.delta if settings.privacy else None,
        weights_sha256=file_hash(folder / WEIGHTS_FILE),
    ).save(folder / DESCRIPTION_FILE)


def load_description(folder: Path) -> ModelDescription:
    for name in (DESCRIPTION_FILE, WEIGHTS_FILE):
        if not (folder / name).is_file():
            raise InputError(f"{folder} has no {name}. Give the model/ folder of a finished run.")
    return ModelDescription.load(folder / DESCRIPTION_FILE)


def load_model(folder: Path) -> tuple[ModelDescription, dict[str, Floats]]:
    description = load_description(folder)
    if file_hash(folder / WEIGHTS_FILE) != description.weights_sha256:
        raise InputError(f"{folder / WEIGHTS_FILE} is damaged: its hash differs. Copy it again.")
    return description, safetensors.numpy.load_file(folder / WEIGHTS_FILE)
