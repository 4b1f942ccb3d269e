"""The fixed public scale that every physical feature is put on."""

from collections.abc import Mapping, Sequence

import numpy as np

from oncofed_common.arrays import Floats

_LIMIT = 2


def scale_features(values: Sequence[float], anchors: Mapping[str, tuple[float, float]]) -> Floats:
    """Map each value linearly, its typical normal value in `anchors` to -1 and its typical value
    in a cancer to +1, and clip it to [-2, 2]."""
    normal, cancer = np.array(list(anchors.values())).T
    scaled: Floats = 2 * (np.array(values) - normal) / (cancer - normal) - 1
    return scaled.clip(-_LIMIT, _LIMIT).astype(np.float32)
