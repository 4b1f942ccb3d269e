"""Quality control of tissue, from the pixels of one case."""

import numpy as np
from scipy import ndimage

from oncofed_client.findings import Finding
from oncofed_client.pathology.patches import Pixels
from oncofed_client.pathology.tissue import stained
from oncofed_common.arrays import Floats

NOT_HE = "not H&E"
_NO_COLOR = Finding(NOT_HE, "it has no colour")
_MAX_ROUNDING_ERROR = 2  # between the channels of a gray image
_MIN_SATURATION = 20
_DARK = 40
# Fine detail as a share of all contrast. A blur of about 1.5 pixels brings tissue below it.
_MIN_SHARPNESS = 0.2
_BACKGROUND_PERCENTILE = 98  # of brightness
_MIN_TISSUE_FRACTION = 0.02
_MIN_GRADIENT = 3  # gray levels per pixel after smoothing; sensor noise gives about 1


def check_patch(pixels: Pixels) -> list[Finding]:
    """Return the findings of a ready-cut patch: no tissue, another stain, or blur."""
    findings = stain_findings(pixels)
    if not findings and stained(pixels).mean() >= _MIN_TISSUE_FRACTION:
        return blur_findings(pixels[None], holds=False)
    if _shows_fluorescence(pixels):
        return findings
    if _measure_texture_fraction(pixels) < _MIN_TISSUE_FRACTION:
        return [Finding("no tissue", "it shows only glass, ink or the cover slip's edge")]
    is_monochrome = np.ptp(pixels, axis=2).max() <= _MAX_ROUNDING_ERROR
    return findings or ([_NO_COLOR] if is_monochrome else blur_findings(pixels[None], holds=False))


def check_dark_field(pixels: Pixels) -> list[Finding]:
    if (pixels.max(axis=-1) < _DARK).mean() > 0.6:
        return [Finding(NOT_HE, "it is mostly black, as fluorescence is")]
    return []


def stain_findings(pixels: Pixels) -> list[Finding]:
    """Both haematoxylin and eosin absorb green most."""
    if findings := check_dark_field(pixels):
        return findings
    colours = _correct_white_balance(pixels.reshape(-1, 3))
    red, green, blue = colours[np.ptp(colours, axis=1) > _MIN_SATURATION].T
    if len(red) < 0.002 * len(colours):
        is_grey = (colours.max(axis=1) < 160).mean() > 0.05
        return [_NO_COLOR] if is_grey else []
    if ((green <= blue + 10) & (green <= red + 10)).mean() < 0.5:
        text = "most of its colour is neither pink nor purple (another stain, or marking ink)"
        return [Finding(NOT_HE, text)]
    return []


def _shows_fluorescence(pixels: Pixels) -> bool:
    """Return whether a dark field has a signal of twice its background. Black ink is uniform."""
    background, signal = np.percentile(pixels.max(axis=2), [50, 99.9])
    return bool(check_dark_field(pixels)) and bool(signal > 2 * background)


def _correct_white_balance(colors: Pixels) -> Floats:
    """Divide out the illuminant's color, which multiplies every pixel (Beer-Lambert law).

    The brightest pixels estimate the illuminant. If they are pink or purple they may be tissue that
    fills the image, and nothing is corrected.
    """
    brightness = colors.sum(axis=1)
    is_background = brightness >= np.percentile(brightness, _BACKGROUND_PERCENTILE)
    illuminant = colors[is_background].mean(axis=0).clip(1, None)
    if illuminant[1] == illuminant.min():
        return colors.astype(np.float32)
    balanced: Floats = colors * (illuminant.max() / illuminant).astype(np.float32)
    return balanced


def _measure_texture_fraction(pixels: Pixels) -> float:
    """Return the fraction of pixels with a gradient along the image's smoothest direction.

    Tissue, even unstained fat, has edges in every direction. Glass and ink have none, and a cover
    slip's edge has one direction.
    """
    gray = pixels.mean(axis=2, dtype=np.float32)
    gradients = np.stack(
        [ndimage.gaussian_filter(gray, 1, order).ravel() for order in ((0, 1), (1, 0))]
    )
    smoothest_direction = np.linalg.eigh(gradients @ gradients.T).eigenvectors[:, 0]
    return float((np.abs(smoothest_direction @ gradients) > _MIN_GRADIENT).mean())


def blur_findings(patches: Pixels, *, holds: bool) -> list[Finding]:
    grey = patches.mean(axis=3, dtype=np.float32)
    detail = (grey - ndimage.gaussian_filter(grey, (0, 1, 1))).std(axis=(1, 2))
    contrast = (grey - ndimage.gaussian_filter(grey, (0, 4, 4))).std(axis=(1, 2))
    blurred = (detail < _MIN_SHARPNESS * contrast).mean()
    if blurred <= 0.5:
        return []
    text = (
        f"{blurred:.0%} of its patches lack fine detail" if len(patches) > 1 else "no fine detail"
    )
    return [Finding("blur", text, holds)]
