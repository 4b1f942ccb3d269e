"""A case's thumbnail: planes side by side as a radiologist views them, with the mask drawn on."""

import io
from collections.abc import Sequence

import numpy as np
from PIL import Image, ImageOps
from scipy import ndimage

from oncofed_client.radiology.resampling import resample_mask
from oncofed_client.radiology.scan import Scan

_TILE = 168
_SLICE_PIXELS = 512
_OUTLINE = (255, 176, 0)


def picture(scans: Sequence[Scan], mask: Scan | None, window: tuple[float, float]) -> bytes:
    """Three planes of the first scan and the axial plane of each other. All share one RAS grid."""
    grid = scans[0].grid
    inside = resample_mask(mask, grid).voxels if mask else np.zeros(grid.size[::-1], bool)
    views = [(scans[0], axis) for axis in range(3)] + [(scan, 0) for scan in scans[1:]]
    sheet = Image.new("RGB", (_TILE * len(views), _TILE))
    for place, (scan, axis) in enumerate(views):
        others = tuple(other for other in range(3) if other != axis)
        at = int(inside.sum(axis=others).argmax()) if inside.any() else inside.shape[axis] // 2
        height, width = grid.extent_mm[::-1][list(others)]
        size = [max(round(_TILE * side / max(width, height)), 1) for side in (width, height)]
        grey, region = (
            np.asarray(
                Image.fromarray(plane.take(at, axis)[::-1, ::-1].astype(np.float32)).resize(
                    (size[0], size[1]), Image.Resampling.BILINEAR
                )
            )
            for plane in (scan.voxels, inside)
        )
        colours = np.dstack([np.interp(grey, window, (0, 255)).astype(np.uint8)] * 3)
        colours[(region > 0.5) & ~ndimage.binary_erosion(region > 0.5)] = _OUTLINE
        sheet.paste(ImageOps.pad(Image.fromarray(colours), (_TILE, _TILE)), (place * _TILE, 0))
    file = io.BytesIO()
    sheet.save(file, "JPEG", quality=85, subsampling=0)
    return file.getvalue()


def render_slice(
    scan: Scan, index: int, window: tuple[float, float] | None = None, axis: int = 0
) -> bytes:
    """Return a JPEG of `scan.voxels` at `index` on `axis`, for an RAS scan as a radiologist
    views it. `window` defaults to the slice's range."""
    plane = scan.voxels.take(index, axis)[::-1, ::-1].astype(np.float32)
    gray = np.interp(plane, window or (plane.min(), plane.max()), (0, 255)).astype(np.uint8)
    height_mm, width_mm = np.delete(scan.grid.extent_mm[::-1], axis)
    scale = _SLICE_PIXELS / max(width_mm, height_mm)
    size = (max(round(scale * width_mm), 1), max(round(scale * height_mm), 1))
    file = io.BytesIO()
    Image.fromarray(gray).resize(size, Image.Resampling.BILINEAR).save(file, "JPEG", quality=85)
    return file.getvalue()
