"""Enrolling, revoking and renewing. Each works beside a running server, and may be repeated."""

import shutil
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from datetime import timedelta
from pathlib import Path

from oncofed_common.enrolment import STUDY_FILE
from oncofed_common.errors import InputError
from oncofed_common.storage import exclusive_use, write_atomically
from oncofed_common.study import IDENTITY, Member, Study
from oncofed_server.authority import Authority
from oncofed_server.checkpoint import Checkpoint
from oncofed_server.events import Renewed, Revoked, RosterIssued
from oncofed_server.folder import ServerFolder
from oncofed_server.rosters import Rosters


def enrol_sites(root: Path, members: Sequence[Member], authority_key: Path | None = None) -> Study:
    with _changing(root) as (folder, rosters):
        authority = _authority(folder, rosters, authority_key)
        with closing(Checkpoint(folder.checkpoint)) as checkpoint:
            if checkpoint.progress.final_version is not None:
                raise InputError("The study's training has ended, so no site can join it.")
        for earlier in rosters.everyone_ever():
            for member in members:
                if any(getattr(member, field) == getattr(earlier, field) for field in IDENTITY):
                    raise InputError(
                        f"{earlier.name} is or was in this study, so its name and keys are taken. "
                        "Give only the requests of new sites."
                    )
        study = rosters.latest().with_roster([*rosters.unrevoked(), *members])
        for member in members:
            certificate = rosters.certificate_file(member.name)
            certificate.parent.mkdir(parents=True, exist_ok=True)
            write_atomically(certificate, authority.certify_site(member.name, member.signing_key))
        return _issue(folder, rosters, study)


def revoke_site(root: Path, name: str) -> Study | None:
    """Returns the new edition, or None if too few sites are left for one."""
    with _changing(root) as (folder, rosters):
        members = rosters.latest().members
        if name not in members:
            others = ", ".join(members) or "none yet"
            raise InputError(f"The roster has no site '{name}'. Its sites: {others}.")
        rosters.revoke(members[name])
        folder.events().add(Revoked(site=name))
        shutil.rmtree(folder.invitations / name, ignore_errors=True)
        left = rosters.unrevoked()
        if sum(not member.evaluates_only for member in left) < 2:
            return None
        return _issue(folder, rosters, rosters.latest().with_roster(left))


def renew_certificates(root: Path, lifetime: timedelta, authority_key: Path | None) -> None:
    """The keys stay, so nobody need approve anything."""
    with _changing(root) as (folder, rosters):
        authority, study = _authority(folder, rosters, authority_key), rosters.latest()
        server = authority.certify_server(study.host, study.server_key, lifetime)
        write_atomically(folder.certificate, server)
        for site in rosters.unrevoked():
            certificate = authority.certify_site(site.name, site.signing_key, lifetime)
            rosters.certificate_file(site.name).parent.mkdir(parents=True, exist_ok=True)
            write_atomically(rosters.certificate_file(site.name), certificate)
        folder.events().add(Renewed(days=lifetime.days))


@contextmanager
def _changing(root: Path) -> Iterator[tuple[ServerFolder, Rosters]]:
    rosters = Rosters(folder := ServerFolder.checked(root))
    with exclusive_use(folder.rosters):
        yield folder, rosters


def _authority(folder: ServerFolder, rosters: Rosters, key: Path | None) -> Authority:
    return Authority.load(key or folder.authority_key, rosters.latest().authority)


def _issue(folder: ServerFolder, rosters: Rosters, study: Study) -> Study:
    for site in study.members:
        (folder.invitations / site).mkdir(parents=True, exist_ok=True)
        study.save(folder.invitations / site / STUDY_FILE)
    rosters.publish(study)  # last, so that an interrupted command can be repeated
    issued = rosters.latest()
    sites, sha256 = list(issued.members), issued.digest.hex()
    folder.events().add(RosterIssued(edition=issued.edition, sites=sites, study_sha256=sha256))
    return issued
