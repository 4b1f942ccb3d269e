"""A site's contact with the server outside the rounds: heartbeats, approvals, its certificate."""

import logging
import time
from collections.abc import Sequence
from contextlib import suppress
from datetime import UTC, datetime

from oncofed_client.site.editions import Editions
from oncofed_client.site.folder import SiteFolder
from oncofed_client.site.gauges import Gauges
from oncofed_client.site.renewal import take_certificate
from oncofed_common.certificates import expiry_notice, expiry_of
from oncofed_common.envelope import pack, unpack
from oncofed_common.errors import InputError, ProtocolError
from oncofed_common.flower import site_link
from oncofed_common.flower.site_link import LinkError, SiteLink
from oncofed_common.messages import PROTOCOL_VERSION
from oncofed_common.standing import MAX_APPROVALS, ROUTE, Standing, StandingReport
from oncofed_common.study import Study

STANDING_SECONDS = 15

log = logging.getLogger(__name__)


def ask_standing(link: SiteLink, approved: Sequence[Study]) -> Standing:
    report = StandingReport(approved=tuple(study.digest for study in approved[-MAX_APPROVALS:]))
    try:
        return unpack(Standing, link.post(ROUTE, pack(report)))
    except ProtocolError as error:
        raise LinkError(str(error)) from None


def clock_problem(standing: Standing, asked_at: float) -> str | None:
    """The server read its clock between `asked_at` and now, so a slow link is no skew."""
    ahead, behind = asked_at - standing.time, standing.time - time.time()
    if ahead >= site_link.MAX_CLOCK_AHEAD_SECONDS:
        return f"this machine's clock is {ahead:.0f} s ahead of the server's"
    if behind >= site_link.MAX_CLOCK_BEHIND_SECONDS:
        return f"this machine's clock is {behind:.0f} s behind the server's"
    return None


class Contact:
    def __init__(self, folder: SiteFolder, editions: Editions, gauges: Gauges) -> None:
        self._folder = folder
        self._editions = editions
        self._gauges = gauges
        self._reported_at = 0.0
        self._said_on: dict[str, object] = {}

    def connect(self, link: SiteLink) -> None:
        self._report_standing(link)
        link.connect()
        self._gauges.heard_from_server()

    def keep(self, link: SiteLink) -> None:
        """Runs beside the main loop, which reports a broken link and mends it."""
        with suppress(LinkError):
            link.beat()
            self._gauges.heard_from_server()
            if time.monotonic() - self._reported_at >= STANDING_SECONDS:
                self._report_standing(link)
        self.write_metrics()

    def write_metrics(self) -> None:
        expiry = expiry_of(self._folder.certificate.read_bytes())
        if notice := expiry_notice("this site", expiry):
            self._say_daily(notice)
        self._gauges.write(expiry)

    def _report_standing(self, link: SiteLink) -> None:
        approved, asked_at = self._editions.approved(), time.time()
        standing, study = ask_standing(link, approved), approved[-1]
        self._reported_at = time.monotonic()
        if standing.protocol != PROTOCOL_VERSION:
            raise LinkError("it runs another release of oncofed. All parties must run the same")
        if standing.charter != study.charter:
            raise LinkError("it runs another study, or only one of us is rehearsing")
        if problem := clock_problem(standing, asked_at):
            raise LinkError(problem)
        if standing.latest_edition > study.edition:
            self._say_daily(
                f"The coordinator has issued roster {standing.latest_edition}. Ask for the new "
                "invitation, and run: oncofed site approve"
            )
        if standing.certificate:
            try:
                take_certificate(self._folder, study, standing.certificate, "The server's offer")
            except InputError as error:
                self._say_daily(str(error))

    def _say_daily(self, text: str) -> None:
        if self._said_on.get(text) != (today := datetime.now(UTC).date()):
            self._said_on = {t: day for t, day in self._said_on.items() if day == today}
            self._said_on[text] = today
            log.warning("%s", text)
