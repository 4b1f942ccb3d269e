"""P-256 keys. One key is a party's TLS key, its Flower node key and its signing key."""

from base64 import b64decode, b64encode
from functools import lru_cache
from pathlib import Path

from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from oncofed_common.storage import write_atomically

SigningKey = ec.EllipticCurvePrivateKey
_ECDSA = ec.ECDSA(hashes.SHA256())


def new_signing_key() -> SigningKey:
    return ec.generate_private_key(ec.SECP256R1())


def save_signing_key(path: Path, key: SigningKey) -> None:
    pem = key.private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
    write_atomically(path, pem, secret=True)


def create_signing_key(path: Path) -> SigningKey:
    save_signing_key(path, key := new_signing_key())
    return key


def load_signing_key(path: Path) -> SigningKey:
    key = serialization.load_pem_private_key(path.read_bytes(), password=None)
    if not isinstance(key, SigningKey):
        raise ValueError(f"{path} is not an elliptic-curve key")
    return key


def public_key_text(key: ec.EllipticCurvePublicKey) -> str:
    point = key.public_bytes(
        serialization.Encoding.X962, serialization.PublicFormat.UncompressedPoint
    )
    return b64encode(point).decode()


@lru_cache(maxsize=256)
def public_signing_key(text: str) -> ec.EllipticCurvePublicKey:
    key = ec.EllipticCurvePublicKey.from_encoded_point(ec.SECP256R1(), b64decode(text))
    # One spelling per key, or a roster could count the same key twice.
    if public_key_text(key) != text:
        raise ValueError("The key is not an uncompressed P-256 point in plain base64")
    return key


def sign(key: SigningKey, statement: bytes) -> bytes:
    return key.sign(statement, _ECDSA)


def is_signed_by(public_key: str, statement: bytes, signature: bytes) -> bool:
    try:
        public_signing_key(public_key).verify(signature, statement, _ECDSA)
    except InvalidSignature:
        return False
    return True
