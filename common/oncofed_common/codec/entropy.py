"""Lossless coding of bounded integers, in little more than their entropy if they are bell-shaped.

Each value's top eight bits make a byte, which zstd's Huffman stage codes well. The bits below them
are close to uniform, and are packed.
"""

from compression.zstd import (
    CompressionParameter,
    DecompressionParameter,
    ZstdCompressor,
    ZstdDecompressor,
    ZstdError,
)
from typing import Any

import numpy as np

from oncofed_common.arrays import Integers, pack_bits, packed_size, unpack_bits
from oncofed_common.errors import ProtocolError

_WINDOW_LOG = 17
# In noise a repeat is chance, and costs more than it saves. So zstd hardly looks for any.
_PARAMETERS: dict[int, int] = {
    CompressionParameter.compression_level: 1,
    CompressionParameter.min_match: 7,
    CompressionParameter.hash_log: 6,
    CompressionParameter.window_log: _WINDOW_LOG,
}


def compress(values: Integers, bits: int) -> bytes:
    """Of non-negative values below 2 ** `bits`."""
    low_bits = _low_bits(bits)
    narrow = values.astype(_narrowest(bits))
    high = (narrow >> low_bits).astype(np.uint8).tobytes()
    low = pack_bits(narrow & ((1 << low_bits) - 1), low_bits)
    coder = ZstdCompressor(options=_PARAMETERS)
    # A block has one Huffman table, so the two parts must not share one.
    return coder.compress(high, coder.FLUSH_BLOCK) + coder.compress(low, coder.FLUSH_FRAME)


def decompress(coded: bytes, count: int, bits: int) -> Integers:
    low_bits = _low_bits(bits)
    size = count + packed_size(count, low_bits)
    decoder = ZstdDecompressor(options={DecompressionParameter.window_log_max: _WINDOW_LOG})
    try:
        plain = decoder.decompress(coded, max_length=size + 1)
    except ZstdError:
        plain = b""
    if len(plain) != size or not decoder.eof or decoder.unused_data:
        raise ProtocolError(f"the coded values are not {count} of {bits} bits")
    values = unpack_bits(plain[count:], count, low_bits)
    values |= np.frombuffer(plain, np.uint8, count).astype(_narrowest(bits)) << low_bits
    return values


def _low_bits(bits: int) -> int:
    return max(bits - 8, 1)


def _narrowest(bits: int) -> np.dtype[Any]:
    return np.min_scalar_type(2**bits - 1)
