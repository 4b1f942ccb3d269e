"""`oncofed study init`, `enrol` and `revoke`."""

import secrets
from collections.abc import Sequence
from pathlib import Path

from oncofed.outputs import require_new_file, require_writable
from oncofed.terminal import plain_console
from oncofed_common.enrolment import EnrolmentRequest, fingerprint, member_digest
from oncofed_common.errors import InputError
from oncofed_common.settings import Settings
from oncofed_common.storage import require_unused
from oncofed_common.study import Study
from oncofed_server.enrolment import enrol_sites, revoke_site
from oncofed_server.folder import ServerFolder, create_study


def init_study(
    root: Path,
    *,
    task: str,
    settings: Settings,
    positive_label: str,
    address: tuple[str, int],
    authority_key: Path | None,
    synthetic: bool,
) -> None:
    require_unused(root)
    require_writable(root)
    if authority_key:
        require_new_file(authority_key, None, overwrite=None)
        if authority_key.resolve().is_relative_to(root.resolve()):
            raise InputError(f"--authority-key is for a place outside {root}. Move it, or drop it.")
    from oncofed_common.models.pretrained import initial_model  # slow to import

    create_study(
        root,
        task=task,
        settings=settings,
        positive_label=positive_label,
        initial_model=initial_model(settings, secrets.randbits(32)),
        address=address,
        synthetic=synthetic,
        authority_key=authority_key,
    )
    folder = ServerFolder.at(root)
    plain_console().print(
        f"For privacy officers: oncofed study packet {folder.study_file}\n"
        f"The authority's key is {authority_key or folder.authority_key}. "
        "Only enrol and renew need it.\n"
        f"Next, with the sites' requests: oncofed study enrol {root} REQUEST..."
    )


def enrol(root: Path, requests: Sequence[Path], authority_key: Path | None) -> None:
    members = [EnrolmentRequest.load(request).member for request in requests]
    study, console = enrol_sites(root, members, authority_key), plain_console()
    console.print("Confirm each site's keys with its admin, by another channel than the request's:")
    for member in members:
        console.print(f"  {fingerprint(member_digest(member))}  {member.name}")
    _announce(root, study)


def revoke(root: Path, name: str) -> None:
    study = revoke_site(root, name)
    print(f"{name} is cut off from now on. What it has contributed stays in the model.")
    if study:
        _announce(root, study)
    else:
        print("Too few sites are left. The study waits until you enrol another.")


def _announce(root: Path, study: Study) -> None:
    print(
        f"Send each site its folder from {ServerFolder.at(root).invitations}, and tell them all "
        f"the study's fingerprint: {fingerprint(study.digest)}"
    )
    if study.edition == 1:
        print(f"Next: oncofed server {root}")
    else:
        print(
            f"Roster {study.edition}, in which any {study.threshold} of {len(study.roster)} finish "
            "a round, comes into force once all its sites have approved it."
        )
