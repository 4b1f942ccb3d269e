"""Whom the gateway admits, and the record of whom it refuses."""

import time
from contextlib import suppress
from datetime import UTC, datetime

from aiohttp import web
from aiohttp.typedefs import Handler
from cryptography import x509
from cryptography.hazmat.primitives.asymmetric import ec

from oncofed_common.keys import public_key_text
from oncofed_common.study import Member
from oncofed_server.events import EventLog
from oncofed_server.rosters import Rosters

_QUIET_SECONDS = 3600  # before the same refusal is logged again


class Doorkeeper:
    def __init__(self, rosters: Rosters, events: EventLog) -> None:
        self._rosters = rosters
        self._events = events
        self._quiet_until: dict[tuple[str, int], float] = {}

    def admit(self, request: web.Request) -> tuple[Member, x509.Certificate]:
        """The handshake checked the chain, but a connection can outlive its certificate."""
        certificate = _certificate(request)
        if certificate.not_valid_after_utc < datetime.now(UTC):
            raise web.HTTPForbidden(text="The certificate has expired.")
        key = certificate.public_key()
        text = isinstance(key, ec.EllipticCurvePublicKey) and public_key_text(key)
        member = next((m for m in self._rosters.latest().roster if m.signing_key == text), None)
        if member is None or self._rosters.is_revoked(member):
            raise web.HTTPForbidden(text="The site is not in the roster, or has been revoked.")
        return member, certificate

    @web.middleware
    async def middleware(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        name = _certificate(request).subject.rfc4514_string().removeprefix("CN=")
        try:
            return await handler(request)
        except ConnectionError:  # the site died while sending
            raise web.HTTPBadRequest from None
        except web.HTTPClientError as refusal:
            if time.monotonic() >= self._quiet_until.get((name, refusal.status), 0):
                self._quiet_until[name, refusal.status] = time.monotonic() + _QUIET_SECONDS
                with suppress(OSError):  # the round driver reports a full disk
                    self._events.notice(f"The gateway refused {name}: {refusal.text}")
            raise


def _certificate(request: web.Request) -> x509.Certificate:
    connection = request.get_extra_info("ssl_object")
    if connection is None:
        raise web.HTTPBadRequest
    return x509.load_der_x509_certificate(connection.getpeercert(binary_form=True))
