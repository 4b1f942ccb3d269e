"""Drawing with soft edges, on points given in LPS millimetres."""

import numpy as np
from numpy.typing import ArrayLike
from scipy import ndimage
from scipy.special import expit

from oncofed_client.radiology.scan import Grid, Scan
from oncofed_common.arrays import Doubles

_VESSEL_GENERATIONS = 4
_VESSEL_SAMPLES = 24  # along each branch


def centred_grid(size: ArrayLike, spacing_mm: ArrayLike) -> Grid:
    origin = -(np.asarray(size) - 1) / 2 * np.asarray(spacing_mm)
    return Grid.of(size=size, spacing_mm=spacing_mm, origin_mm=origin, directions=np.eye(3))


def points_of(grid: Grid) -> Doubles:
    return grid.position_mm(np.indices(grid.size).T)


def inside(depth_mm: Doubles, blur_mm: float) -> Doubles:
    """0 outside a surface and 1 inside, blurred as a scanner would."""
    share: Doubles = expit(depth_mm / blur_mm)
    return share


def ellipsoid(points: Doubles, centre_mm: ArrayLike, radii_mm: ArrayLike) -> Doubles:
    scaled = (points - np.asarray(centre_mm)) / np.asarray(radii_mm)
    distance = np.sqrt(np.einsum("...i,...i", scaled, scaled))
    return inside((1 - distance) * np.min(np.asarray(radii_mm)), blur_mm=0.7)


def painted(background: float, *layers: tuple[Doubles, float]) -> Doubles:
    """Each layer, a share and a value, covers the earlier ones."""
    values = np.full(layers[0][0].shape, float(background))
    for share, value in layers:
        values += share * (value - values)
    return values


def direction(random: np.random.Generator, dimensions: int) -> Doubles:
    vector = random.normal(size=dimensions)
    return vector / np.linalg.norm(vector)


def draw_vessels(
    grid: Grid, random: np.random.Generator, roots_mm: Doubles, steps_mm: Doubles, radius_mm: float
) -> Doubles:
    """Return the fraction of each voxel that a tree of vessels fills.

    A trunk of `radius_mm` runs from each of `roots_mm` along its vector in `steps_mm`, and then
    branches in two, each generation thinner and shorter.
    """
    fractions = np.zeros(grid.size[::-1])
    for _ in range(_VESSEL_GENERATIONS):
        lengths_mm = np.linalg.norm(steps_mm, axis=1, keepdims=True)
        along = np.linspace(0, 1, _VESSEL_SAMPLES)[:, None, None]
        indices = grid.index(roots_mm + along * steps_mm).reshape(-1, 3)[:, ::-1]
        sample_ml = np.pi * radius_mm**2 * lengths_mm[:, 0] / _VESSEL_SAMPLES / 1000
        centerlines, _ = np.histogramdd(
            indices + 0.5,
            bins=[np.arange(length + 1) for length in fractions.shape],
            weights=np.tile(sample_ml / grid.voxel_ml, _VESSEL_SAMPLES),
        )
        sigmas = np.maximum(0.6 * radius_mm / grid.spacing_mm[::-1], 0.5)
        fractions += ndimage.gaussian_filter(centerlines, sigmas, truncate=2.5)
        roots_mm = np.tile(roots_mm + steps_mm, (2, 1))
        turns_mm = random.normal(0, 0.35, steps_mm.shape) * lengths_mm
        steps_mm = 0.7 * np.concatenate([steps_mm + turns_mm, steps_mm - turns_mm])
        radius_mm *= 0.65
    return fractions.clip(0, 1)


def acquire_mri(values: Doubles, grid: Grid, scanner: Doubles, random: np.random.Generator) -> Scan:
    """Apply the scanner's bias field and noise."""
    bias = np.exp(points_of(grid) / grid.extent_mm @ (scanner - 0.5))
    return Scan(abs(values * bias + random.normal(0, 8 + 10 * scanner[1], values.shape)), grid)
