"""One unambiguous hash for everything that is signed or pinned."""

import hashlib
from pathlib import Path


def digest(*fields: bytes | memoryview | str | int) -> bytes:
    """SHA-256 over length-prefixed fields, so that no two field lists share an encoding."""
    state = hashlib.sha256()
    for field in fields:
        view = memoryview(str(field).encode() if isinstance(field, str | int) else field)
        state.update(view.nbytes.to_bytes(8, "little"))
        state.update(view)
    return state.digest()


def content_hash(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def file_hash(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
