"""MRI values have no unit, so each recipe scales them by a statistic of the organ."""

import numpy as np

from oncofed_client.radiology.scan import Scan
from oncofed_client.radiology.segmentation.morphology import Mask
from oncofed_common.arrays import Floats

Channels = dict[str, Floats]  # by sequence, with the reference first

# In multiples of the median. Enhancing tumors stay below these, and vessels and fat may not.
_MAX_BRAIN_RATIO = 4
_MAX_BREAST_RATIO = 8
_MIN_DIVISOR = 1e-12


def scale_min_max(channels: Channels, mask: Mask, *, jointly: bool) -> Channels:
    """Map the range inside `mask` to [0, 1]. Recipe version 1 pins this."""
    scaled = {}
    for name, channel in channels.items():
        values = np.concatenate([v[mask] for n, v in channels.items() if jointly or n == name])
        low = values.min()
        scaled[name] = ((channel - low) / max(float(values.max() - low), _MIN_DIVISOR)).clip(0, 1)
    return scaled


def scale_brain(channels: Channels, coarse: dict[str, Scan], organ_mask: Mask) -> Channels:
    """Return each sequence's value / median - 1, and zero where the sequence has no data.

    The median is that of `coarse` in `organ_mask`, since `channels` may be cropped to a tumor.
    """
    scaled = {}
    for name, channel in channels.items():
        ratio = (channel / _compute_median(coarse[name], organ_mask)).clip(0, _MAX_BRAIN_RATIO)
        scaled[name] = np.where(channel == 0, 0, ratio - 1)
    return scaled


def scale_breasts(channels: Channels, coarse: dict[str, Scan], organ_mask: Mask) -> Channels:
    """Divide every phase by the first phase's median, which keeps the enhancement."""
    median = _compute_median(next(iter(coarse.values())), organ_mask)
    return {name: (phase / median).clip(0, _MAX_BREAST_RATIO) for name, phase in channels.items()}


def _compute_median(scan: Scan, mask: Mask) -> float:
    """Return the median inside `mask` without zeros, which are padding and not tissue."""
    values = scan.voxels[mask & (scan.voxels > 0)]
    return float(np.median(values)) if values.size else 1.0
