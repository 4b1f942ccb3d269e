"""The editions of the study file, and the revoked keys, as the running server must see them."""

from collections.abc import Collection
from pathlib import Path

from oncofed_common.enrolment import CERTIFICATE_FILE, member_digest
from oncofed_common.errors import InputError
from oncofed_common.storage import write_atomically
from oncofed_common.study import Member, Study
from oncofed_server.folder import ServerFolder


class Rosters:
    """Each call looks at the disk, so the coordinator's commands take effect at once."""

    def __init__(self, folder: ServerFolder) -> None:
        self._folder = folder
        self._latest = (self._stamp(), Study.load(folder.study_file))
        self._all: list[Study] = []

    def latest(self) -> Study:
        """It is in force once all its sites have approved it."""
        if (stamp := self._stamp()) != self._latest[0]:
            self._latest = (stamp, Study.load(self._folder.study_file))
        return self._latest[1]

    def edition(self, number: int) -> Study:
        """The latest for 0, which stands for a study that has not started."""
        latest = self.latest()
        study = latest if number in (0, latest.edition) else Study.load(self._archived(number))
        if study.charter != latest.charter:
            raise InputError(f"{self._folder.study_file} has been edited. Restore it.")
        return study

    def everyone_ever(self) -> set[Member]:
        return {member for study in self._editions() for member in study.roster}

    def knows(self, editions: Collection[str]) -> bool:
        """By their hashes. After a restore, sites may have approved a later one."""
        return set(editions) <= {study.digest.hex() for study in self._editions()}

    def unrevoked(self) -> list[Member]:
        return [member for member in self.latest().roster if not self.is_revoked(member)]

    def publish(self, study: Study) -> None:
        if superseded := self.latest().edition:
            write_atomically(self._archived(superseded), self._folder.study_file.read_bytes())
        study.save(self._folder.study_file)

    def is_revoked(self, member: Member) -> bool:
        return self._revocation(member).exists()

    def revoke(self, member: Member) -> None:
        write_atomically(self._revocation(member), f"{member.name}\n".encode())

    def certificate_file(self, site: str) -> Path:
        return self._folder.invitations / site / CERTIFICATE_FILE

    def _editions(self) -> list[Study]:
        if not self._all or self._all[-1] is not self.latest():
            self._all = [*map(Study.load, self._folder.rosters.glob("*.toml")), self.latest()]
        return self._all

    def _archived(self, edition: int) -> Path:
        return self._folder.rosters / f"{edition}.toml"

    def _revocation(self, member: Member) -> Path:
        return self._folder.rosters / f"{member_digest(member).hex()}.revoked"

    def _stamp(self) -> tuple[int, int] | None:
        file = self._folder.study_file
        return (file.stat().st_ino, file.stat().st_mtime_ns) if file.exists() else None
