"""Boxes: key shares sealed from one site to another with post-quantum hybrid HPKE."""

import os
from base64 import b64decode, b64encode
from pathlib import Path
from typing import Self

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives import hpke
from cryptography.hazmat.primitives.asymmetric import mlkem, x25519

from oncofed_common.errors import ProtocolError
from oncofed_common.storage import write_atomically

_SUITE = hpke.Suite(hpke.KEM.MLKEM768_X25519, hpke.KDF.HKDF_SHA256, hpke.AEAD.AES_256_GCM)
_MLKEM_SEED_BYTES = 64
_X25519_BYTES = 32


class BoxKey:
    """A site's private key for one study."""

    def __init__(self, seed: bytes) -> None:
        self._lattice = mlkem.MLKEM768PrivateKey.from_seed_bytes(seed[:_MLKEM_SEED_BYTES])
        self._curve = x25519.X25519PrivateKey.from_private_bytes(seed[_MLKEM_SEED_BYTES:])

    @classmethod
    def create(cls, path: Path) -> Self:
        seed = os.urandom(_MLKEM_SEED_BYTES + _X25519_BYTES)
        write_atomically(path, seed, secret=True)
        return cls(seed)

    @property
    def public_text(self) -> str:
        parts = (self._lattice.public_key(), self._curve.public_key())
        return b64encode(b"".join(part.public_bytes_raw() for part in parts)).decode()

    def open(self, sealed: bytes, info: bytes) -> bytes:
        key = hpke.MLKEM768X25519PrivateKey(self._lattice, self._curve)
        try:
            return _SUITE.decrypt(sealed, key, info=info)
        except InvalidTag, ValueError:
            raise ProtocolError("the box does not open") from None


def public_box_key(text: str) -> hpke.MLKEM768X25519PublicKey:
    raw = b64decode(text, validate=True)
    return hpke.MLKEM768X25519PublicKey(
        mlkem.MLKEM768PublicKey.from_public_bytes(raw[:-_X25519_BYTES]),
        x25519.X25519PublicKey.from_public_bytes(raw[-_X25519_BYTES:]),
    )


def seal(content: bytes, recipient_key: str, info: bytes) -> bytes:
    return _SUITE.encrypt(content, public_box_key(recipient_key), info=info)
