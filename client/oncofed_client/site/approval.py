"""Approving a study: check it against the policy, freeze the cohort, and pin the study's hash."""

import logging
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path

from oncofed_client.cohort import Cohort, collect_slide_keys, form_cohort
from oncofed_client.findings import UnusableImageError
from oncofed_client.pathology.streaming import slide_files, survey_slide
from oncofed_client.preparation.cache import VolumeCache, file_key
from oncofed_client.preparation.cases import PreparedCase
from oncofed_client.preparation.recipes import Recipe
from oncofed_client.privacy.budget import Budget
from oncofed_client.privacy.ledger import Ledger
from oncofed_client.site.editions import ApprovalRecord
from oncofed_client.site.folder import SiteFile, SiteFolder, open_ledger
from oncofed_client.site.invitation import Invitation
from oncofed_client.site.spending import Spending
from oncofed_client.site.state import SiteState
from oncofed_client.tile_store import TileStore
from oncofed_common.documents import Record
from oncofed_common.errors import InputError
from oncofed_common.hashing import digest
from oncofed_common.settings import Group
from oncofed_common.storage import rehearsed, write_atomically
from oncofed_common.study import Study
from oncofed_common.tasks import find_task

APPROVAL = "approval"
# Of the lifetime ε. What is left above this share buys no useful study.
_USED_UP = 0.95

log = logging.getLogger(__name__)


class Approval(Record):
    study_digest: bytes
    ledger: bytes  # the hash of its key
    cohort: Cohort
    is_synthetic: bool  # by the site's own manifest, whatever the study says
    withdrawn: dict[str, Group]  # by pseudonym; a restored ledger must charge them too


@dataclass(frozen=True)
class Admission:
    """For the site's admin. The server is told none of it."""

    patients: int
    set_aside: int  # for too little budget
    used_up: int  # of `patients`, those who will have no budget for a later study


def has_approval(root: Path, ledger: Ledger) -> bool:
    folder = SiteFolder.at(root).state
    if not SiteState.exists(folder):
        return False
    with closing(SiteState(folder, ledger.connection)) as state:
        return state.get(APPROVAL, Approval) is not None


def open_approval(
    root: Path, ledger: Ledger, *, may_be_stale: bool = False
) -> tuple[Study, SiteState, Approval]:
    folder = SiteFolder.at(root)
    if not SiteState.exists(folder.state):
        raise InputError(f"{root} has no approval, or is closed. See: oncofed site approve")
    study, state = Study.load(folder.study_file), SiteState(folder.state, ledger.connection)
    approval = state.get(APPROVAL, Approval)
    if approval is None or approval.study_digest != study.digest:
        raise InputError(f"{folder.study_file} is not the approved study. Restore that file.")
    if approval.ledger != digest(ledger.key):
        raise InputError(
            f"That is another hospital's ledger. Use this one's, named in {folder.site_file}."
        )
    if not may_be_stale:
        Spending(study, ledger, state).require_agreement()
    return study, state, approval


def require_approvable(root: Path, study: Study) -> None:
    ledger = open_ledger(root)
    with closing(ledger.connection):
        ledger.policy.require_allows(study.settings)
        if ledger.knows(study.id) or has_approval(root, ledger):
            raise InputError(
                f"{root} or its ledger has already approved a study, whose cohort is frozen. "
                "For another study, use a new folder."
            )


def preview_admission(root: Path, study: Study, prepared: Sequence[PreparedCase]) -> Admission:
    """What approving would do to the patients' budgets. It changes nothing."""
    ledger = open_ledger(root)
    with closing(ledger.connection), rehearsed(ledger.connection):
        return _admit(ledger, study, _cohort(root, study, prepared, ledger))


def approve_study(
    root: Path,
    invitation: Invitation,
    prepared: Sequence[PreparedCase],
    cache: VolumeCache,
    *,
    approver: str,
    ethics_reference: str,
    advance: Callable[[int, int], None] = lambda done, total: None,
) -> None:
    """Reserves the budget and spends none of it. The site keeps its own copy of each volume.

    `advance` takes how many more validation slides are stored, and their total.
    """
    folder, study = SiteFolder.at(root), invitation.study
    require_approvable(root, study)
    ledger = open_ledger(root)
    with closing(ledger.connection):
        if not SiteState.exists(folder.state):
            SiteState.create(folder.state)
        state = SiteState(folder.state, ledger.connection)
        cohort = _cohort(root, study, prepared, ledger)
        keys = {file_key(image.key) for patient in cohort.patients for image in patient.images}
        # An interrupted approval may have left images of patients who are not in this cohort.
        folder.delete_images(kept_keys=keys)
        for key in keys:
            VolumeCache(folder.cache).copy_from(cache, key)
        _store_slides(TileStore(folder.cache), study, cohort, prepared, advance)
        write_atomically(folder.study_file, invitation.study_file)
        write_atomically(folder.certificate, invitation.certificate)
        with state.transaction():
            state.put(
                APPROVAL,
                Approval(
                    study_digest=study.digest,
                    ledger=digest(ledger.key),
                    cohort=cohort,
                    is_synthetic=all(own.case.is_synthetic for own in prepared),
                    withdrawn={},
                ),
            )
            _admit(ledger, study, cohort)
            record = ApprovalRecord.now(study, approver, ethics_reference)
            record.save(folder.approval)
            folder.audit_log().append(record.entry(study))


def _store_slides(
    store: TileStore,
    study: Study,
    cohort: Cohort,
    prepared: Sequence[PreparedCase],
    advance: Callable[[int, int], None],
) -> None:
    """Store all tiles of the cohort's validation slides. An unreadable slide is left out."""
    keys = collect_slide_keys(cohort.patients)
    cases = {own.key: own.case for own in prepared if own.key in keys}
    if not cases:
        return
    tiling = Recipe.of(find_task(study.task), study.settings.architecture).tiling
    files = slide_files(case.source for case in cases.values())
    for (key, case), file in zip(cases.items(), files, strict=True):
        source = case.source
        try:
            if file is None:
                raise UnusableImageError("it no longer opens as a slide")
            store.write_slide(key, survey_slide(file, source.mpp, tiling, source.jpeg_quality))
        except UnusableImageError as error:
            log.warning("Row %d will not calibrate the slide score: %s", case.row.number, error)
        advance(1, len(cases))


def _cohort(root: Path, study: Study, prepared: Sequence[PreparedCase], ledger: Ledger) -> Cohort:
    if SiteFile.load(SiteFolder.at(root).site_file).evaluates_only:
        prepared = [replace(own, case=replace(own.case, split="test")) for own in prepared]
    return form_cohort(prepared, study.settings, ledger.key)


def _admit(ledger: Ledger, study: Study, cohort: Cohort) -> Admission:
    splits = {patient.pseudonym: patient.split for patient in cohort.patients}
    set_aside = ledger.enrol(study.id, splits, Budget(study.settings).stand_in_plan)
    if splits and len(set_aside) == len(splits):
        raise InputError(
            f"No patient has budget left for ε = {study.settings.epsilon:g}. "
            "Ask for a study with a smaller ε, or decide to change policy.toml."
        )
    limit = _USED_UP * ledger.policy.max_epsilon_per_patient
    balances = ledger.balances(ledger.members(study.id))
    used_up = sum(count for balance, count in balances.items() if balance.committed >= limit)
    return Admission(len(splits) - len(set_aside), len(set_aside), used_up)
