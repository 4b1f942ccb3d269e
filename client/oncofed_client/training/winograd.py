"""A 3x3x3 convolution in half the multiplications: Winograd F(4, 3) along z (Lavin and Gray 2016).

Six mixtures of planes, each convolved in 2D with its own mixture of the kernel's layers, give four
planes of the result.
"""

import torch
from torch import Tensor
from torch.nn.functional import conv2d, pad

PLANES_AT_ONCE = 4
# The polynomials are evaluated at 0, ±1, ±2 and infinity.
_OF_PLANES = torch.tensor(
    [
        [4.0, 0, -5, 0, 1, 0],
        [0, -4, -4, 1, 1, 0],
        [0, 4, -4, -1, 1, 0],
        [0, -2, -1, 2, 1, 0],
        [0, 2, -1, -2, 1, 0],
        [0, 4, 0, -5, 0, 1],
    ]
)
_OF_LAYERS = (
    torch.tensor([[6, 0, 0], [-4, -4, -4], [-4, 4, -4], [1, 2, 4], [1, -2, 4], [0, 0, 24]]) / 24
)
_OF_RESULTS = torch.tensor(
    [[1.0, 1, 1, 1, 1, 0], [0, 1, -1, 2, -2, 0], [0, 1, 1, 4, 4, 0], [0, 1, -1, 8, -8, 1]]
)


def winograd_convolution(maps: Tensor, weight: Tensor) -> Tensor:
    """Of one float32 image on the CPU, whose depth is a multiple of four, padded by one."""
    voxels = maps.squeeze(0).movedim(0, -1)
    windows = pad(torch.eye(len(voxels)), [1, 1]).unfold(1, len(_OF_PLANES), PLANES_AT_ONCE)
    mixtures = torch.tensordot(torch.einsum("mp,ztp->mtz", _OF_PLANES, windows), voxels, 1)
    kernels = torch.einsum("mz,ozyxi->moyxi", _OF_LAYERS, weight.movedim(1, -1)).contiguous()
    results = [
        conv2d(planes.movedim(-1, 1), kernel.movedim(-1, 1), padding=1).movedim(1, -1)
        for planes, kernel in zip(mixtures, kernels, strict=True)
    ]
    convolved = _OF_RESULTS @ torch.stack(results, dim=1).flatten(2)
    return convolved.view(1, *voxels.shape[:3], len(weight)).movedim(-1, 1)
