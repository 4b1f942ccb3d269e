"""Small fixed tensors that a network's pass needs."""

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

# Kept, because a pass that is recorded for replay on a GPU cannot copy from the host.
_ON_GPU: dict[object, Tensor] = {}


def constant(values: ArrayLike, like: Tensor) -> Tensor:
    array = np.asarray(values, np.float64)
    if not like.is_cuda:
        return like.new_tensor(array.tolist())
    key = (array.tobytes(), array.shape, like.dtype, like.device)
    if key not in _ON_GPU:
        _ON_GPU[key] = torch.from_numpy(array).to(like)
    return _ON_GPU[key]


def central_weights(cells: int, fraction: float, like: Tensor) -> Tensor:
    """Each cell's share of the central `fraction` of an axis."""
    edges = np.linspace(-0.5, 0.5, int(cells) + 1).clip(-fraction / 2, fraction / 2)
    return constant(np.diff(edges) / fraction, like)
