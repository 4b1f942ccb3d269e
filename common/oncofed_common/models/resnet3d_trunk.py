"""A 3D ResNet-50 that is safe for per-patient gradients: GroupNorm, and nothing done in place.

It has the layers and names of MONAI's, and a test holds the two equal. Importing MONAI would add
four seconds to the start of every site and of `predict`.
"""

import torch
from torch import Tensor, nn

STAGE_CHANNELS = (256, 512, 1024, 2048)
_BLOCKS_PER_STAGE = (3, 4, 6, 3)
_STEM_CHANNELS, _EXPANSION = 64, 4
_NORM_GROUPS = 32
_ADAPTER_RANK = 4


class Trunk(nn.Module):
    def __init__(self, channels: int, stages: int, has_adapters: bool) -> None:
        super().__init__()
        self.conv1, self.bn1 = _normed_convolution(channels, _STEM_CHANNELS, 7, stride=2)
        self._stages, inputs = [f"layer{stage + 1}" for stage in range(stages)], _STEM_CHANNELS
        for stage, name in enumerate(self._stages):
            outputs = STAGE_CHANNELS[stage]
            first = _Bottleneck(inputs, outputs, 2 if stage else 1, has_adapters)
            more = range(_BLOCKS_PER_STAGE[stage] - 1)
            rest = (_Bottleneck(outputs, outputs, 1, has_adapters) for _ in more)
            self.add_module(name, nn.Sequential(first, *rest))
            inputs = outputs

    def forward(self, volumes: Tensor) -> list[Tensor]:
        """Each stage's maps."""
        stem = torch.relu(self.bn1(self.conv1(volumes.to(self.conv1.weight.dtype))))
        maps = [nn.functional.max_pool3d(stem, 3, stride=2, padding=1)]
        for name in self._stages:
            maps.append(getattr(self, name)(maps[-1]))
        return maps[1:]


class _Bottleneck(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int, has_adapter: bool) -> None:
        super().__init__()
        narrow = outputs // _EXPANSION
        self.conv1, self.bn1 = _normed_convolution(inputs, narrow, 1)
        self.conv2, self.bn2 = _normed_convolution(narrow, narrow, 3, stride)
        self.conv3, self.bn3 = _normed_convolution(narrow, outputs, 1)
        shortcut = _normed_convolution(inputs, outputs, 1, stride) if inputs != outputs else ()
        self.downsample = nn.Sequential(*shortcut)
        self.adapter = _adapter(narrow, outputs) if has_adapter else None

    def forward(self, inputs: Tensor) -> Tensor:
        hidden = torch.relu(self.bn1(self.conv1(inputs)))
        hidden = torch.relu(self.bn2(self.conv2(hidden)))
        branch = self.bn3(self.conv3(hidden))
        if self.adapter is not None:
            branch = branch + self.adapter(hidden)
        return torch.relu(branch + self.downsample(inputs))


def _normed_convolution(
    inputs: int, outputs: int, side: int, stride: int = 1
) -> tuple[nn.Conv3d, nn.GroupNorm]:
    convolution = nn.Conv3d(inputs, outputs, side, stride, padding=side // 2, bias=False)
    nn.init.kaiming_normal_(convolution.weight, mode="fan_out")
    return convolution, nn.GroupNorm(_NORM_GROUPS, outputs)


def _adapter(inputs: int, outputs: int) -> nn.Sequential:
    """At first it adds nothing."""
    up = nn.Conv3d(_ADAPTER_RANK, outputs, 1, bias=False)
    nn.init.zeros_(up.weight)
    return nn.Sequential(nn.Conv3d(inputs, _ADAPTER_RANK, 1, bias=False), up)
