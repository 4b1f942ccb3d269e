"""How far a gradient is scaled down."""

import torch
from torch import Tensor

_ROW = 512
# A float32 sum of a row's squares is short by at most 512 * 2^-24, and its root by half of that.
_MARGIN = 1 + 2e-5
_MAX_NORM = 1e18  # beyond it a square overflows


def norms(gradients: Tensor) -> Tensor:
    """Along the last axis, and never too low: over millions of values, a float32 sum would be."""
    whole = gradients.shape[-1] // _ROW * _ROW
    rows = gradients[..., :whole].reshape(*gradients.shape[:-1], whole // _ROW, _ROW)
    parts = torch.cat([torch.linalg.vector_norm(rows, dim=-1), gradients[..., whole:]], dim=-1)
    found: Tensor = torch.linalg.vector_norm(parts, dim=-1, dtype=torch.float64)
    return found * _MARGIN


def clipping_factors(gradients: Tensor, clip: float | Tensor) -> Tensor:
    """Zero for a gradient that is not finite."""
    found = norms(gradients)
    return torch.where((found > 0) & (found < _MAX_NORM), (clip / found).clamp(max=1), 0).float()
