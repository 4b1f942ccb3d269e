import gzip

import numpy as np
import pytest
import SimpleITK as sitk  # noqa: N813

from oncofed_client.findings import UnusableImageError
from oncofed_client.radiology import scan
from scans import process

SIZE = (12, 10, 8)


def preprocess(path):
    return process("lung-nodule", path.parent, SIZE, image=path)[0]


def crop(voxels=None, spacing=(0.7, 0.8, 2.5)):
    if voxels is None:
        voxels = np.random.default_rng(0).integers(-1200, 900, SIZE[::-1], np.int16)
    image = sitk.GetImageFromArray(voxels)
    image.SetSpacing(spacing)
    return image


def saved(path, image):
    sitk.WriteImage(image, path)
    return path


@pytest.mark.parametrize("orientation", ["LPS", "RAS", "SAL", "ILP"])
@pytest.mark.parametrize("suffix", [".nii", ".nii.gz", ".nrrd", ".mha"])
def test_every_format_and_orientation_gives_the_same_ras_input(tmp_path, orientation, suffix):
    path = saved(tmp_path / f"a{suffix}", sitk.DICOMOrient(crop(), orientation))
    volume, lps = preprocess(path), sitk.GetArrayFromImage(crop())
    expected = (lps[:, ::-1, ::-1].clip(-1000, 400) + 300) / 400
    np.testing.assert_allclose(volume.voxels[0], expected, atol=1e-6)
    np.testing.assert_allclose(volume.extent_mm, (8.4, 8, 20), rtol=1e-5)


@pytest.mark.parametrize(
    ("image", "reason"),
    [
        (crop(spacing=(30, 30, 1)), "360 mm wide"),
        (crop(np.arange(64, dtype=np.uint8).reshape(4, 4, 4)), "Hounsfield"),
        (crop(np.full((4, 4, 4), -1000, np.int16)), "Hounsfield"),
        (crop(np.full((4, 4, 4), np.nan, np.float32)), "not finite"),
        (sitk.Image(8, 8, sitk.sitkInt16), "not one 3D"),
        (sitk.Image([4, 4, 4], sitk.sitkVectorUInt8, 3), "not one 3D"),
    ],
)
def test_an_image_that_would_give_a_wrong_score_is_rejected(tmp_path, image, reason):
    with pytest.raises(UnusableImageError, match=reason):
        preprocess(saved(tmp_path / "a.mha", image))


@pytest.mark.parametrize("suffix", [".nii", ".nii.gz", ".nrrd", ".mha"])
def test_a_truncated_or_empty_file_is_rejected(tmp_path, suffix):
    path = saved(tmp_path / f"a{suffix}", crop())
    whole = path.read_bytes()
    damaged = [whole[:-200], b""]
    if suffix == ".nii.gz":
        damaged.append(gzip.compress(gzip.decompress(whole)[:-200]))
    for content in damaged:
        path.write_bytes(content)
        with pytest.raises(UnusableImageError, match=r"damaged|cut short"):
            preprocess(path)


def test_an_oversized_volume_is_refused_from_its_header(tmp_path, monkeypatch):
    monkeypatch.setattr(scan, "MAX_VOXELS", 100)
    with pytest.raises(UnusableImageError, match="over 100 voxels"):
        preprocess(saved(tmp_path / "a.nii", crop()))
