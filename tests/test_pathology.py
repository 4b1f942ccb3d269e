"""Slides, outlines and patches, from their files to labelled tiles. Made slides are synthetic."""

import gzip
import json
import os
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import shapely
import tifffile
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from scipy import ndimage

from oncofed.simulation.phantoms.tissue import tissue
from oncofed_client.findings import UnusableImageError
from oncofed_client.manifest import read_manifest
from oncofed_client.pathology import streaming
from oncofed_client.pathology.cases import FoundTissue
from oncofed_client.pathology.outline_files import read_outlines
from oncofed_client.pathology.sampling import normal_centres, tumour_centres
from oncofed_client.pathology.slide import Slide
from oncofed_client.pathology.stain import REFERENCE_STAINS, Stain
from oncofed_client.pathology.tiling import Tiling
from oncofed_client.pathology.tissue import Survey
from oncofed_client.pathology.tumour import masked_tumour, outlined_tumour, shape_of
from oncofed_client.source import Location, Source
from oncofed_common.errors import InputError
from oncofed_common.tasks import TASKS, resolve_settings
from slides import square, write_geojson, write_mosaic

REAL = Path(__file__).parents[2] / "shared/data/slides"
TILING = Tiling.of("tiles-1", resolve_settings("lymph-node", None, {}))
RANDOM = np.random.default_rng(0)
NORMAL = tissue(RANDOM, 0, np.full(3, 0.5))
MARKED = (tissue(RANDOM, 1, np.full(3, 0.5)) * [1, 0.1, 1]).astype(np.uint8)  # no green: tumour
BLANK = SimpleNamespace(width=1000, height=1000, mpp=1.0, scanned_corner=(0, 0))


def real(name):
    if not (REAL / name).exists():
        pytest.skip(f"{name} is not on this machine")
    return REAL / name


def layout():
    places = np.full((20, 24), -1)
    places[2:18, 2:20] = 0
    places[4:8, 10:14] = 1
    return places


@pytest.fixture(scope="module")
def slide(tmp_path_factory):
    folder = tmp_path_factory.mktemp("slide")
    write_geojson(folder / "s.geojson", ("Tumor", square(960, 384, 384)))
    return write_mosaic(folder / "s.tif", [NORMAL, MARKED], layout())


def cut(image, annotation=None, mask=None, tiling=TILING, **fields):
    drawn = {"annotation": annotation and Location(annotation), "mask": mask and Location(mask)}
    found = FoundTissue(tiling, Source({"image": Location(image)}, **drawn, **fields))
    found.key()
    return found.process()[0]


def kinds(result):
    return [finding.kind for finding in result.findings]


def asap(path, *outlines, kind="Polygon"):
    def points(ring):
        return "".join(
            f'<Coordinate Order="{n}" X="{x}" Y="{y}"/>' for n, (x, y) in enumerate(ring)
        )

    drawn = "".join(
        f'<Annotation Type="{kind}" PartOfGroup="{group}"><Coordinates>{points(ring)}'
        "</Coordinates></Annotation>"
        for group, ring in outlines
    )
    path.write_text(f"<ASAP_Annotations><Annotations>{drawn}</Annotations></ASAP_Annotations>")
    return path


@pytest.mark.parametrize("zoom", [1, 4])
def test_no_tumour_pixel_is_in_a_normal_patch_whatever_the_scanners_resolution(tmp_path, zoom):
    image = write_mosaic(tmp_path / "s.tif", [NORMAL, MARKED], layout(), 0.97 / zoom, zoom)
    ring = square(960 * zoom, 384 * zoom, 384 * zoom)
    Image.fromarray(np.kron(layout() == 1, np.ones((4, 4), bool))).save(tmp_path / "m.png")
    for drawn in (
        {"annotation": write_geojson(tmp_path / "s.geojson", ("Tumor", ring))},
        {"annotation": asap(tmp_path / "s.xml", ("metastasis", ring))},
        {"mask": tmp_path / "m.png"},
    ):
        result = cut(image, label=1, **drawn)
        labels, is_marked = np.array(result.labels), result.patches.pixels[..., 1] < 25
        assert (labels.sum(), len(labels), result.findings) == (100, 200, [])
        assert is_marked[labels == 0].mean(axis=(1, 2)).max() < 0.05  # some nuclei are that dark
        assert is_marked[labels == 1, 40:56, 40:56].mean(axis=(1, 2)).min() > 0.2
        assert np.abs(result.patches.pixels[-1].astype(int) - NORMAL).mean() < 7


def test_holes_islands_loops_and_dots(tmp_path):
    outer, hole, island = square(0, 0, 900), square(100, 100, 500), square(200, 200, 100)
    expected = shapely.Polygon(outer, [hole]).union(shapely.Polygon(island))
    for path in (
        asap(tmp_path / "a.xml", ("_0", island), ("_2", hole), ("_1", outer)),
        write_geojson(tmp_path / "a.geojson", ("Tumor", outer, hole), ("TUMOUR ", island)),
        write_geojson(
            tmp_path / "b.json",
            ("Normal", square(0, 0, 999)),
            ("Tumor", outer),
            ("Negative", hole),
            ("Tumor", island),
        ),
    ):
        assert outlined_tumour(path, BLANK, (), ()).equals(expected)
    bow_tie = [["0,0", "0,0"], [100, 100], [100, 0], [0, 100]]  # with German decimals
    assert outlined_tumour(asap(tmp_path / "b.xml", ("Tumor", bow_tie)), BLANK, (), ()).area == 5000
    for kind, ring in (("Dot", [[5, 5]]), ("PointSet", outer)):
        with pytest.raises(UnusableImageError, match="a dot or a line"):
            outlined_tumour(asap(tmp_path / "c.xml", ("Tumor", ring), kind=kind), BLANK, (), ())
    beside = asap(tmp_path / "d.xml", ("Tumor", square(0, 0, 500)), ("Normal", square(250, 0, 450)))
    assert outlined_tumour(beside, BLANK, (), ()).area == 500**2
    merged = json.loads((tmp_path / "b.json").read_text())
    *_, tumour, _, last = features = merged["features"]
    tumour["geometry"] = {"type": "MultiPolygon", "coordinates": [[square(700, 0, 290)], [island]]}
    (tmp_path / "c.json").write_text(json.dumps(features[:-1]))
    assert outlined_tumour(tmp_path / "c.json", BLANK, (), ()).area == 290**2 + 100**2
    last["properties"]["objectType"] = "detection"
    (tmp_path / "c.json").write_text(json.dumps(features))
    with pytest.raises(UnusableImageError, match="detections classed as tumour"):
        outlined_tumour(tmp_path / "c.json", BLANK, (), ())
    cropped = SimpleNamespace(**vars(BLANK) | {"scanned_corner": (50, 70)})
    assert outlined_tumour(tmp_path / "a.geojson", cropped, (), ()).bounds == (50, 70, 950, 970)


@given(st.lists(st.lists(st.booleans(), min_size=6, max_size=6), min_size=1, max_size=6))
def test_a_masks_shape_holds_exactly_its_cells(cells):
    mask = np.array(cells)
    y, x = np.indices(mask.shape) + 0.5
    assert np.array_equal(shapely.contains_xy(shape_of(mask, (3, 5)), 3 * x, 5 * y), mask)


@given(
    content=st.recursive(
        st.none() | st.floats() | st.sampled_from(["Polygon", "Point", "Feature", "Tumor"]),
        lambda inner: (
            st.lists(inner, max_size=4)
            | st.dictionaries(
                st.sampled_from(
                    ["type", "features", "geometry", "coordinates", "properties", "name"]
                ),
                inner,
            )
        ),
    )
)
def test_any_json_is_outlines_or_one_clear_refusal(tmp_path_factory, content):
    path = tmp_path_factory.getbasetemp() / "any.geojson"
    path.write_text(json.dumps(content))
    try:
        outcome = outlined_tumour(path, BLANK, ["unclassified"], ()).is_valid
    except UnusableImageError as error:
        outcome = "any.geojson" in str(error)
    assert outcome


def test_a_small_focus_gets_its_turn_beside_a_large_one():
    tumour = shapely.union(shapely.box(0, 0, 9000, 9000), shapely.box(9500, 0, 9600, 100))
    assert (tumour_centres(tumour, 96, 100, RANDOM)[:, 0] > 9400).sum() >= 9
    survey = SimpleNamespace(tile_side=96, tiles=np.ones((3, 3), bool))
    assert not len(normal_centres(survey, shapely.box(140, 140, 150, 150), 9, RANDOM))


def test_bad_input_names_the_file_and_the_fix(slide, tmp_path):
    good, bare = slide.with_suffix(".geojson"), tmp_path / "bare.tif"
    write_mosaic(bare, [NORMAL, MARKED], layout(), mpp=None)
    write_mosaic(tmp_path / "printer.tif", [NORMAL, MARKED], layout(), mpp=25_400 / 300)
    write_mosaic(tmp_path / "glass.tif", [NORMAL], np.full((12, 12), -1))
    (tmp_path / "cut.tif").write_bytes(slide.read_bytes()[:-3000])
    (tmp_path / "half.tif").write_bytes(slide.read_bytes()[: slide.stat().st_size // 2])
    (tmp_path / "cut.geojson").write_text(good.read_text()[:-9])
    stroma = write_geojson(tmp_path / "stroma.geojson", ("Stroma", square(960, 384, 384)))
    far = write_geojson(tmp_path / "far.geojson", ("Tumor", square(2000, 0, 400)))
    Image.new("L", (2400, 2015)).save(tmp_path / "shape.png")
    Image.fromarray((layout() + 1).astype(np.uint8)).save(tmp_path / "classes.png")
    Image.new("RGB", (2000, 2000), "pink").save(tmp_path / "large.png")
    Image.fromarray(NORMAL).save(patch := tmp_path / "patch.jpg")
    (tmp_path / "cut.jpg").write_bytes(patch.read_bytes()[:900])
    for image, fields, message in [
        (bare, {}, "states no resolution; give its µm per pixel in an 'mpp' column"),
        (tmp_path / "printer.tif", {}, "states no resolution"),
        (slide, {"mpp": 0.25}, "states 0.97 µm per pixel, and 'mpp' is 0.25"),
        (slide, {"label": 1}, "none is outlined"),
        (slide, {"label": 0, "annotation": good}, "labelled normal, and s.geojson has tumour"),
        (
            slide,
            {"annotation": stroma},
            "stroma.geojson has outlines in the unknown groups 'Stroma'",
        ),
        (slide, {"annotation": far}, "far.geojson has outlines outside the slide's 2304 x 1920"),
        (slide, {"annotation": tmp_path / "cut.geojson"}, "cut.geojson is missing or damaged"),
        (slide, {"annotation": tmp_path / "none.xml"}, "none.xml does not exist"),
        (slide, {"annotation": tmp_path}, "cannot be read"),
        (slide, {"mask": tmp_path / "shape.png"}, "not the shape of the slide"),
        (slide, {"mask": tmp_path / "classes.png"}, "several values"),
        (tmp_path / "cut.tif", {}, "copy it again"),
        (tmp_path / "half.tif", {}, "copy it again"),
        (tmp_path / "cut.jpg", {}, "copy it again"),
        (tmp_path / "glass.tif", {}, "no tissue"),
        (tmp_path / "large.png", {}, "save it as a tiled TIFF"),
        (patch, {"annotation": good}, "outlines are for slides"),
    ]:
        with pytest.raises(UnusableImageError, match=message):
            cut(image, **fields)
    assert cut(bare, good, mpp=0.97, label=1).labels == cut(slide, good, label=1).labels
    assert sum(cut(slide, stroma, label=1, tumour_groups=("stroma",)).labels) == 100
    assert (
        len(cut(write_mosaic(tmp_path / "small.tif", [NORMAL], np.zeros((8, 8), int))).labels) == 64
    )
    on_glass = write_geojson(tmp_path / "scaled.geojson", ("Tumor", square(20, 20, 150)))
    assert kinds(cut(slide, on_glass, label=1)) == ["outlines"]


def test_quality_control_flags_blur_and_other_stains(tmp_path):
    brown = (245 * (NORMAL[..., [1]] / 245) ** np.array([0.45, 0.8, 1.2])).astype(np.uint8)
    for patch, flags in [
        (NORMAL, []),
        (ndimage.gaussian_filter(NORMAL, (2.5, 2.5, 0)), ["blur"]),
        (brown, ["not H&E"]),
    ]:
        Image.fromarray(patch).save(tmp_path / "patch.png")
        assert kinds(cut(tmp_path / "patch.png")) == flags
        assert kinds(cut(write_mosaic(tmp_path / "s.tif", [patch], layout().clip(-1, 0)))) == flags


def test_what_was_not_scanned_is_glass(tmp_path):
    tiles = [np.tile(NORMAL, (8, 8, 1)), None, None, None]
    options = {"resolution": (1e4 / 0.97,) * 2, "resolutionunit": "centimeter", "tile": (768, 768)}
    tifffile.imwrite(tmp_path / "s.tif", iter(tiles), shape=(1536, 1536, 3), dtype="u1", **options)
    with closing(Slide(tmp_path / "s.tif", None)) as opened:
        survey = Survey.of(opened, TILING.microns)
    assert (survey.tiles.sum(), survey.overview[40:, 40:].min()) == (64, 255)


def test_a_slide_and_a_patch_are_both_normalised_or_neither_is(tmp_path):
    Image.fromarray(NORMAL).save(tmp_path / "patch.png")
    files = (
        tmp_path / "patch.png",
        write_mosaic(tmp_path / "s.tif", [NORMAL], np.zeros((8, 8), int)),
    )
    plain, normalised = (
        [
            cut(file, tiling=replace(TILING, normalise_stain=on)).patches.pixels[0] / 1
            for file in files
        ]
        for on in (False, True)
    )
    change = np.abs(plain[0] - normalised[0]).mean()
    assert all(np.abs(patch - tile).mean() < change / 2 for patch, tile in (plain, normalised))


def test_two_laboratories_stains_of_one_tissue_become_alike():
    density = -np.log((NORMAL + 1.0) / 256) @ np.linalg.pinv(REFERENCE_STAINS)
    other = REFERENCE_STAINS * [[1.25, 0.9, 0.7], [0.6, 1.2, 1.1]] * [[0.7], [1.2]]
    restained = (256 * np.exp(-density @ other) - 1).clip(0, 255).astype(np.uint8)
    before = np.abs(restained.astype(int) - NORMAL).mean()
    first, second = (Stain.of(image).normalised(image).astype(int) for image in (NORMAL, restained))
    assert np.abs(first - second).mean() < before / 3
    white = np.full((20, 20, 3), 250, np.uint8)
    assert np.array_equal(Stain.of(white).normalised(white), white)


@pytest.mark.parametrize(
    ("cell", "mpp"), [("0,25", 0.25), ("2.5E-01", 0.25), ("0.5 µm/px", 0.5), ("", None), ("40x", 0)]
)
def test_the_manifests_resolution(tmp_path, cell, mpp):
    path = tmp_path / "m.csv"
    path.write_text(f"Image;Patient ID;Label;MPP;Tumour groups\na.svs;p;Tumor;{cell};UT, I")
    if mpp == 0:
        with pytest.raises(InputError, match="row 2: mpp is '40x'"):
            read_manifest(path, TASKS["lymph-node"])
    else:
        source = read_manifest(path, TASKS["lymph-node"])[0].source
        assert (source.mpp, source.tumour_groups, source.label) == (mpp, ("i", "ut"), 1)


def test_camelyons_outline_gives_its_mask_and_lies_on_our_tissue():
    given_mask = np.asarray(Image.open(real("tumor_001_level5_mask.png"))) > 0
    with closing(Slide(real("tumor_001_level5.tif"), 7.8)) as opened:
        survey = Survey.of(opened, TILING.microns)
        shapes = [
            outlined_tumour(real("tumor_001_level5.xml"), opened, (), ()),
            masked_tumour(real("tumor_001_level5_mask.png"), opened),
        ]
    y, x = np.nonzero(ndimage.maximum_filter(given_mask, 41))
    for shape in shapes:
        # A place that any tumour reaches is never labelled normal, so that is our label mask.
        reached = shapely.intersects(shape, shapely.box(x + 0.01, y + 0.01, x + 0.99, y + 0.99))
        assert reached.sum() >= shape.area
        dice, by_centres = (
            2 * (ours & given_mask[y, x]).sum() / (ours.sum() + given_mask.sum())
            for ours in (reached, shapely.contains_xy(shape, x + 0.5, y + 0.5))
        )
        print(f"Dice {dice:.4f}; {by_centres:.4f} if only pixels' centres count")
        assert dice >= 0.98
    covered = survey.tissue[*(np.argwhere(given_mask) // survey.scale).astype(int).T].mean()
    print(f"tissue covers {covered:.2%} of the tumour and {survey.tissue.mean():.1%} of the slide")
    assert covered > 0.99
    assert survey.tissue.mean() < 0.2


def test_real_slides_and_outlines():
    assert kinds(cut(real("CMU-1-Small-Region.svs"))) == []
    assert "not H&E" in kinds(cut(real("test3-TRITC-560.ndpi")))
    coarse = replace(TILING, mpp=29)
    assert cut(real("dicom-jpeg"), tiling=coarse).labels
    whole = SimpleNamespace(width=250_000, height=250_000, scanned_corner=(0, 0))
    outlines = read_outlines(real("tumor_039.xml.gz"), (0, 0))
    assert gzip.decompress(real("tumor_039.xml.gz").read_bytes()).count(b"<Annotation ") == len(
        outlines
    )
    tumour, holes = (
        shapely.union_all([o.shape.buffer(0) for o in outlines if o.group == group])
        for group in ("metastasis", "negative")
    )
    ours = outlined_tumour(real("tumor_039.xml.gz"), whole, (), ())
    assert ours.area == pytest.approx(tumour.difference(holes).area, rel=1e-3)
    assert len(outlined_tumour(real("patient_004_node_4.xml"), whole, (), ()).geoms) == 3
    assert (
        len(outlined_tumour(real("qupath_holed.geojson"), whole, ["unclassified"], ()).interiors)
        == 1
    )
    with pytest.raises(UnusableImageError, match="'I', 'UT'"):
        outlined_tumour(real("qupath05.geojson"), whole, (), ())


def crash(*_):
    os._exit(9)


def test_only_workers_open_a_slide_to_be_scored(slide, monkeypatch):
    monkeypatch.setattr("openslide.OpenSlide", None)  # in this process alone
    sources = [Source({"image": Location(path)}) for path in (slide.with_suffix(".geojson"), slide)]
    assert streaming.slide_files(sources) == [None, slide]
    surveyed, seen = streaming.survey_slide(slide, None, TILING), np.full(layout().shape, -1)
    for places, tiles in surveyed.blocks():
        seen[*places.T] = tiles[..., 1].mean(axis=(1, 2)) < 50
    assert np.array_equal(seen, layout())

    monkeypatch.setattr(streaming, "_read_block", crash)
    with pytest.raises(UnusableImageError, match="crashed"):
        next(surveyed.blocks())
