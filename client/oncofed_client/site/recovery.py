"""Backing the ledger up, and bringing a restored ledger or site's folder up to date."""

from collections.abc import Iterator
from contextlib import closing
from pathlib import Path

from oncofed_client.privacy import ledger as ledger_files
from oncofed_client.privacy.budget import Budget
from oncofed_client.privacy.ledger import Ledger
from oncofed_client.site.approval import Approval, has_approval, open_approval
from oncofed_client.site.entries import Decided
from oncofed_client.site.folder import SiteFolder, ledger_folder, open_ledger
from oncofed_client.site.spending import Spending
from oncofed_client.site.state import FINISHED, RESIDUAL, SiteState
from oncofed_common.errors import InputError
from oncofed_common.storage import exclusive_use, whole_folder
from oncofed_common.study import Study


def back_up_ledger(root: Path, out: Path) -> None:
    """Also while sites run."""
    source = ledger_folder(root)
    for lost_together in (root, source):
        if out.resolve().is_relative_to(lost_together.resolve()):
            raise InputError(f"{out} would be lost with {lost_together}. Choose another place.")
    with whole_folder(out) as draft:
        ledger_files.copy_ledger(source, draft)


def restore(root: Path, backup: Path | None) -> str:
    """Returns what it did, in words."""
    target, done = ledger_folder(root), []
    with exclusive_use(root):
        if backup:
            if target.exists() and any(target.iterdir()):
                raise InputError(
                    f"{target} is not empty, and may be newer than the backup. If it is damaged, "
                    "move it away first. If it is a restored copy, leave out the backup."
                )
            with whole_folder(target) as draft:
                ledger_files.copy_ledger(backup, draft)
                _require_own(root, draft)
            done.append("Put the ledger back.")
        with closing((ledger := open_ledger(root)).connection):
            if has_approval(root, ledger):
                done += _reconcile(ledger, *open_approval(root, ledger, may_be_stale=True))
        if done and (folder := SiteFolder.at(root)).signing_key.exists():
            folder.audit_log().append(Decided(text=" ".join(done)))
    return " ".join(done) or "The ledger and this folder agree."


def _reconcile(ledger: Ledger, study: Study, state: SiteState, approval: Approval) -> Iterator[str]:
    spending = Spending(study, ledger, state)
    if spending.ledger_is_old():
        with state.transaction():
            if is_unknown := not ledger.knows(study.id):
                # Who was set aside is lost with it, so all are charged.
                splits = {patient.pseudonym: patient.split for patient in approval.cohort.patients}
                ledger.register(study.id, splits | approval.withdrawn)
            added = spending.bring_ledger_up()
            if is_unknown:
                ledger.reserve(study.id, Budget(study.settings).stand_in_plan)
            if spending.is_known_in_full:
                ledger.remove(study.id, approval.withdrawn)
            if state.has(FINISHED):
                ledger.close_study(study.id)
        yield f"Charges entered in the ledger again: {added}."
    if spending.state_is_old():
        from oncofed_client.site.sums import disown_updates  # slow to import

        with state.transaction({RESIDUAL: {}}):
            spending.bring_state_up()
            disown_updates(state, spending.trained_versions())
        yield "The folder was an old copy, so its unsent update is dropped. Redo later exclusions."


def _require_own(root: Path, folder: Path) -> None:
    with closing((ledger := Ledger(folder)).connection):
        if has_approval(root, ledger):
            open_approval(root, ledger, may_be_stale=True)
