"""What the coordinator's audit log records. Live progress is read from it too."""

import logging
from typing import Annotated, Literal

from pydantic import Field, TypeAdapter

from oncofed_common.audit import AuditLog, Entry
from oncofed_common.metrics import Estimate

log = logging.getLogger(__name__)


class Started(Entry):
    event: Literal["started"] = "started"
    version: int

    def __str__(self) -> str:
        return f"The server starts at version {self.version}"


class Asking(Entry):
    event: Literal["asking"] = "asking"
    round: int
    step: str


class Received(Entry):
    """Its hash is also in the site's own log."""

    event: Literal["received"] = "received"
    site: str
    step: str
    size: int  # in bytes
    sha256: str


class Waiting(Entry):
    event: Literal["waiting"] = "waiting"
    step: str
    missing: list[str]
    present: list[str]

    def __str__(self) -> str:
        return f"Waiting for {', '.join(self.missing)} ({self.step})"


class Notice(Entry):
    event: Literal["notice"] = "notice"
    text: str

    def __str__(self) -> str:
        return self.text


class Validation(Entry):
    event: Literal["validation"] = "validation"
    version: int
    noised_auc: Estimate | None

    def __str__(self) -> str:
        auc = f"{self.noised_auc.value:.2f}" if self.noised_auc else "not estimable"
        return f"Version {self.version}: the noised validation AUC is {auc}"


class Committed(Entry):
    event: Literal["committed"] = "committed"
    round: int
    version: int
    weights: dict[str, float]  # of the contributors; they add up to 1, or all are 0
    epsilon: float | None
    bytes_up: int  # the most of any site since the last commit
    bytes_down: int
    seconds: dict[str, float]  # by phase, since the last commit or restart

    def __str__(self) -> str:
        return f"Version {self.version} is stored, from {len(self.weights)} sites"


class RosterIssued(Entry):
    event: Literal["roster issued"] = "roster issued"
    edition: int
    sites: list[str]
    study_sha256: str


class Revoked(Entry):
    event: Literal["revoked"] = "revoked"
    site: str


class Renewed(Entry):
    event: Literal["renewed"] = "renewed"
    days: int


Spoken = Started | Waiting | Notice | Validation | Committed
Event = Spoken | Asking | Received | RosterIssued | Revoked | Renewed
_PARSER: TypeAdapter[Event] = TypeAdapter(Annotated[Event, Field(discriminator="event")])


def parse_event(line: bytes) -> Event:
    return _PARSER.validate_json(line)


class EventLog:
    def __init__(self, audit: AuditLog) -> None:
        self._audit = audit

    def add(self, event: Event) -> None:
        self._audit.append(event)
        if isinstance(event, Spoken):
            log.info("%s", event, extra=event.model_dump(mode="json", exclude={"time", "text"}))

    def notice(self, text: str) -> None:
        self.add(Notice(text=text))
