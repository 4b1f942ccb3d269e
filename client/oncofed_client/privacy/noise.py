"""Noise and sampling from cryptographic generators that only the operating system seeds."""

import logging
import math
import os
import ssl
from collections.abc import Callable
from functools import cache

import numpy as np
import torch
from torch import Tensor

from oncofed_client.threads import in_threads

# One floating-point Gaussian can be inverted to reveal the value under it. Like Opacus's secure
# mode, we add several (Holohan and Braghin 2021, arXiv 2107.10138, section 5.1).
GUARD_DRAWS = 4
_CPU_CHUNK, _GPU_CHUNK = 2**15, 2**21

log = logging.getLogger(__name__)


def secret_uniforms(count: int) -> Tensor:
    """In (0, 1), on the CPU."""
    return (_signed_uniforms(_host_words(count)) + 1) / 2


def poisson_sample(patients: int, rate: float) -> list[int]:
    """Each patient independently, as the accountant assumes. The sample may be empty."""
    return (secret_uniforms(patients) <= rate).nonzero().flatten().tolist()


def add_noise(values: Tensor, std: float) -> None:
    """In place, on a flat tensor."""
    if std == 0:
        return
    gpu_words = _gpu_generator(values.device) if values.is_cuda else None
    words, size = (gpu_words, _GPU_CHUNK) if gpu_words else (_host_words, _CPU_CHUNK)

    def add_to(chunk: Tensor) -> None:
        draws = _signed_uniforms(words(GUARD_DRAWS * len(chunk)).to(chunk.device)).erfinv_()
        # The inverse error function of such a uniform is a Gaussian of variance 1/2.
        noise = draws.view(GUARD_DRAWS, -1).sum(dim=0).mul_(std * math.sqrt(2 / GUARD_DRAWS))
        chunk.copy_(noise.add_(chunk))

    chunks = torch.split(values, size)
    if values.is_cuda or len(chunks) == 1:
        list(map(add_to, chunks))
    else:
        list(in_threads(add_to, chunks, len(chunks)))


def _signed_uniforms(words: Tensor) -> Tensor:
    """53 bits of each word, as a float64 in (-1, 1)."""
    return words.bitwise_right_shift_(11).double().add_(0.5).mul_(2**-52)


def _host_words(count: int) -> Tensor:
    """From OpenSSL's generator: AES-256 in counter mode (NIST SP 800-90A)."""
    return torch.from_numpy(np.frombuffer(bytearray(ssl.RAND_bytes(8 * count)), np.int64))


@cache
def _gpu_generator(device: torch.device) -> Callable[[int], Tensor] | None:
    try:
        from oncofed_client.privacy import chacha

        chacha.require_known_answer(device)
    except Exception as error:  # Triton's own errors, and those of the C compiler that it runs
        log.warning("The CPU draws the noise, more slowly, since Triton cannot: %s", error)
        return None

    def words(count: int) -> Tensor:
        stream = chacha.keystream(os.urandom(32), bytes(12), 0, math.ceil(count / 8), device)
        return stream.flatten().view(torch.int64)[:count]

    return words
