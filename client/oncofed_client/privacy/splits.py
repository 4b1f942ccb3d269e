"""Pseudonyms and splits from a keyed hash, so that no patient's presence moves another."""

import hmac

from oncofed_common.settings import Group, Settings


def pseudonym(key: bytes, patient: str) -> str:
    return hmac.digest(key, f"pseudonym:{patient}".encode(), "sha256").hex()


def hashed_split(key: bytes, patient: str, settings: Settings) -> Group:
    position = int.from_bytes(hmac.digest(key, f"split:{patient}".encode(), "sha256")) / 2**256
    if position < settings.test_fraction:
        return "test"
    if position < settings.test_fraction + settings.validation_fraction:
        return "validation"
    return "train"
