"""`oncofed site run`: one long-lived process that opens no port and calls one server."""

import logging
import time
from contextlib import closing
from functools import partial
from pathlib import Path

from oncofed_client.site.contact import Contact
from oncofed_client.site.folder import SiteFile, SiteFolder
from oncofed_client.site.gauges import Gauges
from oncofed_client.site.participant import Participant
from oncofed_common.endurance import every, outlast_full_disk
from oncofed_common.flower.site_link import LinkError, SiteLink
from oncofed_common.standing import HEARTBEAT_SECONDS
from oncofed_common.storage import exclusive_use
from oncofed_common.tls import client_context

_FIRST_RETRY_SECONDS = 0.25
_MAX_RETRY_SECONDS = 4
# How long a site with the final model tries to say so. The server may have heard, and gone.
FAREWELL_SECONDS = 45

log = logging.getLogger(__name__)


def run_site(root: Path, metrics: Path | None = None) -> None:
    folder = SiteFolder.at(root)
    SiteFile.load(folder.site_file)  # before a lock file lands in the wrong folder
    gauges = Gauges(metrics or folder.metrics)
    with exclusive_use(root):
        outlast_full_disk(partial(_take_part, root, gauges))
    log.info("The study has finished. See %s and %s", folder.model, folder.report)


def _take_part(root: Path, gauges: Gauges) -> None:
    with closing(Participant(root, gauges)) as participant:
        study, folder = participant.study, participant.folder
        contact = Contact(folder, participant.editions, gauges)
        is_done = folder.report.exists()
        while not is_done:
            certificate = folder.certificate.read_bytes()
            tls = client_context(study.authority, folder.certificate, folder.signing_key)
            link = SiteLink(study.host, study.port, tls, participant.signing_key)
            with closing(link), every(HEARTBEAT_SECONDS, partial(contact.keep, link)):
                is_done = _serve(link, contact, participant, certificate)
        contact.write_metrics()
    if not folder.report.exists():
        from oncofed_client.site.report import write_own_report  # its charts are slow to import

        write_own_report(root, participant.network)


def _serve(link: SiteLink, contact: Contact, participant: Participant, certificate: bytes) -> bool:
    """True when the study is over, and False when the certificate has been renewed."""
    study, last_unfinished = participant.study, time.monotonic()
    delay, problem, is_connected = _FIRST_RETRY_SECONDS, "it has not answered yet", False
    while participant.folder.certificate.read_bytes() == certificate:
        try:
            if not is_connected:
                contact.connect(link)
                log.info("Connected to %s:%d", study.host, study.port)
                is_connected, problem = True, ""
            elif link.answer_next(participant.answer) and participant.finished:
                return True
            else:
                delay = _FIRST_RETRY_SECONDS
        except LinkError as error:
            if str(error) != problem:
                log.warning("Waiting for %s:%d (%s)", study.host, study.port, error)
            time.sleep(delay)
            delay, problem, is_connected = min(2 * delay, _MAX_RETRY_SECONDS), str(error), False
        if not participant.finished:
            last_unfinished = time.monotonic()
        elif time.monotonic() - last_unfinished > FAREWELL_SECONDS:
            return True
    return False
