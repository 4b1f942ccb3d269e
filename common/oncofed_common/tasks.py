"""The tasks and presets: a task names its images, its preprocessing and its default settings."""

from collections.abc import Mapping
from dataclasses import dataclass

from oncofed_common.errors import InputError
from oncofed_common.settings import Architecture, Settings

Values = Mapping[str, object]


@dataclass(frozen=True)
class Task:
    recipe: str  # without its version, which is the setting preprocessing_version
    modality: str  # as DICOM names it
    defaults: Values
    sequences: tuple[str, ...] = ("image",)  # the network's channels; a missing one is zeros
    anchors: tuple[str, ...] = ("image",)  # a case needs one; the others are aligned to the first
    main_sequence: str = "image"  # what a manifest's `image` column stands for

    @property
    def is_pathology(self) -> bool:
        return self.modality == "SM"

    def get_recipe_name(self, architecture: Architecture) -> str:
        """Return the versioned name that cache entries and stored models pin."""
        return f"{self.recipe}-{architecture.preprocessing_version}"

    def check_measurement_count(self, architecture: Architecture) -> None:
        """Raise ValueError unless `architecture` takes all of the task's measurements, or none."""
        expected_count = self.defaults["measurement_count"]
        if architecture.measurement_count not in (0, expected_count):
            raise ValueError(
                f"measurement_count = {architecture.measurement_count} is refused. "
                f"Set it to the task's {expected_count}, or to 0"
            )

    @property
    def network(self) -> Values:
        """The settings that only the task decides."""
        if self.is_pathology:
            return {"network": "mobilenet", "channels": 3}
        return {"network": "resnet3d", "channels": len(self.sequences)}


# Rajendran 2023's network, and the optimiser settings that suit it.
WHOLE_NETWORK: Values = {
    "trainable": "all",
    "stages": 4,
    "pooling": "average",
    "centre_features": False,
    "measurement_count": 0,
    "head_widths": (1024, 512, 256),
    "dropout": 0.4,
    "learning_rate": 1e-4,
    "clip_norm": 1,
    "views": 1,
}
_WHOLE_MOBILENET: Values = {
    "trainable": "all",
    "pooling": "pyramid",
    "orientations": 8,
    "centre_features": False,
    "measurement_count": 0,
    "views": 1,
    "local_epochs": 1,
    "batch_size": 32,
    "learning_rate": 3e-4,
    "clip_norm": 1,
    "rounds": 12,
}
_PILOT: Values = {"epsilon": 1, "rounds": 3}

# Both are by network.
TRAINABLE_DEFAULTS: Mapping[object, Mapping[str, Values]] = {
    "resnet3d": {"adapters": {"learning_rate": 0.02, "views": 1}, "all": WHOLE_NETWORK},
    "mobilenet": {"all": _WHOLE_MOBILENET},
}
PRESETS: Mapping[object, Mapping[str, Values]] = {
    "resnet3d": {
        "paper": {
            **WHOLE_NETWORK,
            "input_size": (128, 128, 64),
            "local_epochs": 5,
            "batch_size": 8,
            "translation_mm": 10,
            "rounds": 200,
            "round_deadline": 4 * 3600,
            "validate_every": 10,
            "warmup_rounds": 20,
        },
        "pilot": _PILOT,
    },
    "mobilenet": {
        "paper": {
            **_WHOLE_MOBILENET,
            "pooling": "average",
            "optimiser": "sgd",
            "rounds": 10,
            "learning_rate": 0.01,
            "weighting": "size",
            "normalise_stain": True,
            "orientations": 1,
        },
        "pilot": _PILOT,
    },
}

# A site has too few patients to train more under noise.
_LINEAR_HEAD: Values = {
    "preprocessing_version": 2,
    "patient_gradient": "sqrt",
    "trainable": "head",
    "stages": 2,
    "centre_features": True,
    "head_widths": (),
    "dropout": 0,
    "local_epochs": 2,
    "batch_size": 1024,
    "learning_rate": 0.15,
    "rounds": 20,
    "round_deadline": 900,
    "validate_every": 5,
    "warmup_rounds": 5,
}
_WHOLE_ORGAN: Values = {
    **_LINEAR_HEAD,
    "stages": 1,
    "pooling": "peak",
    "measurement_count": 6,
    "measurement_weight": 3,
    "views": 0,
    "translation_mm": 10,
    "round_deadline": 4 * 3600,
}

TASKS: Mapping[str, Task] = {
    "lung-nodule": Task(
        recipe="nodule-crop",
        modality="CT",
        defaults={
            **_LINEAR_HEAD,
            "input_size": (64, 64, 16),
            "stages": 1,
            "pooling": "contrast",
            "measurement_count": 10,
            "measurement_weight": 1,
            "views": 0,
            "clip_norm": 1.4,
            "translation_mm": 1,
        },
    ),
    "lung-ct": Task(
        recipe="chest", modality="CT", defaults={**_WHOLE_ORGAN, "input_size": (128, 128, 64)}
    ),
    "breast-mri": Task(
        recipe="breasts",
        modality="MR",
        defaults={**_WHOLE_ORGAN, "input_size": (128, 64, 64)},
        sequences=("pre", "post"),
        anchors=("pre", "post"),
        main_sequence="post",
    ),
    "brain-mri": Task(
        recipe="brain",
        modality="MR",
        defaults={**_WHOLE_ORGAN, "input_size": (80, 96, 64)},
        sequences=("t1", "t1ce", "t2", "flair"),
        anchors=("t1", "t1ce", "flair", "t2"),
        main_sequence="t1",
    ),
    "lymph-node": Task(
        recipe="tiles",
        modality="SM",
        defaults={
            **_LINEAR_HEAD,
            "input_size": (96, 96),
            "pretrained": "timm/mobilenetv2_100.ra_in1k",
            "microns_per_pixel": 0.97,
            "normalise_stain": False,
            "patches_per_slide": 200,
            "orientations": 4,
            "stages": 7,
            "pooling": "paired",
            "scale_features": True,
            "measurement_count": 4,
            "measurement_weight": 0.1,
            "views": 0,
            "local_epochs": 6,
            "batch_size": 4096,
            "learning_rate": 0.11,
            "intensity_change": 0.4,
            "clip_norm": 1.2,
            "round_deadline": 4 * 3600,
        },
    ),
}


def find_task(name: str) -> Task:
    if name not in TASKS:
        raise InputError(f"Unknown task '{name}'. Choose from: {', '.join(TASKS)}.")
    return TASKS[name]


def resolve_settings(task: str, preset: str | None, changes: Values) -> Settings:
    """The task's defaults, then the preset, then what `trainable` implies, then the changes."""
    fixed = find_task(task).network
    presets = PRESETS[fixed["network"]]
    if preset is not None and preset not in presets:
        raise InputError(f"Unknown preset '{preset}'. Choose from: {', '.join(presets)}.")
    for name in fixed.keys() & changes.keys():
        raise InputError(f"Settings: the task decides '{name}'. Remove it.")
    values = {
        **fixed,
        **find_task(task).defaults,
        **presets.get(preset or "", {}),
        **TRAINABLE_DEFAULTS[fixed["network"]].get(str(changes.get("trainable")), {}),
        **changes,
    }
    settings = Settings.checked(values, "Settings")
    try:
        find_task(task).check_measurement_count(settings)
    except ValueError as error:
        raise InputError(f"Settings: {error}.") from None
    return settings
