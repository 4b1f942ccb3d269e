"""The geometry, values and phases of synthetic NIfTI, NRRD and MetaImage files."""

import contextlib
import gzip
from pathlib import Path

import nibabel as nib
import numpy as np
import pytest
import SimpleITK as sitk  # noqa: N813
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.transform import Rotation

from oncofed_client.findings import UnusableImageError
from oncofed_client.radiology.geometry_checks import check_scan_geometry
from oncofed_client.radiology.reading import find_scan
from oncofed_client.radiology.scan import Scan
from oncofed_client.radiology.volume_files import read_volume_file
from oncofed_client.source import Location
from scans import process, read

VOXELS = np.random.default_rng(0).integers(-1000, 200, (40, 36, 12), np.int16)  # [x, y, z]
AFFINE = np.array([[-0.7, 0, 0, 12], [0, 0.8, 0, -30], [0, 0, 2.5, 40], [0, 0, 0, 1]])
SHIFTED = nib.affines.from_matvec(np.eye(3), (6, 0, 0)) @ AFFINE


def save_nifti(path, voxels=VOXELS, sform=AFFINE, qform=None, kind=nib.Nifti1Image, **fields):
    """`fields` are written into the header after nibabel has made it consistent."""
    image = kind(voxels, None, dtype=voxels.dtype)
    if qform is not None:
        image.header.set_qform(qform, 1)
    if sform is not None:
        image.header.set_sform(sform, 2)
    content = image.to_bytes()
    header = kind.header_class(content[: kind.header_class.sizeof_hdr])
    for name, value in fields.items():
        header[name] = value
    content = header.binaryblock + content[header.sizeof_hdr :]
    path.write_bytes(gzip.compress(content) if path.suffix == ".gz" else content)
    return path


def assert_scan_equals(scan, voxels=VOXELS, affine=AFFINE, tolerance_mm=1e-3):
    np.testing.assert_array_equal(scan.voxels.T, voxels)
    indices = np.vstack([np.zeros(3), np.diag(voxels.shape)])
    expected_mm = nib.affines.apply_affine(affine, indices) * (-1, -1, 1)
    np.testing.assert_allclose(scan.grid.position_mm(indices), expected_mm, atol=tolerance_mm)


def get_holds(findings):
    return {kind: finding.holds for kind, finding in findings.items()}


@given(
    angles=st.tuples(*[st.integers(-180, 180)] * 3),
    handedness=st.sampled_from([1, -1]),
    forms=st.sampled_from([("sform",), ("qform",), ("sform", "qform")]),
    dtype=st.sampled_from(["u1", "i2", "u2", "i4", "f4", "f8"]),
    scaling=st.sampled_from([(1, 0), (1, -1024), (0.37, 2.5)]),
)
def test_a_well_formed_nifti_is_read_as_itk_reads_it(
    tmp_path_factory, angles, handedness, forms, dtype, scaling
):
    axes = Rotation.from_euler("xyz", angles, degrees=True).as_matrix() * (0.7, 0.8, 2 * handedness)
    affine = nib.affines.from_matvec(axes, (12, -30, 40))
    path = save_nifti(
        tmp_path_factory.getbasetemp() / "well-formed.nii",
        abs(VOXELS[:5, :4, :3]).astype(dtype),
        **{"sform": None} | dict.fromkeys(forms, affine),
        pixdim=(handedness, 0.7, 0.8, 2, 1, 1, 1, 1),
        scl_slope=scaling[0],
        scl_inter=scaling[1],
    )
    scan, findings = read(path)
    expected = Scan.of(sitk.ReadImage(path))
    np.testing.assert_array_equal(scan.voxels, expected.voxels, strict=True)
    np.testing.assert_array_equal(scan.grid.spacing_mm, expected.grid.spacing_mm)
    np.testing.assert_allclose(scan.grid.corners_mm(), expected.grid.corners_mm(), atol=0.01)
    assert not findings


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"kind": nib.Nifti2Image}, {}),
        ({"pixdim": np.ones(8)}, {}),
        ({"pixdim": np.full(8, 3)}, {"ambiguous geometry": True}),
        ({"qform": SHIFTED}, {"ambiguous geometry": False}),
        ({"qform": np.diag([-1, 1, 1, 1]) @ AFFINE}, {"ambiguous geometry": True}),
        ({"qform": AFFINE @ np.diag([2, 2, 1, 1])}, {"ambiguous geometry": True}),
        ({"qform": AFFINE, "sform": np.zeros((4, 4))}, {}),
        ({"sform": np.diag([1e-3, 1e-3, 1e-3, 1]) @ AFFINE, "xyzt_units": 1 + 8}, {}),
        ({"sform": np.diag([1e3, 1e3, 1e3, 1]) @ AFFINE, "xyzt_units": 3}, {}),
        ({"scl_slope": 0, "scl_inter": 7}, {}),
    ],
)
def test_the_sform_gives_the_position_and_a_contradiction_is_reported(tmp_path, options, expected):
    scan, findings = read(save_nifti(tmp_path / "a.nii.gz", **options))
    assert_scan_equals(scan)
    assert get_holds(findings) == expected


def test_a_point_holds_back_a_scan_whose_sform_and_qform_differ(tmp_path):
    voxels = np.full(VOXELS.shape, -800, np.int16)
    voxels[16:24, 14:22, 4:8] = 30
    path = save_nifti(tmp_path / "a.nii", voxels, qform=SHIFTED)
    mask = save_nifti(tmp_path / "mask.nii", (voxels > 0).astype(np.uint8))
    point_mm = tuple(nib.affines.apply_affine(AFFINE, (20, 18, 6)) * (-1, -1, 1))
    for options, holds in [({"point": point_mm}, True), ({"mask": mask}, False)]:
        _, findings = process("lung-nodule", tmp_path, image=path, **options)
        assert findings["ambiguous geometry"].holds == holds


def test_the_named_file_is_read_whatever_is_beside_it_and_its_byte_order(tmp_path):
    save_nifti(tmp_path / "a.nii", VOXELS[::-1])
    header = nib.Nifti1Header(endianness=">")
    nib.save(nib.Nifti1Image(VOXELS, AFFINE, header, dtype=np.int16), tmp_path / "a.nii.gz")
    scan = read_volume_file(tmp_path / "a.nii.gz")
    assert_scan_equals(scan)
    assert scan.voxels.dtype.isnative


def test_shear_is_refused_and_rounding_is_not(tmp_path):
    tilted = AFFINE.copy()
    tilted[1, 2] = 2.5 * np.tan(np.radians(5))
    with pytest.raises(UnusableImageError, match=r"sheared by 5\.0 degrees"):
        read(save_nifti(tmp_path / "a.nii", sform=tilted, qform=AFFINE))
    rotation = Rotation.from_euler("xyz", (7, 11, 13), degrees=True).as_matrix()
    oblique = nib.affines.from_matvec(rotation) @ AFFINE
    scan, _ = read(save_nifti(tmp_path / "a.nii", sform=oblique.round(3)))
    assert_scan_equals(scan, affine=oblique, tolerance_mm=0.05)
    np.testing.assert_allclose(scan.grid.directions.T @ scan.grid.directions, np.eye(3), atol=1e-9)


def test_a_file_without_orientation_is_held_back(tmp_path):
    save_nifti(tmp_path / "a.nii", sform=None)
    headers = {
        "a.nrrd": "NRRD0004\ntype: short\ndimension: 3\nsizes: 40 36 12\nspacings: 1 1 2\n"
        "endian: little\nencoding: raw\n\n",
        "a.mha": "NDims = 3\nDimSize = 40 36 12\nBinaryData = True\nElementType = MET_SHORT\n"
        "ElementDataFile = LOCAL\n",
    }
    for name, header in headers.items():
        (tmp_path / name).write_bytes(header.encode() + VOXELS.tobytes("F"))
    for name in ("a.nii", *headers):
        assert get_holds(read(tmp_path / name)[1]) == {"no orientation": True}
    grid = read_volume_file(save_nifti(tmp_path / "a.nii", sform=np.eye(4))).grid
    assert [f.kind for f in check_scan_geometry(grid, is_whole_organ=True)] == ["no orientation"]
    assert not check_scan_geometry(grid, is_whole_organ=False)


@pytest.mark.parametrize(("scale", "width"), [(1e-3, "0.029"), (0.1, "2.9")])
def test_meters_or_centimeters_stated_as_millimeters_are_held_back(tmp_path, scale, width):
    path = save_nifti(tmp_path / "a.nii", sform=np.diag([scale] * 3 + [1]) @ AFFINE)
    finding = process("lung-nodule", tmp_path, image=path)[1]["implausible size"]
    assert (finding.holds, f"{width} mm wide" in finding.text) == (True, True)


def test_nan_is_air_and_reported_or_else_refused(tmp_path):
    voxels = VOXELS.astype(np.float32)
    voxels[:3] = np.nan
    path = save_nifti(tmp_path / "a.nii", voxels)
    for modality, air in [("CT", -1000), ("MR", 0)]:
        scan, findings = read(path, modality)
        assert_scan_equals(scan, np.nan_to_num(voxels, nan=air))
        assert get_holds(findings) == {"missing values": True}
    with pytest.raises(UnusableImageError, match="1,296 values that are not finite"):
        read(path)
    voxels[5, 5, 5] = np.inf
    with pytest.raises(UnusableImageError, match="not finite"):
        read(save_nifti(path, voxels), "CT")


@pytest.mark.parametrize("suffix", [".nii.gz", ".nrrd", ".mha"])
def test_a_phase_of_a_dynamic_file_is_selected_and_has_its_own_key(tmp_path, suffix):
    phases = np.stack([VOXELS, VOXELS + 1, VOXELS + 2], axis=-1)
    nifti = save_nifti(tmp_path / "a.nii.gz", phases, qform=AFFINE)
    path = tmp_path / f"a{suffix}"
    image = sitk.ReadImage(nifti)
    if suffix == ".nrrd":  # with a list axis, as 3D Slicer writes a sequence
        image = sitk.Compose([image[..., index] for index in range(3)])
    if path != nifti:
        sitk.WriteImage(image, path)
    for selector, index in [("1", 0), ("phase 2", 1), ("Phase3", 2)]:
        scan, findings = read(f"{path}#{selector}", "MR")
        assert_scan_equals(scan, phases[..., index])
        assert not findings
    for selector in ("", "#0", "#4", "#post"):
        with pytest.raises(UnusableImageError, match="Add #1 to #3"):
            read(f"{path}{selector}", "MR")
    assert len({find_scan(Location(path, selector), "MR").digest() for selector in "123"}) == 3
    assert_scan_equals(read_volume_file(save_nifti(nifti, VOXELS[..., None])))
    with pytest.raises(UnusableImageError, match="no phase #2"):
        read(f"{nifti}#2", "MR")


@pytest.mark.parametrize("is_compressed", [False, True])
@pytest.mark.parametrize("suffix", [".mhd", ".nhdr"])
def test_a_detached_data_file_is_read_hashed_and_required_whole(tmp_path, suffix, is_compressed):
    image = sitk.ReadImage(save_nifti(tmp_path / "source.nii", qform=AFFINE))
    path = tmp_path / f"a b{suffix}"
    sitk.WriteImage(image, path, is_compressed)
    (data_file,) = set(tmp_path.glob("a b.*")) - {path}
    scan, findings = read(path)
    assert_scan_equals(scan)
    assert not findings
    stored = find_scan(Location(path), "CT")
    original_digest = stored.digest()
    content = data_file.read_bytes()
    corrupt = [content[:900] + bytes(200) + content[1100:]] if is_compressed else []
    for damaged in (content[:-500], *corrupt):
        data_file.write_bytes(damaged)
        assert stored.digest() != original_digest
        with pytest.raises(UnusableImageError, match=r"damaged|cut short"):
            stored.read()
    attached = path.with_suffix(".mha" if suffix == ".mhd" else ".nrrd")
    sitk.WriteImage(image, attached, is_compressed)
    assert_scan_equals(read_volume_file(attached))
    data_file.unlink()
    with pytest.raises(UnusableImageError, match=f"'{data_file.name}', does not exist"):
        stored.digest()


def test_an_unsupported_format_is_named(tmp_path):
    nib.save(nib.Nifti1Pair(VOXELS, AFFINE), tmp_path / "a.img")
    with pytest.raises(UnusableImageError, match=r"\.hdr and \.img pair"):
        read(tmp_path / "a.hdr")


@pytest.mark.parametrize("suffix", [".nii", ".nrrd"])
@given(edits=st.lists(st.tuples(st.integers(0, 347), st.integers(0, 255)), min_size=1, max_size=8))
def test_a_corrupt_header_gives_a_valid_scan_or_one_error(tmp_path_factory, suffix, edits):
    nifti = save_nifti(tmp_path_factory.getbasetemp() / "corrupt.nii", qform=AFFINE)
    path = Path(nifti).with_suffix(suffix)
    sitk.WriteImage(sitk.ReadImage(nifti), path)
    content = bytearray(path.read_bytes())
    for offset, value in edits:
        content[offset] = value
    path.write_bytes(content)
    with contextlib.suppress(UnusableImageError):
        scan = read_volume_file(path)
        assert scan.voxels.shape == scan.grid.size[::-1]
        assert np.isfinite(scan.grid.corners_mm()).all()
        assert np.isfinite(scan.voxels).all()


def test_a_wrong_gzip_checksum_is_refused_for_every_phase(tmp_path):
    path = save_nifti(tmp_path / "a.nii.gz", np.stack([VOXELS, VOXELS], axis=-1))
    content = bytearray(path.read_bytes())
    content[-8] ^= 1  # the CRC-32
    path.write_bytes(content)
    for phase in (1, 2):
        with pytest.raises(UnusableImageError, match="damaged"):
            read(f"{path}#{phase}")
