"""The sparse global update, which the server stores and every party applies identically."""

from collections.abc import Collection, Mapping
from typing import Literal, Self

import numpy as np
from pydantic import Field

from oncofed_common.arrays import Floats, Integers, unpack_bits
from oncofed_common.codec import entropy
from oncofed_common.codec.blocks import Blocks
from oncofed_common.codec.quantisation import relative_weights
from oncofed_common.documents import Record
from oncofed_common.secure_sum.parameters import MAX_VALUE
from oncofed_common.study import MAX_SITES


class SparseUpdate(Record):
    mask: bytes
    contributors: int = Field(ge=1, le=MAX_SITES)
    scales: tuple[float, ...]  # per tensor
    sums: bytes
    coding: Literal["bits", "entropy"] = "bits"  # stored updates that name none are bit-packed

    @classmethod
    def of_sum(
        cls,
        weights: Mapping[str, float],
        steps: tuple[float, ...],
        mask: bytes,
        contributors: Collection[str],
        sums: Integers,
    ) -> Self:
        """The weighted mean over the contributors, who scaled by weight / heaviest weight."""
        relative = relative_weights(weights)
        total = sum(relative[site] for site in contributors)
        factor = 1 / total if total else 0.0
        bound = MAX_VALUE * len(contributors)
        return cls(
            mask=mask,
            contributors=len(contributors),
            scales=tuple(step * factor for step in steps),
            sums=entropy.compress(sums + bound, (2 * bound).bit_length()),
            coding="entropy",
        )

    def apply(self, blocks: Blocks, weights: Floats) -> None:
        """In place, in fp32, as a separate multiply and add: a fused one differs by machine."""
        indices = blocks.indices(self.mask)
        bound = MAX_VALUE * self.contributors
        decode = entropy.decompress if self.coding == "entropy" else unpack_bits
        sums = decode(self.sums, len(indices), (2 * bound).bit_length())
        sums -= bound
        change = blocks.spread(self.scales, indices)
        np.multiply(change, sums, out=change, dtype=np.float32)
        weights[indices] += change
