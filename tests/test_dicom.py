import copy
import io
import os
import shutil
from contextlib import suppress

import imagecodecs
import nibabel
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from pydicom import uid
from pydicom.encaps import encapsulate
from pydicom.fileset import FileSet
from scipy.spatial.transform import Rotation

import scans
from oncofed_client.dicom import folder as dicom_folder
from oncofed_client.findings import UnusableImageError
from scans import enhanced, pixel_positions, ramp, read, save, set_pixels, slices


def assert_is_the_ramp(scan):
    positions = scan.grid.position_mm(np.indices(scan.grid.size).T)
    assert abs(scan.voxels - ramp(positions)).max() <= 0.6


@given(st.tuples(*[st.floats(-180, 180)] * 3), st.sampled_from([-2.5, 0.7]), st.booleans())
def test_any_orientation_and_order_gives_the_same_patient(tmp_path_factory, angles, gap, one_file):
    along, down, normal = Rotation.from_euler("xyz", angles, degrees=True).as_matrix()
    made = slices([(4, 2, -9) + normal * gap * k for k in (3, 0, 4, 1, 2)], (along, down))
    folder = tmp_path_factory.mktemp("series")
    save(folder, [enhanced(made)] if one_file else made)
    scan, findings = read(folder)
    assert (scan.grid.size, findings) == ((scans.COLUMNS, scans.ROWS, 5), {})
    assert_is_the_ramp(scan)
    assert_is_the_ramp(scan.turned())
    assert (scan.turned().grid.directions.diagonal() * (-1, -1, 1) >= 0).all()


@given(st.floats(-25, 25), st.lists(st.floats(0.6, 7), min_size=2, max_size=6))
def test_tilted_uneven_slices_lie_at_their_true_positions(tmp_path_factory, tilt, gaps):
    down = (0, np.cos(np.radians(tilt)), np.sin(np.radians(tilt)))
    made = slices([(0, 0, z) for z in np.cumsum([0, *gaps])], ((1, 0, 0), down))
    folder = tmp_path_factory.mktemp("series")
    save(folder, made)
    scan, _ = read(folder)
    for one in made:
        points = pixel_positions(one)[2:-2].reshape(-1, 3)
        x, y, z = np.rint(scan.grid.index(points)).astype(int).T
        assert abs(scan.grid.index(points)[:, 2] - z).max() * scan.grid.spacing_mm[2] < 0.26
        nearest = scan.grid.position_mm(np.c_[x, y, z])
        assert abs(scan.voxels[z, y, x] - ramp(nearest)).max() < 0.3 * 21 + 1


def test_convert_writes_what_nibabel_reads_as_the_same_patient(run, tmp_path):
    save(tmp_path / "in", slices([(2.0 * k, 1, 9) for k in range(4)], ((0, 1, 0), (0, 0, -1))))
    assert run("convert", tmp_path / "in", tmp_path / "out.nii.gz")[0] == 0
    image = nibabel.load(tmp_path / "out.nii.gz")
    ras = nibabel.affines.apply_affine(image.affine, np.moveaxis(np.indices(image.shape), 0, -1))
    assert abs(image.get_fdata() - ramp(ras * (-1, -1, 1))).max() <= 0.51
    assert b"must not leave the hospital" in image.header["descrip"].item()
    assert "already exists" in run("convert", tmp_path / "in", tmp_path / "out.nii.gz")[1]
    assert run("convert", tmp_path / "none", tmp_path / "b.nii")[0] == 2


def baseline_jpeg(pixels):
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, "JPEG", quality=100)
    return file.getvalue()


@pytest.mark.parametrize(
    ("syntax", "bits", "encode", "tolerance"),
    [
        (uid.JPEGBaseline8Bit, 8, baseline_jpeg, 2),
        (
            uid.JPEGExtended12Bit,
            12,
            lambda a: imagecodecs.jpeg8_encode(a, 100, bitspersample=12),
            4,
        ),
        (
            uid.JPEGLosslessSV1,
            16,
            lambda a: imagecodecs.jpeg8_encode(a, lossless=True, predictor=1, bitspersample=16),
            0,
        ),
        (uid.JPEGLSLossless, 16, imagecodecs.jpegls_encode, 0),
        (uid.JPEG2000Lossless, 16, lambda a: imagecodecs.jpeg2k_encode(a, codecformat="j2k"), 0),
        (uid.RLELossless, 16, None, 0),
    ],
)
def test_compressed_pixels_are_decoded(tmp_path, syntax, bits, encode, tolerance):
    made = slices()
    expected = np.random.default_rng(0).integers(0, 2**bits, (6, scans.ROWS, scans.COLUMNS))
    for one, pixels in zip(made, expected.astype("u1" if bits == 8 else "u2"), strict=True):
        set_pixels(one, pixels, bits)
        if encode:
            one.PixelData, one.file_meta.TransferSyntaxUID = encapsulate([encode(pixels)]), syntax
        else:
            one.compress(syntax)
    save(tmp_path, made)
    assert abs(read(tmp_path)[0].voxels - expected).max() <= tolerance


def test_each_slice_has_its_own_rescale(tmp_path):
    made = slices()
    for number, one in enumerate(made, start=1):
        one.RescaleSlope, one.RescaleIntercept = 0.5**number, -7.5 * number
        set_pixels(one, ((one.pixel_array + 7.5 * number) * 2**number).astype(np.int16))
    save(tmp_path, made)
    assert_is_the_ramp(read(tmp_path)[0])


@pytest.mark.parametrize(("padding", "expected"), [(-2000, -2000), (30000, -1000)])
def test_padding_never_passes_for_tissue(tmp_path, padding, expected):
    made = slices()
    for one in made:
        set_pixels(one, np.where(np.eye(scans.ROWS, scans.COLUMNS), padding, 40).astype(np.int16))
        one.add_new("PixelPaddingValue", "US", padding % 2**16)
    save(tmp_path, made)
    assert set(read(tmp_path)[0].voxels.ravel()) == {expected, 40}


def test_the_one_volume_is_found_among_all_that_a_pacs_exports(tmp_path):
    made = slices(SeriesNumber=2)
    files = save(tmp_path / "a/b", made[:2]) + save(tmp_path / "a/c", made[2:5])
    made[5].file_meta = scans.pydicom.dataset.FileMetaDataset()
    made[5].save_as(tmp_path / "a/no-preamble", implicit_vr=True)
    save(tmp_path / "scout", slices(ImageType=["ORIGINAL", "PRIMARY", "LOCALIZER"]))
    save(tmp_path / "pet", slices(Modality="PT"))
    save(tmp_path, [scans.dose_report(), *slices()[:1]])
    (tmp_path / "README.txt").write_text("A viewer is on this disc")
    (tmp_path / "a/b/._1.dcm").write_bytes(b"\0\5\26\7")
    (tmp_path / "a/loop").symlink_to(tmp_path)
    os.mkfifo(tmp_path / "pipe")
    scan, findings = read(tmp_path, "CT")
    assert (scan.grid.size[2], findings) == (6, {})
    assert_is_the_ramp(scan)
    assert read(files[2])[0].grid.size[2] == 3  # a slice stands for its folder's series
    with pytest.raises(UnusableImageError, match="wrong modality: the task takes MR"):
        read(tmp_path, "MR")


def test_a_dicomdir_stands_for_its_folder(tmp_path):
    tags = {"StudyDate": "20260101", "StudyTime": "1200", "StudyID": "1", "SeriesNumber": 1}
    disc = FileSet()
    for one in slices(InstanceNumber=1, **tags):
        disc.add(one)
    disc.write(tmp_path)
    for path in (tmp_path, tmp_path / "DICOMDIR"):
        assert_is_the_ramp(read(path)[0])


def test_several_series_are_named_and_never_picked_silently(tmp_path):
    save(tmp_path / "x", slices(SeriesNumber=2, SeriesDescription="Lung"))
    save(tmp_path / "x", slices(SeriesNumber=3, SeriesDescription="Soft")[:4])
    with pytest.raises(UnusableImageError, match=r"2 series could be meant.*Which one") as asked:
        read(tmp_path / "x")
    assert "'Lung', 6 slices 2 mm apart" in str(asked.value)
    soft = next(s for s in dicom_folder.list_series(tmp_path).series if s.description == "Soft")
    (tmp_path / "x").rename(tmp_path / "moved #1")
    for selector in ("3", soft.id, soft.header.series_uid):
        assert read(f"{tmp_path}/moved #1#{selector}")[0].grid.size[2] == 4
    with pytest.raises(UnusableImageError, match="no series #9"):
        read(f"{tmp_path}/moved #1#9")


@pytest.mark.parametrize("tag", ["TemporalPositionIdentifier", "EchoTime", "InstanceNumber"])
def test_a_dynamic_series_is_split_into_its_phases(tmp_path, tag):
    for phase in (2, 1, 3):
        made = slices(SeriesInstanceUID="1.2.4", **{tag: phase})
        for one in made:
            set_pixels(one, np.full((scans.ROWS, scans.COLUMNS), phase, np.int16))
        save(tmp_path, made)
    phases = dicom_folder.list_series(tmp_path).series
    kind = "part" if tag == "EchoTime" else "phase"
    assert [series.description for series in phases] == [f"[{kind} {n} of 3]" for n in (1, 2, 3)]
    assert [set(read(f"{tmp_path}#{s.id}")[0].voxels.ravel()) for s in phases] == [{1}, {2}, {3}]


def test_blank_uids_do_not_merge_two_folders(tmp_path):
    for name, start in (("a", 0), ("b", 12)):
        positions = [(0, 0, start + 2 * k) for k in range(6)]
        save(tmp_path / name, slices(positions, SeriesInstanceUID="", PatientID=""))
    with pytest.raises(UnusableImageError, match="2 series could be meant"):
        read(tmp_path)


def test_missing_and_duplicate_slices_are_reported_in_millimetres(tmp_path):
    made = slices()
    first, *_ = save(tmp_path, made[:3] + made[4:])
    shutil.copy(first, tmp_path / "copy")
    scan, findings = read(tmp_path)
    assert scan.grid.size[2] == 6
    assert_is_the_ramp(scan)
    assert "from 4.0 to 8.0 mm" in findings["missing slices"].text
    assert not findings["duplicate slices"].holds
    other = copy.deepcopy(made[1])
    set_pixels(other, other.pixel_array + 1)
    save(tmp_path, [other])
    assert read(tmp_path)[1]["duplicate slices"].holds


def test_a_file_cut_anywhere_is_never_passed_over(tmp_path):
    made = slices()
    victim = save(tmp_path, made)[-1]
    whole = victim.read_bytes()
    for length in (0, *range(133, len(whole), 7)):
        victim.write_bytes(whole[:length])
        with suppress(UnusableImageError):
            holds = read(tmp_path)[1]["corrupt files"].holds
            assert holds == (made[0].SeriesInstanceUID.encode() in whole[:length]), length


def test_another_patients_damaged_file_holds_nobody_back(tmp_path):
    save(tmp_path, slices(SeriesInstanceUID="1.2.4"))
    other = save(tmp_path, slices(PatientID="p2", SeriesInstanceUID="1.2.45"))[0]
    other.write_bytes(other.read_bytes()[:-260])
    holds = [read(f"{tmp_path}#{uid}")[1]["corrupt files"].holds for uid in ("1.2.4", "1.2.45")]
    assert holds == [False, True]


def test_one_slice_stands_for_its_series_in_a_shared_folder(tmp_path):
    files = [save(tmp_path, slices(SeriesInstanceUID=f"1.{n}")[:n])[-1] for n in (2, 3)]
    assert [read(file)[0].grid.size[2] for file in files] == [2, 3]


def test_two_acquisitions_that_overlap_are_flagged_and_two_that_abut_are_one_volume(tmp_path):
    for name, offset in (("overlap", 1), ("abut", 47.6)):
        for number, start in ((1, 0), (2, offset)):
            positions = [(0, 0, start + 2.5 * k) for k in range(20)]
            save(
                tmp_path / name,
                slices(positions, SeriesInstanceUID="1.4", AcquisitionNumber=number),
            )
    assert read(tmp_path / "overlap")[1]["mixed acquisitions"].holds
    scan, findings = read(tmp_path / "abut")
    assert (scan.grid.size[2], findings) == (39, {})


def test_a_shared_folder_is_listed_once(tmp_path, monkeypatch):
    for name in "abcdefgh":
        save(tmp_path / name, slices()[:2])
    listed, list_series, listings = [], dicom_folder.list_series, dicom_folder.Listings()
    monkeypatch.setattr(dicom_folder, "list_series", lambda p: listed.append(p) or list_series(p))
    for path in (tmp_path, *tmp_path.iterdir(), tmp_path):
        listings(path)
    assert listed.count(tmp_path) == 1


@given(st.lists(st.tuples(st.integers(0, 899), st.integers(0, 255)), min_size=1, max_size=6))
def test_damaged_bytes_give_a_volume_or_a_reason(tmp_path_factory, changes):
    folder = tmp_path_factory.mktemp("series")
    victim = save(folder, slices(SeriesInstanceUID="1.2.4"))[0]
    content = bytearray(victim.read_bytes())
    for place, value in changes:
        content[place % len(content)] = value
    victim.write_bytes(content)
    with suppress(UnusableImageError):
        assert read(folder)[0].grid.size[2] >= 5


@pytest.mark.parametrize(
    ("tags", "reason"),
    [
        ({"Rows": 60_000, "Columns": 60_000}, "over 1,073,741,824 voxels"),
        ({"PixelSpacing": [900, 900]}, "mm long"),
        ({"ImagePositionPatient": None}, "not placed in the patient"),
        ({"ImageOrientationPatient": [1, 0, 0, 1, 1, 0]}, "impossible orientation"),
        ({"NumberOfFrames": 5}, "no position for each frame"),
    ],
)
def test_what_cannot_be_placed_or_held_is_refused_from_its_header(tmp_path, tags, reason):
    made = slices()
    for one in made:
        one.update(tags)
    save(tmp_path, made)
    with pytest.raises(UnusableImageError, match=reason):
        read(tmp_path)


def test_too_many_files_are_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(dicom_folder, "MAX_FILES", 5)
    save(tmp_path, slices())
    with pytest.raises(UnusableImageError, match="over 5 files"):
        read(tmp_path)


@pytest.mark.parametrize(
    ("tags", "kinds"),
    [
        ({"PatientName": "Müller^Jo", "PatientBirthDate": "19610203"}, ["identifying headers"]),
        ({"PatientName": "Anonymous", "PatientBirthDate": "19000101"}, []),
        ({"PatientName": "Dupont^Manon"}, ["identifying headers"]),
        ({"PatientName": "Case 12"}, []),
        ({"BurnedInAnnotation": "YES"}, ["burned-in text"]),
        ({"RescaleType": "MGML"}, ["not HU"]),
    ],
)
def test_headers_are_flagged_without_repeating_who_they_name(tmp_path, tags, kinds):
    save(tmp_path, slices(**tags))
    findings = read(tmp_path)[1]
    assert list(findings) == kinds
    assert "ller" not in str(findings)
