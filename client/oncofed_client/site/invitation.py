"""The coordinator's answer to a site's request, checked against the site's own keys."""

from dataclasses import dataclass
from pathlib import Path
from typing import Self

from cryptography import x509
from cryptography.exceptions import InvalidSignature

from oncofed_client.site.folder import SiteFolder, own_member
from oncofed_common.enrolment import CERTIFICATE_FILE, STUDY_FILE
from oncofed_common.errors import InputError
from oncofed_common.keys import public_signing_key
from oncofed_common.study import Member, Study


@dataclass(frozen=True)
class Invitation:
    study: Study
    study_file: bytes
    certificate: bytes

    @classmethod
    def load(cls, folder: Path, site: Path) -> Self:
        study, member = Study.load(folder / STUDY_FILE), own_member(SiteFolder.at(site))
        if member not in study.roster:
            raise InputError(
                f"The study's roster lacks {member.name} with its keys. "
                "Send the coordinator this site's request.toml."
            )
        path = folder / CERTIFICATE_FILE
        content = path.read_bytes() if path.is_file() else b""
        require_own_certificate(content, study, member, str(path))
        return cls(study, (folder / STUDY_FILE).read_bytes(), content)


def require_own_certificate(content: bytes, study: Study, member: Member, source: str) -> None:
    try:
        certificate = x509.load_pem_x509_certificate(content)
        authority = x509.load_pem_x509_certificate(study.authority.encode())
        certificate.verify_directly_issued_by(authority)
    except ValueError, TypeError, InvalidSignature:
        raise InputError(
            f"{source} is missing, or is not from this study's authority. Ask for it again."
        ) from None
    if certificate.public_key() != public_signing_key(member.signing_key):
        raise InputError(f"{source} is another site's. Ask for the invitation of {member.name}.")
