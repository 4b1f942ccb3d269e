"""A cached volume or patch as the network's input, as it is or augmented."""

import numpy as np
import torch
from torch import Tensor

from oncofed_client.pathology.augmentation import augment_patch
from oncofed_client.pathology.patches import Patches
from oncofed_client.preparation.cache import Sample
from oncofed_client.radiology.augmentation import augment
from oncofed_common.models.classifier import Classifier
from oncofed_common.settings import Settings

# More views at once no longer fit a processor's cache, and run slower.
_PATCH_VIEWS_AT_ONCE = {"cpu": 16, "cuda": 512}


def images_at_once(model: Classifier) -> int:
    """When the trunk is not learning."""
    if not (orientations := model.architecture.orientations):
        return 1
    return _PATCH_VIEWS_AT_ONCE[next(model.parameters()).device.type] // orientations


def as_batch(sample: Sample, model: Classifier) -> Tensor:
    like = next(model.parameters())
    if isinstance(sample, Patches):
        return torch.tensor(sample.pixels).to(like).permute(0, 3, 1, 2) / 255
    channels = [sample.voxels, sample.organ[None]]
    if count := model.architecture.measurement_count:
        measurement_channel = np.zeros((1, *sample.organ.shape), np.float32)
        measurement_channel.reshape(-1)[:count] = sample.measurements
        channels.append(measurement_channel)
    return torch.from_numpy(np.concatenate(channels))[None].to(like)


def augmented(
    sample: Sample, batch: Tensor, settings: Settings, random: np.random.Generator
) -> Tensor:
    if isinstance(sample, Patches):
        return augment_patch(batch, settings, random)
    spatial_count = settings.channels + 1  # the measurements' channel is no image
    augmented_channels = augment(batch[:, :spatial_count], sample.extent_mm, settings, random)
    return torch.cat([augmented_channels, batch[:, spatial_count:]], dim=1)
