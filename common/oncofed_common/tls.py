"""TLS 1.3 with certificates both ways, trusting the study's authority and nothing else."""

import ssl
from pathlib import Path


def server_context(authority: str, certificate: Path, key: Path) -> ssl.SSLContext:
    return _mutual(ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), authority, certificate, key)


def client_context(authority: str, certificate: Path, key: Path) -> ssl.SSLContext:
    return _mutual(ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT), authority, certificate, key)


def _mutual(
    context: ssl.SSLContext, authority: str, certificate: Path, key: Path
) -> ssl.SSLContext:
    context.minimum_version = ssl.TLSVersion.TLSv1_3
    context.verify_mode = ssl.CERT_REQUIRED
    context.verify_flags |= ssl.VERIFY_X509_STRICT
    context.load_verify_locations(cadata=authority)
    context.load_cert_chain(certificate, key)
    return context
