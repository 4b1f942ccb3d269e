"""A prone dynamic breast MRI with a curved chest wall, and at most one enhancing mass.

The heart, the vessels, the nipples and the glands enhance too. The mass lies in the gland, on the
chest wall or in the axillary tail. Positives' are larger and enhance more, though the ranges
overlap. The scanner decides the fat suppression and the border of zeros.
"""

import numpy as np
from numpy.typing import ArrayLike
from scipy import ndimage

from oncofed.simulation.phantoms.shapes import (
    acquire_mri,
    centred_grid,
    draw_vessels,
    ellipsoid,
    painted,
    points_of,
)
from oncofed_client.radiology.scan import Scan
from oncofed_common.arrays import Doubles

# By label.
_RADIUS_MM = ((0.5, 7), (6, 18))
_ENHANCEMENT = ((0.3, 1), (0.7, 1.7))
# Before contrast.
_GLAND_SIGNAL = 400
_MUSCLE_SIGNAL = 360
_FAT_SIGNAL = 800
_SUPPRESSED_FAT_SIGNAL = 170
_LUNG_SIGNAL = 20
_THORAX_MM = np.array((0, 85, 0))  # the center of the cylinders of skin, muscle and lung
_MUSCLE_RADII_MM = np.array((138, 85, 900))
_SIDES = np.array([(-1, 1, 1), (1, 1, 1)])
_GLAND_MM = np.array((78, -45, 0))
_TAIL_MM = np.array((118, 18, 25))


def breasts(random: np.random.Generator, label: int, scanner: Doubles) -> dict[str, Scan]:
    phases, _ = draw_breasts(random, label, scanner)
    return phases


def draw_breasts(
    random: np.random.Generator, label: int, scanner: Doubles
) -> tuple[dict[str, Scan], Scan]:
    """Return the phases and the mask of the mass."""
    grid = centred_grid((96, 72, 36), (3.6, 3.6, 4.2 + 0.4 * scanner[0]))
    points = (points_of(grid) + random.normal(0, 2, 3)) / random.uniform(0.92, 1.03, 3)

    def draw_pair(center_mm: ArrayLike, radii_mm: ArrayLike) -> Doubles:
        left, right = (ellipsoid(points, side * center_mm, radii_mm) for side in _SIDES)
        return np.maximum(left, right)

    length_mm = random.uniform(80, 105)
    skin_radii_mm = _MUSCLE_RADII_MM + random.uniform(10, 24)
    fat = np.maximum.reduce(
        [
            ellipsoid(points, _THORAX_MM, skin_radii_mm),
            draw_pair((78, -5, 0), (54, length_mm, 58)),
            draw_pair(_TAIL_MM, (34, 48, 38)),
        ]
    )
    muscle = ellipsoid(points, _THORAX_MM, _MUSCLE_RADII_MM)
    texture = ndimage.gaussian_filter(random.normal(size=fat.shape), 1.2)
    gland = draw_pair(_GLAND_MM, (32, 0.42 * length_mm, 34)) * (texture > -0.03)
    roots_mm = np.repeat(_SIDES * (45, -8, 20), 2, axis=0)
    steps_mm = np.repeat(_SIDES * (18, -32, -6), 2, axis=0) + random.normal(0, 10, (4, 3))
    vessels = draw_vessels(grid, random, roots_mm, steps_mm, 2.2) * fat
    radius_mm = random.uniform(*_RADIUS_MM[label])
    center_mm = _choose_mass_center(random, radius_mm) * random.choice(_SIDES)
    mass = ellipsoid(points, center_mm, radius_mm * random.uniform(0.8, 1.2, 3)) * fat
    # Each layer with its signal before contrast, and its enhancement.
    layers = (
        (fat, _SUPPRESSED_FAT_SIGNAL if scanner[2] < 0.7 else _FAT_SIGNAL, 0.03),
        (gland, _GLAND_SIGNAL, random.uniform(0.05, 0.5)),
        (draw_pair((78, -3 - length_mm, 0), 5), _GLAND_SIGNAL, 0.7),  # the nipples
        (vessels, _MUSCLE_SIGNAL, 2.5),
        (muscle, _MUSCLE_SIGNAL, 0.1),
        (ellipsoid(points, _THORAX_MM, _MUSCLE_RADII_MM - 15), _LUNG_SIGNAL, 0.5),
        (ellipsoid(points, (-35, 80, -95), (85, 60, 55)), _MUSCLE_SIGNAL, 0.6),  # the liver
        (ellipsoid(points, (20, 62, -10), (58, 45, 48)), _MUSCLE_SIGNAL, 2.2),  # the heart
        (mass, _GLAND_SIGNAL, random.uniform(*_ENHANCEMENT[label])),
    )
    pre = painted(0, *[(fraction, signal) for fraction, signal, _ in layers])
    post = painted(0, *[(fraction, signal * (1 + gain)) for fraction, signal, gain in layers])
    post = ndimage.shift(post, random.normal(0, 0.3, 3), order=1, mode="nearest")
    phases = {}
    for name, values in (("pre", pre), ("post", post)):
        phases[name] = acquire_mri(values, grid, scanner, random)
        if scanner[1] > 0.5:
            phases[name].voxels[:, :3] = 0
            phases[name].voxels[:, -8:] = 0
    return phases, Scan(mass > 0.5, grid)


def _choose_mass_center(random: np.random.Generator, radius_mm: float) -> Doubles:
    """Return a point of the left breast: in the gland, on the chest wall or in the tail."""
    angle = random.uniform(0.45, 0.8)
    outward = np.array((np.sin(angle), -np.cos(angle), 0))
    centers_mm = (
        _GLAND_MM + random.uniform(-18, 18, 3),
        _THORAX_MM + outward * (_MUSCLE_RADII_MM + radius_mm) + (0, 0, random.uniform(-20, 20)),
        _TAIL_MM + random.uniform(-6, 6, 3) + (4, -2, 0),
    )
    center_mm: Doubles = centers_mm[random.choice(3, p=(0.5, 0.3, 0.2))]
    return center_mm
