"""Array types, and the bit-packed form in which integers travel."""

from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from oncofed_common.errors import ProtocolError

Integers = NDArray[np.int64]
Floats = NDArray[np.float32]
Doubles = NDArray[np.float64]


# Eight values fill a whole number of bytes, so each such group is packed alike.
_GROUP = 8
_WORD_BITS = 64
_GROUPS_IN_CACHE = 4096


def packed_size(count: int, bits: int) -> int:
    return -(-count * bits // 8)


def pack_bits(values: Integers, bits: int) -> bytes:
    """Each non-negative value in exactly `bits` bits, little-endian."""
    flat, parts = values.reshape(-1), []
    for start in range(0, len(flat), _GROUP * _GROUPS_IN_CACHE):
        groups = _in_rows(flat[start : start + _GROUP * _GROUPS_IN_CACHE], _GROUP, np.uint64)
        words = np.zeros((len(groups), packed_size(1, bits)), "<u8")
        for place in range(_GROUP):
            word, shift = divmod(place * bits, _WORD_BITS)
            words[:, word] |= groups[:, place] << shift
            if shift + bits > _WORD_BITS:
                words[:, word + 1] = groups[:, place] >> (_WORD_BITS - shift)
        parts.append(np.ascontiguousarray(words.view(np.uint8)[:, :bits]))
    return b"".join(part.data for part in parts)[: packed_size(len(flat), bits)]


def unpack_bits(packed: bytes, count: int, bits: int) -> Integers:
    if len(packed) != packed_size(count, bits):
        raise ProtocolError(f"{len(packed)} bytes cannot hold {count} values of {bits} bits")
    rows = _in_rows(np.frombuffer(packed, np.uint8), bits, np.uint8)
    values = np.empty((len(rows), _GROUP), np.uint64)
    for start in range(0, len(rows), _GROUPS_IN_CACHE):
        groups = values[start : start + _GROUPS_IN_CACHE]
        words = np.zeros((len(groups), packed_size(1, bits)), "<u8")
        words.view(np.uint8)[:, :bits] = rows[start : start + _GROUPS_IN_CACHE]
        for place in range(_GROUP):
            word, shift = divmod(place * bits, _WORD_BITS)
            groups[:, place] = words[:, word] >> shift
            if shift + bits > _WORD_BITS:
                groups[:, place] |= words[:, word + 1] << (_WORD_BITS - shift)
        groups &= (1 << bits) - 1
    return values.view(np.int64).reshape(-1)[:count]


def _in_rows(flat: NDArray[Any], width: int, kind: DTypeLike) -> NDArray[Any]:
    """With zeros to fill the last row."""
    rows = np.zeros((-(-len(flat) // width), width), kind)
    rows.reshape(-1)[: len(flat)] = flat
    return rows
