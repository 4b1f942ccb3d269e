"""`oncofed study rehearse`."""

from pathlib import Path

from oncofed.rehearsal.stage import rehearsal_of, staged
from oncofed.report import rebuild_report
from oncofed_server.folder import ServerFolder
from oncofed_server.process import require_roster, run_server


def rehearse_server(root: Path, listen: str | None) -> Path:
    """Returns the report."""
    real = ServerFolder.checked(root)
    study, copy = require_roster(root), ServerFolder.at(real.rehearsal)
    with staged(root, real.rehearsal, [real.signing_key, real.certificate, real.initial_model]):
        copy.start(rehearsal_of(study))
        copy.rosters.rmdir()
        copy.rosters.symlink_to(real.rosters.resolve())  # for its revocations
        run_server(real.rehearsal, listen)
        return rebuild_report(real.rehearsal)
