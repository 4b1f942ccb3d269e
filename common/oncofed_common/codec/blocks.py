"""The shared mask. Ciphertexts add only if slots line up, so all sites send the same blocks."""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from oncofed_common.arrays import Doubles, Floats, Integers, pack_bits, unpack_bits
from oncofed_common.errors import ProtocolError

MIN_BLOCK_SIZE = 32
SCORE_CIPHERTEXTS = 2
_FP32_RUN = 1024  # so many values add up in fp32 with little error


@dataclass(frozen=True)
class Blocks:
    """The trained tensors, end to end, cut into equal blocks."""

    tensor_sizes: tuple[int, ...]
    keep_fraction: float
    values_per_ciphertext: int
    head_values: int = 0  # which come first

    @cached_property
    def tensor_ends(self) -> Integers:
        return np.cumsum(self.tensor_sizes)

    @property
    def values(self) -> int:
        return int(self.tensor_ends[-1])

    @property
    def sends_all(self) -> bool:
        """A ciphertext is the smallest upload, so masking less than one would save nothing."""
        return self.values <= self.values_per_ciphertext or self.keep_fraction == 1

    @property
    def size(self) -> int:
        scores = SCORE_CIPHERTEXTS * self.values_per_ciphertext
        return max(MIN_BLOCK_SIZE, math.ceil(self.values / scores))

    @property
    def count(self) -> int:
        return math.ceil(self.values / self.size)

    @property
    def kept(self) -> int:
        return self.count if self.sends_all else math.ceil(self.count * self.keep_fraction)

    def scores(self, residual: Floats, sensitivities: Floats | None = None) -> Doubles:
        """Each block's L2 norm, with every value scaled by how much the loss depends on it.

        Adam moves all weights about equally far, so the plain norm ranks them almost by chance.
        """
        factors = [residual, residual] + ([] if sensitivities is None else [sensitivities])
        return np.sqrt(_sums_of_products(factors, self.size))

    def tensor_rms(self, residual: Floats) -> Doubles:
        tensors = np.split(residual, self.tensor_ends[:-1])
        return np.sqrt([_sums_of_products([t, t], _FP32_RUN).sum() / len(t) for t in tensors])

    def top_mask(self, summed_scores: Integers) -> bytes:
        """The highest-scoring blocks, ties by index, as one bit per block.

        A small head always goes too: it starts at zero, and the trunk is of no use without it.
        """
        chosen, head = np.zeros(self.count, np.int64), math.ceil(self.head_values / self.size)
        is_optional = np.arange(self.count) >= (head if 2 * head <= self.kept else 0)
        chosen[np.lexsort((-summed_scores, is_optional))[: self.kept]] = 1
        return pack_bits(chosen, 1)

    def full_mask(self) -> bytes:
        return pack_bits(np.ones(self.count, np.int64), 1)

    def indices(self, mask: bytes) -> Integers:
        chosen = np.flatnonzero(unpack_bits(mask, self.count, 1))
        if len(chosen) != self.kept:
            raise ProtocolError(f"the mask has {len(chosen)} blocks, not the study's {self.kept}")
        indices = (chosen[:, None] * self.size + np.arange(self.size)).reshape(-1)
        return indices[: np.searchsorted(indices, self.values)]

    def spread(self, per_tensor: tuple[float, ...], indices: Integers) -> Floats:
        """One number per tensor, repeated for each of the sorted `indices` in that tensor."""
        if len(per_tensor) != len(self.tensor_sizes):
            raise ProtocolError(f"{len(per_tensor)} steps for {len(self.tensor_sizes)} tensors")
        repeats = np.diff(np.searchsorted(indices, self.tensor_ends), prepend=0)
        return np.repeat(np.array(per_tensor, np.float32), repeats)


def _sums_of_products(factors: list[Floats], run: int) -> Doubles:
    """Over each run of values, of which the last may be short. Nothing as long is allocated."""
    subscripts = ",".join(["ij"] * len(factors)) + "->i"
    whole = len(factors[0]) // run * run
    sums = [np.einsum(subscripts, *(factor[:whole].reshape(-1, run) for factor in factors))]
    if whole < len(factors[0]):
        sums.append(np.einsum(subscripts, *(factor[None, whole:] for factor in factors)))
    return np.concatenate(sums, dtype=np.float64)
