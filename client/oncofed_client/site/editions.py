"""The editions of the study file that the site's admin has approved. They differ only in roster."""

import shutil
from datetime import UTC, datetime
from pathlib import Path
from typing import Self

from oncofed_client.site.entries import Approved
from oncofed_client.site.folder import SiteFolder
from oncofed_client.site.invitation import Invitation
from oncofed_common.documents import Document
from oncofed_common.enrolment import STUDY_FILE
from oncofed_common.errors import InputError, ProtocolError
from oncofed_common.storage import write_atomically
from oncofed_common.study import Study

_APPROVAL_FILE = "approval.toml"


class ApprovalRecord(Document):
    """For people to read. It outlives the site's state."""

    study_sha256: str
    approver: str
    ethics_reference: str
    time: str  # ISO 8601

    @classmethod
    def now(cls, study: Study, approver: str, ethics_reference: str) -> Self:
        return cls(
            study_sha256=study.digest.hex(),
            approver=approver,
            ethics_reference=ethics_reference,
            time=datetime.now(UTC).isoformat(timespec="seconds"),
        )

    def entry(self, study: Study) -> Approved:
        return Approved(edition=study.edition, **self.model_dump(exclude={"time"}))


class Editions:
    """Each call looks at the disk, so a running site sees what its admin has just approved."""

    def __init__(self, folder: SiteFolder, first: Study) -> None:
        self._folder = folder
        self._first = first
        self._later: dict[Path, Study] = {}

    def approved(self) -> list[Study]:
        """The oldest first."""
        self._later = later = {
            record: self._later.get(record) or self._load(record)
            for record in self._folder.rosters.glob(f"*/{_APPROVAL_FILE}")
        }
        return sorted([self._first, *later.values()], key=lambda study: study.edition)

    def named(self, digest: bytes) -> Study:
        for study in self.approved():
            if study.digest == digest:
                return study
        raise ProtocolError("a roster that this site's admin has not approved")

    def require_later(self, study: Study) -> None:
        if study.charter != self._first.charter:
            raise InputError(
                "This folder has already approved a study, and the invitation differs from it in "
                "more than its roster. For another study, use a new folder."
            )
        if study.edition <= (latest := self.approved()[-1].edition):
            raise InputError(
                f"This site has already approved roster {latest}, and the invitation holds roster "
                f"{study.edition}. For a renewed certificate, use: oncofed site renew"
            )

    def approve(self, invitation: Invitation, record: ApprovalRecord) -> None:
        self.require_later(invitation.study)
        place = self._folder.rosters / str(invitation.study.edition)
        shutil.rmtree(place, ignore_errors=True)  # what an interrupted approval left
        place.mkdir(parents=True)
        write_atomically(place / STUDY_FILE, invitation.study_file)
        self._folder.audit_log().append(record.entry(invitation.study))
        record.save(place / _APPROVAL_FILE)

    def _load(self, record: Path) -> Study:
        study = Study.load(record.parent / STUDY_FILE)
        is_pinned = ApprovalRecord.load(record).study_sha256 == study.digest.hex()
        if not is_pinned or study.charter != self._first.charter:
            raise InputError(f"{record.parent / STUDY_FILE} is not what was approved. Restore it.")
        return study
