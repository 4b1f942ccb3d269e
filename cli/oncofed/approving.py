"""`oncofed site approve`: of a study, or of a later roster for it."""

from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

from rich.console import Console
from typer import confirm

from oncofed.packet import describe_member, packet
from oncofed.prepare import CACHE, existing_cache, prepare_with_progress, report
from oncofed.terminal import plain_console, printable, progress_bar
from oncofed_client.manifest import read_manifest
from oncofed_client.preparation.cache import VolumeCache
from oncofed_client.preparation.recipes import Recipe
from oncofed_client.site import approval
from oncofed_client.site.editions import ApprovalRecord, Editions
from oncofed_client.site.folder import SiteFolder, open_ledger
from oncofed_client.site.invitation import Invitation
from oncofed_common.enrolment import fingerprint
from oncofed_common.errors import InputError
from oncofed_common.storage import exclusive_use
from oncofed_common.study import Study
from oncofed_common.tasks import find_task


@dataclass(frozen=True)
class Decision:
    approver: str
    ethics_reference: str
    fingerprint: str | None  # given, it stands for a yes

    def require_fits(self, study: Study) -> None:
        if not self.approver.strip() or not self.ethics_reference.strip():
            raise InputError("--approver and --ethics go on record. Neither may be empty.")
        if self.fingerprint not in (None, fingerprint(study.digest)):
            raise InputError(
                f"Its fingerprint is {fingerprint(study.digest)}, not {self.fingerprint}. "
                "It is not the study that you were told of. Ask the coordinator."
            )

    def confirm(self, console: Console, study: Study) -> None:
        if self.fingerprint is None:
            console.print(f"The study's fingerprint is {fingerprint(study.digest)}.", style="bold")
            confirm("Is that what the coordinator told you, and do you approve?", abort=True)


def approve(
    root: Path,
    invitation_folder: Path,
    decision: Decision,
    *,
    manifest: Path | None,
    prepared: Path | None,
    nnunet: Path | None,
) -> None:
    invitation = Invitation.load(invitation_folder, root)
    decision.require_fits(invitation.study)
    with closing((ledger := open_ledger(root)).connection):
        first = approval.has_approval(root, ledger) and approval.open_approval(root, ledger)[0]
    if first:
        editions = Editions(SiteFolder.at(root), first)
        editions.require_later(invitation.study)
        if manifest or prepared or nnunet:
            raise InputError("The cohort is frozen. Drop --manifest, --prepared and --nnunet.")
        _approve_roster(editions, invitation, decision)
    elif manifest:
        _approve_study(root, invitation, decision, manifest, prepared, nnunet)
    else:
        raise InputError("A study's first approval freezes its cohort. Give it with --manifest.")


def _approve_roster(editions: Editions, invitation: Invitation, decision: Decision) -> None:
    before, study, console = editions.approved()[-1], invitation.study, plain_console()
    console.print(f"Roster {study.edition} changes who takes part, and nothing else.", style="bold")
    for site in dict.fromkeys((*before.roster, *study.roster)):
        change = (
            "LEAVES" if site not in study.roster else "stays" if site in before.roster else "JOINS"
        )
        console.print(f"  {change:7}{describe_member(site)}")
    console.print(
        f"Any {study.threshold} of these {len(study.roster)} finish a round, where it was "
        f"{before.threshold} of {len(before.roster)}. A site that joins receives the model. "
        "It costs your patients no more budget."
    )
    decision.confirm(console, study)
    editions.approve(
        invitation, ApprovalRecord.now(study, decision.approver, decision.ethics_reference)
    )
    console.print("Approved. A running site tells the server by itself.")


def _approve_study(
    root: Path,
    invitation: Invitation,
    decision: Decision,
    manifest: Path,
    prepared: Path | None,
    nnunet: Path | None,
) -> None:
    study, console, own = invitation.study, plain_console(), SiteFolder.at(root).prepared
    if prepared and prepared.resolve().is_relative_to(root.resolve()):
        raise InputError(f"--prepared lies in {root}, which closing empties. Move it outside.")
    approval.require_approvable(root, study)
    task = find_task(study.task)
    cases, recipe = (
        read_manifest(manifest, task),
        Recipe.of(task, study.settings.architecture, nnunet),
    )
    cache = existing_cache(prepared) if prepared else VolumeCache(own / CACHE)
    with exclusive_use(root):
        own.mkdir(mode=0o700, parents=True, exist_ok=True)
        cohort = prepare_with_progress(console, cases, recipe, cache, workers=None)
        console.print(printable(packet(study)), end="\n\n")
        report(console, own, study.task, cohort, cache)
        if not any(case.is_used for case in cohort):
            raise InputError(f"No case in {manifest} can be used. See {own / 'qc.html'}.")
        _show_admission(console, approval.preview_admission(root, study, cohort))
        decision.confirm(console, study)
        with progress_bar(console, "Storing the cohort") as advance:
            approval.approve_study(
                root,
                invitation,
                cohort,
                cache,
                approver=decision.approver,
                ethics_reference=decision.ethics_reference,
                advance=advance,
            )
    console.print(f"Approved. Nothing is spent until you run: oncofed site run {root}")


def _show_admission(console: Console, admission: approval.Admission) -> None:
    console.print(
        f"Patients who will take part: {admission.patients}. "
        f"Set aside for too little budget: {admission.set_aside}."
    )
    if admission.used_up:
        console.print(
            f"This study uses up the lifetime privacy budget of {admission.used_up} of them. "
            "They can join no later study unless the hospital raises its limit.",
            style="bold",
        )
