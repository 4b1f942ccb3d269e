"""A head in four MRI sequences, with a glioma or with at most a few white-matter spots.

The glioma is dark on T1, moderately bright on FLAIR and T2, often does not enhance, and may reach
the cortex. Fat, vessels and the caps of the ventricles are as bright or brighter. The scanner
decides each sequence's contrast, and whether the air is zeroed outside a halo of noise.
"""

from dataclasses import replace

import numpy as np
from numpy.typing import ArrayLike
from scipy import ndimage

from oncofed.simulation.phantoms.shapes import (
    acquire_mri,
    centred_grid,
    direction,
    ellipsoid,
    inside,
    painted,
    points_of,
)
from oncofed_client.radiology.scan import Scan
from oncofed_common.arrays import Doubles

_SEQUENCES = ("t1", "t1ce", "t2", "flair")
# Each tissue's signal, in the order of `_SEQUENCES`.
_FAT = (1000, 1000, 700, 800)
_MUSCLE = (400, 460, 220, 280)
_BONE = (90, 90, 70, 70)
_FLUID = (160, 160, 1000, 110)
_GRAY_MATTER = (470, 490, 520, 500)
_WHITE_MATTER = np.array((600, 600, 400, 420))
_GLIOSIS = (520, 520, 640, 680)
_VESSEL = (420, 1200, 300, 560)
_TUMOR = np.array((260, 290, 800, 740))
_ENHANCING_TUMOR = (300, 900, 720, 700)
_ENHANCING_FRACTION = 0.35  # of gliomas
_TUMOR_RADIUS_MM = (14, 30)
_BRAIN_RADII_MM = np.array((64, 80, 58))
_SIDES = np.array([(-1, 1, 1), (1, 1, 1)])
_HALO_MM = 14


def brain(random: np.random.Generator, label: int, scanner: Doubles) -> dict[str, Scan]:
    sequences, _ = draw_brain(random, label, scanner)
    return sequences


def draw_brain(
    random: np.random.Generator, label: int, scanner: Doubles
) -> tuple[dict[str, Scan], Scan]:
    """Return the sequences and the mask of the tumor."""
    grid = centred_grid((72, 76, 38), (3, 3, 4.4 + 0.4 * scanner[0]))
    points = (points_of(grid) + random.normal(0, 2, 3)) / random.uniform(0.94, 1.04, 3)

    def draw_pair(center_mm: ArrayLike, radii_mm: ArrayLike) -> Doubles:
        left, right = (ellipsoid(points, side * center_mm, radii_mm) for side in _SIDES)
        return np.maximum(left, right)

    def draw_texture(sigma_mm: float) -> Doubles:
        sigmas = sigma_mm / grid.spacing_mm[::-1]
        texture: Doubles = ndimage.gaussian_filter(random.normal(size=points.shape[:3]), sigmas)
        return texture / texture.std()

    depth_mm = (1 - np.linalg.norm(points / _BRAIN_RADII_MM, axis=-1)) * _BRAIN_RADII_MM.mean()
    folds = draw_texture(3)
    parenchyma = inside(depth_mm, 0.7)
    white_matter = inside(depth_mm - 9 + 5 * folds, 1) * inside(depth_mm - 3, 0.7)
    layers: list[tuple[Doubles, ArrayLike]] = [
        (ellipsoid(points, (0, -5, -70), (62, 80, 50)), _MUSCLE),  # the face and the neck
        (inside(depth_mm + 16, 0.7), _FAT),
        (inside(depth_mm + 10, 0.7), _BONE),
        (draw_pair((32, -70, -48), 17), _FAT),
        (draw_pair((32, -75, -48), 11), _FLUID),  # the eyes
        (inside(depth_mm + 3, 0.7), _FLUID),
        (parenchyma, _GRAY_MATTER),
        (white_matter, _WHITE_MATTER),
        (parenchyma * inside(-folds - 1.2, 0.2) * inside(12 - depth_mm, 2), _FLUID),  # the sulci
        (draw_pair((20, 2, -10), (11, 18, 11)), _GRAY_MATTER),  # the deep nuclei
        (draw_pair((13, -25, 8), random.uniform(3, 8)), _GLIOSIS),  # the ventricles' caps
    ]
    for _ in range(random.integers(0, 6)):
        center_mm = 0.6 * _BRAIN_RADII_MM * direction(random, 3)
        layers.append((ellipsoid(points, center_mm, random.uniform(2, 4.5)), _GLIOSIS))
    tumor = np.zeros_like(depth_mm)
    if label:
        radius_mm = random.uniform(*_TUMOR_RADIUS_MM)
        center_mm = random.uniform(0.5, 0.85) * _BRAIN_RADII_MM * direction(random, 3)
        tumor_depth_mm = (
            radius_mm - np.linalg.norm(points - center_mm, axis=-1) + 3 * draw_texture(8)
        )
        tumor = inside(tumor_depth_mm, 1.5) * parenchyma
        layers.append((tumor * (random.uniform(0.7, 1) + 0.08 * folds).clip(0, 1), _TUMOR))
        if random.random() < _ENHANCING_FRACTION:
            layers.append((inside(tumor_depth_mm - 0.6 * radius_mm, 1) * tumor, _ENHANCING_TUMOR))
    layers += [
        (draw_pair((10, 0, 6), np.multiply((6, 27, 9), random.uniform(0.8, 1.15))), _FLUID),
        (draw_pair((12, 14, 4), (3, 9, 4)), _VESSEL),  # the choroid plexuses
        (inside(4 - np.hypot(points[..., 0], depth_mm - 1), 0.7) * (points[..., 2] > -20), _VESSEL),
    ]
    texture = 1 + 0.03 * draw_texture(5)
    is_far_air = (
        ndimage.distance_transform_edt(
            (depth_mm < -16) & (layers[0][0] < 0.5), grid.spacing_mm[::-1]
        )
        > _HALO_MM
    )
    sequences = {}
    for index, name in enumerate(_SEQUENCES):
        values = painted(0, *[(part, np.take(signal, index)) for part, signal in layers]) * texture
        contrast = 0.8 + 0.4 * scanner[index % 3]
        white = _WHITE_MATTER[index]
        scan = acquire_mri(white * (values / white) ** contrast, grid, scanner, random)
        if scanner[1] > 0.5:
            scan.voxels[is_far_air] = 0
        scan.voxels[..., :3] = 0
        scan.voxels[..., -3:] = 0
        moved = replace(grid, origin_mm=grid.origin_mm + random.normal(0, 1.5, 3) * (index > 0))
        sequences[name] = Scan(scan.voxels, moved)
    return sequences, Scan(tumor > 0.5, grid)
