"""What a study fixes about tiles."""

import io
from dataclasses import dataclass
from typing import Self

import numpy as np
from PIL import Image

from oncofed_client.pathology.patches import Pixels
from oncofed_client.pathology.picture import jpeg
from oncofed_client.pathology.stain import Stain
from oncofed_common.settings import Architecture


@dataclass(frozen=True)
class Tiling:
    recipe: str
    side: int  # pixels
    mpp: float
    normalise_stain: bool
    patches_per_slide: int

    @classmethod
    def of(cls, recipe: str, architecture: Architecture) -> Self:
        mpp, count = architecture.microns_per_pixel, architecture.patches_per_slide
        assert mpp is not None
        assert count is not None
        side, normalise = architecture.input_size[0], bool(architecture.normalise_stain)
        return cls(recipe, side, mpp, normalise, count)

    @property
    def microns(self) -> float:
        return self.side * self.mpp

    def stain_of(self, sample: Pixels) -> Stain:
        return Stain.of(sample) if self.normalise_stain else Stain(None)

    def finished(self, patch: Pixels, jpeg_quality: int | None) -> Pixels:
        """A ready-cut one."""
        patch = degraded(patch, jpeg_quality)
        return self.stain_of(patch).normalised(patch)


def degraded(patches: Pixels, jpeg_quality: int | None) -> Pixels:
    """As a simulated hospital with poor equipment would have them."""
    if jpeg_quality is None or not len(patches):
        return patches
    files = (io.BytesIO(jpeg(Image.fromarray(patch), jpeg_quality)) for patch in patches)
    return np.stack([np.asarray(Image.open(file)) for file in files])
