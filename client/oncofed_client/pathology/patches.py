"""What the pathology recipe makes."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from oncofed_client.findings import Finding

Pixels = NDArray[np.uint8]  # [..., y, x, red-green-blue]


@dataclass(frozen=True)
class Patches:
    """The network's input."""

    pixels: Pixels  # [patch, y, x, colour]


@dataclass(frozen=True)
class Cut:
    patches: Patches
    labels: list[int]  # from a slide's outlines. Empty for a ready-cut patch, which has its row's
    findings: list[Finding]
    picture: bytes  # a JPEG for the quality report
    tumor_area_mm2: float | None  # 0 for a slide without tumor, None for a ready-cut patch
