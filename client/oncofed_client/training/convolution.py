"""The 3D convolution of one channels-last image, in the form that a processor does fastest."""

import math
from bisect import bisect_left
from collections.abc import Iterator
from itertools import product
from typing import Any

import torch
from torch import Tensor, nn

from oncofed_client.training.winograd import PLANES_AT_ONCE, winograd_convolution

_FEW_VOXELS = 2048  # in the result
_STEM_SIDE = 7


class OneImageConvolution(nn.Conv3d):
    """For a cubic kernel with an odd side, padded by half of it, and with no bias."""

    def forward(self, maps: Tensor) -> Tensor:
        if maps.is_cuda:
            return super().forward(maps)
        side, stride, size = self.kernel_size[0], self.stride[0], maps.shape[2:]
        if min(size) < side:  # oneDNN gets such thin maps wrong
            return _as_products(maps, self.weight, stride)
        if maps.dtype == torch.float32:
            if (side, stride) == (3, 1) and size[0] % PLANES_AT_ONCE == 0:
                return winograd_convolution(maps, self.weight)
            if size.numel() <= _FEW_VOXELS * stride**3:
                return _as_products(maps, self.weight, stride)
            if side == _STEM_SIDE:
                return _with_rows_as_channels(maps, self.weight, stride)
        return super().forward(maps)


def _with_rows_as_channels(maps: Tensor, weight: Tensor, stride: int) -> Tensor:
    """oneDNN vectorises over channels, and a scan has too few. So x's taps become channels."""
    side = weight.shape[-1]
    taps = nn.functional.pad(maps, [side // 2] * 2).unfold(4, side, stride)
    folded = taps.movedim(1, -1).flatten(-2).contiguous().movedim(-1, 1)
    kernel = weight.movedim(-1, 1).flatten(1, 2)[..., None]
    return nn.functional.conv3d(folded, kernel, None, (stride, stride, 1), (side // 2,) * 2 + (0,))


def _as_products(maps: Tensor, weight: Tensor, stride: int) -> Tensor:
    convolved: Tensor = _AsProducts.apply(maps, weight, stride)
    return convolved


class _AsProducts(torch.autograd.Function):
    """Each plane's windows become rows, and each layer of the kernel multiplies the planes that it
    meets. For one small image, torch's own kernel transposes the weights and takes twice as long.
    """

    @staticmethod
    def forward(context: Any, maps: Tensor, weight: Tensor, stride: int) -> Tensor:
        side, voxels = weight.shape[-1], maps.squeeze(0).movedim(0, -1)
        padded = nn.functional.pad(voxels, [0, 0] + [side // 2] * 4) if side > 1 else voxels
        rows = _windows(padded, side, stride).flatten(3).contiguous()
        layers = weight.movedim(1, -1).flatten(2)
        result = maps.new_zeros(math.ceil(len(rows) / stride), *rows.shape[1:3], len(weight))
        for layer, met, made in _meetings(len(rows), side, stride):
            result[made].flatten(0, 2).addmm_(rows[met].flatten(0, 2), layers[:, layer].T)
        context.save_for_backward(rows, layers)
        context.stride, context.padded_shape = stride, padded.shape
        return result[None].movedim(-1, 1)

    @staticmethod
    def backward(context: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        (rows, layers), stride = context.saved_tensors, context.stride
        side, upstream = layers.shape[1], upstream[0].movedim(0, -1).contiguous()
        meetings = list(_meetings(len(rows), side, stride))
        of_maps = of_weight = None
        if context.needs_input_grad[0]:
            of_rows = torch.zeros_like(rows)
            for layer, met, made in meetings:
                of_rows[met] += upstream[made] @ layers[:, layer]
            of_maps = _gathered_back(of_rows, context.padded_shape, side, stride)
        if context.needs_input_grad[1]:
            of_layers = torch.empty_like(layers)
            for layer, met, made in meetings:
                factors = upstream[made].flatten(0, 2).T, rows[met].flatten(0, 2)
                torch.mm(*factors, out=of_layers[:, layer])
            of_weight = of_layers.view(len(layers), side, side, side, -1).movedim(-1, 1)
        return of_maps, of_weight, None


def _windows(voxels: Tensor, side: int, stride: int) -> Tensor:
    """A view: [z, y, x, y in the window, x in the window, channel]."""
    return voxels.unfold(1, side, stride).unfold(2, side, stride).movedim(3, -1)


def _gathered_back(rows: Tensor, padded_shape: torch.Size, side: int, stride: int) -> Tensor:
    """Each voxel's sum over the windows that hold it."""
    if side == stride == 1:
        return rows[None].movedim(-1, 1)
    padded, margin = rows.new_zeros(padded_shape), side // 2
    windows = _windows(padded, side, stride)
    for y, x in product(range(side), repeat=2):
        windows[:, :, :, y, x] += rows.view(windows.shape)[:, :, :, y, x]
    return nn.functional.pad(padded, [0, 0] + [-margin] * 4)[None].movedim(-1, 1)


def _meetings(depth: int, side: int, stride: int) -> Iterator[tuple[int, slice, slice]]:
    """A layer of the kernel, the planes that it meets, and the result's planes that they make."""
    for layer in range(side):
        planes = range(layer - side // 2, depth + layer - side // 2, stride)
        inside = range(bisect_left(planes, 0), bisect_left(planes, depth))
        met = planes[inside.start : inside.stop] or range(0)
        yield layer, slice(met.start, met.stop, stride), slice(inside.start, inside.stop)
