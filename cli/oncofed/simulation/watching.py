"""Following the running federation until its server finishes."""

import shlex
import time
from collections.abc import Iterator
from pathlib import Path

from oncofed.simulation.display import Display
from oncofed.simulation.exact import ExactValidation
from oncofed.simulation.processes import Child
from oncofed.simulation.provisioning import Federation
from oncofed_common.errors import StudyError
from oncofed_server.events import Asking, Committed, Event, Notice, Waiting, parse_event
from oncofed_server.folder import ServerFolder

_POLL_SECONDS = 0.1
# Long enough to restart a stopped site by hand. A real server would wait for good.
NO_QUORUM_SECONDS = 60


def watch(
    federation: Federation,
    server: Child,
    sites: dict[str, Child],
    display: Display,
    exact: ExactValidation,
) -> None:
    display.show_start(exact.auc(0))
    stopped: dict[str, Child] = {}
    stopped_at, training, waiting = 0.0, False, None
    for event in _events(ServerFolder.at(federation.server).audit, server):
        if isinstance(event, Committed):
            display.show(event, exact.auc(event.version))
            training = True
        elif event:
            display.show(event)
        if isinstance(event, Waiting | Asking):
            waiting = event if isinstance(event, Waiting) else None
        for site, child in sites.items():
            if site not in stopped and child.process.poll():
                if not training and child.process.returncode > 0:
                    raise StudyError(f"{site} failed: {child.last_words()} (see {child.log})")
                stopped[site], stopped_at = child, time.monotonic()
                restart = shlex.join(["oncofed", *child.arguments])
                text = f"{site} stopped ({child.last_words()}). It rejoins if you run: {restart}"
                display.show(Notice(text=text))
        if waiting and time.monotonic() - stopped_at > NO_QUORUM_SECONDS:
            gone = sorted(stopped.keys() - waiting.present)
            if len(sites) - len(gone) < federation.study.threshold:
                raise StudyError(
                    f"Without {', '.join(gone)}, fewer than the {federation.study.threshold} sites "
                    "that a round needs are left. If they ran out of memory, simulate fewer sites."
                )
    if server.process.returncode:
        raise StudyError(f"The server failed: {server.last_words()} (see {server.log})")


def _events(path: Path, server: Child) -> Iterator[Event | None]:
    """The server's events as they happen, and None at each pause between them."""
    with path.open("rb") as file:
        unfinished, has_ended = b"", False
        while not has_ended:
            has_ended = server.process.poll() is not None
            *lines, unfinished = (unfinished + file.read()).split(b"\n")
            yield from map(parse_event, lines)
            yield None
            time.sleep(_POLL_SECONDS)
