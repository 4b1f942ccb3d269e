"""The folders of a simulated study, made by the code that a coordinator and an admin would run."""

import socket
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from oncofed.simulation.cases import SiteCases
from oncofed_client.preparation.cache import VolumeCache
from oncofed_client.preparation.cases import PreparedCase
from oncofed_client.privacy.ledger import Ledger
from oncofed_client.privacy.policy import Policy
from oncofed_client.site.approval import approve_study
from oncofed_client.site.folder import create_site
from oncofed_client.site.invitation import Invitation
from oncofed_common.settings import Group, Settings
from oncofed_common.study import Study
from oncofed_server.enrolment import enrol_sites
from oncofed_server.folder import ServerFolder, create_study

LOOPBACK = "127.0.0.1"


@dataclass(frozen=True)
class Federation:
    study: Study
    server: Path
    sites: dict[str, Path]
    cases: SiteCases
    cache: VolumeCache  # of every site's cases, for the simulation's exact scores

    @property
    def all_cases(self) -> list[PreparedCase]:
        return [own for cases in self.cases.values() for own in cases]

    def used(self, group: Group) -> list[tuple[str, PreparedCase]]:
        return [
            (site, own)
            for site, cases in self.cases.items()
            for own in cases
            if own.is_used and own.case.split == group
        ]


def provision(
    out: Path,
    task: str,
    settings: Settings,
    initial_model: bytes,
    cases: SiteCases,
    cache: VolumeCache,
    address: tuple[str, int] | None = None,
    evaluators: Collection[str] = (),
) -> Federation:
    sites = {site: out / "sites" / site for site in cases}
    ledgers = {site: out / "ledgers" / site for site in cases}
    create_study(
        out / "server",
        task=task,
        settings=settings,
        initial_model=initial_model,
        positive_label="as in the simulation's manifest",
        address=address or (LOOPBACK, free_port()),
        synthetic=any(own.case.is_synthetic for site_cases in cases.values() for own in site_cases),
    )
    members = [create_site(sites[s], s, ledgers[s], evaluates_only=s in evaluators) for s in cases]
    study = enrol_sites(out / "server", members)
    for site, root in sites.items():
        Ledger.create(ledgers[site], Policy.allowing(settings)).connection.close()
        invitation = Invitation.load(ServerFolder.at(out / "server").invitations / site, root)
        approve_study(
            root, invitation, cases[site], cache, approver="simulation", ethics_reference="none"
        )
    return Federation(study, out / "server", sites, cases, cache)


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind((LOOPBACK, 0))
        return int(probe.getsockname()[1])
