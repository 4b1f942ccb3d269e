"""`oncofed site init`, `renew` and `budget`."""

from contextlib import closing
from pathlib import Path

from oncofed.outputs import require_writable
from oncofed.terminal import plain_console
from oncofed_client.privacy.ledger import Ledger
from oncofed_client.privacy.policy import Policy
from oncofed_client.site.folder import SiteFile, SiteFolder, create_site, open_ledger
from oncofed_client.site.invitation import Invitation
from oncofed_client.site.renewal import take_certificate
from oncofed_common.enrolment import fingerprint, member_digest
from oncofed_common.errors import InputError
from oncofed_common.storage import require_unused
from oncofed_common.study import Study


def init_site(
    root: Path, name: str, ledger: Path, *, is_new_ledger: bool, evaluates_only: bool
) -> None:
    SiteFile.checked({"name": name, "ledger": ""}, "--name takes a-z, 0-9 and hyphens")
    require_unused(root)
    require_writable(root)
    for outer in (ledger.resolve(), *ledger.resolve().parents):
        if outer == root.resolve() or SiteFolder.at(outer).site_file.exists():
            raise InputError(f"The ledger must outlive every study. Put it outside {outer}.")
    if not is_new_ledger and not ledger.exists():
        raise InputError(
            f"{ledger} does not exist. Give the hospital's ledger or, for its first study ever, "
            "add --new-ledger."
        )
    (Ledger.create(ledger, Policy()) if is_new_ledger else Ledger(ledger)).connection.close()
    member = create_site(root, name, ledger, evaluates_only=evaluates_only)
    plain_console().print(
        f"Send {SiteFolder.at(root).request} to the coordinator. It holds no secret.\n"
        f"By another channel, tell them its fingerprint: {fingerprint(member_digest(member))}"
    )


def renew(root: Path, invitation_folder: Path) -> None:
    folder, invitation = SiteFolder.at(root), Invitation.load(invitation_folder, root)
    if not folder.certificate.exists():
        raise InputError(f"{root} has no certificate to renew. See: oncofed site approve")
    study, source = Study.load(folder.study_file), str(invitation_folder)
    if not take_certificate(folder, study, invitation.certificate, source):
        raise InputError(f"The certificate in {source} lasts no longer than this site's own.")
    print("Renewed. A running site uses it by itself.")


def show_budget(root: Path) -> None:
    ledger, console = open_ledger(root), plain_console()
    with closing(ledger.connection):
        balances = ledger.balances(ledger.patients())
    policy = ledger.policy
    console.print(
        f"Lifetime limit: ε = {policy.max_epsilon_per_patient:g}, δ = {policy.max_delta:g}"
    )
    console.print("patients  ε spent  ε once open studies finish", style="bold")
    for balance, count in sorted(balances.items(), reverse=True):
        console.print(f"{count:8}  {balance.spent:7.2f}  {balance.committed:7.2f}")
