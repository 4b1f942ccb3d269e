"""A consistent copy of the coordinator's folder, and a study resumed from one."""

from contextlib import closing
from datetime import UTC, datetime
from pathlib import Path

from oncofed_common.audit import copy_log, verify_log
from oncofed_common.errors import InputError
from oncofed_common.models.global_model import GlobalModel
from oncofed_common.storage import (
    copy_database,
    copy_secret,
    exclusive_use,
    require_intact,
    whole_folder,
)
from oncofed_common.study import Study
from oncofed_server.authority import Authority
from oncofed_server.checkpoint import FORMAT, Checkpoint
from oncofed_server.folder import ServerFolder

# Sites refuse a round number that they have passed. No study runs this many between two backups.
_ROUNDS_SKIPPED = 100_000
# One backup may be restored twice, so the number also follows the clock, at one round a second.
_EPOCH = datetime(2026, 1, 1, tzinfo=UTC)


def back_up(root: Path, out: Path, authority_key: Path | None) -> bool:
    """Also while the server runs. Returns whether the copy holds the authority's key."""
    source = ServerFolder.checked(root)
    if out.resolve().is_relative_to(root.resolve()):
        raise InputError(f"{out} would be lost with {root}. Choose a place outside it.")
    with exclusive_use(source.rosters), whole_folder(out) as draft:
        return _copy(root, draft, authority_key).authority_key.exists()


def restore(backup: Path, root: Path) -> int:
    """Returns the model version that the study resumes from."""
    ServerFolder.checked(backup)
    with whole_folder(root) as draft:
        folder = _copy(backup, draft, None)
        study = Study.load(folder.study_file)
        verify_log(ServerFolder.at(backup).audit, study.server_key)
        with closing(Checkpoint(folder.checkpoint)) as checkpoint:
            version = checkpoint.latest_version
            checkpoint.move(GlobalModel(study, folder.initial_model), version)
            by_clock = int((datetime.now(UTC) - _EPOCH).total_seconds())
            checkpoint.progress.round = max(checkpoint.progress.round + _ROUNDS_SKIPPED, by_clock)
            checkpoint.hold(None)
            checkpoint.save()
        folder.events().notice(f"Restored from a backup, at version {version}")
    return version


def _copy(root: Path, draft: Path, authority_key: Path | None) -> ServerFolder:
    source, copy = ServerFolder.at(root), ServerFolder.at(draft)
    require_intact(source.checkpoint, FORMAT)
    copy_database(source.checkpoint, copy.checkpoint, FORMAT)
    copy_log(source.audit, draft)
    copy.rosters.mkdir()
    for file in (
        *(source.study_file, source.signing_key, source.certificate, source.initial_model),
        *(path for kind in ("*.toml", "*.revoked") for path in source.rosters.glob(kind)),
        *source.invitations.glob("*/[!.]*"),
    ):
        copy_secret(file, draft / file.relative_to(root))
    if authority_key or source.authority_key.exists():
        key = authority_key or source.authority_key
        Authority.load(key, Study.load(source.study_file).authority)
        copy_secret(key, copy.authority_key)
    return copy
