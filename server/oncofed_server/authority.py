"""The study's certificate authority."""

import ipaddress
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Self

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from oncofed_common.errors import InputError
from oncofed_common.keys import SigningKey, load_signing_key, public_key_text, public_signing_key

AUTHORITY_LIFETIME = timedelta(days=5 * 365)
CERTIFICATE_LIFETIME = timedelta(days=365)
_CLOCK_SLACK = timedelta(hours=1)
_NAME = "oncofed study authority"


@dataclass(frozen=True)
class Authority:
    key: SigningKey
    certificate: bytes  # PEM, like all that it issues

    @classmethod
    def create(cls, key: SigningKey) -> Self:
        subject_key = public_key_text(key.public_key())
        return cls(key, _issue(key, _NAME, subject_key, AUTHORITY_LIFETIME, [], is_authority=True))

    @classmethod
    def load(cls, key_file: Path, certificate: str) -> Self:
        try:
            key = load_signing_key(key_file)
        except OSError, ValueError:
            raise InputError(
                f"{key_file} is not a readable key. Give the authority's with --authority-key."
            ) from None
        if x509.load_pem_x509_certificate(certificate.encode()).public_key() != key.public_key():
            raise InputError(f"{key_file} is not this study's authority. Give that key.")
        return cls(key, certificate.encode())

    def certify_site(
        self, name: str, public_key: str, lifetime: timedelta = CERTIFICATE_LIFETIME
    ) -> bytes:
        usage = x509.ExtendedKeyUsage([ExtendedKeyUsageOID.CLIENT_AUTH])
        return _issue(self.key, name, public_key, lifetime, [usage])

    def certify_server(
        self, host: str, public_key: str, lifetime: timedelta = CERTIFICATE_LIFETIME
    ) -> bytes:
        address: x509.GeneralName
        try:
            address = x509.IPAddress(ipaddress.ip_address(host))
        except ValueError:
            address = x509.DNSName(host)
        extensions = [
            x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH]),
            x509.SubjectAlternativeName([address]),
        ]
        return _issue(self.key, "oncofed server", public_key, lifetime, extensions)


def _issue(
    issuer: SigningKey,
    name: str,
    public_key: str,
    lifetime: timedelta,
    extensions: list[x509.ExtensionType],
    *,
    is_authority: bool = False,
) -> bytes:
    now, subject_key = datetime.now(UTC), public_signing_key(public_key)
    key_usage = x509.KeyUsage(
        digital_signature=not is_authority,
        key_cert_sign=is_authority,
        crl_sign=is_authority,
        content_commitment=False,
        key_encipherment=False,
        data_encipherment=False,
        key_agreement=False,
        encipher_only=False,
        decipher_only=False,
    )
    builder = (
        x509.CertificateBuilder()
        .subject_name(x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, name)]))
        .issuer_name(x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, _NAME)]))
        .public_key(subject_key)
        .serial_number(x509.random_serial_number())
        .not_valid_before(now - _CLOCK_SLACK)
        .not_valid_after(now + lifetime)
        .add_extension(x509.BasicConstraints(is_authority, 0 if is_authority else None), True)
        .add_extension(key_usage, True)
    )
    identifiers = [
        x509.SubjectKeyIdentifier.from_public_key(subject_key),
        x509.AuthorityKeyIdentifier.from_issuer_public_key(issuer.public_key()),
    ]
    for extension in (*identifiers, *extensions):
        builder = builder.add_extension(extension, critical=False)
    return builder.sign(issuer, hashes.SHA256()).public_bytes(serialization.Encoding.PEM)
