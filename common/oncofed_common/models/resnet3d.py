"""The classifier for CT and MRI: how the 3D trunk's maps are pooled, and its pretrained weights.

Volumes are [N, channel, z, y, x]: the sequences, then the organ's mask, which only pooling sees.
With `measurement_count`, one more channel holds the measurements in its first voxels, so that
every runtime takes one tensor.
"""

from __future__ import annotations

from collections.abc import Mapping
from itertools import pairwise
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor, nn

from oncofed_common.models.classifier import Classifier
from oncofed_common.models.constants import central_weights, constant
from oncofed_common.models.resnet3d_trunk import STAGE_CHANNELS, Trunk

if TYPE_CHECKING:
    from oncofed_common.settings import Architecture

# Nested boxes about the centre, as fractions of the plane. A box is at least half the depth.
CONTRAST_BOXES = (1 / 8, 1 / 4, 1 / 2, 1)
# In the input's units. For a nodule's crop they run from -750 to 250 HU, each 50 HU soft.
DENSITY_LEVELS = (-1.125, -0.625, -0.125, 0.375, 0.875, 1.375)
_DENSITY_SOFTNESS = 0.125
TRUNK_WEIGHT = 0.5
_COLOURS = 3
MIN_SPREAD = 0.01


class ResNet3d(Classifier):
    def __init__(self, architecture: Architecture) -> None:
        channels = STAGE_CHANNELS[: architecture.stages]
        features = {
            "average": channels[-1],
            "contrast": (len(DENSITY_LEVELS) + sum(channels)) * (len(CONTRAST_BOXES) - 1),
            "peak": sum(channels),
        }[architecture.pooling]
        trunk = Trunk(architecture.channels, len(channels), architecture.trainable == "adapters")
        super().__init__(architecture, trunk, features)

    def extract_measurements(self, volumes: Tensor) -> Tensor:
        return volumes[:, -1, 0].flatten(1)[:, : self.architecture.measurement_count]

    def extract_trunk_features(self, volumes: Tensor) -> Tensor:
        channels = self.architecture.channels
        maps = self.trunk(volumes[:, :channels])
        # A trunk that trains in bfloat16 is still pooled at the input's precision.
        stages = (stage_map.to(volumes.dtype) for stage_map in maps)
        if self.architecture.pooling == "contrast":
            learnt = torch.cat([_contrast_pool(stage_map) for stage_map in stages], dim=1)
            plain = _contrast_pool(_denser_than_levels(volumes[:, :1]))
            unit = nn.functional.normalize
            return torch.cat([unit(plain), TRUNK_WEIGHT * unit(learnt)], dim=1)
        if self.architecture.pooling == "peak":
            organ = volumes[:, channels : channels + 1]
            return torch.cat([_peak_pool(stage_map, organ) for stage_map in stages], dim=1)
        pooled: Tensor = maps[-1].to(volumes.dtype).mean(dim=(2, 3, 4))
        return pooled

    def pretrained_tensors(self, source: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """GroupNorm keeps BatchNorm's scale and shift."""
        own = self.trunk.state_dict().items()
        return {name: inflate(source[name], like.shape) for name, like in own if name in source}


def inflate(weight: Tensor, shape: torch.Size) -> Tensor:
    """Repeat a 2D kernel along z and divide by its depth (Carreira and Zisserman 2017)."""
    if weight.ndim < 4 or len(shape) != 5:
        return weight
    if weight.shape[1] != shape[1] and weight.shape[1] <= _COLOURS:
        # Each colour is the mean of neighbouring channels. One channel is then grey, and
        # filters for colour see the difference between sequences.
        colours = torch.nn.functional.adaptive_avg_pool1d(torch.eye(shape[1]), weight.shape[1])
        weight = torch.einsum("oc...,ic->oi...", weight, colours)
    if weight.ndim == 5:
        return weight
    return weight.unsqueeze(2).repeat(1, 1, shape[2], 1, 1) / shape[2]


def _peak_pool(maps: Tensor, organ: Tensor) -> Tensor:
    """By how many standard deviations each feature's strongest place in the organ stands out,
    since a lesion can be anywhere in it. Less the mean over features, which all images share."""
    share = _area_means(organ, maps.shape[2:]).flatten(2)
    # Whole cells only: the organ's own edge would otherwise be the strongest place.
    inside, values = share >= 0.95 * share.amax(dim=2, keepdim=True), maps.flatten(2)
    weights = inside / inside.sum(dim=2, keepdim=True)
    deviations = values - (values * weights).sum(dim=2, keepdim=True)
    spread = ((deviations**2 * weights).sum(dim=2) + MIN_SPREAD**2).sqrt()
    peaks = (deviations * inside).amax(dim=2) / spread
    return peaks - peaks.mean(dim=1, keepdim=True)


def _area_means(mask: Tensor, size: torch.Size) -> Tensor:
    """Adaptive average pooling, as matrix products: ONNX has no operator for it."""
    for cells in map(int, size):
        voxels = np.arange(int(mask.shape[2]))[:, None]
        edges = np.arange(cells + 1) * len(voxels) / cells
        inside = (voxels + 1 > edges[:-1]) & (voxels < edges[1:])
        mask = mask.movedim(2, -1) @ constant(inside / inside.sum(axis=0), mask)
    return mask


def _denser_than_levels(volumes: Tensor) -> Tensor:
    """GroupNorm discards absolute density. These few features keep it, and stand up to noise."""
    levels = constant(DENSITY_LEVELS, volumes)[:, None, None, None]
    return torch.sigmoid((volumes - levels) / _DENSITY_SOFTNESS)


def _contrast_pool(maps: Tensor) -> Tensor:
    """Each box's mean minus the next larger box's: how the centre differs from its surroundings.

    The difference cancels most of what all images share, which noise would otherwise hide in.
    """
    means = []
    for fraction in CONTRAST_BOXES:
        sides = zip(maps.shape[2:], (max(fraction, 1 / 2), fraction, fraction), strict=True)
        z, y, x = (central_weights(cells, side, maps) for cells, side in sides)
        means.append(maps.flatten(2) @ (z[:, None, None] * y[:, None] * x).flatten())
    return torch.cat([inner - outer for inner, outer in pairwise(means)], dim=1)
