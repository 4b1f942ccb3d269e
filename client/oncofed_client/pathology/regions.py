"""Geometry of hand-drawn regions: repairing them, and subtracting one kind from another."""

from collections.abc import Iterable, Sequence

import numpy as np
import shapely

# A region is nested in another if this fraction of its area is inside. Hand-drawn edges cross.
_MIN_NESTED_FRACTION = 2 / 3
# A normal region above this fraction of a region's area is a second outline of it, not a hole.
_MAX_HOLE_FRACTION = 0.9


def split_valid_parts(geometries: Iterable[shapely.Geometry]) -> list[shapely.Geometry]:
    """Return the valid single parts. Self-intersecting loops count as inside."""
    valid = shapely.make_valid(list(geometries), method="structure", keep_collapsed=False)
    return [part for part in shapely.get_parts(shapely.get_parts(valid)) if not part.is_empty]


def subtract_regions(
    polygons: Iterable[shapely.Geometry],
    exclusions: Sequence[shapely.Geometry],
    normal_regions: Sequence[shapely.Geometry] = (),
) -> list[shapely.Geometry]:
    """Subtract from each polygon the exclusions that overlap it and the normal regions in it.

    A polygon nested in a larger exclusion is an island, and is kept whole.
    """
    tree = shapely.STRtree([*exclusions, *normal_regions])
    differences = []
    for polygon in polygons:
        filled = shapely.Polygon(polygon.exterior)
        indices = tree.query(polygon)
        candidates = tree.geometries[indices]
        areas = shapely.area(candidates)
        overlaps = shapely.area(shapely.intersection(candidates, filled))
        is_island = (overlaps > _MIN_NESTED_FRACTION * filled.area) & (areas >= filled.area)
        is_nested = overlaps > _MIN_NESTED_FRACTION * areas
        is_hole = is_nested & (areas < _MAX_HOLE_FRACTION * filled.area)
        is_subtracted = np.where(indices < len(exclusions), ~is_island, is_hole)
        differences.append(polygon.difference(shapely.union_all(candidates[is_subtracted])))
    return differences
