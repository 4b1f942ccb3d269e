"""The model card."""

import re

from oncofed.export.portable import INPUT, OUTPUT, get_extra_channels, input_shape
from oncofed_common.calibration import Calibration
from oncofed_common.evidence.evaluation import FIGURES
from oncofed_common.evidence.report import Report
from oncofed_common.models.folder import ModelDescription

_VOLUME = (
    "[channel, z, y, x], increasing towards superior, anterior and right. The channel after the "
    "sequences is the organ's mask, as 0 or 1"
)
_MEASUREMENTS = ". The first {} voxels of the last channel hold the physical features"
_PATCH = "[colour, y, x]: red, green and blue from 0 to 1, at {} µm per pixel"


def model_card(model: ModelDescription, report: Report | None) -> str:
    """Of the report it takes only the noised figures, which may leave the hospitals."""
    architecture = model.architecture
    layout = _PATCH.format(mpp) if (mpp := architecture.microns_per_pixel) else _VOLUME
    if "measurements" in get_extra_channels(architecture):
        layout += _MEASUREMENTS.format(architecture.measurement_count)
    privacy = "**Privacy was off.** The weights may reveal patients, so they are patient data."
    if model.epsilon is not None:
        privacy = (
            f"Training was differentially private for each patient id, at ε = {model.epsilon:g} "
            f"and δ = {model.delta:g}."
        )
    calibration = "It is not calibrated"
    if model.calibration not in (None, Calibration()):
        calibration = (
            "It is calibrated to the study's prevalence and validation scores, and only roughly if "
            "those were few"
        )
    label = re.sub(r"([][\\`*_<>&!|~:@])", r"\\\1", " ".join(model.positive_label.split()))
    parts = [
        f"# A federated model of {model.task}",
        "**For research use only.** It is not a medical device, and must not guide anyone's care.",
        "**It was trained on synthetic data, and says nothing of patients.**"
        * model.trained_on_synthetic_data,
        f"Label 1 means: {label}",
        privacy,
        "## Input and output",
        f"`{INPUT}` is float32, a batch of {list(input_shape(architecture))} as {layout}. It "
        f"must be prepared by oncofed's recipe `{model.preprocessing}`, as "
        "`oncofed.load_model(FOLDER).inputs(MANIFEST)` does. FOLDER is the exported directory, "
        "which holds model.json.",
        f"`{OUTPUT}` is [batch, 1]. {calibration}. The threshold is {model.threshold:.4f}.",
        _describe_slide_threshold(model),
        "## Performance",
        _performance(report),
        "Other scanners, protocols and populations may give worse results. Measure it on your own "
        "cases with `oncofed evaluate`.",
        "## Origin",
        f"Version {model.version} of study {model.study}. The SHA-256 of its model.safetensors is "
        f"{model.weights_sha256}.",
    ]
    return "\n\n".join(filter(None, parts)) + "\n"


def _describe_slide_threshold(model: ModelDescription) -> str:
    if model.slide_threshold is None:
        return ""
    return (
        "That threshold is for patches. `oncofed predict` gives a whole slide its own probability, "
        f"whose threshold is {model.slide_threshold:.4f}. Without validation slides, that rests on "
        "a prior from patches."
    )


def _performance(report: Report | None) -> str:
    if not (report and report.sections):
        return "See the study's report."
    evaluation = report.sections[0].rows[0].evaluation
    rows = (f"| {name} | {evaluation.figures[key]} |" for key, name in FIGURES.items())
    header = f"| On about {evaluation.patients} test patients, noised | With its 95% interval |"
    return "\n".join([header, "|---|---|", *rows])
