"""Where a volume's probability comes from, drawn over three planes."""

import io

import numpy as np
import torch
from matplotlib import colormaps
from PIL import Image, ImageOps
from scipy import ndimage
from torch import Tensor

from oncofed_client.radiology.volume import Volume
from oncofed_common.arrays import Floats
from oncofed_common.models.classifier import Classifier

_TILE = 320
_SMOOTHING = 1 / 40  # of the volume's width


def saliency(model: Classifier, batch: Tensor, volume: Volume) -> Floats:
    """From 0 to 1: the logit's gradient times each voxel's difference from the organ's median
    (Shrikumar et al. 2017), in size, smoothed. The anomaly that the measurements describe is
    added in proportion to their weight."""
    batch = batch.clone().requires_grad_()
    (gradient,) = torch.autograd.grad(model(batch).sum(), batch)
    usual = np.median(volume.voxels[:, volume.organ], axis=1)[:, None, None, None]
    voxel_gradient = gradient[0, : len(volume.voxels)].cpu().numpy()
    strengths = _smooth_effects(
        np.abs(voxel_gradient * (volume.voxels - usual)).sum(axis=0), volume
    )
    if volume.anomaly is None:
        return strengths
    measurement_weight, trunk_weight = model.get_block_weights().tolist()
    anomaly = _smooth_effects(volume.anomaly.astype(np.float32), volume)
    combined: Floats = measurement_weight * anomaly + trunk_weight * strengths
    return combined / (float(combined.max()) or 1)


def _smooth_effects(effects: Floats, volume: Volume) -> Floats:
    """Return `effects` blurred and scaled to a maximum of 1."""
    voxel_mm = volume.extent_mm[::-1] / effects.shape
    smooth: Floats = ndimage.gaussian_filter(effects, _SMOOTHING * volume.extent_mm[0] / voxel_mm)
    return smooth / (float(smooth.max()) or 1)


def overlay(volume: Volume, strengths: Floats, channel: int) -> bytes:
    """A PNG of the planes through the strongest place: plain above, and coloured below."""
    voxels, peak = volume.voxels[channel], np.unravel_index(strengths.argmax(), strengths.shape)
    grey = np.interp(voxels, np.quantile(voxels, (0.001, 0.999)), (0, 1))
    sheet = Image.new("RGB", (3 * _TILE, 2 * _TILE))
    for axis in range(3):
        height, width = np.delete(volume.extent_mm[::-1], axis)
        size = tuple(max(round(_TILE * side / max(width, height)), 1) for side in (width, height))
        under, over = (np.flip(a.take(peak[axis], axis)) for a in (grey, strengths))
        plain, opacity = np.dstack([under] * 3), 0.75 * over[..., None]
        coloured = plain * (1 - opacity) + colormaps["autumn"](over)[..., :3] * opacity
        for row, colours in enumerate((plain, coloured)):
            tile = Image.fromarray((255 * colours).astype(np.uint8)).resize((size[0], size[1]))
            sheet.paste(ImageOps.pad(tile, (_TILE, _TILE)), (axis * _TILE, row * _TILE))
    file = io.BytesIO()
    sheet.save(file, "PNG")
    return file.getvalue()
