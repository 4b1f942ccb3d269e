"""Signed messages on the wire. Flower does not authenticate who a message is from."""

import os

import msgpack
from pydantic import ValidationError

from oncofed_common.documents import Record
from oncofed_common.errors import ProtocolError
from oncofed_common.hashing import digest
from oncofed_common.keys import SigningKey, is_signed_by, sign
from oncofed_common.messages import PROTOCOL_VERSION, Reply, Request
from oncofed_common.study import Study


class _Envelope(Record):
    kind: str
    nonce: bytes  # chosen by the server; a reply repeats it, so it cannot be replayed
    body: bytes
    signature: bytes


def pack(record: Record) -> bytes:
    packed: bytes = msgpack.packb(record.model_dump())
    return packed


def unpack[R: Record](kind: type[R], packed: bytes) -> R:
    try:
        return kind.model_validate(msgpack.unpackb(packed, use_list=False), strict=True)
    except ValidationError as error:
        # Only our own names: the peer's text must not reach a log.
        problem = error.errors()[0]["type"]
        raise ProtocolError(f"a malformed {kind.__name__} message ({problem})") from None
    except ValueError, TypeError, msgpack.UnpackException:
        raise ProtocolError(f"a malformed {kind.__name__} message") from None


def seal_request(study: Study, key: SigningKey, request: Request) -> tuple[bytes, bytes]:
    """The wire form, and the nonce that the reply must carry."""
    nonce = os.urandom(16)
    return _seal(study, key, request, nonce), nonce


def open_request(study: Study, wire: bytes) -> tuple[Request, bytes]:
    return _open(study, study.server_key, Request, wire)


def seal_reply(study: Study, key: SigningKey, reply: Reply, nonce: bytes) -> bytes:
    return _seal(study, key, reply, nonce)


def open_reply(study: Study, site: str, wire: bytes, nonce: bytes) -> Reply:
    reply, answered = _open(study, study.members[site].signing_key, Reply, wire)
    if answered != nonce:
        raise ProtocolError("a reply to another request")
    return reply


def _seal(study: Study, key: SigningKey, message: Record, nonce: bytes) -> bytes:
    kind, body = type(message).__name__, pack(message)
    signature = sign(key, _statement(study, kind, nonce, body))
    return pack(_Envelope(kind=kind, nonce=nonce, body=body, signature=signature))


def _open[R: Record](
    study: Study, sender_key: str, family: type[R], wire: bytes
) -> tuple[R, bytes]:
    envelope = unpack(_Envelope, wire)
    statement = _statement(study, envelope.kind, envelope.nonce, envelope.body)
    if not is_signed_by(sender_key, statement, envelope.signature):
        raise ProtocolError("a message with a wrong signature, or for another study")
    kind = _kinds(family).get(envelope.kind)
    if kind is None:
        raise ProtocolError("a message of an unknown kind")
    return unpack(kind, envelope.body), envelope.nonce


def _statement(study: Study, kind: str, nonce: bytes, body: bytes) -> bytes:
    return digest("message", PROTOCOL_VERSION, study.charter, kind, nonce, body)


def _kinds[R: Record](family: type[R]) -> dict[str, type[R]]:
    kinds: dict[str, type[R]] = {}
    for child in family.__subclasses__():
        kinds |= _kinds(child) or {child.__name__: child}
    return kinds
