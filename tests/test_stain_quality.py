"""Stain and tissue findings, on synthetic patches."""

import numpy as np
import pytest
from PIL import Image
from scipy import ndimage

from oncofed_client.pathology.quality import check_patch
from slides import write_mosaic
from test_pathology import NORMAL, cut, kinds

ILLUMINANTS = [(1, 1, 1), (0.78, 0.95, 0.78), (1, 0.95, 0.7), (0.75, 0.9, 1)]
# Optical densities from Ruifrok and Johnston 2001.
HEMATOXYLIN = np.array([0.65, 0.70, 0.29])
EOSIN = np.array([0.07, 0.99, 0.11])
DAB = np.array([0.27, 0.57, 0.78])


def generate_field(seed):
    noise = ndimage.gaussian_filter(np.random.default_rng(seed).normal(size=(96, 96, 1)), (2, 2, 0))
    return noise / noise.std()


def render_section(counterstain, illuminant):
    density = 0.5 * (generate_field(0) > 1) * HEMATOXYLIN
    density += 0.35 * (generate_field(1) > -0.5) * counterstain
    return (245 * np.exp(-density) * illuminant).astype(np.uint8)


def get_kinds(pixels):
    return [finding.kind for finding in check_patch(pixels.astype(np.uint8))]


@pytest.mark.parametrize("illuminant", ILLUMINANTS)
def test_the_stain_is_judged_independently_of_the_illuminant(illuminant):
    assert get_kinds(render_section((EOSIN + HEMATOXYLIN) / 2, illuminant)) == []
    assert get_kinds(render_section(2 * DAB, illuminant)) == ["not H&E"]


def test_white_padding_does_not_hide_the_illuminant(tmp_path):
    section = render_section((EOSIN + HEMATOXYLIN) / 2, ILLUMINANTS[1])
    Image.fromarray(section[:60]).save(tmp_path / "wide.png")
    assert kinds(cut(tmp_path / "wide.png")) == []
    layout = np.pad(np.zeros((8, 8), int), 2, constant_values=-1)
    assert kinds(cut(write_mosaic(tmp_path / "slide.tif", [section], layout))) == []


def test_gray_and_fluorescence_images_are_not_he():
    gray = NORMAL[..., [1, 1, 1]]
    fluorescence = 5 + (generate_field(0) > 2.5) * np.array([40, 0, 0])
    for pixels in (gray, 190 + gray / 4, fluorescence):
        assert get_kinds(pixels) == ["not H&E"]


def test_fat_is_tissue_and_glass_ink_and_a_straight_edge_are_not():
    noise = np.random.default_rng(0).normal(0, 2, (96, 96, 3))
    membranes = np.abs(generate_field(0)) < 0.1
    assert get_kinds(240 + noise - membranes * np.array([40, 48, 42])) == []
    edge = np.full((96, 96, 3), 235.0)
    edge[60:72] = 70
    for pixels in (240 + noise, 30 + noise, edge + noise):
        assert get_kinds(pixels) == ["no tissue"]
