"""`oncofed site rehearse`."""

from pathlib import Path

from oncofed.rehearsal.stage import rehearsal_of, staged
from oncofed.simulation.phantoms.cohort import write_phantoms
from oncofed_client.manifest import read_manifest
from oncofed_client.preparation.cache import VolumeCache
from oncofed_client.preparation.cases import prepare_cases
from oncofed_client.preparation.recipes import Recipe
from oncofed_client.privacy.ledger import Ledger
from oncofed_client.privacy.policy import Policy
from oncofed_client.site.approval import approve_study
from oncofed_client.site.editions import Editions
from oncofed_client.site.entries import Decided
from oncofed_client.site.folder import SiteFile, SiteFolder
from oncofed_client.site.invitation import Invitation
from oncofed_client.site.process import run_site
from oncofed_common.tasks import find_task

PHANTOMS = 12


def rehearse_site(root: Path, invitation_folder: Path | None) -> Path:
    """Returns the report."""
    real = SiteFolder.at(root)
    invitation = Invitation.load(invitation_folder or root, root)
    latest = Editions(real, invitation.study).approved()[-1]
    study, stage = rehearsal_of(latest), real.rehearsal
    copy, task = SiteFolder.at(stage), find_task(study.task)
    with staged(root, stage, [real.signing_key, real.box_key]):
        real.audit_log().append(Decided(text=f"Rehearses on synthetic data, as study {study.id}"))
        SiteFile.load(real.site_file).model_copy(update={"ledger": "ledger"}).save(copy.site_file)
        copy.audit_log().start()
        Ledger.create(stage / "ledger", Policy.allowing(study.settings)).connection.close()
        cases = read_manifest(write_phantoms(stage / "phantoms", study.task, 1, PHANTOMS, 0), task)
        cache = VolumeCache(copy.cache)
        prepared = prepare_cases(cases, Recipe.of(task, study.settings.architecture), cache)
        study.save(copy.study_file)
        invited = Invitation(study, copy.study_file.read_bytes(), invitation.certificate)
        approve_study(
            stage, invited, prepared, cache, approver="rehearsal", ethics_reference="none"
        )
        run_site(stage)
    return copy.report
