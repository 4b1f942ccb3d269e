"""Taking a renewed certificate, from the server or from an invitation."""

from oncofed_client.site.entries import Decided
from oncofed_client.site.folder import SiteFolder, own_member
from oncofed_client.site.invitation import require_own_certificate
from oncofed_common.certificates import expiry_of
from oncofed_common.storage import write_atomically
from oncofed_common.study import Study


def take_certificate(folder: SiteFolder, study: Study, certificate: bytes, source: str) -> bool:
    """False if it lasts no longer than the one that the site has."""
    require_own_certificate(certificate, study, own_member(folder), source)
    if (expiry := expiry_of(certificate)) <= expiry_of(folder.certificate.read_bytes()):
        return False
    write_atomically(folder.certificate, certificate)
    folder.audit_log().append(Decided(text=f"Took a certificate valid until {expiry:%Y-%m-%d}"))
    return True
