"""The only open port: it admits the roster's sites to the few Flower routes that they need."""

import asyncio
import ssl
import time
from contextlib import suppress
from datetime import UTC, datetime

from aiohttp import web

from oncofed_common import standing
from oncofed_common.certificates import expiry_of
from oncofed_common.envelope import pack, unpack
from oncofed_common.errors import ProtocolError
from oncofed_common.flower import superlink as flower
from oncofed_common.messages import PROTOCOL_VERSION
from oncofed_server.doorkeeper import Doorkeeper
from oncofed_server.events import EventLog
from oncofed_server.presence import Presence, Sighting
from oncofed_server.rosters import Rosters

MAX_BODY_BYTES = 8 * 2**20
# An idle site's request for work is held this long, and answered as soon as there is some.
HOLD_SECONDS = 20
_RESPONSE_HEAD_BYTES = 160  # the status line and the four headers that aiohttp writes


class Gateway:
    """Runs on an event loop. `wake` may be called from any thread."""

    def __init__(
        self, rosters: Rosters, superlink: flower.SuperLink, presence: Presence, events: EventLog
    ) -> None:
        self._doorkeeper = Doorkeeper(rosters, events)
        self._rosters = rosters
        self._superlink = superlink
        self._presence = presence
        self._held: dict[str, asyncio.Event] = {}
        self._app = web.Application(
            client_max_size=MAX_BODY_BYTES, middlewares=[self._doorkeeper.middleware]
        )
        self._app.add_routes(web.post(route, self._relay) for route in flower.SITE_ROUTES)
        self._app.add_routes([web.post(standing.ROUTE, self._tell_standing)])

    async def start(self, host: str, port: int, tls: ssl.SSLContext) -> None:
        self._loop = asyncio.get_running_loop()
        self._runner = web.AppRunner(
            self._app, access_log=None, shutdown_timeout=1, auto_decompress=False
        )
        await self._runner.setup()
        await web.TCPSite(self._runner, host, port, ssl_context=tls).start()

    async def stop(self) -> None:
        for site in list(self._held):
            self._drop_held(site)
        await self._runner.cleanup()

    def wake(self, site: str) -> None:
        self._loop.call_soon_threadsafe(self._answer_held, site)

    async def _tell_standing(self, request: web.Request) -> web.Response:
        site, shown = self._doorkeeper.admit(request)
        try:
            report = unpack(standing.StandingReport, await request.read())
        except ProtocolError as error:
            raise web.HTTPBadRequest(text=str(error)) from None
        study, expiry = self._rosters.latest(), shown.not_valid_after_utc
        if report.approved:  # `site check` reports none, and may run beside the site itself
            approved = frozenset(edition.hex() for edition in report.approved)
            sighting = Sighting(
                time=datetime.now(UTC), approved=approved, certificate_expiry=expiry
            )
            self._presence.sighted(site.name, sighting)
        file = self._rosters.certificate_file(site.name)
        issued = file.read_bytes() if file.exists() else b""
        answer = standing.Standing(
            charter=study.charter,
            protocol=PROTOCOL_VERSION,
            time=time.time(),
            latest_edition=study.edition,
            certificate=issued if issued and expiry_of(issued) > expiry else b"",
        )
        return web.Response(body=pack(answer))

    async def _relay(self, request: web.Request) -> web.Response:
        (member, _), route = self._doorkeeper.admit(request), request.path
        if request.headers.getall(flower.KEY_HEADER, []) != [flower.key_header(member.signing_key)]:
            raise web.HTTPForbidden(text="The Flower node key is not the certificate's key.")
        body = await request.read()
        if route == flower.PUSH_MESSAGES and not self._superlink.is_own_reply(
            member.signing_key, body
        ):
            raise web.HTTPForbidden(text="A site may only reply, and only in its own name.")
        if route == flower.ACTIVATE:
            self._drop_held(member.name)
            self._superlink.expect(member.signing_key)
        if route == flower.PULL_MESSAGES:
            response = await self._pull_when_ready(member.name, request, body)
        else:
            response = self._superlink.call(route, request.headers, body)
        head = len(route) + sum(len(name) + len(value) + 4 for name, value in request.raw_headers)
        self._presence.count_bytes(
            member.name, up=head + 18 + len(body), down=_RESPONSE_HEAD_BYTES + len(response.content)
        )
        # A held request may end long after its site died, so it is no sign of life.
        if response.is_success and route != flower.PULL_MESSAGES:
            news = route in (flower.PUSH_MESSAGES, flower.PUSH_OBJECT)
            self._presence.heard(member.name, connected=route == flower.ACTIVATE, news=news)
        return web.Response(
            status=response.status, body=response.content, content_type="application/protobuf"
        )

    async def _pull_when_ready(
        self, site: str, request: web.Request, body: bytes
    ) -> flower.Response:
        self._drop_held(site)
        self._held[site] = work = asyncio.Event()
        response = self._superlink.call(request.path, request.headers, body)
        if response.is_success and not response.content:
            with suppress(TimeoutError):
                await asyncio.wait_for(work.wait(), HOLD_SECONDS)
            if work.is_set() and self._held.get(site) is work:
                self._doorkeeper.admit(request)  # it may have been revoked meanwhile
                return self._superlink.call(request.path, request.headers, body)
        return response

    def _answer_held(self, site: str) -> None:
        if held := self._held.get(site):
            held.set()

    def _drop_held(self, site: str) -> None:
        """A request left by a site's dead process must not take its successor's work."""
        if held := self._held.pop(site, None):
            held.set()
