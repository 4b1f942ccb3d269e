"""A pathologist's outlines as ASAP, ImageScope and QuPath save them: each one's group and shape."""

import gzip
import json
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple
from xml.etree import ElementTree

import shapely
from shapely import affinity
from shapely.errors import ShapelyError
from shapely.geometry import shape

from oncofed_client.findings import UnusableImageError
from oncofed_client.pathology.regions import split_valid_parts, subtract_regions

MAX_BYTES = 200 * 2**20
_MAX_COORDINATE = 1e9  # far beyond any slide; larger values overflow in area calculations
NO_GROUP = "unclassified"
EXCLUSION_GROUP = "exclusion"
SUFFIXES = (".xml", ".geojson", ".json")

# ImageScope's Region Type.
_FREEHAND = "0"
_RECTANGLE = "1"
_ELLIPSE = "2"
_ARROW = "3"
_RULER = "4"
# QuPath 0.2 stores the class name in "id"; later versions store a short name in the properties.
_QUPATH_DETECTION_TYPES = {
    *("PathDetectionObject", "PathCellObject", "PathTileObject", "TMACoreObject"),
    *("detection", "cell", "tile", "tmaCore", "tma_core"),
}


class Outline(NamedTuple):
    group: str
    shape: shapely.Geometry
    is_detection: bool = False  # a cell or tile that an algorithm found
    text: str = ""  # ImageScope's caption, which overrides `group` if it names a known group


def read_outlines(path: Path, scanned_corner: tuple[int, int]) -> list[Outline]:
    name = path.name.lower()
    if not name.removesuffix(".gz").endswith(SUFFIXES):
        raise UnusableImageError(
            f"{path.name} is not ASAP's or ImageScope's .xml, or QuPath's .geojson; put a mask "
            "image under 'mask'"
        )
    try:
        with gzip.open(path) if name.endswith(".gz") else path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
        if len(content) > MAX_BYTES:
            raise UnusableImageError(f"{path.name} has more than 200 MB; export only annotations")
        if name.removesuffix(".gz").endswith(".xml"):
            return list(_parse_xml(ElementTree.fromstring(content), path))
        return [
            own._replace(shape=shapely.transform(own.shape, lambda xy: xy + scanned_corner))
            for own in _qupath(json.loads(content))
        ]
    except (
        *(OSError, EOFError, zlib.error, ElementTree.ParseError, ShapelyError, RecursionError),
        *(AttributeError, LookupError, TypeError, ValueError, OverflowError),
    ):
        raise UnusableImageError(f"{path.name} is missing or damaged; export it again") from None


def _parse_xml(root: ElementTree.Element, path: Path) -> Iterator[Outline]:
    if root.tag == "ASAP_Annotations":
        yield from _asap(root)
    elif root.tag == "Annotations" and root.find("Annotation//Coordinate") is None:
        layers = root.findall("Annotation")
        for number, layer in enumerate(layers, 1):
            default_group = f"layer {layer.get('Id', number)}" if len(layers) > 1 else NO_GROUP
            yield from _parse_imagescope_layer(layer, default_group, path)
    else:
        raise UnusableImageError(
            f"{path.name} is not ASAP's or ImageScope's XML; export it as QuPath's GeoJSON"
        )


def _asap(root: ElementTree.Element) -> Iterator[Outline]:
    for annotation in root.iter("Annotation"):
        kind, group = annotation.get("Type", "Polygon"), annotation.get("PartOfGroup", "None")
        corners = sorted(annotation.iter("Coordinate"), key=lambda c: int(c.get("Order", 0)))
        points = _parse_points(corners)
        if points and kind != "Measurement":
            is_area = kind not in ("Dot", "PointSet")
            drawn = _build_polygon(points) if is_area else shapely.MultiPoint(points)
            yield Outline(NO_GROUP if group in ("None", "") else group, drawn)


def _parse_imagescope_layer(
    layer: ElementTree.Element, default_group: str, path: Path
) -> Iterator[Outline]:
    """Yield a layer's regions, less its negative regions, which apply to that layer only."""
    outlines = []
    negatives = []
    for region in layer.iter("Region"):
        geometry = _parse_imagescope_region(region, path)
        if geometry is None:
            continue
        if region.get("NegativeROA", "0").strip().lower() in ("1", "true"):
            negatives += split_valid_parts([geometry])
        else:
            text = region.get("Text") or _get_attribute_value(region)
            group = layer.get("Name") or text or _get_attribute_value(layer) or default_group
            outlines.append(Outline(group, geometry, text=text))
    if not outlines:  # a layer with only negative regions can only refer to the other layers
        yield from (Outline(EXCLUSION_GROUP, negative) for negative in negatives)
    for outline in outlines:
        parts = split_valid_parts([outline.shape])
        if negatives and parts:
            yield outline._replace(shape=shapely.union_all(subtract_regions(parts, negatives)))
        else:
            yield outline


def _parse_imagescope_region(region: ElementTree.Element, path: Path) -> shapely.Geometry | None:
    """Return None for a region that marks no tissue."""
    region_type = region.get("Type", _FREEHAND)
    if region_type not in (_FREEHAND, _RECTANGLE, _ELLIPSE, _ARROW, _RULER):
        raise UnusableImageError(
            f"{path.name} has a region with the unsupported Type {region_type!r:.40}; draw with "
            "ImageScope's pen, rectangle or ellipse, or export QuPath's GeoJSON"
        )
    points = _parse_points(region.iter("Vertex"))
    if not points or region_type in (_ARROW, _RULER):
        return None
    left, top, right, bottom = shapely.MultiPoint(points).bounds
    if region_type == _ELLIPSE:  # its vertices are corners of its bounding box
        circle = shapely.Point((left + right) / 2, (top + bottom) / 2).buffer(0.5, quad_segs=64)
        return affinity.scale(circle, right - left, bottom - top)
    if region_type == _RECTANGLE and len(points) == 2:
        return shapely.box(left, top, right, bottom)
    if region_type == _RECTANGLE and len(points) > 2:  # in any vertex order
        return shapely.MultiPoint(points).convex_hull
    return _build_polygon(points)


def _get_attribute_value(element: ElementTree.Element) -> str:
    attribute = element.find("Attributes/Attribute")
    return "" if attribute is None else attribute.get("Value", "")


def _parse_points(elements: Iterable[ElementTree.Element]) -> list[list[float]]:
    """Parse X and Y, whose decimal separator follows the locale of the computer that wrote them."""
    points = [[float(e.attrib[axis].replace(",", ".")) for axis in "XY"] for e in elements]
    if not all(abs(value) < _MAX_COORDINATE for point in points for value in point):
        raise ValueError(f"a coordinate is not a number below {_MAX_COORDINATE:g}")
    return points


def _build_polygon(points: list[list[float]]) -> shapely.Polygon:
    """Pad the ring to four points, so that one or two give a polygon of zero area."""
    return shapely.Polygon(points + points[:1] * (4 - len(points)))


def _qupath(content: Any) -> Iterator[Outline]:
    """Yield the objects of a list, a FeatureCollection, a hierarchy or a Feature, recursively."""
    if isinstance(content, list):
        for item in content:
            yield from _qupath(item)
    elif "features" in content or "root" in content:
        yield from _qupath(content.get("features", content.get("root")))
    else:
        properties = content.get("properties") or {}
        if (geometry := content.get("geometry", content)) is not None:  # the root object has none
            object_type = _get_first(properties, "objectType", "object_type", "type")
            is_detection = str(object_type or content.get("id")) in _QUPATH_DETECTION_TYPES
            yield Outline(_get_qupath_group(properties), shape(geometry), is_detection)
        yield from _qupath(_get_first(content | properties, "childObjects", "children") or [])


def _get_qupath_group(properties: Any) -> str:
    named = properties.get("classification") or {}
    named = {"name": named} if isinstance(named, str) else named
    named = {"names": named} if isinstance(named, list) else named
    group = named.get("name") or ": ".join(named.get("names", [])) or properties.get("name")
    return str(group or NO_GROUP)


def _get_first(mapping: Any, *keys: str) -> Any:
    return next((mapping[key] for key in keys if key in mapping), None)
