"""ChaCha20 (RFC 8439) in Triton, so that a GPU draws its own cryptographic noise."""

import hashlib
import struct

import torch
import triton
import triton.language as tl
from torch import Tensor

_CONSTANT = b"expand 32-byte k"
_BLOCKS_PER_PROGRAM = 256
# Of OpenSSL's first 300 blocks, for the key 0, 1, ..., 31 and a zero nonce.
_KNOWN_SHA256 = "2a97a69ca215447ec3a754adb3abecd9d51f3f30b671f7af608d9cb48599a881"


def keystream(key: bytes, nonce: bytes, counter: int, blocks: int, device: torch.device) -> Tensor:
    """[16, blocks] words of 32 bits."""
    words = struct.unpack("<16i", _CONSTANT + key + counter.to_bytes(4, "little") + nonce)
    initial = torch.tensor(words, dtype=torch.int32, device=device)
    stream = initial.new_empty(16, blocks)
    _fill[(triton.cdiv(blocks, _BLOCKS_PER_PROGRAM),)](initial, stream, blocks, _BLOCKS_PER_PROGRAM)
    return stream


def require_known_answer(device: torch.device) -> None:
    """Each machine compiles the kernel anew, and wrong noise would raise no error."""
    stream = keystream(bytes(range(32)), bytes(12), 0, 300, device)
    if hashlib.sha256(stream.T.cpu().numpy().tobytes()).hexdigest() != _KNOWN_SHA256:
        raise RuntimeError("its ChaCha20 gives a wrong answer")


@triton.jit(do_not_specialize=["blocks"])
def _fill(initial: tl.tensor, stream: tl.tensor, blocks: tl.tensor, width: tl.constexpr) -> None:
    block = tl.program_id(0) * width + tl.arange(0, width)
    a0, a1, a2, a3 = _row(initial, 0, block)
    b0, b1, b2, b3 = _row(initial, 4, block)
    c0, c1, c2, c3 = _row(initial, 8, block)
    d0, d1, d2, d3 = _row(initial, 12, block)
    for _ in range(10):
        a0, b0, c0, d0 = _quarter_round(a0, b0, c0, d0)
        a1, b1, c1, d1 = _quarter_round(a1, b1, c1, d1)
        a2, b2, c2, d2 = _quarter_round(a2, b2, c2, d2)
        a3, b3, c3, d3 = _quarter_round(a3, b3, c3, d3)
        a0, b1, c2, d3 = _quarter_round(a0, b1, c2, d3)
        a1, b2, c3, d0 = _quarter_round(a1, b2, c3, d0)
        a2, b3, c0, d1 = _quarter_round(a2, b3, c0, d1)
        a3, b0, c1, d2 = _quarter_round(a3, b0, c1, d2)
    final = (a0, a1, a2, a3, b0, b1, b2, b3, c0, c1, c2, c3, d0, d1, d2, d3)
    for place in tl.static_range(16):
        word = (final[place] + _word(initial, place, block)).to(tl.int32, bitcast=True)
        tl.store(stream + place * blocks + block, word, block < blocks)


@triton.jit
def _word(initial: tl.tensor, place: tl.constexpr, block: tl.tensor) -> tl.tensor:
    """Of each block's initial state. The blocks differ only in word 12, the counter."""
    step: tl.constexpr = 1 if place == 12 else 0
    return (tl.load(initial + place) + block * step).to(tl.uint32, bitcast=True)


@triton.jit
def _row(initial: tl.tensor, first: tl.constexpr, block: tl.tensor) -> tl.tuple:
    return (
        _word(initial, first, block),
        _word(initial, first + 1, block),
        _word(initial, first + 2, block),
        _word(initial, first + 3, block),
    )


@triton.jit
def _quarter_round(a: tl.tensor, b: tl.tensor, c: tl.tensor, d: tl.tensor) -> tl.tuple:
    a, d = _mix(a, b, d, 16)
    c, b = _mix(c, d, b, 12)
    a, d = _mix(a, b, d, 8)
    c, b = _mix(c, d, b, 7)
    return a, b, c, d


@triton.jit
def _mix(total: tl.tensor, addend: tl.tensor, mixed: tl.tensor, bits: tl.constexpr) -> tl.tuple:
    total = total + addend
    mixed = mixed ^ total
    return total, (mixed << bits) | (mixed >> (32 - bits))
