"""Products in Z_p[X]/(X^N + 1), computed by the SEAL that TenSEAL ships.

SEAL has no coefficient setter, so polynomials go in and out through its file format. It is only
ever given what this process built: SEAL 4.3's loader is not safe on bytes from the network.
"""

import os
import struct
import tempfile
from collections.abc import Iterator
from compression import zstd
from contextlib import contextmanager
from functools import cache
from pathlib import Path

import numpy as np
from tenseal import sealapi

from oncofed_common.arrays import Integers
from oncofed_common.secure_sum.parameters import DEGREE, seal_context

_HEADER = struct.Struct("<HBBBBHQ")
_MAGIC = 0xA15E
_CIPHERTEXT_WORDS_AT = 97
_MAX_POLYNOMIALS = 16  # in one SEAL ciphertext


class Ring:
    def __init__(self, prime: int) -> None:
        self.prime = prime
        self.context = seal_context((prime,), sealapi.SEC_LEVEL_TYPE.NONE)
        self.evaluator = sealapi.Evaluator(self.context)

    def multiply(self, polynomials: Integers, factor: Integers) -> Integers:
        """Each row of `polynomials` times `factor`, reduced."""
        transformed_factor = self.load_plain(sealapi.Plaintext(), self.transform(factor))
        products = []
        for start in range(0, len(polynomials), _MAX_POLYNOMIALS):
            rows = polynomials[start : start + _MAX_POLYNOMIALS]
            # A SEAL ciphertext holds at least two polynomials.
            batch = self.load_ciphertext(rows if len(rows) > 1 else rows.repeat(2, axis=0))
            self.evaluator.transform_to_ntt_inplace(batch)
            self.evaluator.multiply_plain_inplace(batch, transformed_factor)
            self.evaluator.transform_from_ntt_inplace(batch)
            products.append(_polynomials(batch)[: len(rows)])
        return np.concatenate(products)

    def transform(self, polynomial: Integers) -> Integers:
        # SEAL refuses a ciphertext whose second polynomial is zero.
        pair = self.load_ciphertext(np.stack([polynomial % self.prime, np.ones_like(polynomial)]))
        self.evaluator.transform_to_ntt_inplace(pair)
        transformed: Integers = _polynomials(pair)[0]
        return transformed

    def load_ciphertext(self, polynomials: Integers) -> sealapi.Ciphertext:
        fields = (*self.context.first_parms_id(), False, len(polynomials), DEGREE, 1, 1.0, 1)
        return self._load(sealapi.Ciphertext(), struct.pack("<4QBQQQdQ", *fields), polynomials)

    def load_plain(self, target: sealapi.Plaintext, transformed: Integers) -> sealapi.Plaintext:
        fields = (*self.context.first_parms_id(), DEGREE, 1.0)
        return self._load(target, struct.pack("<4QQd", *fields), transformed)

    def _load(self, target: sealapi.Plaintext, fields: bytes, words: Integers) -> sealapi.Plaintext:
        array = _with_header(struct.pack("<Q", words.size) + words.astype("<u8").tobytes())
        with _scratch_file() as path:
            path.write_bytes(_with_header(fields + array))
            target.load(self.context, str(path))
        return target


ring_for = cache(Ring)


def _with_header(body: bytes) -> bytes:
    seal = sealapi.Serialization.SEALHeader()
    version = (seal.version_major, seal.version_minor)
    return _HEADER.pack(_MAGIC, _HEADER.size, *version, 0, 0, _HEADER.size + len(body)) + body


def _polynomials(ciphertext: sealapi.Ciphertext) -> Integers:
    with _scratch_file() as path:
        ciphertext.save(str(path))
        compressed = path.read_bytes()[_HEADER.size :]
    body = zstd.decompress(compressed)
    return np.frombuffer(body, "<i8", offset=_CIPHERTEXT_WORDS_AT).reshape(-1, DEGREE)


@contextmanager
def _scratch_file() -> Iterator[Path]:
    """SEAL takes only paths. On Linux this one is in memory, so no key reaches a disk."""
    if hasattr(os, "memfd_create"):
        with os.fdopen(os.memfd_create("seal"), "wb") as file:
            yield Path(f"/proc/self/fd/{file.fileno()}")
    else:
        with tempfile.NamedTemporaryFile() as named:
            yield Path(named.name)
