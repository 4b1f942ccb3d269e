"""Stain normalisation (Macenko et al. 2009), each case from its own pixels alone."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from oncofed_client.pathology.patches import Pixels
from oncofed_common.arrays import Floats

# The reference in public use since Veta's implementation: the optical densities of haematoxylin
# and eosin, and the 99th percentile of each one's concentration.
REFERENCE_STAINS = np.array([[0.5626, 0.7201, 0.4062], [0.2159, 0.8012, 0.5581]])
REFERENCE_PEAKS = np.array([1.9705, 1.0308])
_DENSITY = -np.log(np.arange(1, 257, dtype=np.float32) / 256)
_MIN_DENSITY = 0.15
_MIN_PIXELS, _MAX_PIXELS = 200, 200_000
_MIN_ANGLE = 0.05  # radians between the stains; with less there is only one


@dataclass(frozen=True)
class Stain:
    mixing: Floats | None  # from a case's optical densities to the reference's

    @classmethod
    def of(cls, sample: Pixels) -> Self:
        """It changes nothing if the sample does not show two stains."""
        colours = sample.reshape(-1, 3)
        density = _DENSITY[colours[:: len(colours) // _MAX_PIXELS + 1]].astype(float)
        tissue = density[density.min(axis=1) > _MIN_DENSITY]
        if len(tissue) < _MIN_PIXELS:
            return cls(None)
        plane = np.linalg.eigh(tissue.T @ tissue)[1][:, [2, 1]]
        plane[:, 0] *= np.sign(plane[:, 0].sum())
        along, across = (tissue @ plane).T
        angles = np.percentile(np.arctan2(across, along), [1, 99])
        stains = np.c_[np.cos(angles), np.sin(angles)] @ plane.T
        unmixing = np.linalg.pinv(stains[np.argsort(-stains[:, 0])])  # haematoxylin absorbs red
        peaks = np.percentile(tissue @ unmixing, 99, axis=0)
        if np.ptp(angles) < _MIN_ANGLE or peaks.min() <= 0:
            return cls(None)
        return cls((unmixing * (REFERENCE_PEAKS / peaks) @ REFERENCE_STAINS).astype(np.float32))

    def normalised(self, pixels: Pixels) -> Pixels:
        if self.mixing is None:
            return pixels
        density = (_DENSITY[pixels].reshape(-1, 3) @ self.mixing).clip(0, None)
        light: Floats = (256 * np.exp(-density) - 0.5).clip(0, None)
        return light.astype(np.uint8).reshape(pixels.shape)
