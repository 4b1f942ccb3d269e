"""A site's folder for one study. The ledger lives outside it."""

import os
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from oncofed_client.privacy.ledger import Ledger
from oncofed_common.audit import AUDIT_FILE, AuditLog
from oncofed_common.documents import Document
from oncofed_common.enrolment import REQUEST_FILE, EnrolmentRequest
from oncofed_common.errors import InputError
from oncofed_common.keys import create_signing_key, load_signing_key, public_key_text
from oncofed_common.secure_sum.boxes import BoxKey
from oncofed_common.storage import require_unused
from oncofed_common.study import Member, SiteName


class SiteFile(Document):
    name: SiteName
    ledger: str  # relative to the site's folder
    evaluates_only: bool = False


@dataclass(frozen=True)
class SiteFolder:
    site_file: Path
    study_file: Path
    signing_key: Path
    box_key: Path
    request: Path
    approval: Path
    certificate: Path
    state: Path
    initial_model: Path
    cache: Path
    prepared: Path
    model: Path
    rosters: Path
    audit: Path
    metrics: Path
    report: Path
    rehearsal: Path

    @classmethod
    def at(cls, root: Path) -> Self:
        return cls(
            site_file=root / "site.toml",
            study_file=root / "study.toml",
            signing_key=root / "signing.key",
            box_key=root / "box.key",
            request=root / REQUEST_FILE,
            approval=root / "approval.toml",
            certificate=root / "certificate.pem",
            state=root / "state",
            initial_model=root / "initial.safetensors",
            cache=root / "cache",
            prepared=root / "state/prepared",
            model=root / "model",
            rosters=root / "rosters",
            audit=root / AUDIT_FILE,
            metrics=root / "metrics.prom",
            report=root / "report.html",
            rehearsal=root / "rehearsal",
        )

    def delete_images(self, kept_keys: Collection[str] = ()) -> None:
        """Delete the cache's tiles, partial files, and entries whose key is not in `kept_keys`."""
        for path in (*self.cache.glob("*.safetensors*"), *self.cache.glob("*.tiles*")):
            if path.name.removesuffix(".safetensors") not in kept_keys:
                path.unlink(missing_ok=True)

    def audit_log(self) -> AuditLog:
        return AuditLog(self.audit, load_signing_key(self.signing_key))


def create_site(root: Path, name: str, ledger: Path, *, evaluates_only: bool = False) -> Member:
    """Make the site's keys, which never leave it, and return their public halves."""
    require_unused(root)
    root.mkdir(mode=0o700, parents=True, exist_ok=True)
    folder = SiteFolder.at(root)
    relative = os.path.relpath(ledger.resolve(), root.resolve())
    SiteFile(name=name, ledger=relative, evaluates_only=evaluates_only).save(folder.site_file)
    key = create_signing_key(folder.signing_key)
    BoxKey.create(folder.box_key)
    folder.audit_log().start()
    EnrolmentRequest.signed(member := own_member(folder), key).save(folder.request)
    return member


def own_member(folder: SiteFolder) -> Member:
    site = SiteFile.load(folder.site_file)
    if not folder.box_key.exists():
        raise InputError(f"{folder.site_file.parent} has finished its study. Use a new folder.")
    return Member(
        name=site.name,
        evaluates_only=site.evaluates_only,
        signing_key=public_key_text(load_signing_key(folder.signing_key).public_key()),
        box_key=BoxKey(folder.box_key.read_bytes()).public_text,
    )


def ledger_folder(root: Path) -> Path:
    return (root / SiteFile.load(SiteFolder.at(root).site_file).ledger).resolve()


def open_ledger(root: Path) -> Ledger:
    return Ledger(ledger_folder(root))
