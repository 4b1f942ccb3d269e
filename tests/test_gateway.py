"""Who and what the gateway refuses. Every request goes to the test's own server on loopback."""

import os
import ssl
import time
from contextlib import closing
from datetime import timedelta
from types import SimpleNamespace

import httpx
import psutil
import pytest

from oncofed_client.site import contact
from oncofed_common.errors import ProtocolError
from oncofed_common.flower import payload
from oncofed_common.flower import superlink as flower
from oncofed_common.flower.site_link import LinkError, SiteLink
from oncofed_common.keys import create_signing_key, load_signing_key, public_key_text
from oncofed_common.tls import client_context
from oncofed_server.authority import Authority
from oncofed_server.folder import ServerFolder
from oncofed_server.gateway import MAX_BODY_BYTES
from oncofed_server.process import serve
from parties import events, make_federation
from studies import notices


@pytest.fixture(scope="module")
def federation(tmp_path_factory):
    return make_federation(tmp_path_factory.mktemp("gateway"), sites=2, per_site=4)


@pytest.fixture(scope="module", autouse=True)
def fleet(federation):
    with serve(federation.study, ServerFolder.at(federation.server)) as serving:
        yield serving


def own_context(federation, certificate=None, key=None):
    site = federation.sites["site-1"]
    return client_context(
        federation.study.authority,
        certificate or site / "certificate.pem",
        key or site / "signing.key",
    )


def reissued(federation, path, authority_key=None, **options):
    authority = Authority.create(
        authority_key or load_signing_key(federation.server / "authority.key")
    )
    public_key = federation.study.members["site-1"].signing_key
    path.write_bytes(authority.certify_site("site-1", public_key, **options))
    return own_context(federation, path)


def link(federation, context, site="site-1"):
    key = load_signing_key(federation.sites[site] / "signing.key")
    return SiteLink(federation.study.host, federation.study.port, context, key)


def post(federation, path, content=b""):
    headers = {flower.KEY_HEADER: flower.key_header(federation.study.members["site-1"].signing_key)}
    with httpx.Client(verify=own_context(federation), trust_env=False) as client:
        url = f"https://127.0.0.1:{federation.study.port}{path}"
        return client.post(url, headers=headers, content=content).status_code


def assert_handshake_fails(federation, context):
    link(federation, own_context(federation)).connect()  # the same site, done right, gets in
    with pytest.raises(LinkError) as refusal:
        link(federation, context).connect()
    assert "the server answered" not in str(refusal.value)


def test_no_certificate(federation):
    assert_handshake_fails(
        federation, ssl.create_default_context(cadata=federation.study.authority)
    )


def test_a_foreign_certificate(federation, tmp_path):
    foreign_key = create_signing_key(tmp_path / "foreign.key")
    assert_handshake_fails(federation, reissued(federation, tmp_path / "c.pem", foreign_key))


def test_an_expired_certificate(federation, tmp_path):
    expired = reissued(federation, tmp_path / "c.pem", lifetime=timedelta(minutes=-1))
    assert_handshake_fails(federation, expired)


def test_tls_1_2(federation):
    context = own_context(federation)
    context.minimum_version = context.maximum_version = ssl.TLSVersion.TLSv1_2
    assert_handshake_fails(federation, context)


def test_a_certificate_that_expires_on_an_open_connection(federation, tmp_path):
    site = link(federation, reissued(federation, tmp_path / "c.pem", lifetime=timedelta(seconds=3)))
    site.connect()
    time.sleep(3.2)
    with pytest.raises(LinkError, match="403"):
        site.connect()


def test_a_certified_key_outside_the_roster(federation, tmp_path):
    key = create_signing_key(tmp_path / "k.key")
    authority = Authority.create(load_signing_key(federation.server / "authority.key"))
    (tmp_path / "c.pem").write_bytes(
        authority.certify_site("site-1", public_key_text(key.public_key()))
    )
    context = own_context(federation, tmp_path / "c.pem", tmp_path / "k.key")
    with pytest.raises(LinkError, match="403"):
        SiteLink("127.0.0.1", federation.study.port, context, key).connect()


def test_another_sites_node_key(federation):
    with pytest.raises(LinkError, match="403"):
        link(federation, own_context(federation), site="site-2").connect()


def test_a_server_from_another_authority(federation, tmp_path):
    foreign = Authority.create(create_signing_key(tmp_path / "k.key")).certificate.decode()
    site = federation.sites["site-1"]
    with pytest.raises(LinkError, match="CERTIFICATE_VERIFY_FAILED"):
        link(
            federation, client_context(foreign, site / "certificate.pem", site / "signing.key")
        ).connect()


@pytest.mark.parametrize(
    "path",
    [
        "/v1/control/start-run",
        "/v1/control/list-runs",
        "/v1/runtime/pull-messages",
        "/v1/fleet/get-fab",
        "/v1/fleet/register-node",
        "/v1/fleet/pull-messages/%2e%2e/%2e%2e/control/list-runs",
        "/docs",
    ],
)
def test_routes_that_a_site_does_not_need(federation, path):
    assert post(federation, path) == 404
    assert post(federation, flower.PULL_MESSAGES) not in (403, 404)


def test_an_oversized_body(federation):
    assert post(federation, flower.PUSH_OBJECT, bytes(MAX_BODY_BYTES + 1)) == 413
    assert "refused site-1: Maximum request body size" in notices(events(federation.server))


def test_a_message_in_the_servers_name(federation, monkeypatch):
    site, wrap = link(federation, own_context(federation)), payload.wrap
    site.connect()
    monkeypatch.setattr(
        payload, "wrap", lambda *a, **k: wrap(*a, **k | {"source": 1, "reply_to": ""})
    )
    with pytest.raises(httpx.HTTPStatusError, match="403"):
        site._upload(b"a request", run_id=1, reply_to="x")


def test_a_reply_with_more_in_it_than_our_bytes(federation, monkeypatch):
    site, wrap = link(federation, own_context(federation)), payload.wrap

    def padded(*arguments, **options):
        parcel = wrap(*arguments, **options)
        parcel.message.content.items.add(key="more")
        return parcel

    site.connect()
    monkeypatch.setattr(payload, "wrap", padded)
    with pytest.raises(httpx.HTTPStatusError, match="403"):
        site._upload(b"a reply", run_id=1, reply_to="x")


def test_flower_checks_the_node_and_the_signature(federation):
    site = link(federation, own_context(federation))
    site.connect()
    site._node.node_id ^= 1
    with pytest.raises(LinkError, match="401"):
        site.beat()
    assert post(federation, flower.PULL_MESSAGES) == 401  # unsigned
    assert post(federation, flower.PULL_MESSAGES, b"\xff") == 400


@pytest.mark.parametrize("size", [0, 4, 5, 13])
def test_bytes_go_there_and_back_and_leave_nothing_in_flower(federation, fleet, monkeypatch, size):
    monkeypatch.setattr(payload, "CHUNK_BYTES", 4)
    site, driver = link(federation, own_context(federation)), fleet._post.link
    site.connect()
    request = (b"same" * 3 + b"!")[:size]  # equal chunks are one object to Flower
    ticket = driver.send(federation.study.members["site-1"].signing_key, request)
    assert driver.collect(ticket, size) is None
    assert site.answer_next(lambda received: received[::-1])
    assert driver.collect(ticket, size) == request[::-1]
    if size > 4:
        with pytest.raises(ProtocolError, match="more than 3 bytes"):
            driver.collect(ticket, 3)
    driver.discard(ticket)
    assert_flower_is_empty(driver)


@pytest.mark.parametrize("size", [4, 9])
def test_a_withdrawn_request_does_not_break_the_link(federation, fleet, monkeypatch, size):
    monkeypatch.setattr(payload, "CHUNK_BYTES", 4)
    site, driver = link(federation, own_context(federation)), fleet._post.link
    site.connect()
    ticket = driver.send(federation.study.members["site-1"].signing_key, bytes(size))
    download = site._download
    monkeypatch.setattr(site, "_download", lambda *a: driver.discard(ticket) or download(*a))
    assert site.answer_next(lambda received: received) == (size == 4)  # that one came whole
    assert_flower_is_empty(driver)


def test_a_reconnecting_site_is_not_given_its_old_request(federation, fleet):
    site, driver = link(federation, own_context(federation)), fleet._post.link
    site.connect()
    ticket = driver.send(federation.study.members["site-1"].signing_key, b"old")
    site.connect()
    current = driver.send(federation.study.members["site-1"].signing_key, b"new")
    assert site.answer_next(lambda received: received)
    assert driver.collect(ticket, 3) is None
    assert driver.collect(current, 3) == b"new"
    driver.discard(ticket)
    driver.discard(current)
    assert_flower_is_empty(driver)


def test_only_one_well_formed_reply_to_a_request_is_stored(federation, fleet, monkeypatch):
    site, driver = link(federation, own_context(federation)), fleet._post.link
    site.connect()
    ticket = driver.send(federation.study.members["site-1"].signing_key, b"request")
    for reply in (b"first", b"second"):
        site._upload(reply, driver._run_id, ticket.message_id)
    assert len(driver._superlink.state.message_store) == 2
    assert driver.collect(ticket, 6) == b"first"
    wrap = payload.wrap

    def add_invalid_child(*arguments, **options):
        parcel = wrap(*arguments, **options)
        parcel.tree.children.add(object_id="invalid")
        return parcel

    monkeypatch.setattr(payload, "wrap", add_invalid_child)
    with pytest.raises(httpx.HTTPStatusError, match="403"):
        site._upload(b"third", driver._run_id, ticket.message_id)
    driver.discard(ticket)
    assert_flower_is_empty(driver)


def assert_flower_is_empty(driver):
    state = driver._superlink.state
    stores = (state.object_store, state.message_store)
    assert not any(map(len, [*stores, state._object_push_sessions]))


def test_the_gateway_is_the_only_listening_socket_and_flower_is_silent(federation):
    listening = [c.laddr for c in psutil.Process().net_connections("inet") if c.status == "LISTEN"]
    assert listening == [("127.0.0.1", federation.study.port)]
    assert not [c for c in psutil.Process().net_connections("unix") if c.laddr]
    assert os.environ["FLWR_TELEMETRY_ENABLED"] == "0"


def test_a_site_of_another_release_says_so_before_it_joins(federation, monkeypatch):
    monkeypatch.setattr(contact, "PROTOCOL_VERSION", 0)
    editions = SimpleNamespace(approved=lambda: [federation.study])
    with (
        closing(link(federation, own_context(federation))) as own,
        pytest.raises(LinkError, match="another release"),
    ):
        contact.Contact(None, editions, None).connect(own)
