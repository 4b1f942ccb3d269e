"""The secure sum's randomness: secrets from the operating system, public values from SHAKE."""

import hashlib
import os
from collections.abc import Callable
from decimal import Decimal, localcontext
from functools import cache
from itertools import accumulate

import numpy as np

from oncofed_common.arrays import Integers

# The server learns the summed key and error. The hint-RLWE reduction (ePrint 2023/623) then
# leaves plain RLWE at half this width, which is still above the HE standard's 3.2.
SIGMA = 8
MAX_SAMPLE = 73


@cache
def magnitude_table() -> Integers:
    """P(|x| <= k) of the discrete Gaussian, scaled to 2^63."""
    with localcontext(prec=60):
        masses = [
            (2 if k else 1) * (Decimal(-k * k) / (2 * SIGMA**2)).exp() for k in range(20 * SIGMA)
        ]
        total = sum(masses)
        return np.array([int(mass / total * 2**63) for mass in accumulate(masses[:MAX_SAMPLE])])


def discrete_gaussian(count: int) -> Integers:
    words = np.frombuffer(os.urandom(8 * count), np.int64)
    uniform = words & (2**63 - 1)
    magnitudes = np.zeros(count, np.int8)
    for entry in magnitude_table():  # every entry, so that no branch depends on a secret
        magnitudes += uniform >= entry
    signed: Integers = magnitudes * (1 + 2 * (words >> 63))
    return signed


def secret_residues(count: int, prime: int) -> Integers:
    return _residues(os.urandom, count, prime)


def public_residues(context: bytes, limb: int, count: int, prime: int) -> Integers:
    return _residues(hashlib.shake_128(b"a" + context + bytes([limb])).digest, count, prime)


def _residues(read: Callable[[int], bytes], count: int, prime: int) -> Integers:
    """The first `count` words below the prime, after masking each to the prime's bit length."""
    span = 1 << prime.bit_length()
    words = int(count * span / prime * 1.05) + 64
    while True:
        candidates = np.frombuffer(read(8 * words), "<i8") & (span - 1)
        accepted: Integers = candidates[candidates < prime]
        if len(accepted) >= count:
            return accepted[:count]
        words *= 2
