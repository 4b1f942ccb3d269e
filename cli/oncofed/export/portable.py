"""The network as other runtimes see it: prepared images in, calibrated probabilities out."""

import warnings

import torch
from torch import Tensor, nn

from oncofed_common.models.networks import new_classifier
from oncofed_common.settings import Architecture

INPUT, OUTPUT = "image", "probability"


class Portable(nn.Module):
    """A MONAI bundle names this class, so it must keep its place and its argument."""

    def __init__(self, architecture: dict[str, object]) -> None:
        super().__init__()
        self.classifier = new_classifier(Architecture.checked(architecture, "The bundle"))
        self.requires_grad_(False).eval()

    def forward(self, image: Tensor) -> Tensor:
        return self.classifier.classify(self.classifier.steady_features(image)).sigmoid()[:, None]

    def trace_forward(self) -> nn.Module:
        """Return the network as TorchScript, for any batch size."""
        example = synthetic_images(self.classifier.architecture, 2).to(next(self.parameters()))
        with warnings.catch_warnings(action="ignore"):  # MONAI's deployments still load TorchScript
            traced: nn.Module = torch.jit.trace(self, example)  # type: ignore[no-untyped-call]
        return traced

    def __prepare_scriptable__(self) -> nn.Module:
        """Give torch.jit.script, which MONAI's ckpt_export calls, a module that it can compile."""
        return nn.Sequential(self.trace_forward())


def input_shape(architecture: Architecture) -> tuple[int, ...]:
    """Of one image."""
    channel_count = architecture.channels + len(get_extra_channels(architecture))
    return channel_count, *reversed(architecture.input_size)


def get_extra_channels(architecture: Architecture) -> tuple[str, ...]:
    """Return the names of the input's channels that follow the sequences or colors."""
    if architecture.network != "resnet3d":
        return ()
    return ("organ mask", "measurements") if architecture.measurement_count else ("organ mask",)


def synthetic_images(architecture: Architecture, count: int) -> Tensor:
    """Smooth random patterns, to check an export with."""
    channels, *size = input_shape(architecture)
    coarse = torch.rand(
        count, channels, *[4] * len(size), generator=torch.Generator().manual_seed(count)
    )
    images: Tensor = nn.functional.interpolate(
        coarse, size, mode="bilinear" if len(size) == 2 else "trilinear"
    )
    if len(size) == 3:
        organ = images[:, architecture.channels] > 0.3
        images = 4 * images - 2
        images[:, architecture.channels] = organ
    return images
