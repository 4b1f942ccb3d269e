"""A hospital's commands."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option, Typer, confirm

from oncofed.options import NnUnet, Prepared, Supervised
from oncofed.service import run_as_service
from oncofed_common.errors import InputError

app = Typer(help=__doc__, no_args_is_help=True)
SiteArgument = Annotated[Path, Argument(help="The site's folder for the study.")]
InvitationArgument = Annotated[Path, Argument(help="The folder that the coordinator sent.")]
InvitationUntilApproved = Annotated[
    Path | None, Argument(help="The folder that the coordinator sent. Needed until approval.")
]
ManifestUntilApproved = Annotated[
    Path | None, Option(help="CSV or xlsx with image, patient_id and label. Needed until approval.")
]


@app.command()
def init(
    folder: SiteArgument,
    name: Annotated[str, Option(help="As other sites will see it, such as st-marys.")],
    ledger: Annotated[Path, Option(help="The hospital's one privacy ledger, for all its studies.")],
    new_ledger: Annotated[bool, Option("--new-ledger", help="Start that ledger.")] = False,
    evaluates_only: Annotated[
        bool, Option("--evaluation-only", help="Test the model on every patient; train on none.")
    ] = False,
) -> None:
    """Make the site's keys, which stay here, and its request to join."""
    from oncofed.hospital import init_site

    init_site(folder, name, ledger, is_new_ledger=new_ledger, evaluates_only=evaluates_only)


@app.command()
def check(
    folder: SiteArgument,
    invitation: InvitationUntilApproved = None,
    manifest: ManifestUntilApproved = None,
    nnunet: NnUnet = None,
) -> None:
    """Test the network, the data, the budget and this machine. It spends nothing."""
    from oncofed.checklist import check_site

    check_site(folder, invitation, manifest, nnunet)


@app.command()
def rehearse(folder: SiteArgument, invitation: InvitationUntilApproved = None) -> None:
    """Take part in the coordinator's rehearsal, on phantoms. It costs no budget."""
    run_as_service()
    from oncofed.rehearsal.site import rehearse_site

    print(f"The rehearsal has finished. See {rehearse_site(folder, invitation)}")


@app.command()
def approve(
    folder: SiteArgument,
    invitation: InvitationArgument,
    approver: Annotated[str, Option(help="Your name, for the record.")],
    ethics: Annotated[str, Option(help="The ethics approval's reference.")],
    manifest: ManifestUntilApproved = None,
    prepared: Prepared = None,
    nnunet: NnUnet = None,
    fingerprint: Annotated[
        str | None, Option(help="Approve without asking, if this is the study's fingerprint.")
    ] = None,
) -> None:
    """Show what the study does and costs, then pin it and freeze the cohort. Or a new roster."""
    from oncofed.approving import Decision, approve

    decision = Decision(approver, ethics, fingerprint and fingerprint.strip().lower())
    approve(folder, invitation, decision, manifest=manifest, prepared=prepared, nnunet=nnunet)


@app.command()
def run(
    folder: SiteArgument,
    metrics: Annotated[
        Path | None, Option(metavar="FILE", help="For Prometheus.  [default: FOLDER/metrics.prom]")
    ] = None,
    supervised: Supervised = False,
) -> None:
    """Take part in the approved study, or rejoin it."""
    run_as_service(supervised)
    if metrics:
        from oncofed.outputs import require_metrics_file

        require_metrics_file(metrics)
    from oncofed_client.site.process import run_site

    run_site(folder, metrics)


@app.command()
def renew(folder: SiteArgument, invitation: InvitationArgument) -> None:
    """Take a renewed certificate by hand, as after the old one has expired."""
    from oncofed.hospital import renew

    renew(folder, invitation)


@app.command()
def verify(folder: SiteArgument) -> None:
    """Check that nothing in the audit log was changed, moved or cut off."""
    from oncofed.verification import verify_site_log

    verify_site_log(folder)


@app.command()
def backup(folder: SiteArgument, out: Annotated[Path, Argument(help="A new folder.")]) -> None:
    """Copy the hospital's ledger, also while sites run."""
    from oncofed_client.site.recovery import back_up_ledger

    back_up_ledger(folder, out)
    print(f"Wrote {out}. Keep it in the hospital: it can tell who took part.")


@app.command()
def restore(
    folder: SiteArgument,
    backup: Annotated[
        Path | None, Argument(help="Of the ledger. Leave it out if the ledger is in its place.")
    ] = None,
) -> None:
    """Bring back a lost ledger, and bring it or a restored site's folder up to date."""
    from oncofed_client.site.recovery import restore

    print(
        f"{restore(folder, backup)}\n"
        "After restoring a ledger, for each other study not yet closed: oncofed site restore FOLDER"
    )


@app.command()
def budget(folder: SiteArgument) -> None:
    """Show what the hospital's patients have spent, over all studies."""
    from oncofed.hospital import show_budget

    show_budget(folder)


@app.command()
def exclude(
    folder: SiteArgument, patient_id: Annotated[str, Argument(help="As in the manifest.")]
) -> None:
    """Drop a patient who withdraws, and delete their images here. Stop the site first."""
    from oncofed_client.site.withdrawal import withdraw_patient

    print(
        f"Cases removed: {withdraw_patient(folder, patient_id)}. What the model has learnt stays.\n"
        "Do the same in any other study, correct your manifest, and delete any prepared folder."
    )


@app.command()
def close(
    folder: SiteArgument,
    yes: Annotated[bool, Option("--yes", help="Do not ask.")] = False,
    free: Annotated[
        bool | None,
        Option("--free-unspent/--keep-reserved", help="The budget of an unfinished study."),
    ] = None,
) -> None:
    """Leave the study for good: delete its images, state and keys."""
    from oncofed_client.site.closing import close_site

    def may_free_unspent() -> bool:
        risk = "A folder and ledger put back from a snapshot would not know what was spent."
        if free is None and yes:
            raise InputError(
                f"The study is unfinished: add --free-unspent or --keep-reserved. {risk}"
            )
        question = f"{risk} Is neither an old copy, so that the budget not spent may be freed?"
        return confirm(question, default=None) if free is None else free

    if not yes:
        confirm(f"{folder} can then never rejoin its study. Close it?", abort=True)
    close_site(folder, may_free_unspent)
    print(
        "Closed. The ledger, the audit log, the approvals and any final model are kept.\n"
        f"The ledger is now the only account of this study. Run: oncofed site backup {folder} OUT"
    )
