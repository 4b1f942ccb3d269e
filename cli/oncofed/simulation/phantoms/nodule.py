"""A CT crop around one nodule. Positives are larger and rougher."""

import numpy as np

from oncofed.simulation.phantoms.shapes import centred_grid, direction, inside, points_of
from oncofed_client.radiology.scan import Scan
from oncofed_common.arrays import Doubles

LUNG_HU = -850
TISSUE_HU = 30
_IN_PLANE_VOXELS = 44
_BLUR_MM = 0.35
# By label. The ranges overlap, so no model is perfect.
_RADIUS_MM = ((2.0, 4.8), (3.8, 9.0))
_ROUGHNESS = (0.08, 0.2)


def nodule(random: np.random.Generator, label: int, scanner: Doubles) -> dict[str, Scan]:
    pixel_mm, slice_mm, noise_hu = (0.6, 1.0, 15) + scanner * (0.2, 1.5, 35)
    radius = random.uniform(*_RADIUS_MM[label])
    slices = max(3, round(2 * radius / slice_mm) + 1)
    grid = centred_grid(
        (_IN_PLANE_VOXELS, _IN_PLANE_VOXELS, slices), (pixel_mm, pixel_mm, slice_mm)
    )
    points = points_of(grid) + random.normal(0, 0.5, 3)

    distance = np.linalg.norm(points, axis=-1)
    lobes = np.sin(points / distance[..., None] @ random.normal(0, 3, (3, 4))).sum(axis=-1) / 2
    depth = radius * (1 + _ROUGHNESS[label] * lobes) - distance
    density = inside(depth, _BLUR_MM) * random.uniform(0.6, 1)
    for _ in range(random.integers(1, 5)):  # vessels
        offsets = points - random.uniform(-14, 14, 3) * (1, 1, 0.2)
        from_axis = np.linalg.norm(np.cross(offsets, direction(random, 3)), axis=-1)
        density = np.maximum(density, 0.8 * inside(random.uniform(0.5, 1.5) - from_axis, _BLUR_MM))
    if random.random() < 0.3:  # the chest wall
        depth = points[..., :2] @ direction(random, 2) - radius - random.uniform(1, 8)
        density = np.maximum(density, inside(depth, _BLUR_MM))

    hu = LUNG_HU + (TISSUE_HU - LUNG_HU) * density + random.normal(0, noise_hu, density.shape)
    return {"image": Scan(hu, grid)}
