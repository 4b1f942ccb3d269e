"""Making slides: tiled, pyramidal TIFFs of any size, written a tile at a time."""

import functools
import io
import json

import numpy as np
import tifffile
from PIL import Image

GLASS = np.full((96, 96, 3), 243, np.uint8)
CELLS = 8  # patches along one of the file's tiles


def write_mosaic(path, patches, layout, mpp=0.97, zoom=1):
    """`layout` gives each place's index in `patches`, or -1 for glass. A patch is 96 pixels,
    times `zoom`. Equal tiles are encoded once, so a huge slide with a pattern is quick."""
    layout, sheet = np.asarray(layout), np.concatenate([patches, GLASS[None]])
    side = CELLS * 96

    @functools.cache
    def shrunk(size):
        return np.stack([np.asarray(Image.fromarray(p).resize((size, size))) for p in sheet])

    @functools.lru_cache(4096)
    def encoded(places, count):
        grid = shrunk(side // count)[np.frombuffer(places, int).reshape(count, count)]
        file = io.BytesIO()
        image = Image.fromarray(grid.swapaxes(1, 2).reshape(side, side, 3))
        image.save(file, "JPEG", quality=95, subsampling=0)
        return file.getvalue()

    with tifffile.TiffWriter(path, bigtiff=True) as tiff:
        for level in range(3):
            count = CELLS * 4**level // zoom
            padded = np.pad(layout, [(0, -n % count) for n in layout.shape], constant_values=-1)
            tiles = (
                encoded(padded[top : top + count, left : left + count].tobytes(), count)
                for top in range(0, padded.shape[0], count)
                for left in range(0, padded.shape[1], count)
            )
            stated = {"resolution": (1e4 / mpp,) * 2, "resolutionunit": "centimeter"} if mpp else {}
            tiff.write(
                tiles,
                shape=(*(n * side // count for n in layout.shape), 3),
                dtype=np.uint8,
                tile=(side, side),
                compression="jpeg",
                photometric="ycbcr",
                subsampling=(1, 1),
                subfiletype=int(level > 0),
                metadata=None,
                **stated,
            )
    return path


def write_geojson(path, *outlines):
    """Each outline is its class and its rings."""
    features = [
        {
            "type": "Feature",
            "geometry": {"type": "Polygon", "coordinates": rings},
            "properties": {"objectType": "annotation", "classification": {"name": name}},
        }
        for name, *rings in outlines
    ]
    path.write_text(json.dumps({"type": "FeatureCollection", "features": features}))
    return path


def square(left, top, side):
    right, bottom = left + side, top + side
    return [[left, top], [right, top], [right, bottom], [left, bottom], [left, top]]
