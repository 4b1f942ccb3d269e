"""Chores beside the rounds: a renewed certificate, warnings of expiry, and the live state."""

from collections.abc import Callable
from datetime import UTC, date, datetime
from typing import TYPE_CHECKING

from oncofed_common.documents import Document
from oncofed_server.events import EventLog
from oncofed_server.expiry import expiry_notices
from oncofed_server.folder import ServerFolder
from oncofed_server.presence import Sighting

if TYPE_CHECKING:  # it brings Flower, which `study status` would wait seconds for
    from oncofed_server.fleet import Fleet

UPKEEP_SECONDS = 2


class Live(Document):
    """What only a running server knows. It is stale if the server has stopped."""

    time: datetime
    step: str
    missing: list[str]
    present: list[str]
    sightings: dict[str, Sighting]


class Upkeep:
    def __init__(
        self, folder: ServerFolder, fleet: Fleet, events: EventLog, reload_tls: Callable[[], None]
    ) -> None:
        self._folder = folder
        self._fleet = fleet
        self._events = events
        self._reload_tls = reload_tls
        self._certificate = b""
        self._warned_on: date | None = None

    def __call__(self) -> None:
        fleet, now = self._fleet, datetime.now(UTC)
        if (certificate := self._folder.certificate.read_bytes()) != self._certificate:
            self._reload_tls()
            self._certificate = certificate
        step, missing = fleet.activity
        sightings = fleet.presence.sightings()
        Live(
            time=now,
            step=step,
            missing=missing,
            present=sorted(fleet.present()),
            sightings=sightings,
        ).save(self._folder.live)
        if self._warned_on != now.date():
            for notice in expiry_notices(self._folder, fleet.rosters, sightings):
                self._events.notice(notice)
            self._warned_on = now.date()
