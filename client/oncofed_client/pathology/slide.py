"""A whole-slide image, read through OpenSlide at a resolution in micrometres.

Positions are in the file's own finest pixels, from its top left corner, as ASAP's are.
"""

import math
import re
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from operator import add
from pathlib import Path

import numpy as np
import openslide
import tifffile
from PIL import Image

from oncofed_client.findings import UnusableImageError
from oncofed_client.pathology.ome import parse_ome_mpp, require_single_plane
from oncofed_client.pathology.patches import Pixels
from oncofed_client.source import MPP_RANGE

MAX_PIXELS = 300_000**2
# A TIFF writer that knows no better states a printer's resolution, such as 72 dpi.
_COARSEST_TIFF_MPP = 20
_READ_SIDE = 2048  # pixels that one read holds, each way
_DAMAGED = "the slide is damaged or cut short; copy it again"


def slide_file(path: Path) -> Path | None:
    """The file that OpenSlide opens. A DICOM slide may be given as its folder."""
    if not path.is_dir():
        return path if openslide.OpenSlide.detect_format(path) else None
    files = [f for f in sorted(path.iterdir()) if openslide.OpenSlide.detect_format(f)]
    series = set()
    for file in files:
        with _errors(), openslide.OpenSlide(file) as opened:
            series.add(opened.properties.get("dicom.SeriesInstanceUID", file.name))
    if len(series) > 1:
        raise UnusableImageError("the folder holds several slides; name one file")
    return files[0] if files else None


class Slide:
    def __init__(self, file: Path, given_mpp: float | None) -> None:
        with _errors():
            self._slide = openslide.OpenSlide(file)
        self.properties = self._slide.properties
        if "tiff.ResolutionUnit" in self.properties:
            _require_whole_tiff(file)
        self.width, self.height = self._slide.dimensions
        require_single_plane(_get_description(self._slide), self._slide.dimensions)
        if self.width * self.height > MAX_PIXELS:
            raise UnusableImageError("the slide has more than 300,000 x 300,000 pixels")
        self.mpp = self._resolution(given_mpp)

    def close(self) -> None:
        self._slide.close()

    @property
    def scanned_corner(self) -> tuple[int, int]:
        """QuPath counts from here. It is not the file's corner in MRXS and some other formats."""
        x, y = (int(self.properties.get(f"openslide.bounds-{axis}", 0)) for axis in "xy")
        return x, y

    def read(self, corner: tuple[float, float], size: tuple[int, int], mpp: float) -> Pixels:
        """`size` pixels, wide then high, of `mpp` µm each. What was not scanned is white."""
        scale = mpp / self.mpp
        level = self._slide.get_best_level_for_downsample(scale * 1.1)
        ratio = scale / self._slide.level_downsamples[level]
        side = max(int(_READ_SIDE / max(ratio, 1)), 1)
        pixels = np.empty((size[1], size[0], 3), np.uint8)
        for top in range(0, size[1], side):
            for left in range(0, size[0], side):
                part = pixels[top : top + side, left : left + side]
                at = (round(corner[0] + left * scale), round(corner[1] + top * scale))
                part[:] = self._read_part(at, level, (part.shape[1], part.shape[0]), ratio)
        return pixels

    def _read_part(
        self, corner: tuple[int, int], level: int, size: tuple[int, int], ratio: float
    ) -> Pixels:
        width, height = size[0] * ratio, size[1] * ratio
        with _errors():
            region = self._slide.read_region(corner, level, (math.ceil(width), math.ceil(height)))
        opaque = Image.new("RGB", region.size, "white")
        opaque.paste(region, mask=region)
        box = (0, 0, width, height)
        return np.asarray(opaque.resize(size, Image.Resampling.BILINEAR, box, reducing_gap=2))

    def _resolution(self, given: float | None) -> float:
        x, y = _stated_mpp(self._slide)
        if not x:
            if given is None:
                raise UnusableImageError(
                    "the slide states no resolution; give its µm per pixel in an 'mpp' column"
                )
            return given
        if given and not math.isclose(given, x, rel_tol=0.1):
            raise UnusableImageError(
                f"the slide states {x:.3g} µm per pixel, and 'mpp' is {given:g}; empty that cell"
            )
        if y and not math.isclose(x, y, rel_tol=0.03):
            raise UnusableImageError(f"its pixels are not square: {x:.3g} by {y:.3g} µm")
        return x


def has_slide_metadata(file: Path) -> bool:
    """Return whether it states a resolution, and has several levels or a scanner's own format."""
    with _errors(), openslide.OpenSlide(file) as opened:
        is_plain_image = _is_generic_tiff(opened) and opened.level_count == 1
        return _stated_mpp(opened)[0] > 0 and not is_plain_image


def _stated_mpp(slide: openslide.OpenSlide) -> tuple[float, float]:
    """Return the µm per pixel in x and y. Each is 0 if it is not stated."""
    x, y = parse_ome_mpp(_get_description(slide), slide.dimensions) or (
        float(slide.properties.get(f"openslide.mpp-{axis}", 0)) for axis in "xy"
    )
    max_mpp = _COARSEST_TIFF_MPP if _is_generic_tiff(slide) else MPP_RANGE[1]
    return (x, y) if MPP_RANGE[0] <= x <= max_mpp else (0, 0)


def _is_generic_tiff(slide: openslide.OpenSlide) -> bool:
    return slide.properties["openslide.vendor"] == "generic-tiff"


def _get_description(slide: openslide.OpenSlide) -> str:
    return slide.properties.get("tiff.ImageDescription", "")


def _require_whole_tiff(file: Path) -> None:
    """OpenSlide would notice only on reading the part that is missing."""
    with _errors(), tifffile.TiffFile(file) as tiff:
        ends = (
            max(map(add, page.dataoffsets, page.databytecounts, strict=True), default=0)
            for page in tiff.pages
        )
        if max(ends) > file.stat().st_size:
            raise UnusableImageError(_DAMAGED)


@contextmanager
def _errors() -> Iterator[None]:
    try:
        yield
    except openslide.OpenSlideError as error:
        if reason := re.search(r"Unsupported (transfer syntax|TIFF compression).*", str(error)):
            raise UnusableImageError(
                f"OpenSlide cannot decode it ({reason[0]}); export it with JPEG compression"
            ) from None
        raise UnusableImageError(_DAMAGED) from None
    except ValueError, IndexError, TypeError, struct.error:
        raise UnusableImageError(_DAMAGED) from None
