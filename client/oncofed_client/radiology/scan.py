"""Voxels on a regular grid in the patient. Positions are in LPS millimetres, as in DICOM."""

from dataclasses import dataclass
from itertools import product
from typing import Any, Self

import numpy as np
import SimpleITK as sitk  # noqa: N813
from numpy.typing import ArrayLike, NDArray

from oncofed_client.findings import UnusableImageError
from oncofed_common.arrays import Doubles

AIR_HU = -1000
HU_RANGE = (AIR_HU, 400)
MAX_VOXELS = 2**30
MAX_EXTENT_MM = 3000
_RAS = np.diag([-1.0, -1.0, 1.0])

Size = tuple[int, int, int]  # x, y, z
Box = tuple[Doubles, Doubles]  # the lowest and the highest corner


def require_within_limits(size: ArrayLike, spacing_mm: ArrayLike) -> None:
    size = np.asarray(size, float)
    if not size.prod() <= MAX_VOXELS:
        shown = " x ".join(f"{edge:.0f}" for edge in size)
        raise UnusableImageError(f"its size, {shown}, is over {MAX_VOXELS:,} voxels")
    if not (extent := (size * np.asarray(spacing_mm)).max()) <= MAX_EXTENT_MM:
        raise UnusableImageError(f"it is {extent:.0f} mm long, over the limit of {MAX_EXTENT_MM}")


@dataclass(frozen=True)
class Grid:
    size: Size
    spacing_mm: Doubles
    origin_mm: Doubles  # the first voxel's centre
    directions: Doubles  # a column for each axis

    @classmethod
    def of(
        cls, *, size: ArrayLike, spacing_mm: ArrayLike, origin_mm: ArrayLike, directions: ArrayLike
    ) -> Self:
        require_within_limits(size, spacing_mm)
        x, y, z = np.asarray(size, int).tolist()
        spacing, origin = np.array(spacing_mm, float), np.array(origin_mm, float)
        return cls((x, y, z), spacing, origin, np.reshape(directions, (3, 3)))

    @classmethod
    def ras(cls, box: Box, size: ArrayLike) -> Self:
        """Fills the box, with axes that increase towards right, anterior and superior."""
        spacing = (box[1] - box[0]) / np.asarray(size)
        origin = (box[0] + box[1]) / 2 - _RAS @ (box[1] - box[0] - spacing) / 2
        return cls.of(size=size, spacing_mm=spacing, origin_mm=origin, directions=_RAS)

    @property
    def extent_mm(self) -> Doubles:
        return self.spacing_mm * self.size

    @property
    def voxel_ml(self) -> float:
        return float(self.spacing_mm.prod()) / 1000

    def position_mm(self, indices: ArrayLike) -> Doubles:
        position: Doubles = (
            self.origin_mm + (self.spacing_mm * np.asarray(indices)) @ self.directions.T
        )
        return position

    def index(self, positions_mm: Doubles) -> Doubles:
        index: Doubles = (positions_mm - self.origin_mm) @ self.directions / self.spacing_mm
        return index

    def corners_mm(self) -> Doubles:
        return self.position_mm(list(product(*[(-0.5, edge - 0.5) for edge in self.size])))

    def bounds(self) -> Box:
        return self.corners_mm().min(axis=0), self.corners_mm().max(axis=0)

    def coarse(self, spacing_mm: float) -> Self:
        """An RAS grid over the same space, with voxels of about this size."""
        low, high = self.bounds()
        return self.ras((low, high), np.maximum(np.rint((high - low) / spacing_mm), 1))

    def thinned(self, spacing_mm: Doubles | float) -> Self:
        """Along the same axes, with voxels merged up to about this size."""
        return self.part(0, self.size, np.clip(np.ceil(self.extent_mm / spacing_mm), 1, self.size))

    def part(self, start: ArrayLike, count: ArrayLike, size: ArrayLike | None = None) -> Self:
        """`count` voxels from `start` on each axis, divided anew into `size` voxels."""
        size = count if size is None else size
        step = np.asarray(count) / np.asarray(size)
        return self.of(
            size=size,
            spacing_mm=self.spacing_mm * step,
            origin_mm=self.position_mm(np.add(start, (step - 1) / 2)),
            directions=self.directions,
        )


@dataclass(frozen=True)
class Scan:
    voxels: NDArray[Any]  # [z, y, x]
    grid: Grid

    @classmethod
    def of(cls, image: sitk.Image) -> Self:
        grid = Grid.of(
            size=image.GetSize(),
            spacing_mm=image.GetSpacing(),
            origin_mm=image.GetOrigin(),
            directions=image.GetDirection(),
        )
        return cls(sitk.GetArrayFromImage(image), grid)

    def image(self) -> sitk.Image:
        voxels = self.voxels.view(np.uint8) if self.voxels.dtype == bool else self.voxels
        image = sitk.GetImageFromArray(voxels)
        image.SetSpacing(self.grid.spacing_mm.tolist())
        image.SetOrigin(self.grid.origin_mm.tolist())
        image.SetDirection(self.grid.directions.ravel().tolist())
        return image

    def turned(self) -> Scan:
        """The same voxels, with the axes swapped and flipped to lie as near to RAS as they can."""
        grid, cosines = self.grid, _RAS @ self.grid.directions
        orders = ([0, 1, 2], [0, 2, 1], [1, 0, 2], [1, 2, 0], [2, 0, 1], [2, 1, 0])
        order = max(orders, key=lambda found: abs(cosines[:, found]).trace())
        signs = np.where(cosines[:, order].diagonal() < 0, -1, 1)
        first = np.zeros(3)
        first[order] = (signs < 0) * (np.array(grid.size)[order] - 1)
        turned = Grid.of(
            size=np.array(grid.size)[order],
            spacing_mm=grid.spacing_mm[order],
            origin_mm=grid.position_mm(first),
            directions=grid.directions[:, order] * signs,
        )
        return Scan(self.voxels.T.transpose(order)[:: signs[0], :: signs[1], :: signs[2]].T, turned)

    def occupied(self) -> Grid:
        """The smallest part of the grid that holds every voxel that is not zero."""
        used = [np.flatnonzero(self.voxels.any(axis=others)) for others in ((0, 1), (0, 2), (1, 2))]
        return self.grid.part([at[0] for at in used], [at[-1] - at[0] + 1 for at in used])
