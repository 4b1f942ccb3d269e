"""A synthetic H&E patch. Tumour has fewer, larger and paler nuclei than lymphoid tissue."""

import numpy as np
from scipy import ndimage

from oncofed_client.pathology.patches import Pixels
from oncofed_client.pathology.stain import REFERENCE_STAINS
from oncofed_common.arrays import Doubles

SIDE = 96


def tissue(random: np.random.Generator, label: int, scanner: Doubles, side: int = SIDE) -> Pixels:
    radius = random.normal(4.6 if label else 3, 0.45)
    seeds = random.random((side, side)) < 0.3 / (np.pi * radius**2)
    nuclei = ndimage.gaussian_filter(1.0 * (ndimage.distance_transform_edt(~seeds) < radius), 0.7)
    stroma, grain = (ndimage.gaussian_filter(random.normal(size=seeds.shape), s) for s in (3, 0.6))
    haematoxylin = (
        nuclei * ((1.1 if label else 1.5) + 0.5 * grain) * (0.8 + 0.4 * scanner[0]) + 0.15
    )
    eosin = (1 - nuclei) * (0.55 + 2 * stroma + 0.2 * grain).clip(0) * (0.7 + 0.6 * scanner[1])
    density = np.dstack([haematoxylin.clip(0), eosin]) @ REFERENCE_STAINS
    light: Doubles = 245 * np.exp(-density)
    return light.astype(np.uint8)
