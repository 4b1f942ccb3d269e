"""A site's own report on the final model. Its figures are exact, so it stays in the hospital."""

import logging
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path

from oncofed_client.cohort import Images, Patient, headcounts, in_group
from oncofed_client.preparation.cache import VolumeCache
from oncofed_client.site.approval import open_approval
from oncofed_client.site.folder import SiteFile, SiteFolder, open_ledger
from oncofed_client.training.alone import train_alone
from oncofed_client.training.network import Network
from oncofed_client.training.scoring import score_patients
from oncofed_common.errors import InputError
from oncofed_common.evidence.report import Report, Row, Section
from oncofed_common.evidence.report_files import write_report
from oncofed_common.models.folder import load_model
from oncofed_common.models.global_model import GlobalModel

_OWN = "This site alone"
_OWN_NOTE = (
    "The second model was trained here by the study's settings, on this site's training patients "
    "alone and without privacy. It is neither stored nor sent."
)
_PENDING = "This site's own model is being trained. If the site has stopped, run: oncofed report"

log = logging.getLogger(__name__)


def write_own_report(root: Path, network: Network | None = None) -> Path:
    """`network` may bring the features that it stored during the study."""
    folder = SiteFolder.at(root)
    if not folder.model.exists():
        raise InputError(f"{root} has no final model yet. See: oncofed site run {root}")
    with closing((ledger := open_ledger(root)).connection):
        study, _, approval = open_approval(root, ledger)
        settings, members = study.settings, ledger.members(study.id)
        epsilon = ledger.study_epsilon(study.id, settings.delta) if settings.privacy else None
    patients = [p for p in approval.cohort.patients if p.pseudonym in members]
    name, (description, tensors) = SiteFile.load(folder.site_file).name, load_model(folder.model)
    model = GlobalModel(study, folder.initial_model)
    network = network or Network(settings, model, VolumeCache(folder.cache).load)
    network.model.load_tensors(tensors)
    tested, validated = (
        score_patients(network, in_group(patients, group), description.threshold)
        for group in ("test", "validation")
    )
    spent = "Privacy was off." if epsilon is None else f"This site spent ε = {epsilon:.2f}."

    def write(note: str, *others: Row) -> Path:
        rows = (Row.of("Federated", tested), *others)
        report = Report(
            title=f"The final model at {name}",
            task=study.task,
            positive_label=study.positive_label,
            synthetic=approval.is_synthetic,
            may_leave_hospital=approval.is_synthetic,
            notes=(f"{spent} audit.jsonl lists all that it sent.",),
            cohort={name: headcounts(patients)},
            sections=(
                Section(title="Test patients", note=note, rows=rows, is_drawn=True),
                Section.by_group("Validation patients", {"Federated": validated}),
            ),
            epsilon=epsilon,
            model=description,
            settings=settings,
        )
        return write_report(report, root)

    if not _has_both_labels(in_group(patients, "train")):
        return write("This site has no model of its own: it lacks training patients of each label.")
    if settings.trainable != "head":  # it takes as long as the study did
        log.info("Wrote %s. Now training this site's own model, to compare", write(_PENDING))
    calibration = train_alone(network, model, [patients])
    network.load(model.calibrated(calibration))
    own = score_patients(network, in_group(patients, "test"), calibration.threshold)
    return write(_OWN_NOTE, Row.of(_OWN, own, tested))


def _has_both_labels(patients: Sequence[Patient]) -> bool:
    return len(set(Images.of(patients).labels)) == 2
