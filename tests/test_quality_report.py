"""The masks, evidence and columns of `oncofed prepare`'s report, on synthetic scans."""

import base64
import io
import json

import bs4
import nibabel as nib
import numpy as np
import pytest
import safetensors.numpy
import tifffile
from PIL import Image

from oncofed_client.preparation.cache import VolumeCache
from oncofed_client.preparation.case_mask import CaseMask
from oncofed_client.radiology.scan import Grid, Scan
from studies import rows

# The stored axes run superior, left and anterior, so none is in RAS order.
AFFINE = np.array([[0, -0.8, 0, 30], [0, 0, 0.7, -20], [2.0, 0, 0, 5], [0, 0, 0, 1]])
ORIGINAL_COLUMNS = ["image", "status", "reason", "used", "row", "patient_id", "may_leave_hospital"]


def save_nifti(path, voxels, affine=AFFINE):
    nib.save(nib.Nifti1Image(voxels, affine), path)


def make_lung(seed, shape=(20, 60, 64)):
    return np.random.default_rng(seed).normal(-800, 40, shape).astype(np.int16)


def run_prepare(run, directory, lines, *options, task="lung-nodule"):
    (directory / "m.csv").write_text("\n".join(lines))
    command = ["prepare", "--task", task, "--manifest", directory / "m.csv", "--workers", 1]
    result = run(*command, "--out", directory / "out", *options)
    assert result.code == 0, result.error
    page = bs4.BeautifulSoup((directory / "out/qc.html").read_text(), "html.parser")
    return rows(directory / "out/qc.csv"), page


def test_masks_are_saved_from_an_existing_cache_on_the_scans_grid_and_read_back(run, tmp_path):
    expected = np.zeros((20, 60, 64), np.uint8)
    expected[8:12, 20:31, 30:44] = 1
    save_nifti(tmp_path / "scan.nii", np.where(expected, 30, make_lung(0)).astype(np.int16))
    cropped = nib.Nifti1Image(expected * 7, AFFINE).slicer[6:14, 15:40, 25:50]
    nib.save(nib.as_closest_canonical(cropped), tmp_path / "mask.nii")
    lines = ["image,mask,patient_id,label", "scan.nii,mask.nii,a,1", "absent.nii,,b,0"]
    report, _ = run_prepare(run, tmp_path, lines)
    assert list(report[0]) == ORIGINAL_COLUMNS
    cache = VolumeCache(tmp_path / "out/cache")
    (entry,) = cache.folder.iterdir()
    inode = entry.stat().st_ino

    report, _ = run_prepare(run, tmp_path, lines, "--save-masks")
    assert list(report[0]) == [*ORIGINAL_COLUMNS, "mask_path"]
    assert (report[1]["mask_path"], entry.stat().st_ino) == ("", inode)
    path = tmp_path / report[0]["mask_path"]
    saved = nib.load(path)
    np.testing.assert_array_equal(saved.dataobj, expected)
    np.testing.assert_allclose(saved.affine, AFFINE, atol=1e-5)
    assert path.stat().st_mode & 0o777 == 0o600

    inode = path.stat().st_ino
    report, _ = run_prepare(run, tmp_path, [*lines, f"scan.nii,{path},a,1"], "--save-masks")
    assert (report[2]["status"], path.stat().st_ino) == ("ok", inode)
    first, second = (cache.load(file.stem).voxels for file in cache.folder.iterdir())
    np.testing.assert_array_equal(first, second)


def test_a_coarse_mask_is_exported_at_its_position_on_an_oblique_grid():
    cosine, sine = np.cos(0.3), np.sin(0.3)
    rotation = np.asfortranarray([[0, cosine, -sine], [0, sine, cosine], [-1, 0, 0]])
    reference = Grid.of(
        size=(30, 50, 40), spacing_mm=(2, 1, 1.5), origin_mm=(-9, -30, 25), directions=rotation
    )

    def get_distances_mm(grid):
        indices = np.moveaxis(np.indices(grid.size[::-1])[::-1], 0, -1)
        return np.linalg.norm(grid.position_mm(indices) - (4, 2, -3), axis=-1)

    coarse = reference.coarse(2.0)
    tensors = CaseMask(Scan(get_distances_mm(coarse) < 14, coarse), reference).to_tensors()
    tensors = safetensors.numpy.load(safetensors.numpy.save(tensors))
    exported = CaseMask.from_tensors(tensors.__getitem__).resample_to_reference()
    distances_mm = get_distances_mm(reference)
    assert exported.voxels[distances_mm < 12.5].all()
    assert not exported.voxels[distances_mm > 15.5].any()


def test_the_page_shows_the_offending_slice_and_what_accept_does(run, tmp_path):
    lps = np.diag([-0.7, -0.7, 2, 1])
    for seed, name in enumerate(("held", "accepted", "clean")):
        voxels = make_lung(seed, (64, 64, 10))
        if name != "clean":
            voxels[2:28, 3:12:3, 6] = 2000  # strokes at the top left of the displayed slice
        save_nifti(tmp_path / f"{name}.nii", voxels, lps)
    lines = ["image,patient_id,accept,label", "held.nii,a,,1", "accepted.nii,b,yes,1"]
    lines += ["clean.nii,c,yes,0", "absent.nii,d,yes,0"]
    run_prepare(run, tmp_path, lines)
    _, page = run_prepare(run, tmp_path, lines)  # from the cache

    articles = {article.h2.text.removesuffix(".nii"): article for article in page("article")}
    assert {name: article["class"] for name, article in articles.items()} == {
        "absent": ["is-rejected"],
        "held": ["is-held"],
        "accepted": ["is-flagged"],
        "clean": ["is-ok"],
    }
    ineffective = {name for name, article in articles.items() if "no effect" in article.text}
    assert ineffective == {"absent", "clean"}
    (image,) = articles["held"].select("li .zoom input + img")
    pixels = np.asarray(Image.open(io.BytesIO(base64.b64decode(image["src"].split(",")[1]))))
    bright_rows, bright_columns = np.nonzero(pixels > 128)
    assert pixels.shape == (512, 512)
    assert (bright_rows.max() < 100, bright_columns.max() < 256) == (True, True)
    assert not page("script")


def test_a_slides_row_has_its_tumor_area(run, tmp_path):
    pixels = np.full((1024, 1024, 3), 245, np.uint8)
    pixels[64:960, 64:960] = np.random.default_rng(0).normal((190, 110, 180), 12, (896, 896, 3))
    tifffile.imwrite(
        tmp_path / "slide.tif", np.pad(pixels, [(0, 256)] * 2 + [(0, 0)], "edge"), tile=(256, 256)
    )
    ring = [[200, 200], [600, 200], [600, 500], [200, 500], [200, 200]]
    feature = {
        "type": "Feature",
        "geometry": {"type": "Polygon", "coordinates": [ring]},
        "properties": {"classification": {"name": "Tumor"}},
    }
    (tmp_path / "slide.geojson").write_text(json.dumps(feature))
    lines = ["image,annotation,mpp,patient_id,label", "slide.tif,slide.geojson,0.5,a,1"]
    lines += ["copy.tif,,0.5,a,0", "absent.tif,,0.5,b,0"]
    (tmp_path / "copy.tif").hardlink_to(tmp_path / "slide.tif")
    report, page = run_prepare(run, tmp_path, lines, task="lymph-node")
    assert list(report[0]) == [*ORIGINAL_COLUMNS, "tumor_area_mm2"]
    assert [row["tumor_area_mm2"] for row in report] == ["0.03", "0", ""]
    assert "tumor area 0.03 mm²" in page.text
    command = ["prepare", "--task", "lymph-node", "--manifest", tmp_path / "m.csv"]
    assert "for CT and MRI" in run(*command, "--out", tmp_path / "out", "--save-masks").error


def test_a_format_1_entry_loads_for_training_and_is_remade_by_prepare(tmp_path):
    tensors = {
        "voxels": np.arange(8, dtype=np.float32).reshape(1, 2, 2, 2),
        "organ": np.ones((2, 2, 2), bool),
        "extent_mm": np.ones(3, np.float32),
        "picture": np.zeros(1, np.uint8),
    }
    notes = json.dumps({"findings": [], "fingerprints": [], "patch_labels": []})
    header = {"format": "1", "notes": notes}
    safetensors.numpy.save_file(tensors, tmp_path / "key.safetensors", header)
    assert VolumeCache(tmp_path).load("key").voxels == pytest.approx(tensors["voxels"])
    assert VolumeCache(tmp_path).notes("key") is None
