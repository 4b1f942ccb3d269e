"""Which of a study's certificates are about to run out."""

from collections.abc import Mapping
from datetime import datetime

from oncofed_common.certificates import expiry_notice, expiry_of
from oncofed_server.folder import ServerFolder
from oncofed_server.presence import Sighting
from oncofed_server.rosters import Rosters


def site_expiries(rosters: Rosters, sightings: Mapping[str, Sighting]) -> dict[str, datetime]:
    """Of the certificate that a site last showed, or else of the one issued to it."""
    expiries = {}
    for site in (member.name for member in rosters.unrevoked()):
        if site in sightings:
            expiries[site] = sightings[site].certificate_expiry
        elif (file := rosters.certificate_file(site)).exists():
            expiries[site] = expiry_of(file.read_bytes())
    return expiries


def expiry_notices(
    folder: ServerFolder, rosters: Rosters, sightings: Mapping[str, Sighting]
) -> list[str]:
    expiries = {"the server": expiry_of(folder.certificate.read_bytes())}
    expiries |= site_expiries(rosters, sightings)
    return [notice for owner, at in expiries.items() if (notice := expiry_notice(owner, at))]
