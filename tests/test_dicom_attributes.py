"""Times, private tags and malformed attributes in synthetic DICOM series."""

import shutil
import struct
import subprocess

import nibabel
import numpy as np
import pytest
from pydicom import Dataset, uid

import scans
from oncofed_client.dicom.folder import list_series
from oncofed_client.dicom.stack import assemble
from oncofed_client.findings import UnusableImageError
from scans import enhanced, read, save, set_pixels, slices

MR = {"Modality": "MR", "SOPClassUID": uid.MRImageStorage}
PHILIPS = MR | {"Manufacturer": "Philips Medical Systems", "SeriesNumber": 1}


def make_constant_slices(value, **tags):
    datasets = slices(SeriesInstanceUID="1.2.4", **MR | tags)
    for dataset in datasets:
        set_pixels(dataset, np.full((scans.ROWS, scans.COLUMNS), value, np.int16))
    return datasets


def read_phase_values(directory):
    return [set(assemble(series).voxels.ravel()) for series in list_series(directory).series]


@pytest.mark.parametrize(
    ("keyword", "values"),
    [
        ("AcquisitionTime", ["095959.5", "1000", "100130"]),
        ("AcquisitionTime", ["235800", "235930", "000100"]),
        ("AcquisitionDateTime", ["20240101100000+0100", "20240101100100+0100", "202401011002"]),
        ("TriggerTime", [0, 9000, 81000]),
        ("ContentTime", ["1000", "1001", "1002"]),
    ],
)
def test_phases_are_ordered_by_time(tmp_path, keyword, values):
    for index, value in enumerate(values):
        save(tmp_path, make_constant_slices(index, **{keyword: value}))
    assert read_phase_values(tmp_path) == [{0}, {1}, {2}]


def test_per_slice_times_take_precedence_over_instance_numbers(tmp_path):
    for phase in range(3):
        datasets = make_constant_slices(phase, InstanceNumber=9 - phase)
        for index, dataset in enumerate(datasets):
            dataset.AcquisitionTime = f"100{phase}0{index}"
        save(tmp_path, datasets)
    assert read_phase_values(tmp_path) == [{0}, {1}, {2}]


def test_enhanced_frames_are_ordered_by_frame_time(tmp_path):
    dataset = enhanced([*make_constant_slices(1), *make_constant_slices(0)])
    for index, group in enumerate(dataset.PerFrameFunctionalGroupsSequence):
        group.FrameContentSequence = [Dataset()]
        group.FrameContentSequence[0].FrameAcquisitionDateTime = f"2024010110{9 - index // 6:02}"
    save(tmp_path, [dataset])
    assert read_phase_values(tmp_path) == [{0}, {1}]


def test_file_names_never_define_phases(tmp_path):
    save(tmp_path, [*make_constant_slices(0), *make_constant_slices(1)])
    assert read(tmp_path)[1]["duplicate slices"].holds


@pytest.mark.parametrize(
    ("creator", "group", "offset", "vr", "values"),
    [
        ("SIEMENS MR HEADER", 0x0019, 0x0C, "IS", [0, 800]),
        ("Philips Imaging DD 001", 0x2001, 0x03, "FL", [0, 800]),
        ("GEMS_PARM_01", 0x0043, 0x39, "IS", [[0, 8, 0, 0], [1_000_000_800, 8, 0, 0]]),
    ],
)
def test_private_b_values_split_a_series(tmp_path, creator, group, offset, vr, values):
    for value in values:
        datasets = make_constant_slices(0, ScanningSequence="EP")
        for dataset in datasets:
            dataset.private_block(group, creator, create=True).add_new(offset, vr, value)
        save(tmp_path, datasets)
    actual = [(s.mr_parameters.b_value, s.is_timed) for s in list_series(tmp_path).series]
    assert actual == [(0, False), (800, False)]


def add_scale_slope(dataset, slope):
    block = dataset.private_block(0x2005, "Philips MR Imaging DD 001", create=True)
    block.add_new(0x0E, "FL", slope)


@pytest.mark.parametrize("encoding", ["explicit", "moved block", "no creator", "enhanced"])
def test_philips_scale_slope_is_applied(tmp_path, encoding):
    datasets = make_constant_slices(100, RescaleSlope=2, RescaleIntercept=10, **PHILIPS)
    for dataset in datasets:
        if encoding == "moved block":
            dataset.private_block(0x2005, "another", create=True).add_new(0x0E, "FL", 7)
        if encoding == "no creator":
            dataset.add_new(0x2005100E, "UN", struct.pack("<f", 0.25))
            dataset.file_meta.TransferSyntaxUID = uid.ImplicitVRLittleEndian
        elif encoding != "enhanced":
            add_scale_slope(dataset, 0.25)
    expected = (100 * 2 + 10) / (2 * 0.25)
    if encoding == "enhanced":
        datasets = [enhanced(datasets)]
        expected = 100 / 0.25
        for group in datasets[0].PerFrameFunctionalGroupsSequence:
            item = Dataset()
            add_scale_slope(item, 0.25)
            block = group.private_block(0x2005, "Philips MR Imaging DD 005", create=True)
            block.add_new(0x0F, "SQ", [item])
    save(tmp_path, datasets)
    assert read_phase_values(tmp_path) == [{expected}]


@pytest.mark.skipif(not shutil.which("dcm2niix"), reason="dcm2niix is not installed")
def test_philips_values_agree_with_dcm2niix(tmp_path):
    datasets = slices(RescaleSlope=1.3, RescaleIntercept=5, **PHILIPS)
    for number, dataset in enumerate(datasets, start=1):
        dataset.InstanceNumber = number
        add_scale_slope(dataset, 0.037)
    save(tmp_path / "in", datasets)
    command = ["dcm2niix", "-z", "n", "-f", "expected", "-o", tmp_path, tmp_path / "in"]
    subprocess.run(command, check=True, capture_output=True)
    expected = np.sort(nibabel.load(tmp_path / "expected.nii").get_fdata(), axis=None)
    actual = np.sort(read(tmp_path / "in")[0].voxels, axis=None)
    np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=0.01)


def read_modified_series(directory, modify_bytes, **tags):
    """Return the voxels before and after `modify_bytes` is applied to each file."""
    paths = save(directory, slices(**tags))
    expected = read(directory)[0].voxels
    for path in paths:
        path.write_bytes(modify_bytes(path.read_bytes()))
    return read(directory)[0].voxels, expected


@pytest.mark.parametrize("removed_bytes", [128, 132])
def test_file_meta_is_read_without_preamble(tmp_path, removed_bytes):
    np.testing.assert_array_equal(*read_modified_series(tmp_path, lambda b: b[removed_bytes:]))


@pytest.mark.parametrize(
    "keyword",
    ["AcquisitionNumber", "InstanceNumber", "SeriesNumber", "EchoTime", "TriggerTime", "FlipAngle"],
)
def test_malformed_optional_number_is_ignored(tmp_path, keyword):
    tags = MR | {keyword: "777777"}
    voxels = read_modified_series(
        tmp_path, lambda b: b.replace(b"\x06\x00777777", b"\x06\x00ANON  "), **tags
    )
    np.testing.assert_array_equal(*voxels)


def test_malformed_rescale_slope_is_named(tmp_path):
    with pytest.raises(UnusableImageError, match="RescaleSlope='1,2500' is not a number"):
        read_modified_series(
            tmp_path, lambda b: b.replace(b"1.2500", b"1,2500"), RescaleSlope="1.2500"
        )


def test_frame_of_reference_per_slice_is_one_volume(tmp_path):
    datasets = slices()
    for index, dataset in enumerate(datasets):
        dataset.FrameOfReferenceUID = f"1.5.{index}"
    save(tmp_path / "per-slice", datasets)
    assert read(tmp_path / "per-slice")[0].grid.size[2] == 6
    for index, dataset in enumerate(datasets):
        dataset.FrameOfReferenceUID = f"1.5.{index // 3}"
    save(tmp_path / "two", datasets)
    assert [len(series.frames) for series in list_series(tmp_path / "two").series] == [3, 3]


def test_attribute_that_differs_per_slice_is_named(tmp_path):
    save(tmp_path, [slices([(0, 0, z)])[0] for z in range(3)])
    with pytest.raises(UnusableImageError, match="differ in SeriesInstanceUID"):
        read(tmp_path)


def test_enhanced_rescale_type_is_read(tmp_path):
    dataset = enhanced(slices())
    for group in dataset.PerFrameFunctionalGroupsSequence:
        group.PixelValueTransformationSequence[0].RescaleType = "MGML"
    save(tmp_path, [dataset])
    assert read(tmp_path)[1]["not HU"].holds
