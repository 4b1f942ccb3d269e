"""timm's MobileNetV2, made safe for per-patient gradients.

Each BatchNorm is folded into the convolution before it. That keeps all of the pretraining, where
GroupNorm would lose its statistics, and leaves nothing that learns from a batch.

Patches are [N, colour, y, x], from 0 to 1.
"""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.nn.utils.fusion import fuse_conv_bn_weights

from oncofed_common.models.classifier import Classifier
from oncofed_common.models.constants import central_weights, constant

if TYPE_CHECKING:
    from oncofed_common.settings import Architecture

with warnings.catch_warnings(action="ignore", category=FutureWarning):  # about its use of torch.jit
    import timm

STAGE_CHANNELS = (16, 24, 32, 64, 96, 160, 320)
LAST_CHANNELS = 1280
_IMAGENET_MEAN, _IMAGENET_SPREAD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
# Quarter turns, and whether mirrored.
_ORIENTATIONS = ((0, 0), (1, 1), (2, 0), (3, 1), (1, 0), (2, 1), (3, 0), (0, 1))
_CENTRE = 1 / 3  # a patch's label is about this much of its side
_LEVEL_FLOOR = 0.05  # of a colour's spread, so that blank glass is not blown up
# Of H&E tissue, in the order of `extract_measurements`.
_TYPICAL_COLOR = (0.68, 0.17, 0.03, -2.0)
_COLOR_SCALE = (0.12, 0.07, 0.07, 0.35)


class MobileNet(Classifier):
    def __init__(self, architecture: Architecture) -> None:
        channels = sum(STAGE_CHANNELS[1 : architecture.stages])
        features = {"average": LAST_CHANNELS, "pyramid": 3 * channels, "paired": 4 * channels}
        super().__init__(architecture, _trunk(architecture), features[architecture.pooling])

    def extract_measurements(self, patches: Tensor) -> Tensor:
        """Return the brightness, the two color differences of the stains, and the log contrast."""
        red, green, blue = patches.mean(dim=(2, 3)).unbind(1)
        brightness, contrast = _mean_and_spread(patches.mean(dim=1, keepdim=True))
        values = [brightness[:, 0], red - green, red - blue, (contrast[:, 0] + 0.01).log()]
        centered = torch.stack(values, dim=1) - constant(_TYPICAL_COLOR, patches)
        return (centered / constant(_COLOR_SCALE, patches)).clamp(-3, 3)

    def extract_trunk_features(self, patches: Tensor) -> Tensor:
        mean, spread = (
            constant(v, patches)[:, None, None] for v in (_IMAGENET_MEAN, _IMAGENET_SPREAD)
        )
        looks = [(patches - mean) / spread]
        if self.architecture.pooling == "paired":
            # Levelled colours show the tissue's form, however dark or pale its stain.
            mean, spread = (v[..., None, None] for v in _mean_and_spread(patches))
            looks.append((patches - mean) / (spread + _LEVEL_FLOOR))
        pooled = torch.cat(self._pooled(torch.cat(looks)), dim=1)
        return pooled.reshape(len(looks), -1, pooled.shape[1]).transpose(0, 1).flatten(1)

    def _pooled(self, inputs: Tensor) -> list[Tensor]:
        trunk, pooling, pooled = self.trunk, self.architecture.pooling, []
        maps = inputs.contiguous(memory_format=torch.channels_last)
        maps = trunk.blocks[0](trunk.bn1(trunk.conv_stem(maps)))
        for stage in trunk.blocks[1:]:
            maps = stage(maps)
            if pooling != "average":
                mean, spread = _mean_and_spread(maps)  # the spread tells of texture
                pooled += [mean] * (pooling == "pyramid") + [_central_mean(maps), spread]
        return pooled or [trunk.bn2(trunk.conv_head(maps)).mean(dim=(2, 3))]

    def steady_features(self, patches: Tensor) -> Tensor:
        count = self.architecture.orientations or 1
        mirrored = (patches, patches.flip(3))
        views = [mirrored[flip].rot90(turns, (2, 3)) for turns, flip in _ORIENTATIONS[:count]]
        return self.features(torch.cat(views)).reshape(count, -1, self.width).mean(dim=0)

    def pretrained_tensors(self, source: Mapping[str, Tensor]) -> dict[str, Tensor]:
        folded: dict[str, Tensor] = {}
        for convolution, norm in _pairs(timm.create_model("mobilenetv2_100")):
            parts = ("running_mean", "running_var", "weight", "bias")
            names = [f"{convolution}.weight", *(f"{norm}.{part}" for part in parts)]
            if all(name in source for name in names):
                kernel, mean, variance, scale, shift = (source[name] for name in names)
                weight, bias = fuse_conv_bn_weights(
                    kernel, None, mean, variance, 1e-5, scale, shift
                )
                folded |= {f"{convolution}.weight": weight.data, f"{convolution}.bias": bias.data}
        return folded


def _mean_and_spread(maps: Tensor) -> tuple[Tensor, Tensor]:
    mean = maps.mean(dim=(2, 3))
    return mean, ((maps.flatten(2) - mean[..., None]).square().mean(dim=2) + 1e-6).sqrt()


def _central_mean(maps: Tensor) -> Tensor:
    y, x = (central_weights(cells, _CENTRE, maps) for cells in maps.shape[2:])
    return maps.flatten(2) @ (y[:, None] * x).flatten()


def _pairs(network: nn.Module) -> list[tuple[str, str]]:
    """The names of each convolution and of the BatchNorm that follows it."""
    convolutions, norms = (
        [name for name, module in network.named_modules() if isinstance(module, kind)]
        for kind in (nn.Conv2d, nn.BatchNorm2d)
    )
    return list(zip(convolutions, norms, strict=True))


def _trunk(architecture: Architecture) -> Any:
    trunk: Any = timm.create_model("mobilenetv2_100", num_classes=0)
    for name, norm in _pairs(trunk):
        convolution = trunk.get_submodule(name)
        convolution.bias = nn.Parameter(torch.zeros(convolution.out_channels))
        nn.init.kaiming_normal_(convolution.weight)  # for a start without pretraining
        is_linear = isinstance(trunk.get_submodule(norm).act, nn.Identity)
        trunk.set_submodule(norm, nn.Identity() if is_linear else _Relu6())
    if architecture.pooling != "average":
        trunk.blocks = trunk.blocks[: architecture.stages]
        del trunk.conv_head, trunk.bn2
    return trunk


class _Relu6(nn.Module):
    """In place only when nothing is learning, since Opacus's hooks trip on that."""

    def forward(self, maps: Tensor) -> Tensor:
        return nn.functional.relu6(maps, inplace=not maps.requires_grad)
