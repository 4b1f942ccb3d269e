"""Shamir sharing of a key, coefficient by coefficient. Sums of shares are shares of the sum."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from math import prod
from typing import Self

import numpy as np

from oncofed_common.arrays import Integers, pack_bits, unpack_bits
from oncofed_common.errors import ProtocolError
from oncofed_common.secure_sum.cipher import SecretKey, centred
from oncofed_common.secure_sum.parameters import DEGREE
from oncofed_common.secure_sum.sampling import secret_residues

FIELD = 65_521


@dataclass(frozen=True)
class Share:
    residues: Integers = field(repr=False)

    def __add__(self, other: Self) -> Self:
        return type(self)((self.residues + other.residues) % FIELD)

    def to_bytes(self) -> bytes:
        return pack_bits(self.residues, FIELD.bit_length())

    @classmethod
    def from_bytes(cls, wire: bytes) -> Self:
        residues = unpack_bits(wire, DEGREE, FIELD.bit_length())
        if residues.max() >= FIELD:
            raise ProtocolError("a key share holds a value outside its field")
        return cls(residues)


def split(key: SecretKey, *, sites: int, threshold: int) -> list[Share]:
    """The shares at the points 1 to `sites`."""
    hiding = secret_residues((threshold - 1) * DEGREE, FIELD).reshape(-1, DEGREE)
    polynomials = np.vstack([key.coefficients % FIELD, hiding], dtype=np.float64)
    powers = [[pow(point, i, FIELD) for i in range(threshold)] for point in range(1, sites + 1)]
    # Exact in doubles: each sum is below threshold * FIELD², far from 2^53.
    values = np.array(powers, np.float64) @ polynomials
    return [Share(row) for row in values.astype(np.int64) % FIELD]


def combine(shares: Mapping[int, Share]) -> SecretKey:
    """Lagrange interpolation at zero, from shares by point."""
    total = np.zeros(DEGREE, np.int64)
    for point, share in shares.items():
        others = [other for other in shares if other != point]
        weight = prod(others) * pow(prod(other - point for other in others), -1, FIELD) % FIELD
        total = (total + weight * share.residues) % FIELD
    return SecretKey(centred(total, FIELD))
