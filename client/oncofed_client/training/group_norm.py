"""GroupNorm of one channels-last image, through BatchNorm's kernels.

Torch's own GroupNorm is several times slower in that layout. Only the kernels are BatchNorm's: no
statistic is kept, or shared between images.
"""

from typing import Any

import torch
from torch import Tensor, nn


class ChannelsLastGroupNorm(nn.GroupNorm):
    def forward(self, maps: Tensor) -> Tensor:
        if len(maps) != 1:
            raise ValueError("this layer takes one image at a time")
        normalised: Tensor = _Normalise.apply(
            maps, self.weight, self.bias, self.num_groups, self.eps
        )
        return normalised


class _Normalise(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any, maps: Tensor, scale: Tensor, shift: Tensor, groups: int, floor: float
    ) -> Tensor:
        unused = torch.zeros_like(scale)
        means, variances = torch.batch_norm_update_stats(maps, unused, unused.clone(), 0)
        mean = _group_means(means, groups)
        variance = _group_means(variances + (means - mean).square(), groups)
        context.save_for_backward(maps, scale, mean, variance)
        context.groups, context.floor = groups, floor
        return torch.native_batch_norm(maps, scale, shift, mean, variance, False, 0, floor)[0]

    @staticmethod
    def backward(context: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        maps, scale, mean, variance = context.saved_tensors
        upstream, floor = upstream.contiguous(memory_format=torch.channels_last_3d), context.floor
        gain = (variance + floor).rsqrt()
        direct, of_scale, of_shift = torch.ops.aten.native_batch_norm_backward(
            upstream, maps, scale, mean, variance, mean, gain, False, floor, [True] * 3
        )
        # The part that flows through the variance and the mean is linear in the normalised maps.
        slope, offset = _group_means(scale * torch.stack([of_scale, of_shift]), context.groups) * (
            gain * (-len(scale) / maps.numel())
        )
        indirect = torch.native_batch_norm(maps, slope, offset, mean, variance, False, 0, floor)[0]
        return direct.add_(indirect), of_scale, of_shift, None, None


def _group_means(channels: Tensor, groups: int) -> Tensor:
    """For each channel, along the last axis."""
    grouped = channels.unflatten(-1, (groups, -1))  # type: ignore[no-untyped-call]
    means: Tensor = grouped.mean(dim=-1, keepdim=True).expand_as(grouped).reshape_as(channels)
    return means
