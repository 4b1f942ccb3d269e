"""When a certificate runs out, and how early that is announced."""

from datetime import UTC, datetime, timedelta

from cryptography import x509

NOTICE = timedelta(days=30)


def expiry_of(certificate: bytes) -> datetime:
    return x509.load_pem_x509_certificate(certificate).not_valid_after_utc


def expiry_notice(owner: str, expiry: datetime) -> str | None:
    left = expiry - datetime.now(UTC)
    if left > NOTICE:
        return None
    verb = "expires" if left > timedelta(0) else "expired"
    return (
        f"The certificate of {owner} {verb} on {expiry:%Y-%m-%d}. "
        "The coordinator renews it with: oncofed study renew"
    )
