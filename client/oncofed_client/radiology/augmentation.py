"""Random rotation in the axial plane, translation and intensity scaling."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from oncofed_common.arrays import Floats

if TYPE_CHECKING:
    from oncofed_common.settings import Settings


def augment(
    volume: Tensor, extent_mm: Floats, settings: Settings, random: np.random.Generator
) -> Tensor:
    """`volume` is [1, C, z, y, x]. Angles and distances are true, whatever the voxel shape."""
    turn, gain, *shift = random.uniform(-1, 1, 5)
    angle = math.radians(turn * settings.rotation_degrees)
    cos, sin = math.cos(angle), math.sin(angle)
    rotation = np.array([[cos, -sin, 0], [sin, cos, 0], [0, 0, 1]])
    half_mm = extent_mm / 2  # one unit of torch's sampling grid
    affine = np.c_[rotation * half_mm, np.array(shift) * settings.translation_mm] / half_mm[:, None]
    grid = torch.nn.functional.affine_grid(
        torch.from_numpy(affine)[None].to(volume), list(volume.shape), align_corners=False
    )
    moved = torch.nn.functional.grid_sample(
        volume, grid, padding_mode="border", align_corners=False
    )
    return moved * float(1 + gain * settings.intensity_change)
