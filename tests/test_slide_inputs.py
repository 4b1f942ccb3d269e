"""Outline, mask and slide formats, on synthetic files whose tumor area is known."""

import json
import math
from contextlib import closing

import numpy as np
import pytest
import shapely
import tifffile
from hypothesis import given, seed, settings
from hypothesis import strategies as st
from PIL import Image
from pydicom import Dataset, uid

from oncofed_client.findings import UnusableImageError
from oncofed_client.pathology.cases import slide_of
from oncofed_client.pathology.slide import Slide
from oncofed_client.pathology.tumour import masked_tumour, outlined_tumour
from oncofed_client.source import Location, Source
from slides import square, write_geojson
from test_pathology import BLANK, NORMAL, asap, cut

SLIDE_PIXELS = np.tile(NORMAL, (11, 11, 1))
RESOLUTION = {"resolution": (1e4 / 0.97,) * 2, "resolutionunit": "centimeter"}


def read_area(path, tumor_groups=(), normal_groups=()):
    return outlined_tumour(path, BLANK, tumor_groups, normal_groups).area


def format_region(points, region_type=0, negative=0, text=""):
    vertices = "".join(f'<Vertex X="{x}" Y="{y}" Z="0"/>' for x, y in points)
    return (
        f'<Region Type="{region_type}" NegativeROA="{negative}" Text="{text}">'
        f"<Vertices>{vertices}</Vertices></Region>"
    )


def write_imagescope(directory, *layers):
    content = "".join(
        f'<Annotation Id="{i}" Name="{name}"><Regions>{"".join(regions)}</Regions></Annotation>'
        for i, (name, *regions) in enumerate(layers, 1)
    )
    path = directory / "imagescope.xml"
    path.write_text(f"<Annotations>{content}</Annotations>")
    return path


def build_feature(ring, group, **properties):
    geometry = ring and {"type": "Polygon", "coordinates": [ring]}
    properties["classification"] = group and {"name": group}
    return {"type": "Feature", "geometry": geometry, "properties": properties}


def write_json(directory, content):
    path = directory / "objects.geojson"
    path.write_text(json.dumps(content))
    return path


@pytest.mark.parametrize(
    ("points", "region_type", "expected_area"),
    [
        ([(100, 100), (400, 100), (100, 300)], 0, 30_000),
        ([(100, 100), (400, 100), (100, 300), (400, 300)], 1, 60_000),
        ([(100, 100), (400, 300)], 1, 60_000),
        ([(400, 300), (100, 100)], 2, math.pi * 150 * 100),
    ],
)
def test_imagescope_shapes(tmp_path, points, region_type, expected_area):
    arrow, ruler = (format_region([(500, 500), (900, 900)], pointer) for pointer in (3, 4))
    path = write_imagescope(tmp_path, ("Tumor", format_region(points, region_type), arrow, ruler))
    tumor = outlined_tumour(path, BLANK, (), ())
    assert tumor.area == pytest.approx(expected_area, rel=1e-3)
    assert tumor.bounds == pytest.approx((100, 100, 400, 300))


def test_imagescope_negative_regions_apply_to_their_own_layer(tmp_path):
    outer = format_region(square(0, 0, 500))
    hole = format_region(square(100, 100, 200), negative=1)
    island = format_region(square(150, 150, 50))
    crossing = format_region(square(450, 0, 200), negative=1)
    normal = format_region(square(50, 50, 300))
    for layers, expected_area in [
        ([("Tumor", hole, outer, island, crossing)], 500**2 - 200**2 + 50**2 - 50 * 200),
        ([("Tumor", outer), ("Normal", normal, hole)], 500**2 - 300**2 + 200**2),
        ([("Tumor", outer), ("Normal", format_region(square(600, 0, 99)), hole)], 500**2),
        ([("Tumor", outer), ("", hole)], 500**2 - 200**2),
    ]:
        assert read_area(write_imagescope(tmp_path, *layers)) == expected_area


def test_imagescope_groups_come_from_captions_names_or_layer_ids(tmp_path):
    first = format_region(square(0, 0, 100), text="Tumor")
    second = format_region(square(200, 0, 200), text="Normal")
    plain = format_region(square(500, 0, 300))
    assert read_area(write_imagescope(tmp_path, ("Layer 1", first, second))) == 100**2
    path = write_imagescope(tmp_path, ("", first), ("", plain))
    with pytest.raises(UnusableImageError, match="unknown groups 'layer 2'"):
        read_area(path)
    assert read_area(path, ["layer 2"]) == 100**2 + 300**2
    with pytest.raises(UnusableImageError, match="unsupported Type 'Polygon'"):
        read_area(write_imagescope(tmp_path, ("Tumor", format_region([], "Polygon"))))


COORDINATES = st.integers(0, 1000) | st.sampled_from(["nan", "1e308", "-1e308", "1,5", ""])
REGIONS = st.builds(
    format_region,
    st.lists(st.tuples(COORDINATES, COORDINATES), max_size=6)
    | st.lists(st.tuples(st.integers(0, 99), st.integers(0, 99)), max_size=6),
    st.integers(0, 4),
    st.integers(0, 1),
)


@seed(0)
@settings(max_examples=150, deadline=None)
@given(regions=st.lists(REGIONS, max_size=4))
def test_any_imagescope_regions_give_a_valid_shape_or_a_clear_error(tmp_path_factory, regions):
    path = write_imagescope(tmp_path_factory.getbasetemp(), ("Tumor", *regions))
    try:
        is_handled = outlined_tumour(path, BLANK, (), ()).is_valid
    except UnusableImageError as error:
        is_handled = path.name in str(error)
    assert is_handled


@pytest.mark.parametrize(
    ("group", "left", "expected_overlap"),
    [("_2", 330, 170), ("Exclusion", 480, 20), ("normal", 330, 170), ("normal", 450, 0)],
)
def test_an_outline_that_crosses_the_tumor_edge(tmp_path, group, left, expected_overlap):
    path = asap(tmp_path / "a.xml", ("_0", square(0, 0, 500)), (group, square(left, 100, 200)))
    assert read_area(path) == 500**2 - expected_overlap * 200


def test_a_stray_click_is_dropped_and_an_unoutlined_mark_is_rejected(tmp_path):
    tumor = ("Tumor", square(0, 0, 500))
    for points in ([(700, 700)], [(700, 700), (705, 705)], [(10, 10), (400, 400)]):
        assert read_area(asap(tmp_path / "a.xml", tumor, ("Tumor", points))) == 500**2
    with pytest.raises(UnusableImageError, match="a dot or a line at x=700, y=700"):
        read_area(asap(tmp_path / "a.xml", tumor, ("Tumor", [(700, 700), (900, 900)])))


def test_qupath_detections_are_recognized_in_each_version(tmp_path):
    ring = square(600, 600, 12)
    annotation = build_feature(square(0, 0, 500), "Tumor") | {"id": "PathAnnotationObject"}
    for cell in (
        build_feature(ring, "Tumor") | {"id": "PathCellObject"},
        build_feature(ring, "Tumor", object_type="cell"),
        build_feature(ring, "Tumor", type="tile"),
    ):
        with pytest.raises(UnusableImageError, match="detections classed as tumour"):
            read_area(write_json(tmp_path, [annotation, cell]))
        cell["properties"]["classification"] = {"name": "Immune cells"}
        assert read_area(write_json(tmp_path, [annotation, cell])) == 500**2


@pytest.mark.parametrize("key", ["childObjects", "children"])
def test_qupath_hierarchies_are_read_at_every_depth(tmp_path, key):
    hole = build_feature(square(200, 200, 100), "Normal")
    tumor = build_feature(square(100, 100, 400), "Tumor", **{key: [hole]})
    core = build_feature(square(0, 0, 900), None, objectType="tmaCore", **{key: [tumor]})
    root = build_feature(None, None, objectType="root", **{key: [core]})
    for content in (root, [root], {"features": [root]}, {"root": root}):
        assert read_area(write_json(tmp_path, content)) == 400**2 - 100**2


def test_masks_are_read_by_color_and_not_by_palette_index(tmp_path):
    path = tmp_path / "mask.png"
    indices = np.zeros((100, 100), np.uint8)
    indices[10:30, 40:90] = 1
    expected = shapely.box(400, 100, 900, 300)
    for values, palette in [
        (indices, [0, 0, 0, 0, 0, 128]),
        (1 - indices, [255, 255, 255, 0, 0, 0]),
        (indices, [0, 0, 0, 0, 0, 0]),
    ]:
        image = Image.fromarray(values)
        image.putpalette(palette)
        image.save(path)
        assert masked_tumour(path, BLANK).equals(expected)
    indices[50:] = 2
    image = Image.fromarray(indices)
    image.putpalette([0, 0, 0, 255, 0, 0, 0, 255, 0])
    for mode in ("P", "RGB", "RGBA"):
        image.convert(mode).save(path)
        with pytest.raises(UnusableImageError, match="several values or colors"):
            masked_tumour(path, BLANK)


@pytest.mark.parametrize(("size", "unit"), [(0.97, None), (970, "nm"), (0.00097, "mm")])
def test_ome_tiff_pixel_size_and_tumor_area(tmp_path, size, unit):
    path = tmp_path / "slide.ome.tif"
    metadata = {f"PhysicalSize{axis}": size for axis in "XY"}
    if unit:
        metadata |= {f"PhysicalSize{axis}Unit": unit for axis in "XY"}
    tifffile.imwrite(path, SLIDE_PIXELS, tile=(256, 256), metadata=metadata)
    with closing(Slide(path, None)) as slide:
        assert slide.mpp == pytest.approx(0.97)
        assert np.array_equal(slide.read((0, 0), (96, 96), slide.mpp), NORMAL)
    annotation = write_geojson(tmp_path / "a.geojson", ("Tumor", square(0, 0, 200)))
    assert cut(path, annotation).tumor_area_mm2 == pytest.approx(0.194**2)
    with pytest.raises(UnusableImageError, match=r"states 0\.97 µm per pixel"):
        Slide(path, 0.5)


@pytest.mark.parametrize(("pixels", "tile"), [(SLIDE_PIXELS, (256, 256)), (NORMAL, None)])
def test_ome_tiff_with_separate_channel_planes_is_rejected(tmp_path, pixels, tile):
    path = tmp_path / "planes.ome.tif"
    options = {"photometric": "minisblack", "metadata": {"axes": "CYX"}, "tile": tile}
    tifffile.imwrite(path, np.moveaxis(pixels, 2, 0), **options)
    with pytest.raises(UnusableImageError, match="OME-TIFF with 3 channels in separate planes"):
        cut(path, mpp=0.97)


def test_a_small_tiled_tiff_is_a_patch_unless_it_has_outlines(tmp_path):
    path = tmp_path / "patch.tif"
    tifffile.imwrite(path, NORMAL, tile=(32, 32), **RESOLUTION)
    result = cut(path, label=1)
    assert np.array_equal(result.patches.pixels, NORMAL[None])
    assert result.tumor_area_mm2 is None
    assert slide_of(Source({"image": Location(path)}, mask=Location(path))) == path


def test_an_unsupported_dicom_transfer_syntax_is_named(tmp_path):
    dataset = Dataset()
    dataset.SOPClassUID = uid.VLWholeSlideMicroscopyImageStorage
    dataset.SOPInstanceUID = uid.generate_uid()
    dataset.SeriesInstanceUID = uid.generate_uid()
    dataset.ImageType = ["ORIGINAL", "PRIMARY", "VOLUME", "NONE"]
    dataset.set_pixel_data(NORMAL, "RGB", 8)
    dataset.compress(uid.RLELossless)
    dataset.save_as(tmp_path / "slide.dcm", enforce_file_format=True)
    with pytest.raises(UnusableImageError, match=f"Unsupported transfer syntax {uid.RLELossless}"):
        Slide(tmp_path / "slide.dcm", None)
