"""Synthetic DICOM SEG, RTSTRUCT and layered masks, and the checks against the scan's geometry."""

import contextlib

import highdicom as hd
import nibabel as nib
import numpy as np
import pydicom
import pytest
import SimpleITK as sitk  # noqa: N813
from hypothesis import given
from hypothesis import strategies as st
from matplotlib.path import Path as Outline
from pydicom import Dataset
from pydicom.sr.coding import Code
from pydicom.uid import RTStructureSetStorage, generate_uid
from scipy.spatial.transform import Rotation

from oncofed_client.findings import UnusableImageError
from oncofed_client.preparation.case_mask import CaseMask
from oncofed_client.radiology.reading import find_scan
from oncofed_client.radiology.scan import Grid
from oncofed_client.source import Location
from scans import pixel_positions, process, save, set_pixels, slices

SHAPE = (16, 36, 44)  # z, y, x
SLICE_MM = 2.5
ROTATION = Rotation.from_euler("xyz", (10, 20, 30), degrees=True).as_matrix()
GRID = Grid.of(
    size=SHAPE[::-1], spacing_mm=(0.8, 1.5, SLICE_MM), origin_mm=(3, -5, 7), directions=ROTATION
)
FRAME_OF_REFERENCE = "1.2.3.4"
EMPTY_TAGS = ["PatientName", "PatientBirthDate", "PatientSex", "AccessionNumber", "StudyID"]


def make_series(**tags):
    positions = [GRID.origin_mm + index * SLICE_MM * ROTATION[:, 2] for index in range(SHAPE[0])]
    tags = dict.fromkeys([*EMPTY_TAGS, "StudyDate", "StudyTime"], "") | {
        "Rows": SHAPE[1],
        "Columns": SHAPE[2],
        "SliceThickness": SLICE_MM,
        "FrameOfReferenceUID": FRAME_OF_REFERENCE,
        **tags,
    }
    datasets = slices(positions, ROTATION.T[:2], **tags)
    for dataset in datasets:
        set_pixels(dataset, dataset.pixel_array // 8 - 800)
    return datasets


def make_box(*ranges):
    box = np.zeros(SHAPE, bool)
    box[tuple(slice(*own) for own in ranges)] = True
    return box


FIRST = make_box((2, 5), (4, 12), (6, 20))
SECOND = make_box((3, 6), (10, 15), (15, 30))  # overlaps FIRST
DISTANT = make_box((13, 14), (20, 30), (30, 36))


def make_seg(segments, kind="BINARY", series=None):
    code = Code("108369006", "SCT", "Neoplasm")
    return hd.seg.Segmentation(
        source_images=series or make_series(),
        pixel_array=np.stack(list(segments.values()), axis=-1),
        segmentation_type=kind,
        segment_descriptions=[
            hd.seg.SegmentDescription(number, name, code, code, "MANUAL")
            for number, name in enumerate(segments, start=1)
        ],
        series_instance_uid=generate_uid(),
        series_number=2,
        sop_instance_uid=generate_uid(),
        instance_number=1,
        manufacturer="synthetic",
        manufacturer_model_name="synthetic",
        software_versions="1",
        device_serial_number="1",
    )


def make_item(**tags):
    item = Dataset()
    item.update(tags)
    return item


def outline_box(box):
    """Return a rectangle along the voxels' edges on each slice, as (x, y, z) voxel indices."""
    depths, rows, columns = map(np.unique, np.nonzero(box))
    left, right = columns[0] - 0.5, columns[-1] + 0.5
    top, bottom = rows[0] - 0.5, rows[-1] + 0.5
    corners = [(left, top), (right, top), (right, bottom), (left, bottom)]
    return [[(x, y, z) for x, y in corners] for z in depths]


def make_rtstruct(structures, types=(), frame_of_reference=FRAME_OF_REFERENCE):
    """`structures` maps each name to contours in voxel indices."""

    def make_contour(indices):
        points_mm = (3, -5, 7) + (np.array(indices) * (0.8, 1.5, SLICE_MM)) @ ROTATION.T
        return make_item(
            ContourGeometricType="POINT" if len(indices) == 1 else "CLOSED_PLANAR",
            ContourData=points_mm.round(3).ravel().tolist(),
        )

    dataset = make_item(
        SOPClassUID=RTStructureSetStorage,
        SOPInstanceUID=generate_uid(),
        SeriesInstanceUID=generate_uid(),
        StudyInstanceUID="1.2.3",
        Modality="RTSTRUCT",
        PatientID="p1",
        StructureSetROISequence=[
            make_item(ROINumber=n, ROIName=name, ReferencedFrameOfReferenceUID=frame_of_reference)
            for n, name in enumerate(structures, start=1)
        ],
        ROIContourSequence=[
            make_item(ReferencedROINumber=n, ContourSequence=list(map(make_contour, contours)))
            for n, contours in enumerate(structures.values(), start=1)
        ],
        RTROIObservationsSequence=[
            make_item(ReferencedROINumber=n, RTROIInterpretedType=kind)
            for n, kind in enumerate(types, start=1)
        ],
    )
    dataset.file_meta = pydicom.dataset.FileMetaDataset()
    dataset.file_meta.TransferSyntaxUID = pydicom.uid.ImplicitVRLittleEndian
    return dataset


def read_mask(path, selector="", grid=GRID):
    mask, findings = find_scan(Location(path, selector), None, is_mask=True).read(grid)
    voxels = CaseMask(mask, grid).resample_to_reference().voxels.astype(bool)
    return voxels, {finding.kind: finding.holds for finding in findings}


def assert_mask_equals(path, expected, selector="", findings=None, grid=GRID):
    voxels, found = read_mask(path, selector, grid)
    np.testing.assert_array_equal(voxels, expected)
    assert found == (findings or {})


def test_a_seg_is_the_union_of_its_segments_or_those_selected(tmp_path):
    segments = {"Mass": FIRST, "Edema": SECOND, "node+5": DISTANT, "Body": np.ones(SHAPE, bool)}
    (path,) = save(tmp_path, [make_seg(segments)])
    assert_mask_equals(path, FIRST | SECOND | DISTANT, findings={"omitted segments": False})
    assert_mask_equals(path, SECOND, "2")  # also the series' number
    assert_mask_equals(path, FIRST | SECOND, "mass + EDEMA")
    assert_mask_equals(tmp_path, DISTANT, "node+5")
    with pytest.raises(UnusableImageError, match=r"no segment #liver, only 'Mass' \(1\)"):
        read_mask(path, "liver")


@pytest.mark.parametrize("stated", [{}, {"SpacingBetweenSlices": 2.52}, {"SliceThickness": 2}])
def test_omitted_frames_are_empty_whatever_spacing_is_stated(tmp_path, stated):
    single_slices = DISTANT | np.roll(DISTANT, -9, axis=0)
    masks = [FIRST | DISTANT] if stated else [DISTANT, single_slices]
    for expected in masks:
        seg = make_seg({"lesions": expected})
        assert seg.NumberOfFrames == expected.any(axis=(1, 2)).sum()
        (measures,) = seg.SharedFunctionalGroupsSequence[0].PixelMeasuresSequence
        del measures.SpacingBetweenSlices
        measures.update(stated)
        assert_mask_equals(*save(tmp_path, [seg]), expected)


def test_label_maps_and_fractional_segments_are_read(tmp_path):
    (path,) = save(tmp_path, [make_seg({"a": FIRST, "b": DISTANT}, "LABELMAP")])
    assert_mask_equals(path, FIRST | DISTANT)
    assert_mask_equals(path, DISTANT, "b")
    probabilities = {"a": np.maximum(0.8 * FIRST, 0.3 * SECOND), "b": 0.6 * DISTANT}
    assert_mask_equals(*save(tmp_path, [make_seg(probabilities, "FRACTIONAL")]), FIRST | DISTANT)


def test_an_rtstruct_omits_the_body_and_holds_back_a_union_of_different_structures(tmp_path):
    everything = outline_box(np.ones(SHAPE, bool))
    structures = {"Kontur": everything, "CouchSurface": everything, "Isocenter": [[(1, 1, 1)]]}
    structures |= {"Lung_L": outline_box(FIRST), "Lung_R": outline_box(SECOND)}
    (path,) = save(tmp_path, [make_rtstruct(structures, ["EXTERNAL"])])
    assert_mask_equals(path, FIRST | SECOND, findings={"omitted segments": False})
    (path,) = save(tmp_path, [make_rtstruct(structures | {"GTV": outline_box(DISTANT)})])
    assert read_mask(path)[1] == {"omitted segments": False, "several structures": True}
    assert_mask_equals(path, DISTANT, "gtv")
    with pytest.raises(UnusableImageError, match="2 SEG or RTSTRUCT files"):
        read_mask(tmp_path)
    assert_mask_equals(tmp_path, DISTANT, "GTV")
    with pytest.raises(UnusableImageError, match="no organ or lesion, only 'BODY'"):
        read_mask(*save(tmp_path, [make_rtstruct({"BODY": everything})]))


def test_contours_keep_their_holes_and_the_gaps_between_lesions(tmp_path):
    hole = make_box((3, 4), (6, 10), (8, 14))
    contours = [own for box in (hole, FIRST, FIRST, SECOND, DISTANT) for own in outline_box(box)]
    (path,) = save(tmp_path, [make_rtstruct({"GTV": contours})])
    assert_mask_equals(path, (FIRST & ~hole) | SECOND | DISTANT)


def test_contours_fill_their_slices_on_a_finer_permuted_or_oblique_grid(tmp_path):
    (path,) = save(tmp_path, [make_rtstruct({"GTV": outline_box(FIRST)})])
    finer = GRID.part(0, GRID.size, (*GRID.size[:2], 3 * SHAPE[0]))
    assert_mask_equals(path, FIRST.repeat(3, axis=0), grid=finer)
    permuted = Grid(SHAPE, GRID.spacing_mm[::-1], GRID.origin_mm, ROTATION[:, ::-1])
    assert_mask_equals(path, FIRST.T, grid=permuted)
    oblique = GRID.coarse(0.7)
    volume_ml = read_mask(path, grid=oblique)[0].sum() * oblique.voxel_ml
    assert volume_ml == pytest.approx(FIRST.sum() * GRID.voxel_ml, rel=0.1)


@given(radii=st.lists(st.floats(3, 16), min_size=5, max_size=20))
def test_a_contour_is_rasterized_as_matplotlib_does(tmp_path_factory, radii):
    angles = np.linspace(0, 2 * np.pi, len(radii), endpoint=False)
    polygon = (21.3, 17.6) + np.c_[np.cos(angles), np.sin(angles)] * np.array(radii)[:, None]
    path = tmp_path_factory.getbasetemp() / "polygon.dcm"
    dataset = make_rtstruct({"GTV": [np.c_[polygon, np.full(len(radii), 7)]]})
    dataset.save_as(path, enforce_file_format=True)
    voxels, _ = read_mask(path)
    centers = np.indices(SHAPE[1:])[::-1].reshape(2, -1).T
    outline = Outline([*polygon, polygon[0]], closed=True)
    inner, outer = (outline.contains_points(centers, radius=own) for own in (-0.1, 0.1))
    assert (inner <= voxels[7].ravel()).all()
    assert (voxels[7].ravel() <= outer).all()
    assert voxels.sum() == voxels[7].sum()


@pytest.fixture(scope="module", params=["SEG", "RTSTRUCT", "RTSTRUCT of undefined length"])
def mask_content(request, tmp_path_factory):
    dataset = make_rtstruct({"GTV": outline_box(FIRST)})
    if request.param == "SEG":
        dataset = make_seg({"GTV": FIRST})
    elif request.param != "RTSTRUCT":
        for element in dataset.iterall():
            element.is_undefined_length = element.VR == "SQ"
    return save(tmp_path_factory.mktemp("mask"), [dataset])[0].read_bytes()


@given(share=st.floats(0, 1))
def test_a_truncated_file_gives_the_whole_mask_or_an_error(tmp_path_factory, mask_content, share):
    path = tmp_path_factory.getbasetemp() / "truncated.dcm"
    path.write_bytes(mask_content[: round(share * len(mask_content))])
    with contextlib.suppress(*[UnusableImageError] if share < 1 else []):
        assert_mask_equals(path, FIRST)


def to_image(voxels):
    image = sitk.GetImageFromArray(voxels.astype(np.uint8), isVector=voxels.ndim > 3)
    image.SetSpacing(GRID.spacing_mm)
    image.SetOrigin(GRID.origin_mm)
    image.SetDirection(ROTATION.ravel())
    return image


def test_a_layered_mask_is_the_union_of_its_layers_or_named_segments(tmp_path):
    image = to_image(np.stack([FIRST + 2 * DISTANT, SECOND], axis=-1))
    for name in ("plain.nrrd", "plain.nii.gz"):
        sitk.WriteImage(image, tmp_path / name)
        assert_mask_equals(tmp_path / name, FIRST | SECOND | DISTANT)
        assert_mask_equals(tmp_path / name, SECOND, "2")
    for index, values in enumerate([("mass", 0, 1), ("edema", 1, 1), ("node", 0, 2)]):
        for field, value in zip(("Name", "Layer", "LabelValue"), values, strict=True):
            image.SetMetaData(f"Segment{index}_{field}", str(value))
    (tmp_path / "slicer").mkdir()
    sitk.WriteImage(image, tmp_path / "slicer/a.seg.nrrd")
    assert_mask_equals(tmp_path / "slicer", FIRST | SECOND | DISTANT)
    assert_mask_equals(tmp_path / "slicer/a.seg.nrrd", DISTANT | SECOND, "node+edema")
    sitk.WriteImage(to_image(np.stack([~FIRST, FIRST], axis=-1)), tmp_path / "one-hot.nrrd")
    with pytest.raises(UnusableImageError, match="one is the background"):
        read_mask(tmp_path / "one-hot.nrrd")


@pytest.mark.parametrize("modality", ["SEG", "RTSTRUCT"])
def test_a_mask_beside_its_series_gives_the_input_of_a_nifti_mask(run, tmp_path, modality):
    series = make_series()
    mask = make_rtstruct({"GTV": outline_box(FIRST)})
    if modality == "SEG":
        mask = make_seg({"GTV": FIRST}, series=series)
    export = tmp_path / "export"
    path, *_ = save(export, [mask, *series])
    sitk.WriteImage(to_image(FIRST), tmp_path / "control.nii")
    expected, _ = process("lung-nodule", tmp_path, image=export, mask=tmp_path / "control.nii")
    volume, findings = process("lung-nodule", tmp_path, image=export, mask=export)
    np.testing.assert_array_equal(volume.voxels, expected.voxels)
    assert not findings

    options = ["--reference", export] if modality == "SEG" else []
    assert run("convert", path, tmp_path / "mask.nii.gz", *options).code == 0
    converted = nib.load(tmp_path / "mask.nii.gz")
    np.testing.assert_array_equal(np.asarray(converted.dataobj).T, FIRST)
    corner_mm = nib.affines.apply_affine(converted.affine, np.subtract(SHAPE[::-1], 1))
    np.testing.assert_allclose(
        corner_mm * (-1, -1, 1), pixel_positions(series[-1])[-1, -1], atol=1e-3
    )


def test_a_mask_of_another_study_is_held_back(tmp_path):
    save(tmp_path / "ct", make_series())
    masks = [
        make_seg({"GTV": FIRST}, series=make_series(FrameOfReferenceUID="1.9")),
        make_seg({"GTV": FIRST}, series=make_series(StudyInstanceUID="1.9")),
        make_rtstruct({"GTV": outline_box(FIRST)}, frame_of_reference="1.9"),
        make_seg({"GTV": FIRST}),  # of another series with the same study and frame
    ]
    for path, is_held in zip(save(tmp_path, masks), [True, True, True, False], strict=True):
        _, findings = process("lung-nodule", tmp_path, image=tmp_path / "ct", mask=path)
        assert ("mask geometry" in findings) == is_held


def test_a_mask_with_another_geometry_is_held_back(tmp_path):
    affine = np.diag([1.2, 1.2, 2.5, 1])
    lung = np.random.default_rng(0).normal(-800, 40, SHAPE).astype(np.int16)
    nib.save(nib.Nifti1Image(lung.T, affine), tmp_path / "scan.nii")
    labels = FIRST.T.astype(np.uint8)
    correct = nib.Nifti1Image(labels, affine)
    shift = nib.affines.from_matvec(np.eye(3), (-15, 0, 0))
    for mask, expected in [
        (correct.slicer[::-1], None),
        (correct.slicer[2:30, 1:20], None),
        (nib.Nifti1Image(labels[:30], np.eye(4)), "identity affine"),
        (nib.Nifti1Image(labels, np.diag([1, 1, 2.5, 1])), "another affine"),
        (nib.Nifti1Image(labels.transpose(1, 0, 2), affine), "another affine"),
        (nib.Nifti1Image(labels[:30], shift @ affine), "% of the mask is within"),
    ]:
        nib.save(mask, path := tmp_path / "mask.nii")
        _, findings = process("lung-nodule", tmp_path, image=tmp_path / "scan.nii", mask=path)
        assert expected in findings["mask geometry"].text if expected else not findings
    nib.save(nib.Nifti1Image(labels, np.diag([-1.2, -1.2, 2.5, 1])), path)
    with pytest.raises(UnusableImageError, match=r"outside the scan; .* another affine"):
        process("lung-nodule", tmp_path, image=tmp_path / "scan.nii", mask=path)
