"""One signed request to one site, and its signed reply."""

from collections.abc import Callable
from dataclasses import dataclass

from oncofed_common.envelope import open_reply, seal_request
from oncofed_common.flower.driver_link import DriverLink, Ticket
from oncofed_common.hashing import content_hash
from oncofed_common.keys import SigningKey
from oncofed_common.messages import Reply, Request
from oncofed_common.study import Study
from oncofed_server.events import EventLog, Received


@dataclass(frozen=True)
class Letter:
    site: str
    ticket: Ticket
    nonce: bytes


@dataclass(frozen=True)
class Post:
    key: SigningKey
    link: DriverLink
    wake: Callable[[str], None]
    events: EventLog

    def send(self, study: Study, site: str, request: Request) -> Letter:
        wire, nonce = seal_request(study, self.key, request)
        ticket = self.link.send(study.members[site].signing_key, wire)
        self.wake(site)
        return Letter(site, ticket, nonce)

    def collect(self, study: Study, letter: Letter, step: str, max_bytes: int) -> Reply | None:
        """None until all of it has arrived."""
        if (wire := self.link.collect(letter.ticket, max_bytes)) is None:
            return None
        sha256 = content_hash(wire)
        self.events.add(Received(site=letter.site, step=step, size=len(wire), sha256=sha256))
        return open_reply(study, letter.site, wire, letter.nonce)

    def discard(self, letter: Letter) -> None:
        self.link.discard(letter.ticket)
