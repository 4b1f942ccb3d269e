"""`oncofed study verify` and `oncofed site verify`."""

from pathlib import Path

from oncofed_common.audit import AUDIT_FILE, verify_log
from oncofed_common.enrolment import (
    REQUEST_FILE,
    STUDY_FILE,
    EnrolmentRequest,
    fingerprint,
    member_digest,
)
from oncofed_common.study import Study


def verify_server_log(root: Path) -> None:
    study = Study.load(root / STUDY_FILE)
    _verify(root, study.server_key, f"the server of the study {fingerprint(study.digest)}")


def verify_site_log(root: Path) -> None:
    site = EnrolmentRequest.load(root / REQUEST_FILE).member  # it outlives the site's keys
    _verify(root, site.signing_key, f"{site.name}, {fingerprint(member_digest(site))}")


def _verify(root: Path, public_key: str, signer: str) -> None:
    head = verify_log(root / AUDIT_FILE, public_key)
    print(f"{root / AUDIT_FILE} is whole: {head.entries} entries, signed by {signer}.")
    if head.entries:
        print(f"The last one's SHA-256 is {head.sha256}.")
