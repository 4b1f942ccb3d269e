"""A slide's tumour as one shape, from outlines or from a mask image. Nothing is guessed."""

import math
from collections.abc import Collection
from pathlib import Path

import numpy as np
import shapely
from numpy.typing import NDArray
from PIL import Image

from oncofed_client.findings import UnusableImageError
from oncofed_client.pathology.outline_files import EXCLUSION_GROUP, Outline, read_outlines
from oncofed_client.pathology.regions import split_valid_parts, subtract_regions
from oncofed_client.pathology.slide import Slide
from oncofed_client.pathology.tissue import Mask

# Camelyon16 numbers its groups.
TUMOUR_GROUPS = {"tumor", "tumour", "metastasis", "metastases", "carcinoma", "_0", "_1"}
EXCLUSION_GROUPS = {EXCLUSION_GROUP, "exclude", "negative", "_2"}
NORMAL_GROUPS = {"normal", "benign", *EXCLUSION_GROUPS}
_OVERHANG = 0.01  # of the slide's size, by which a pen may stray past its edge
_MAX_STRAY_MICRONS = 30  # a polygon of zero area, no longer than a few cells, is a stray click
_MAX_MASK_SIDE = 8192


def outlined_tumour(
    path: Path, slide: Slide, tumour_groups: Collection[str], normal_groups: Collection[str]
) -> shapely.Geometry:
    """Return the tumor outlines, less exclusions and the normal outlines nested in them."""
    outlines = read_outlines(path, slide.scanned_corner)
    is_tumour = dict.fromkeys(TUMOUR_GROUPS, True) | dict.fromkeys(NORMAL_GROUPS, False)
    is_tumour |= dict.fromkeys(normal_groups, False) | dict.fromkeys(tumour_groups, True)
    outlines = [
        o._replace(group=o.text) if o.text.strip().casefold() in is_tumour else o for o in outlines
    ]
    if any(o.is_detection and is_tumour.get(_key(o)) for o in outlines):
        raise UnusableImageError(
            f"{path.name} has detections classed as tumour; make them annotations, or export "
            "only the annotations"
        )
    outlines = [outline for outline in outlines if not outline.is_detection]
    if unknown := sorted({o.group for o in outlines if _key(o) not in is_tumour}):
        raise UnusableImageError(
            f"{path.name} has outlines in the unknown groups {', '.join(map(repr, unknown)):.200}; "
            "list each in a 'tumour_groups' or 'normal_groups' column"
        )
    margin = _OVERHANG * max(slide.width, slide.height)
    for outline in (outline for outline in outlines if not outline.shape.is_empty):
        left, top, right, bottom = outline.shape.bounds
        is_inside = right <= slide.width + margin and bottom <= slide.height + margin
        if not (is_inside and min(left, top) >= -margin):
            raise UnusableImageError(
                f"{path.name} has outlines outside the slide's {slide.width} x {slide.height} "
                "pixels; give this slide's own, drawn at full resolution"
            )
    tumors = [o.shape for o in outlines if is_tumour[_key(o)]]
    normals = [o for o in outlines if not is_tumour[_key(o)]]
    polygons = subtract_regions(
        _extract_tumor_polygons(tumors, path, slide),
        split_valid_parts(o.shape for o in normals if _key(o) in EXCLUSION_GROUPS),
        split_valid_parts(o.shape for o in normals if _key(o) not in EXCLUSION_GROUPS),
    )
    return shapely.union_all(polygons).intersection(shapely.box(0, 0, slide.width, slide.height))


def _extract_tumor_polygons(
    geometries: list[shapely.Geometry], path: Path, slide: Slide
) -> list[shapely.Geometry]:
    """Return the parts with an area. Reject a point or line that marks tumor outside them all."""
    parts = []
    for geometry in geometries:
        valid_parts = split_valid_parts([geometry])
        parts += valid_parts
        if not valid_parts and not geometry.is_empty:
            line = geometry.convex_hull
            if line.length * slide.mpp > _MAX_STRAY_MICRONS:
                parts.append(line)
    polygons = [part for part in parts if part.area]
    marks = [part for part in parts if not part.area]
    outlined = shapely.union_all(polygons if marks else [])
    for mark in marks:
        if not outlined.covers(mark):
            x, y = shapely.get_coordinates(mark)[0]
            raise UnusableImageError(
                f"{path.name} marks tumour with a dot or a line at x={x:.0f}, y={y:.0f}, which "
                "gives no extent; draw an area"
            )
    return polygons


def masked_tumour(path: Path, slide: Slide) -> shapely.Geometry:
    """Of any size with the slide's shape. Whatever is not black is tumour."""
    inside = _read_mask(path)
    height, width = inside.shape
    if abs(slide.height * width / slide.width - height) > 1 + height / width:  # rounding
        raise UnusableImageError(
            f"{path.name} is {width} x {height}, which is not the shape of the slide's "
            f"{slide.width} x {slide.height}; give this slide's own mask"
        )
    step = math.ceil(max(width, height) / _MAX_MASK_SIDE)
    for axis, length in enumerate(inside.shape):  # a cell with any tumour is tumour
        inside = np.logical_or.reduceat(inside, np.arange(0, length, step), axis)
    return shape_of(inside, (slide.width * step / width, slide.height * step / height))


def _read_mask(path: Path) -> Mask:
    """Return the pixels that are not black, which must all have the same value or color."""
    try:
        with Image.open(path) as image:
            values = _decode_mask_values(image, path)
    except Image.DecompressionBombError:
        raise UnusableImageError(f"{path.name} is too large; save it at a lower power") from None
    except OSError, SyntaxError, ValueError:
        raise UnusableImageError(f"{path.name} is missing or damaged; save it as PNG") from None
    inside: Mask = values != 0
    if (inside & (values != values.flat[inside.argmax()])).any():
        raise UnusableImageError(
            f"{path.name} has several values or colors; keep only black (0) and one for tumour"
        )
    return inside


def _decode_mask_values(image: Image.Image, path: Path) -> NDArray[np.generic]:
    """Return one number per pixel: its gray value, or its packed RGB color (not palette index)."""
    if image.mode != "P" and len(image.getbands()) == 1:
        return np.asarray(image)
    colors = image.convert("RGBA")
    if colors.getchannel("A").getextrema()[0] != 255:
        raise UnusableImageError(f"{path.name} is transparent; save it black and white")
    packed: NDArray[np.uint32] = np.asarray(colors).view("<u4")[..., 0] & 0xFFFFFF
    if image.mode == "P" and not packed.any():  # a label image whose palette was left black
        return np.asarray(image)
    return packed


def shape_of(mask: Mask, cell: tuple[float, float]) -> shapely.Geometry:
    """The union of a mask's cells, each `cell` wide and high."""
    rows, edges = np.nonzero(np.diff(mask, axis=1, prepend=False, append=False))
    runs = shapely.box(edges[::2], rows[::2], edges[1::2], rows[::2] + 1)
    return shapely.transform(shapely.union_all(runs).simplify(0), lambda points: points * cell)


def _key(outline: Outline) -> str:
    return outline.group.strip().casefold()
