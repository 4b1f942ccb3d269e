"""All tissue tiles of the validation slides, stored losslessly at approval.

A slide's score needs every tile, and an approved site reads only its own directory. Each file is
a MessagePack stream, a header and then blocks of tiles, so memory does not grow with the slide.
"""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgpack
import numpy as np
from PIL import Image

from oncofed_client.findings import STAYS_IN_HOSPITAL
from oncofed_client.pathology.streaming import SurveyedSlide, TileBlock
from oncofed_common.storage import write_atomically

FORMAT = 1


@dataclass(frozen=True)
class StoredSlide:
    grid_shape: tuple[int, int]
    blocks: Iterator[TileBlock]


@dataclass(frozen=True)
class TileStore:
    directory: Path

    def write_slide(self, key: str, slide: SurveyedSlide) -> None:
        header = {
            "format": FORMAT,
            "sharing": STAYS_IN_HOSPITAL,
            "grid_shape": slide.survey.tiles.shape,
            "tile_count": int(slide.survey.tiles.sum()),
        }

        def encode_records() -> Iterator[bytes]:
            yield msgpack.packb(header)
            for indices, tiles in slide.blocks():
                png = io.BytesIO()
                Image.fromarray(np.concatenate(tiles)).save(png, "PNG", compress_level=1)
                yield msgpack.packb([indices.tolist(), png.getvalue()])

        write_atomically(self._get_path(key), encode_records(), secret=True)

    @contextmanager
    def open_slide(self, key: str) -> Iterator[StoredSlide]:
        """Open a stored slide. Damage raises an exception, at the latest after the last block."""
        with self._get_path(key).open("rb") as file:
            records = msgpack.Unpacker(file, use_list=False)
            header = records.unpack()
            if header["format"] != FORMAT:
                raise ValueError(f"the tile file has format {header['format']}, not {FORMAT}")
            yield StoredSlide(header["grid_shape"], _decode_blocks(records, header["tile_count"]))

    def remove_slide(self, key: str) -> None:
        self._get_path(key).unlink(missing_ok=True)

    def _get_path(self, key: str) -> Path:
        return self.directory / f"{key}.tiles"


def _decode_blocks(records: Iterator[Any], expected_tile_count: int) -> Iterator[TileBlock]:
    tile_count = 0
    for indices, png in records:
        with Image.open(io.BytesIO(png), formats=["PNG"]) as image:
            tiles = np.asarray(image).reshape(len(indices), image.width, image.width, 3)
        tile_count += len(indices)
        yield np.array(indices), tiles
    if tile_count != expected_tile_count:
        raise ValueError(f"the tile file has {tile_count} of {expected_tile_count} tiles")
