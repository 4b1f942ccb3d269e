"""`oncofed server`: the SuperLink, the gateway on an event loop, and the round driver."""

import asyncio
import logging
import threading
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

from oncofed_common.endurance import every, outlast_full_disk
from oncofed_common.errors import InputError
from oncofed_common.flower.driver_link import HEARTBEAT_SECONDS, DriverLink
from oncofed_common.flower.superlink import SuperLink
from oncofed_common.keys import load_signing_key
from oncofed_common.models.global_model import GlobalModel
from oncofed_common.standing import AWAY_AFTER_SECONDS
from oncofed_common.storage import exclusive_use
from oncofed_common.study import Study
from oncofed_common.tls import server_context
from oncofed_server.checkpoint import Checkpoint
from oncofed_server.conclusion import conclude
from oncofed_server.driver import train_model
from oncofed_server.events import Started
from oncofed_server.fleet import Fleet, NewRosterError
from oncofed_server.folder import ServerFolder
from oncofed_server.gateway import Gateway
from oncofed_server.post import Post
from oncofed_server.presence import Presence
from oncofed_server.rosters import Rosters
from oncofed_server.session import Session
from oncofed_server.upkeep import UPKEEP_SECONDS, Upkeep

log = logging.getLogger(__name__)


def run_server(
    root: Path, listen: str | None = None, linger_seconds: float = AWAY_AFTER_SECONDS
) -> None:
    """Run the study, or resume it. At its end, wait this long for sites that lack the model."""
    folder = ServerFolder.checked(root)
    require_roster(root)
    with exclusive_use(root):
        outlast_full_disk(lambda: _resume(folder, listen, linger_seconds))
    log.info("The study has finished. The model is in %s", folder.model)


def require_roster(root: Path) -> Study:
    if not (study := Study.load(ServerFolder.at(root).study_file)).roster:
        raise InputError(f"The study has no sites. Run: oncofed study enrol {root} REQUEST...")
    return study


def _resume(folder: ServerFolder, listen: str | None, linger_seconds: float) -> None:
    with closing(Checkpoint(folder.checkpoint)) as checkpoint:
        study = Rosters(folder).edition(checkpoint.progress.edition)
        checkpoint.progress.edition = study.edition
        model = GlobalModel(study, folder.initial_model)
        checkpoint.move(model, checkpoint.latest_version)
        events = folder.events()
        events.add(Started(version=model.version))
        with serve(study, folder, listen) as fleet:
            session = Session(checkpoint, model, fleet, events)
            while True:
                try:
                    train_model(session, folder)
                    return conclude(session, folder, linger_seconds)
                except NewRosterError as new:
                    session.adopt(new.study)


@contextmanager
def serve(study: Study, folder: ServerFolder, listen: str | None = None) -> Iterator[Fleet]:
    address, rosters, events = listen or study.host, Rosters(folder), folder.events()
    with ExitStack() as stack:
        loop = stack.enter_context(_background_loop())
        superlink, presence = SuperLink(), Presence()
        link = DriverLink(superlink)
        stack.enter_context(every(HEARTBEAT_SECONDS, link.beat))
        gateway = Gateway(rosters, superlink, presence, events)
        tls = server_context(study.authority, folder.certificate, folder.signing_key)
        try:
            asyncio.run_coroutine_threadsafe(gateway.start(address, study.port, tls), loop).result()
        except OSError as error:
            raise InputError(
                f"Cannot listen on {address}:{study.port} ({error.strerror}). Free that port, "
                "or name one of this machine's addresses with --listen."
            ) from None
        stack.callback(lambda: asyncio.run_coroutine_threadsafe(gateway.stop(), loop).result())
        post = Post(load_signing_key(folder.signing_key), link, gateway.wake, events)
        fleet = Fleet(study, rosters, post, presence, events)

        def reload_tls() -> None:
            loop.call_soon_threadsafe(tls.load_cert_chain, folder.certificate, folder.signing_key)

        stack.callback(folder.live.unlink, missing_ok=True)
        stack.enter_context(every(UPKEEP_SECONDS, Upkeep(folder, fleet, events, reload_tls)))
        yield fleet


@contextmanager
def _background_loop() -> Iterator[asyncio.AbstractEventLoop]:
    with asyncio.Runner(loop_factory=asyncio.new_event_loop) as runner:
        loop = runner.get_loop()
        thread = threading.Thread(target=loop.run_forever, daemon=True)
        thread.start()
        try:
            yield loop
        finally:
            loop.call_soon_threadsafe(loop.stop)
            thread.join()
