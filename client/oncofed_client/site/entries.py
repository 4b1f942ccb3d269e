"""What a site's audit log records: each decision of its admin, and every reply that it sends."""

from typing import Literal, Self

from oncofed_common import messages as m
from oncofed_common.audit import Entry
from oncofed_common.hashing import content_hash, digest

_SHOWN_BYTES = 80


class Decided(Entry):
    event: Literal["decided"] = "decided"
    text: str


class Approved(Entry):
    """The site reports this hash to the server whenever it is connected."""

    event: Literal["approved"] = "approved"
    edition: int
    study_sha256: str
    approver: str
    ethics_reference: str


class Sent(Entry):
    """Written before the reply leaves. The server's log has the same hash, if it arrived."""

    event: Literal["sent"] = "sent"
    asked: dict[str, object]
    kind: str
    content: object
    size: int  # in bytes
    sha256: str

    @classmethod
    def of(cls, site: str, request: m.Request | None, reply: m.Reply, wire: bytes) -> Self:
        return cls(
            asked=_gist(site, request),
            kind=type(reply).__name__,
            content=_readable(reply.model_dump()),
            size=len(wire),
            sha256=content_hash(wire),
        )


def _gist(site: str, request: m.Request | None) -> dict[str, object]:
    gist: dict[str, object] = {"kind": type(request).__name__ if request else "unreadable"}
    if isinstance(request, m.Validate | m.Train | m.Evaluate | m.EvaluateSlides | m.Finish):
        gist |= {"version": request.model.version, "model": request.model.digest.hex()}
    if isinstance(request, m.Upload | m.Endorse):
        terms = request.terms
        gist |= {"round": terms.round, "sum": terms.name, "model": terms.model.hex()}
        gist["weight"] = terms.weights.get(site)
    if isinstance(request, m.Endorse):
        dealings = sorted(request.dealings.items())
        gist["uploads"] = {dealer: dealing.upload_hash.hex() for dealer, dealing in dealings}
    if isinstance(request, m.Release):
        gist |= {"round": request.round, "sum": request.name}
    return gist


def _readable(value: object) -> object:
    """Every number as it is. Ciphertexts and key shares stand as their size and hash."""
    if isinstance(value, dict):
        return {key: _readable(part) for key, part in value.items()}
    if isinstance(value, bytes):
        is_short = len(value) <= _SHOWN_BYTES
        return value.hex() if is_short else {"size": len(value), "hash": digest(value).hex()}
    return value
