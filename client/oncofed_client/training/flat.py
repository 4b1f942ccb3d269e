"""A network's trained parameters, or their gradients, as one flat tensor."""

from collections.abc import Iterable

import torch
from torch import Tensor

from oncofed_common.models.classifier import Classifier


def flatten_weights(model: Classifier) -> Tensor:
    """One tensor, of which the model's trained parameters become views."""
    parameters = model.trained_parameters()
    weights = torch.cat([parameter.detach().flatten() for parameter in parameters])
    for parameter, view in zip(parameters, per_parameter(weights, parameters), strict=True):
        parameter.data = view
        parameter.requires_grad = True
    return weights


def per_parameter(flat: Tensor, parameters: Iterable[Tensor]) -> list[Tensor]:
    """Views of it, each with its parameter's shape and order in memory."""
    views, start = [], 0
    for like in parameters:
        views.append(flat.as_strided(like.shape, like.stride(), flat.storage_offset() + start))
        start += like.numel()
    return views
