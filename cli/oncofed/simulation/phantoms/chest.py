"""A chest CT with vessel trees, a couch and often a cable, and at most one lesion.

The lesion lies in the lung, on the chest wall or at a hilum. Positives' are larger, though the
ranges overlap.
"""

import numpy as np

from oncofed.simulation.phantoms.nodule import LUNG_HU, TISSUE_HU
from oncofed.simulation.phantoms.shapes import (
    centred_grid,
    draw_vessels,
    ellipsoid,
    painted,
    points_of,
)
from oncofed_client.radiology.scan import AIR_HU, Scan
from oncofed_common.arrays import Doubles

_RADIUS_MM = ((0.5, 8), (7, 24))  # by label
_BODY_RADII_MM = (160, 108, 900)
_LUNG_X_MM = 75
_LUNG_RADII_MM = np.array((58, 80, 125))
_HILUM_MM = np.array((20, 12, 15))
_TRUNK_STEPS_MM = np.array([(30, -20, 30), (32, 12, 28), (38, -18, -10), (28, 20, -32)])
_BONE_HU = 400
_METAL_HU = 3071


def chest(random: np.random.Generator, label: int, scanner: Doubles) -> dict[str, Scan]:
    scans, _ = draw_chest(random, label, scanner)
    return scans


def draw_chest(
    random: np.random.Generator, label: int, scanner: Doubles
) -> tuple[dict[str, Scan], Scan]:
    """Return the CT and the mask of its lesion."""
    pixel_mm, slice_mm, noise_hu = (3.8, 5, 10) + scanner * (0.3, 1, 20)
    blood_hu = TISSUE_HU + (150 if scanner[0] > 0.5 else 15)  # with or without contrast
    grid = centred_grid((96, 72, round(290 / slice_mm)), (pixel_mm, pixel_mm, slice_mm))
    offset_mm = random.normal(0, 2, 3)
    build = random.uniform(0.92, 1.02, 3)
    points = (points_of(grid) + offset_mm) / build
    sides = np.array([(-1, 1, 1), (1, 1, 1)])
    roots_mm = np.repeat(sides * _HILUM_MM, len(_TRUNK_STEPS_MM), axis=0) * build - offset_mm
    steps_mm = (sides[:, None] * _TRUNK_STEPS_MM).reshape(-1, 3) + random.normal(0, 4, (8, 3))
    vessels = draw_vessels(grid, random, roots_mm, steps_mm, random.uniform(3.5, 5))
    lungs = ellipsoid(abs(points), (_LUNG_X_MM, 0, 0), _LUNG_RADII_MM)
    radii_mm = random.uniform(*_RADIUS_MM[label]) * random.uniform(0.85, 1.15, 3)
    lesion = ellipsoid(points, _choose_lesion_center(random) * random.choice(sides), radii_mm)
    hu = painted(
        AIR_HU,
        (ellipsoid(points, (0, 122, 0), (175, 11, 900)), 100),  # the couch's shell
        (ellipsoid(points, (0, 122, 0), (172, 8.5, 900)), -950),
        (ellipsoid(points, 0, _BODY_RADII_MM), TISSUE_HU),
        (lungs, LUNG_HU),
        (lungs * vessels, blood_hu),
        (ellipsoid(points, (-65, -10, -150), (85, 85, 70)), TISSUE_HU + 25),  # the liver
        (ellipsoid(points, (15, -35, -35), (48, 42, 50)), blood_hu),  # the heart
        (ellipsoid(points, (20, 42, 0), (12, 12, 900)), blood_hu),  # the aorta
        (ellipsoid(points, (0, 70, 0), (17, 17, 900)), _BONE_HU),
        (lesion, TISSUE_HU),
    )
    if random.random() < 0.5:
        _lay_cable(hu, column=int(random.integers(30, 64)))
    hu += random.normal(0, noise_hu, hu.shape)
    return {"image": Scan(hu, grid)}, Scan(lesion > 0.5, grid)


def _choose_lesion_center(random: np.random.Generator) -> Doubles:
    """Return a point of the left lung: inside it, on its lateral surface or at its hilum."""
    azimuth, elevation = random.uniform(-1, 1, 2) * (1.4, 0.6)
    outward = np.array((np.cos(azimuth), np.sin(azimuth), np.tan(elevation))) * np.cos(elevation)
    centers_mm = (
        (_LUNG_X_MM + 5, 15, 0) + random.uniform(-1, 1, 3) * (12, 25, 50),
        (_LUNG_X_MM, 0, 0) + outward * (_LUNG_RADII_MM - random.uniform(0, 10)),
        _HILUM_MM + (8, 0, 10) + random.uniform(-1, 1, 3) * (6, 8, 12),
    )
    center_mm: Doubles = centers_mm[random.integers(len(centers_mm))]
    return center_mm


def _lay_cable(hu: Doubles, column: int) -> None:
    """Draw a cable on the anterior skin, along the whole scan."""
    for plane in hu:
        skin_row = int((plane[:, column : column + 2] > LUNG_HU).any(axis=1).argmax())
        plane[max(skin_row - 2, 0) : skin_row, column : column + 2] = _METAL_HU
