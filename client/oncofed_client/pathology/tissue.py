"""Where a slide has tissue: Otsu's threshold on saturation, then closing and opening."""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np
import SimpleITK as sitk  # noqa: N813
from numpy.typing import NDArray
from PIL import Image
from scipy import ndimage

from oncofed_client.pathology.patches import Pixels
from oncofed_client.pathology.slide import Slide

Mask = NDArray[np.bool_]

# Otsu always splits: glass into two kinds of glass, or tissue into pale and dark.
_SATURATION_RANGE = (14, 28)
_MIN_BRIGHTNESS = 40  # below it lie dust, the cover slip's edge and unlit glass
_CELLS_PER_TILE = 4
_MAX_OVERVIEW_PIXELS = 25e6
_MIN_TISSUE_SHARE = 0.25


def stained(pixels: Pixels) -> Mask:
    _, saturation, brightness = np.moveaxis(
        np.asarray(Image.fromarray(pixels).convert("HSV")), 2, 0
    )
    is_lit = brightness > _MIN_BRIGHTNESS
    otsu = sitk.OtsuThresholdImageFilter()
    otsu.Execute(sitk.GetImageFromArray(saturation * is_lit))
    mask: Mask = is_lit & (saturation > np.clip(otsu.GetThreshold(), *_SATURATION_RANGE))
    return mask


@dataclass(frozen=True)
class Survey:
    """A slide at low power, on the grid of its tiles."""

    overview: Pixels
    tissue: Mask  # like the overview
    tiles: Mask  # [row, column]: those with tissue
    tile_side: float  # in the slide's pixels

    @classmethod
    def of(cls, slide: Slide, tile_microns: float) -> Self:
        side = tile_microns / slide.mpp
        rows, columns = math.ceil(slide.height / side), math.ceil(slide.width / side)
        affordable = int(math.sqrt(_MAX_OVERVIEW_PIXELS / (rows * columns)))
        cells = max(min(_CELLS_PER_TILE, affordable), 1)
        overview = slide.read((0, 0), (columns * cells, rows * cells), tile_microns / cells)
        tissue = ndimage.grey_opening(ndimage.grey_closing(stained(overview), 3), 3)
        share = tissue.reshape(rows, cells, columns, cells).mean(axis=(1, 3), dtype=np.float32)
        return cls(overview, tissue, share >= _MIN_TISSUE_SHARE, side)

    @property
    def scale(self) -> float:
        """The slide's pixels in one of the overview's."""
        return float(self.tile_side * len(self.tiles) / len(self.tissue))
