"""Tissue has no up or down, and every laboratory stains and scans a little differently."""

import math

import numpy as np
import torch
from torch import Tensor

from oncofed_common.settings import Settings


def augment_patch(patch: Tensor, settings: Settings, random: np.random.Generator) -> Tensor:
    """`patch` is [1, colour, y, x], from 0 to 1. A power scales a colour's optical density."""
    from torchvision.transforms.v2.functional import adjust_saturation, adjust_sharpness  # slow

    turned = patch.rot90(int(random.integers(4)), (2, 3))
    turned = turned.flip(3) if random.integers(2) else turned
    colour, focus, shared, *own = random.uniform(-1, 1, 6) * settings.intensity_change
    powers = torch.tensor(np.exp(shared + np.array(own) / 2)).to(patch)
    stained = adjust_saturation(turned ** powers[:, None, None], math.exp(colour))
    scanned: Tensor = adjust_sharpness(stained, math.exp(3 * focus))
    return scanned
