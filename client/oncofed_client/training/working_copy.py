"""The copy of a network that gradients are taken through, in the fastest form for its device."""

import copy

import torch
from torch import nn

from oncofed_client.training.convolution import OneImageConvolution
from oncofed_client.training.group_norm import ChannelsLastGroupNorm
from oncofed_common.models.classifier import Classifier


def trunk_precision(model: Classifier) -> torch.dtype:
    """bfloat16 where the hardware has it. MobileNetV2's small layers gain nothing from it."""
    architecture = model.architecture
    if next(model.parameters()).is_cuda:
        has_it = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        # oneDNN's bfloat16 kernels read beyond some odd-sized maps, so the last must be even.
        regular = max(2 ** (architecture.stages + 2), 16)
        is_regular = not any(side % regular for side in architecture.input_size)
        has_it = is_regular and torch.cpu._is_avx512_bf16_supported()
    return torch.bfloat16 if has_it and architecture.network == "resnet3d" else torch.float32


def working_copy(model: Classifier, precision: torch.dtype) -> Classifier:
    """A frozen trunk is shared. Norms and the head stay in float32."""
    shared = {id(model.trunk): model.trunk} if model.has_frozen_trunk else {}
    twin = copy.deepcopy(model, shared)
    if not model.has_frozen_trunk:
        for layer in twin.trunk.modules():
            if isinstance(layer, nn.Conv3d):
                layer.__class__ = OneImageConvolution
                layer.to(precision).to(memory_format=torch.channels_last_3d)
            elif isinstance(layer, nn.Conv2d):
                layer.to(memory_format=torch.channels_last)
            elif isinstance(layer, nn.GroupNorm):
                layer.__class__ = ChannelsLastGroupNorm
    for parameter in twin.trained_parameters():
        parameter.data = parameter.data.clone()  # no longer a view of the flat weights
        parameter.requires_grad = True
    return twin
