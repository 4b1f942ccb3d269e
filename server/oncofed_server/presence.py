"""What the gateway sees of each site, shared with the round driver's thread."""

import threading
import time
from collections import Counter
from collections.abc import Mapping
from datetime import datetime

from oncofed_common.documents import Record
from oncofed_common.standing import AWAY_AFTER_SECONDS
from oncofed_common.study import Study


class Sighting(Record):
    """From a site's latest report of its standing."""

    time: datetime
    approved: frozenset[str]  # the editions' hashes
    certificate_expiry: datetime


def yet_to_approve(study: Study, sightings: Mapping[str, Sighting]) -> set[str]:
    done = {site for site, seen in sightings.items() if study.digest.hex() in seen.approved}
    return study.members.keys() - done


class Presence:
    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._heard_at: dict[str, float] = {}
        self._connections: Counter[str] = Counter()
        self._sightings: dict[str, Sighting] = {}
        self._with_news: set[str] = set()
        self._bytes_up: Counter[str] = Counter()
        self._bytes_down: Counter[str] = Counter()

    def count_bytes(self, site: str, *, up: int, down: int) -> None:
        with self._changed:
            self._bytes_up[site] += up
            self._bytes_down[site] += down

    def heard(self, site: str, *, connected: bool = False, news: bool = False) -> None:
        with self._changed:
            self._heard_at[site] = time.monotonic()
            self._connections[site] += connected
            if connected or news:
                self._with_news.add(site)
                self._changed.notify()

    def sighted(self, site: str, sighting: Sighting) -> None:
        with self._changed:
            self._sightings[site] = sighting

    def sightings(self) -> dict[str, Sighting]:
        with self._changed:
            return dict(self._sightings)

    def yet_to_approve(self, study: Study) -> set[str]:
        return yet_to_approve(study, self.sightings())

    def present(self) -> dict[str, int]:
        """The sites heard from lately, each with the number of times that it has connected."""
        with self._changed:
            recently = time.monotonic() - AWAY_AFTER_SECONDS
            return {s: self._connections[s] for s, at in self._heard_at.items() if at > recently}

    def wait_for_news(self, timeout: float) -> set[str]:
        """The sites that connected or sent part of a reply since the last call."""
        with self._changed:
            self._changed.wait_for(lambda: self._with_news, timeout)
            sites, self._with_news = self._with_news, set()
            return sites

    def take_bytes(self, site: str) -> tuple[int, int]:
        """Up and down since the last call."""
        with self._changed:
            return self._bytes_up.pop(site, 0), self._bytes_down.pop(site, 0)
