"""Additively homomorphic RLWE encryption of 8-bit vectors, exact with no rounding.

c = a·k + e + m in every limb. The guard limb has m = 0, so it reveals the summed error, which is
then taken off the payload limbs.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from oncofed_common.arrays import Integers, pack_bits, packed_size, unpack_bits
from oncofed_common.errors import ProtocolError
from oncofed_common.secure_sum.parameters import DEGREE, GUARD_PRIME, MAX_VALUE, Parameters
from oncofed_common.secure_sum.ring import ring_for
from oncofed_common.secure_sum.sampling import MAX_SAMPLE, discrete_gaussian, public_residues


class DecryptionError(ProtocolError):
    """The key does not open the ciphertext: a share, a box or an upload was wrong."""


@dataclass(frozen=True)
class SecretKey:
    coefficients: Integers = field(repr=False)


@dataclass(frozen=True)
class Ciphertext:
    parameters: Parameters
    limbs: Integers  # [limb, block, coefficient]

    def __add__(self, other: Self) -> Self:
        total = self.limbs + other.limbs
        return type(self)(self.parameters, total % _moduli(self.parameters))

    def to_bytes(self) -> bytes:
        pairs = zip(self.limbs, self.parameters.primes, strict=True)
        return b"".join(pack_bits(limb, prime.bit_length()) for limb, prime in pairs)

    @classmethod
    def from_bytes(cls, parameters: Parameters, wire: bytes, values: int) -> Self:
        count = parameters.blocks_for(values) * DEGREE
        limbs, start = [], 0
        for prime in parameters.primes:
            end = start + packed_size(count, prime.bit_length())
            limbs.append(unpack_bits(wire[start:end], count, prime.bit_length()))
            start = end
        stacked = np.stack(limbs).reshape(len(limbs), -1, DEGREE)
        if start != len(wire):
            raise ProtocolError(f"the ciphertext has {len(wire)} bytes, not {start}")
        if (stacked >= _moduli(parameters)).any():
            raise ProtocolError("the ciphertext holds a residue that is not below its prime")
        return cls(parameters, stacked)


def encrypt(
    parameters: Parameters, context: bytes, values: Integers
) -> tuple[Ciphertext, SecretKey]:
    """Encrypt under a fresh key, so that no key ever covers two vectors."""
    if values.min() < -MAX_VALUE or values.max() > MAX_VALUE:
        raise ValueError(f"values must lie within ±{MAX_VALUE}")
    blocks = parameters.blocks_for(len(values))
    padded = np.zeros(blocks * parameters.values_per_block, np.uint8)
    np.add(values, MAX_VALUE, out=padded[: len(values)], casting="unsafe")
    rows = _digit_rows(padded, blocks)

    key = SecretKey(discrete_gaussian(DEGREE))
    limbs = _pad(parameters, context, key, blocks)
    limbs += discrete_gaussian(blocks * DEGREE).reshape(blocks, DEGREE)
    for limb, digits in zip(limbs[1:], parameters.digits, strict=True):
        for place in range(digits):
            limb += next(rows) * np.int64(parameters.radix**place)
    return Ciphertext(parameters, limbs % _moduli(parameters)), key


def remove_pad(total: Ciphertext, context: bytes, key: SecretKey) -> Integers:
    """c - a·k: the summed error in the guard limb, and error plus message in the others."""
    pad = _pad(total.parameters, context, key, total.limbs.shape[1])
    return (total.limbs - pad) % _moduli(total.parameters)


def decrypt(
    total: Ciphertext, context: bytes, key: SecretKey, *, contributors: int, values: int
) -> Integers:
    parameters = total.parameters
    guard, *payload = remove_pad(total, context, key)
    error = centred(guard, GUARD_PRIME)
    if np.abs(error).max() > MAX_SAMPLE * contributors:
        raise DecryptionError("the noise check failed")
    shifted = np.empty(len(guard) * parameters.values_per_block, np.int64)
    rows = _digit_rows(shifted, len(guard))
    for limb, prime, digits in zip(
        payload, parameters.payload_primes, parameters.digits, strict=True
    ):
        message = (limb - error) % prime
        for _ in range(digits - 1):
            np.divmod(message, parameters.radix, out=(message, next(rows)))
        next(rows)[:] = message
    if shifted.max() > 2 * MAX_VALUE * contributors:
        raise DecryptionError("a value lies outside the range of any sum")
    shifted -= MAX_VALUE * contributors
    return shifted[:values]


def centred(residues: Integers, prime: int) -> Integers:
    return (residues + prime // 2) % prime - prime // 2


def _digit_rows(padded: NDArray[Any], blocks: int) -> Iterator[NDArray[Any]]:
    """Views of the values that each digit carries, as [block, coefficient]."""
    return iter(padded.reshape(blocks, -1, DEGREE).swapaxes(0, 1))


def _pad(parameters: Parameters, context: bytes, key: SecretKey, blocks: int) -> Integers:
    """a·k in every limb. Each block has its own a, expanded here and never taken from a peer."""
    limbs = []
    for limb, prime in enumerate(parameters.primes):
        public = public_residues(context, limb, blocks * DEGREE, prime).reshape(blocks, DEGREE)
        limbs.append(ring_for(prime).multiply(public, key.coefficients))
    return np.stack(limbs)


def _moduli(parameters: Parameters) -> Integers:
    return np.array(parameters.primes).reshape(-1, 1, 1)
