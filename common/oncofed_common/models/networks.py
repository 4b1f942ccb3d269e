"""Building the network that an architecture names."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING

import torch

from oncofed_common.arrays import Floats
from oncofed_common.models.classifier import Classifier

if TYPE_CHECKING:
    from oncofed_common.settings import Architecture


def new_classifier(architecture: Architecture) -> Classifier:
    """timm takes seconds to import, so only the network in use is."""
    if architecture.network == "mobilenet":
        from oncofed_common.models.mobilenet import MobileNet

        return MobileNet(architecture)
    from oncofed_common.models.resnet3d import ResNet3d

    return ResNet3d(architecture)


def build_classifier(architecture: Architecture, tensors: Mapping[str, Floats]) -> Classifier:
    """A copy of the tensors, on CUDA if there is one, in evaluation mode."""
    with torch.device("meta"):
        model = new_classifier(architecture)
    torch.backends.cudnn.allow_tf32 = False  # so that a GPU gives a patient the CPU's score
    model.to_empty(device="cuda" if torch.cuda.is_available() else "cpu")
    model.load_tensors(tensors)
    return model.requires_grad_(False).eval()
