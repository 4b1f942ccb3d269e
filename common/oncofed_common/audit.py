"""A party's audit log: one JSON object per line, each signed and holding its forerunner's hash.

A chain cannot show that its end was cut off, so a signed file beside it names the last entry.
"""

import json
import os
from base64 import b64decode, b64encode
from collections.abc import Mapping
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from filelock import FileLock
from pydantic import ConfigDict, Field

from oncofed_common.documents import Record
from oncofed_common.errors import InputError
from oncofed_common.hashing import content_hash, digest
from oncofed_common.keys import SigningKey, is_signed_by, public_key_text, sign
from oncofed_common.storage import copy_secret, write_atomically

FORMAT = 1
AUDIT_FILE = "audit.jsonl"
_SIGNATURE = b',"signature":"'
_TAIL_BYTES = 2**14


class Entry(Record):
    model_config = ConfigDict(extra="ignore")  # a line also has its place in the chain

    event: str
    time: datetime = Field(default_factory=lambda: datetime.now(UTC))


class Head(NamedTuple):
    entries: int
    sha256: str  # of the last one's line


class AuditLog:
    """Several processes may append at once."""

    def __init__(self, path: Path, key: SigningKey) -> None:
        self._path = path
        self._key = key

    def start(self) -> None:
        write_atomically(self._path, b"", secret=True)
        self._write_head(Head(0, ""))

    def append(self, entry: Entry) -> None:
        """It is on disk when this returns."""
        public_key = public_key_text(self._key.public_key())
        with _lock(self._path), self._path.open("a+b") as file:
            last = _opened(line := _last_whole_line(file), "entry", public_key)
            # After tampering the chain goes on from the true end, so the gap stays for good.
            head = _read_head(self._path, public_key) or Head(0, "the head was lost")
            if last and (last["number"], last["previous"]) == (head.entries + 1, head.sha256):
                head = Head(head.entries + 1, content_hash(line))  # a crash left the head behind
                self._write_head(head)
            place = {"format": FORMAT, "number": head.entries + 1, "previous": head.sha256}
            line = self._signed("entry", entry.model_dump(mode="json") | place)
            file.write(line)
            file.flush()
            os.fsync(file.fileno())
            self._write_head(Head(head.entries + 1, content_hash(line)))

    def _write_head(self, head: Head) -> None:
        write_atomically(_head_file(self._path), self._signed("head", head._asdict()), secret=True)

    def _signed(self, kind: str, fields: Mapping[str, object]) -> bytes:
        body = json.dumps(fields, separators=(",", ":")).encode().removesuffix(b"}")
        signature = b64encode(sign(self._key, digest("audit", kind, body)))
        return body + _SIGNATURE + signature + b'"}\n'


def verify_log(path: Path, public_key: str) -> Head:
    if not path.is_file():
        raise InputError(f"{path} is missing. Restore it from a backup.")
    # Read first, so that a running party can only have added to the log since.
    stated, reached = _read_head(path, public_key), Head(0, "")
    has_passed_stated = stated == reached
    with path.open("rb") as file:
        for number, line in enumerate(file, start=1):
            if not line.endswith(b"\n"):  # a write under way, or one that a crash ended
                break
            entry = _opened(line, "entry", public_key)
            if entry is None:
                raise InputError(f"{path}, line {number} was changed, or is not this party's.")
            if (entry["number"], entry["previous"]) != (number, reached.sha256):
                raise InputError(f"{path}: entries are missing or moved before line {number}.")
            reached = Head(number, content_hash(line))
            has_passed_stated |= stated == reached
    if stated is None:
        raise InputError(f"{_head_file(path)} is missing or changed, so the log may be cut short.")
    if not has_passed_stated:
        raise InputError(f"{path} was cut short: it had {stated.entries} entries.")
    return reached


def copy_log(path: Path, folder: Path) -> None:
    with _lock(path):
        for file in (path, _head_file(path)):
            copy_secret(file, folder / file.name)


def _lock(path: Path) -> FileLock:
    return FileLock(path.with_suffix(".lock"))


def _head_file(path: Path) -> Path:
    return path.with_suffix(".head")


def _read_head(path: Path, public_key: str) -> Head | None:
    file = _head_file(path)
    fields = _opened(file.read_bytes(), "head", public_key) if file.exists() else None
    return Head(**fields) if fields else None


def _opened(line: bytes, kind: str, public_key: str) -> dict[str, Any] | None:
    body, _, rest = line.rpartition(_SIGNATURE)
    try:
        signature = b64decode(rest.removesuffix(b'"}\n'), validate=True)
    except ValueError:
        return None
    is_signed = is_signed_by(public_key, digest("audit", kind, body), signature)
    return json.loads(body + b"}") if is_signed else None


def _last_whole_line(file: BinaryIO) -> bytes:
    """Drops what a crash or a full disk left half-written. Nothing was sent on its strength."""
    size, length = file.seek(0, os.SEEK_END), _TAIL_BYTES
    while True:
        start = file.seek(max(size - length, 0))
        *lines, unfinished = file.read().split(b"\n")
        if len(lines) > 1 or start == 0:
            break
        length *= 8
    if unfinished:
        file.truncate(size - len(unfinished))
    return lines[-1] + b"\n" if lines else b""
