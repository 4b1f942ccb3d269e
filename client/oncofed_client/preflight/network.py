"""The way to the server, by the same link that `site run` uses."""

import socket
import time
from collections.abc import Iterator, Mapping
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

import httpx
from cryptography import x509

from oncofed_client.preflight.check import Check
from oncofed_client.site.contact import ask_standing, clock_problem
from oncofed_client.site.folder import SiteFolder
from oncofed_common.certificates import expiry_notice, expiry_of
from oncofed_common.flower.site_link import LinkError, SiteLink
from oncofed_common.keys import load_signing_key
from oncofed_common.messages import PROTOCOL_VERSION
from oncofed_common.standing import Standing
from oncofed_common.study import Study
from oncofed_common.tls import client_context

_TIMEOUT_SECONDS = 10
_CLOCK_FIX = "Have both machines follow NTP, as with: timedatectl set-ntp true"
_PROXY_FIX = "Set HTTPS_PROXY=http://USER:PASSWORD@HOST:PORT, with @, : and / in them %-encoded."


class _Handshake:
    """Goes as far as seeing who answers. It trusts nobody, and so sends no request."""

    def __init__(self, study: Study) -> None:
        self.first_hop = self._server = (study.host, study.port)
        self.is_reached = False
        self.certificate: x509.Certificate | None = None
        self.error: Exception | None = None
        try:
            with (
                httpx.Client(verify=False, timeout=_TIMEOUT_SECONDS) as client,
                suppress(_SeenError),
            ):
                client.head(f"https://{study.host}:{study.port}", extensions={"trace": self._see})
        except (httpx.HTTPError, httpx.InvalidURL, ValueError, ImportError) as error:
            self.error = error

    def _see(self, event: str, details: Mapping[str, Any]) -> None:
        if event.endswith("connect_tcp.started"):
            self.first_hop = (details["host"], details["port"])
        self.is_reached |= event.endswith("connect_tcp.complete")
        is_direct = self.first_hop == self._server  # else the first TLS would be the proxy's own
        if event == f"{'connection' if is_direct else 'proxy'}.start_tls.complete":
            connection = details["return_value"].get_extra_info("ssl_object")
            self.certificate = x509.load_der_x509_certificate(connection.getpeercert(True))
            details["return_value"].close()
            raise _SeenError


class _SeenError(Exception):
    pass


def check_network(study: Study, folder: SiteFolder, certificate: Path) -> Iterator[Check]:
    """Stops at the first failure, since the later checks rest on it."""
    expiry = expiry_of(certificate.read_bytes())
    fix = expiry_notice("this site", expiry) if expiry.timestamp() < time.time() else None
    yield Check("Certificate", f"valid until {expiry:%Y-%m-%d}", fix or "")
    handshake = _Handshake(study)
    for check in _check_path(study, handshake):
        yield check
        if check.fix:
            return
    assert handshake.certificate
    tls = client_context(study.authority, certificate, folder.signing_key)
    link = SiteLink(study.host, study.port, tls, load_signing_key(folder.signing_key))
    try:
        with closing(link):
            asked_at = time.time()
            standing = ask_standing(link, approved=[])
    except LinkError as error:
        yield _refusal(study, handshake.certificate, error)
    else:
        yield from _check_standing(study, standing, asked_at)


def _check_path(study: Study, handshake: _Handshake) -> Iterator[Check]:
    server, (host, port) = f"{study.host}:{study.port}", handshake.first_hop
    has_proxy, error = (host, port) != (study.host, study.port), handshake.error
    open_port = (
        f"Ask the coordinator whether the server runs, and the firewall team to allow {server}."
    )
    if error and not isinstance(error, httpx.HTTPError):  # its text could hold the password
        yield Check("Proxy", "the proxy variables are not usable", _PROXY_FIX)
    try:
        address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0][4][0]
        yield Check("DNS", f"{'the proxy ' * has_proxy}{host} is {address}")
    except OSError, UnicodeError:
        fix = "Check the name, or ask your network team. " + _PROXY_FIX.replace("Set", "Or set")
        yield Check("DNS", f"{host} is not known", fix)
    if not has_proxy:
        yield Check("Proxy", "none is set for this server")
    elif not handshake.is_reached:
        yield Check("Proxy", f"{host}:{port} does not answer", _PROXY_FIX)
    elif isinstance(error, httpx.ProxyError):
        fix = _PROXY_FIX if str(error).startswith("407") else open_port
        yield Check("Proxy", f"{host}:{port} answers {error!s:.80}", fix)
    else:
        yield Check("Proxy", f"{host}:{port} opens a tunnel")
    if handshake.certificate:
        yield Check("Connection", f"{server} answers")
    elif handshake.is_reached:
        fix = f"Ask the firewall team to pass TLS 1.3 to {server} whole, without TLS inspection."
        yield Check("Connection", f"{server} is reached, but no TLS comes back", fix)
    else:
        yield Check("Connection", f"{server} does not answer", open_port)


def _refusal(study: Study, shown: x509.Certificate, error: LinkError) -> Check:
    authority = x509.load_pem_x509_certificate(study.authority.encode())
    if shown.issuer != authority.subject:
        return Check(
            "TLS",
            f"TLS inspection: the certificate is from {shown.issuer.rfc4514_string()!r:.100}, "
            "not from the study's authority",
            f"Ask the firewall team to exempt {study.host}:{study.port} from TLS inspection. If "
            "they do not inspect, a load balancer at the coordinator's ends TLS, and must not.",
        )
    if notice := expiry_notice("the server", shown.not_valid_after_utc):
        return Check("TLS", str(error), f"{notice}. Or this machine's clock is wrong.")
    if "not yet valid" in str(error):
        return Check("TLS", "the server's certificate is not yet valid", _CLOCK_FIX)
    is_other_study = "CERTIFICATE_VERIFY_FAILED" in str(error)
    question = "runs this study" if is_other_study else "has this site in its roster"
    return Check("TLS", str(error), f"Ask the coordinator whether the server {question}.")


def _check_standing(study: Study, standing: Standing, asked_at: float) -> Iterator[Check]:
    if standing.protocol != PROTOCOL_VERSION:
        found = "the server runs another release of oncofed"
        yield Check("Release", found, "Install the release that the coordinator has.")
    elif standing.charter == study.charter:
        yield Check("TLS", "1.3, and the server admits this site")
    else:
        found = "the server admits this site, but is rehearsing or has another study file"
        yield Check("TLS", found, "Ask the coordinator to run the study itself.")
    if problem := clock_problem(standing, asked_at):
        yield Check("Clock", problem, _CLOCK_FIX)
    else:
        yield Check("Clock", f"within {abs(standing.time - time.time()):.1f} s of the server's")
