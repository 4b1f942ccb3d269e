"""Exporting a model. Nothing is left unless every runtime gives the model's own answers."""

import shutil
from contextlib import suppress
from pathlib import Path

from oncofed.export.bundle import run_bundle, write_bundle
from oncofed.export.card import model_card
from oncofed.export.onnx_file import run_onnx, write_onnx
from oncofed.export.portable import Portable, synthetic_images
from oncofed.outputs import require_writable
from oncofed_common.errors import InputError, StudyError
from oncofed_common.evidence.report import Report
from oncofed_common.models.folder import (
    DESCRIPTION_FILE,
    WEIGHTS_FILE,
    ModelDescription,
    load_model,
)
from oncofed_common.storage import whole_folder

TOLERANCE = 1e-3


def export_model(model: Path, out: Path) -> None:
    description, tensors = load_model(model)
    require_writable(out)
    architecture, card = (
        description.architecture,
        model_card(description, _report(model, description)),
    )
    network = Portable(architecture.model_dump())
    network.classifier.load_tensors(tensors)
    example, trial = synthetic_images(architecture, 2), synthetic_images(architecture, 3)
    with whole_folder(out) as draft:
        write_onnx(network, example, draft / "model.onnx")
        write_bundle(network, description, card, draft / "bundle")
        (draft / "README.md").write_text(card, encoding="utf-8")
        for name in (DESCRIPTION_FILE, WEIGHTS_FILE):  # the recipient prepares inputs with these
            shutil.copyfile(model / name, draft / name)
        answers = {
            "model.onnx in ONNX Runtime": run_onnx(draft / "model.onnx", trial),
            "bundle/ in MONAI": run_bundle(draft / "bundle", trial, as_script=False),
            "bundle/ as TorchScript": run_bundle(draft / "bundle", trial, as_script=True),
        }
        expected = network(trial)
        for runtime, answer in answers.items():
            if not (error := float((answer - expected).abs().max())) <= TOLERANCE:
                raise StudyError(f"{runtime} differs from the model by {error:.2g}.")
            print(f"{runtime} agrees within {error:.1g} on synthetic images.")
    print(f"Wrote {out}, with the model card in README.md. For research use only.")


def _report(model: Path, description: ModelDescription) -> Report | None:
    """The coordinator's, if it lies beside the model and is of a private study."""
    for file in (model.parent / "server/report.json", model.parent / "report.json"):
        with suppress(InputError):
            report = Report.load(file)
            is_noised = all(section.rows[0].evaluation.is_noised for section in report.sections)
            if report.model == description and is_noised:
                return report
    return None
