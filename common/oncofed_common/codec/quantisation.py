"""Eight-bit steps: how the server picks them and how a site rounds to them."""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from oncofed_common.arrays import Doubles, Floats, Integers
from oncofed_common.codec.blocks import Blocks
from oncofed_common.secure_sum.parameters import MAX_VALUE

RANGE_IN_RMS = 5
MIN_STEP = 1e-20
_VALUES_IN_CACHE = 8192


def relative_weights(weights: Mapping[str, float]) -> dict[str, float]:
    """What each site scales its update by. All are zero in a round that has no updates."""
    heaviest = max(weights.values()) or 1
    return {site: weight / heaviest for site, weight in weights.items()}


def value_steps(
    blocks: Blocks, tensor_rms: Mapping[str, Sequence[float]], weights: Mapping[str, float]
) -> tuple[float, ...]:
    """Per tensor, a step that covers every site's scaled values but for rare outliers."""
    relative = relative_weights(weights)
    scaled = [np.array(rms) * relative[site] for site, rms in tensor_rms.items()]
    # All of a tensor's energy may lie in the kept blocks, which raises their RMS by this much.
    concentration = math.sqrt(blocks.count / blocks.kept)
    steps = np.max(scaled, axis=0) * RANGE_IN_RMS * concentration / MAX_VALUE
    return tuple(np.maximum(steps, MIN_STEP).tolist())


def score_step(largest_scores: Sequence[float]) -> float:
    return max(max(largest_scores) / (2 * MAX_VALUE), MIN_STEP)


def quantise_scores(scores: Doubles, step: float) -> Integers:
    """Scores are never negative, so they are shifted down to use all 255 levels."""
    return np.minimum(np.rint(scores / step), 2 * MAX_VALUE).astype(np.int64) - MAX_VALUE


def take(
    blocks: Blocks, mask: bytes, steps: tuple[float, ...], residual: Floats, relative_weight: float
) -> Integers:
    """The integers to send, which are taken out of `residual`."""
    indices = blocks.indices(mask)
    spread = blocks.spread(steps, indices)
    values = np.empty(len(indices), np.int64)
    for start in range(0, len(indices), _VALUES_IN_CACHE):
        part = slice(start, start + _VALUES_IN_CACHE)
        at = indices[part]
        values[part], residual[at] = quantise(residual[at], spread[part], relative_weight)
    return values


def quantise(values: Floats, steps: Floats, relative_weight: float) -> tuple[Integers, Floats]:
    """The integers to send, and what stays in the residual. The heaviest site has weight 1."""
    if relative_weight == 0:
        return np.zeros(len(values), np.int64), values
    own_steps = steps.astype(np.float64) / relative_weight
    levels = np.clip(np.rint(values / own_steps), -MAX_VALUE, MAX_VALUE)
    return levels.astype(np.int64), (values - levels * own_steps).astype(np.float32)
