"""Leaving a study for good: the derived data goes, and the ledger keeps what was spent."""

import shutil
from collections.abc import Callable
from contextlib import closing
from pathlib import Path

from oncofed_client.site.approval import has_approval, open_approval
from oncofed_client.site.entries import Decided
from oncofed_client.site.folder import SiteFolder, open_ledger
from oncofed_client.site.spending import Spending
from oncofed_client.site.state import FINISHED
from oncofed_common.storage import exclusive_use, transaction


def close_site(root: Path, may_free_unspent: Callable[[], bool]) -> None:
    """Keeps the study file, its approvals, the audit log, the final model and the report."""
    folder, ledger = SiteFolder.at(root), open_ledger(root)
    with closing(ledger.connection), exclusive_use(root):
        if has_approval(root, ledger):  # a copy of a study file alone must close nothing
            study, state, _ = open_approval(root, ledger)
            # Only the admin can know that both were put back in time, if no server has shown it.
            is_known = Spending(study, ledger, state).is_known_in_full
            if is_known and (state.has(FINISHED) or may_free_unspent()):
                with transaction(ledger.connection):
                    ledger.close_study(study.id)
        if folder.signing_key.exists():
            folder.audit_log().append(Decided(text="Closed the site"))
        for file in (folder.signing_key, folder.box_key, folder.initial_model):
            file.unlink(missing_ok=True)
        folder.delete_images()
        for derived in (folder.state, folder.rehearsal):
            if derived.exists():
                shutil.rmtree(derived.resolve())
