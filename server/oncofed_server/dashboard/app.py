"""The dashboard's web server. It only reads the study's folder, and runs apart from the study.

Other users of the machine can reach its loopback too, so every address holds a secret. A cookie
would not do: browsers send one to every port of a host.
"""

import asyncio
import hmac
import ipaddress
import secrets
import shutil
import ssl
import tempfile
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from aiohttp import web
from aiohttp.typedefs import Handler

from oncofed_common.errors import InputError
from oncofed_common.storage import write_atomically
from oncofed_server.dashboard.metrics import prometheus_text
from oncofed_server.dashboard.page import status_page
from oncofed_server.folder import ServerFolder
from oncofed_server.status import Status
from oncofed_server.versions import write_version

_MIN_TOKEN_LENGTH = 32
_HEADERS = {
    "Cache-Control": "no-store",
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
    "X-Frame-Options": "DENY",
}


def serve_dashboard(
    root: Path, address: tuple[str, int], tls_file: Path | None, *, is_forwarded: bool
) -> None:
    host, port = address
    if not (_is_loopback(host) or tls_file or is_forwarded):
        raise InputError(
            f"On {host} the dashboard's secret would cross the network in the clear. Add --tls, "
            "or --forwarded if only a TLS proxy or the container's own host can reach that address."
        )
    tls, token = _tls_context(tls_file) if tls_file else None, _token(ServerFolder.checked(root))
    shown = {"0.0.0.0": "127.0.0.1", "::": "[::1]", "::1": "[::1]"}.get(host, host)
    announcement = f"The dashboard: http{'s' if tls else ''}://{shown}:{port}/{token}/"
    try:
        web.run_app(
            _application(root, token),
            host=host,
            port=port,
            ssl_context=tls,
            access_log=None,
            shutdown_timeout=1,
            print=lambda _: print(announcement, flush=True),
        )
    except OSError as error:
        raise InputError(
            f"Cannot listen on {host}:{port} ({error.strerror}). Choose another with --port."
        ) from None


def _application(root: Path, token: str) -> web.Application:
    # One at a time: matplotlib is not thread-safe, and a model fills memory.
    def in_turn(worker: ThreadPoolExecutor, work: partial[bytes]) -> asyncio.Future[bytes]:
        return asyncio.wrap_future(worker.submit(work))

    pages, models = ThreadPoolExecutor(1), ThreadPoolExecutor(1)

    @web.middleware
    async def guard(request: web.Request, handler: Handler) -> web.StreamResponse:
        given = request.raw_path.removeprefix("/").partition("/")[0]
        if not hmac.compare_digest(given.encode(errors="replace"), token.encode()):
            raise web.HTTPForbidden(text="Use the address that oncofed study dashboard printed.")
        try:
            response = await handler(request)
        except InputError as error:
            raise web.HTTPNotFound(text=str(error), headers=_HEADERS) from None
        response.headers.update(_HEADERS)
        return response

    async def page(request: web.Request) -> web.Response:
        body = await in_turn(pages, partial(_page, root))
        return web.Response(body=body, content_type="text/html", charset="utf-8")

    async def metrics(request: web.Request) -> web.Response:
        body = prometheus_text(await asyncio.to_thread(Status.of, root))
        return web.Response(body=body, content_type="text/plain", charset="utf-8")

    async def model(request: web.Request) -> web.Response:
        body = await in_turn(models, partial(_zipped, root, int(request.match_info["version"])))
        return web.Response(body=body, content_type="application/zip")

    app = web.Application(middlewares=[guard])
    app.router.add_get("/{token}/", page)
    app.router.add_get("/{token}/metrics", metrics)
    app.router.add_get("/{token}/models/{version:[0-9]{1,9}}.zip", model)
    return app


def _page(root: Path) -> bytes:
    return status_page(Status.of(root))


def _zipped(root: Path, version: int) -> bytes:
    with tempfile.TemporaryDirectory() as scratch:
        write_version(root, version, Path(scratch, "model"))
        return Path(shutil.make_archive(f"{scratch}/model", "zip", scratch, "model")).read_bytes()


def _token(folder: ServerFolder) -> str:
    file = folder.dashboard_token
    if not file.exists():
        write_atomically(file, secrets.token_hex(_MIN_TOKEN_LENGTH // 2).encode(), secret=True)
    token = file.read_text(errors="replace").strip()
    if len(token) < _MIN_TOKEN_LENGTH or not (token.isascii() and token.isalnum()):
        raise InputError(f"{file} is not a usable secret. Delete it, and a new one is made.")
    return token


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def _tls_context(file: Path) -> ssl.SSLContext:
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    try:
        context.load_cert_chain(file)
    except OSError:
        raise InputError(
            f"--tls {file} is not a PEM file with a certificate and its key."
        ) from None
    return context
