"""A case's thumbnail: the slide with its tissue and tumour outlined, and some of its patches."""

import io
from collections.abc import Sequence

import numpy as np
import shapely
from PIL import Image, ImageDraw, ImageOps
from scipy import ndimage

from oncofed_client.pathology.patches import Pixels
from oncofed_client.pathology.tissue import Survey

_SIDE = 84
_TISSUE, _TUMOUR = (0, 150, 130), (255, 176, 0)


def slide_picture(
    survey: Survey, tumour: shapely.Geometry, patches: Pixels, labels: Sequence[int]
) -> bytes:
    """Beside the slide, a row of tumour patches and a row of normal ones."""
    small = ImageOps.contain(Image.fromarray(survey.overview), (4 * _SIDE, 3 * _SIDE))
    tissue = np.asarray(Image.fromarray(survey.tissue).resize(small.size))
    edge = Image.fromarray(tissue & ~ndimage.binary_erosion(tissue, border_value=1))
    small.paste(_TISSUE, mask=edge)
    draw_shape(small, tumour, survey.scale * survey.tissue.shape[1] / small.width, _TUMOUR)
    sheet = Image.new("RGB", (small.width + 3 * _SIDE + 8, max(small.height, 2 * _SIDE)), "white")
    sheet.paste(small)
    for row, label in enumerate((1, 0)):
        for column, patch in enumerate(patches[np.equal(labels, label)][:3]):
            tile = Image.fromarray(patch).resize((_SIDE - 6, _SIDE - 6))
            framed = ImageOps.expand(tile, 2, _TUMOUR if label else _TISSUE)
            sheet.paste(framed, (small.width + 8 + column * _SIDE, row * _SIDE))
    return jpeg(sheet)


def draw_shape(
    image: Image.Image, shape: shapely.Geometry, scale: float, colour: tuple[int, int, int]
) -> None:
    pen = ImageDraw.Draw(image)
    for ring in shapely.get_rings(shapely.get_parts(shape)):
        pen.line((shapely.get_coordinates(ring) / scale).ravel().tolist(), colour, width=2)


def jpeg(image: Image.Image, quality: int = 85) -> bytes:
    file = io.BytesIO()
    image.save(file, "JPEG", quality=quality)
    return file.getvalue()
