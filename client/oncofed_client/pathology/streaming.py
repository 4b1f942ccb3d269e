"""All of a slide's tissue, in blocks of tiles, so that memory does not grow with the slide.

Only workers open a slide: a decoder that crashes then costs that slide alone.
"""

from collections.abc import Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass
from functools import lru_cache, partial
from pathlib import Path

import numpy as np

from oncofed_client.findings import Finding, UnusableImageError
from oncofed_client.pathology.cases import slide_of
from oncofed_client.pathology.heat_map import PICTURE_SIDE
from oncofed_client.pathology.patches import Pixels
from oncofed_client.pathology.slide import Slide
from oncofed_client.pathology.stain import Stain
from oncofed_client.pathology.tiler import Tiler
from oncofed_client.pathology.tiling import Tiling, degraded
from oncofed_client.pathology.tissue import Survey
from oncofed_client.preparation.workers import in_workers
from oncofed_client.source import Source
from oncofed_common.arrays import Integers

_BLOCK_SIDE = 768  # pixels read at once, each way: neighbouring tiles share the file's own
# It cannot go stale: each worker serves one slide.
_opened = lru_cache(1)(Slide)

TileBlock = tuple[Integers, Pixels]  # adjacent tiles: each one's [row, column], and its pixels


@dataclass(frozen=True)
class SurveyedSlide:
    file: Path
    tiling: Tiling
    survey: Survey
    stain: Stain
    findings: list[Finding]
    backdrop: Pixels  # for its heat map
    mpp: float
    scanned_corner: tuple[int, int]
    jpeg_quality: int | None  # of a simulated site with degraded images

    def blocks(self) -> Iterator[TileBlock]:
        read = partial(
            _read_block,
            self.file,
            self.mpp,
            self.tiling,
            self.survey.tile_side,
            self.stain,
            self.jpeg_quality,
        )
        return map(_required, in_workers(read, self._places()))

    def _places(self) -> Iterator[Integers]:
        tiles, step = self.survey.tiles, max(_BLOCK_SIDE // self.tiling.side, 1)
        for top in range(0, tiles.shape[0], step):
            for left in range(0, tiles.shape[1], step):
                if len(places := np.argwhere(tiles[top : top + step, left : left + step])):
                    yield places + np.array([top, left])


def slide_files(sources: Iterable[Source]) -> list[Path | None]:
    """None for a patch, and for what is unusable."""
    return [file if isinstance(file, Path) else None for file in in_workers(slide_of, sources)]


def survey_slide(
    file: Path, mpp: float | None, tiling: Tiling, jpeg_quality: int | None = None
) -> SurveyedSlide:
    (surveyed,) = in_workers(partial(_survey, mpp, tiling, jpeg_quality), [file], workers=1)
    return _required(surveyed)


def _required[Result](result: Result | UnusableImageError) -> Result:
    if isinstance(result, UnusableImageError):
        raise result
    return result


def _survey(
    mpp: float | None, tiling: Tiling, jpeg_quality: int | None, file: Path
) -> SurveyedSlide:
    with closing(Slide(file, mpp)) as slide:
        tiler = Tiler(slide, tiling, jpeg_quality)
        survey, findings = tiler.survey, tiler.findings
        if not survey.tiles.any():
            raise UnusableImageError("; ".join(map(str, findings)))
        (rows, columns), backdrop = survey.tiles.shape, survey.overview
        if (cells := PICTURE_SIDE // max(rows, columns)) * rows > 2 * len(backdrop):  # it is small
            backdrop = slide.read((0, 0), (columns * cells, rows * cells), tiling.microns / cells)
        return SurveyedSlide(
            file,
            tiling,
            survey,
            tiler.stain,
            findings,
            backdrop,
            slide.mpp,
            slide.scanned_corner,
            jpeg_quality,
        )


def _read_block(
    file: Path,
    mpp: float,
    tiling: Tiling,
    tile_side: float,
    stain: Stain,
    jpeg_quality: int | None,
    places: Integers,
) -> TileBlock:
    side, first = tiling.side, places.min(axis=0)
    rows, columns = places.max(axis=0) - first + 1
    top, left = first * tile_side
    pixels = _opened(file, mpp).read((left, top), (columns * side, rows * side), tiling.mpp)
    tiles = pixels.reshape(rows, side, columns, side, 3).swapaxes(1, 2)
    return places, stain.normalised(degraded(tiles[*(places - first).T], jpeg_quality))
