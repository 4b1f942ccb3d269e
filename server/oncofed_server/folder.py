"""The coordinator's folder for one study."""

import secrets
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from oncofed_common.audit import AUDIT_FILE, AuditLog
from oncofed_common.errors import InputError
from oncofed_common.hashing import content_hash
from oncofed_common.keys import load_signing_key, new_signing_key, public_key_text, save_signing_key
from oncofed_common.settings import Settings
from oncofed_common.storage import require_unused, write_atomically
from oncofed_common.study import Study
from oncofed_server.authority import Authority
from oncofed_server.checkpoint import Checkpoint
from oncofed_server.events import EventLog


@dataclass(frozen=True)
class ServerFolder:
    study_file: Path
    authority_key: Path
    signing_key: Path
    certificate: Path
    initial_model: Path
    checkpoint: Path
    audit: Path
    live: Path
    rosters: Path
    dashboard_token: Path
    rehearsal: Path
    invitations: Path
    outcome: Path
    model: Path

    @classmethod
    def at(cls, root: Path) -> Self:
        return cls(
            study_file=root / "study.toml",
            authority_key=root / "authority.key",
            signing_key=root / "signing.key",
            certificate=root / "certificate.pem",
            initial_model=root / "initial.safetensors",
            checkpoint=root / "checkpoint.sqlite",
            audit=root / AUDIT_FILE,
            live=root / "live.json",
            rosters=root / "rosters",
            dashboard_token=root / "dashboard.key",
            rehearsal=root / "rehearsal",
            invitations=root / "invitations",
            outcome=root / "outcome.json",
            model=root / "model",
        )

    @classmethod
    def checked(cls, root: Path) -> Self:
        folder = cls.at(root)
        for path in (folder.study_file, folder.rosters, folder.signing_key):
            if not path.exists():
                raise InputError(f"{root} has no {path.name}. Give the folder of study init.")
        return folder

    def start(self, study: Study) -> None:
        """Completes a folder that has its key, certificate and initial model."""
        self.rosters.mkdir()
        Checkpoint.create(self.checkpoint)
        self._audit_log().start()
        study.save(self.study_file)

    def events(self) -> EventLog:
        return EventLog(self._audit_log())

    def _audit_log(self) -> AuditLog:
        return AuditLog(self.audit, load_signing_key(self.signing_key))


def create_study(
    root: Path,
    *,
    task: str,
    settings: Settings,
    initial_model: bytes,
    positive_label: str,
    address: tuple[str, int],
    synthetic: bool,
    authority_key: Path | None = None,
) -> None:
    """With no roster yet. Nothing is written unless all of it is valid."""
    require_unused(root)
    folder, (host, port) = ServerFolder.at(root), address
    authority, server_key = Authority.create(new_signing_key()), new_signing_key()
    values = {
        "id": secrets.token_hex(16),
        "task": task,
        "positive_label": positive_label,
        "synthetic": synthetic,
        "host": host,
        "port": port,
        "server_key": public_key_text(server_key.public_key()),
        "authority": authority.certificate.decode(),
        "initial_model": content_hash(initial_model),
        "settings": settings.model_dump(),  # the file states every one
        "roster": (),
    }
    study, authority_key = Study.checked(values, "The study"), authority_key or folder.authority_key
    for parent in (root, authority_key.parent):
        parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    save_signing_key(authority_key, authority.key)
    save_signing_key(folder.signing_key, server_key)
    write_atomically(folder.certificate, authority.certify_server(host, study.server_key))
    write_atomically(folder.initial_model, initial_model)
    folder.start(study)
