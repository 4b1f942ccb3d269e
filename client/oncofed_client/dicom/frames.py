"""The frames of one file, from its header alone. Classic and enhanced files come out alike."""

import io
import re
import warnings
from pathlib import Path
from typing import BinaryIO, NamedTuple

import pydicom
from pydicom import Dataset
from pydicom.uid import UID, DeflatedExplicitVRLittleEndian, MediaStorageDirectoryStorage

from oncofed_client.dicom.acquisition import (
    MrParameters,
    parse_time,
    read_acquisition_time,
    read_echo_time_ms,
    read_mr_parameters,
)
from oncofed_client.dicom.attributes import FrameAttributes, MalformedAttributeError, PrivateTag
from oncofed_client.dicom.identifiers import identifying_keywords

_LOCALISER = re.compile(r"locali[sz]er|scout|topogram|scanogram|surview|^survey", re.IGNORECASE)
_UNSIGNED_16 = 2**16
_PREAMBLE_BYTES = 128
# Without a preamble, a file starts with group 0002 (file meta information) or 0008.
_FIRST_GROUPS = (b"\x02\x00", b"\x08\x00", b"\x00\x08")
_PHILIPS_SCALE_SLOPE = PrivateTag("PHILIPS", "Philips MR Imaging DD 001", 0x2005, 0x100E)
_RESCALE_MACRO = "PixelValueTransformationSequence"

# Real files break the standard in ways that do not matter here.
pydicom.config.settings.reading_validation_mode = pydicom.config.IGNORE


class Header(NamedTuple):
    """What the frames of one series have in common."""

    patient_id: str
    study_uid: str
    series_uid: str
    series_number: str
    frame_of_reference: str
    modality: str
    shape: tuple[int, int]  # rows, columns
    problem: str  # why this can be no part of a volume, or nothing


class Details(NamedTuple):
    description: str
    accession: str
    study_date: str
    is_derived: bool
    identifiers: tuple[str, ...]
    declares_burned_in_text: bool
    rescale_type: str
    padding: tuple[float, ...]  # the stored values, from and to, that mark no measurement
    birth_date: str
    sex: str


class Frame(NamedTuple):
    path: str
    number: int  # within the file, from 0
    header: Header
    details: Details
    instance_uid: str = ""
    position_mm: tuple[float, ...] = ()  # the first pixel's centre, in LPS
    orientation: tuple[float, ...] = ()  # along a row, then down a column
    spacing_mm: tuple[float, ...] = ()  # between rows, then between columns
    rescale: tuple[float, float] = (1, 0)  # slope, intercept
    variant: tuple[float | str, ...] = ()  # echo, image type, time point, acquisition
    order: tuple[float, ...] = ()  # trigger time, instance number, content time
    time_seconds: float | None = None  # of the acquisition, since midnight
    mr_parameters: MrParameters = MrParameters()
    error: str = ""  # a malformed attribute, which invalidates the whole series


def open_dicom_file(path: str) -> BinaryIO:
    """Open `path` for pydicom, restoring the preamble of a file that starts with "DICM"."""
    with Path(path).open("rb") as file:
        start = file.read(_PREAMBLE_BYTES + 4)
        if start.startswith(b"DICM") and start[_PREAMBLE_BYTES:] != b"DICM":
            return io.BytesIO(bytes(_PREAMBLE_BYTES) + start + file.read())
    return Path(path).open("rb")


def read_frames(path: str) -> list[Frame] | None:
    """Empty for a file that is not DICOM, and None for one that is damaged."""
    name = Path(path).name.lower()
    if name == "dicomdir" or name.startswith("._"):  # macOS leaves a ._ twin of each file
        return []
    is_dicom = name.endswith((".dcm", ".ima"))
    try:
        with open_dicom_file(path) as file, warnings.catch_warnings(action="ignore"):
            start = file.read(132)
            # An interrupted copy leaves empty files, and slices often have no extension.
            is_dicom |= start[128:] == b"DICM" or not (start or re.search(r"\.[a-z]+$", name))
            if not is_dicom and not start.startswith(_FIRST_GROUPS):
                return []
            file.seek(0)
            dataset = pydicom.dcmread(file, stop_before_pixels=True, force=True)
            # Reading stops where the pixels start, except in a file that is deflated as a whole.
            is_deflated = (
                dataset.file_meta.get("TransferSyntaxUID") == DeflatedExplicitVRLittleEndian
            )
            if "Rows" in dataset and not is_deflated and len(file.read(8)) < 8:
                return None
            return _frames(path, dataset)
    except Exception as error:  # a damaged header can make pydicom raise anything
        return None if is_dicom or isinstance(error, OSError) else []


def _frames(path: str, dataset: Dataset) -> list[Frame]:
    sop_class = UID(dataset.file_meta.get("MediaStorageSOPClassUID") or "")
    if sop_class == MediaStorageDirectoryStorage:
        return []
    is_image = "Rows" in dataset
    if not is_image and ("Image Storage" in sop_class.name or "Modality" not in dataset):
        raise EOFError
    image_type = str(dataset.get("ImageType") or "").upper()
    details = Details(
        description=_text(dataset, "SeriesDescription") or _text(dataset, "ProtocolName"),
        accession=_text(dataset, "AccessionNumber"),
        study_date=_text(dataset, "StudyDate"),
        is_derived="DERIVED" in image_type,
        identifiers=identifying_keywords(dataset),
        declares_burned_in_text=_text(dataset, "BurnedInAnnotation").upper() == "YES",
        rescale_type=_text(dataset, "RescaleType"),
        padding=_padding(dataset),
        birth_date=_text(dataset, "PatientBirthDate"),
        sex=_text(dataset, "PatientSex").upper(),
    )
    per_frame = dataset.get("PerFrameFunctionalGroupsSequence")
    header = Header(
        patient_id=_text(dataset, "PatientID"),
        study_uid=_text(dataset, "StudyInstanceUID"),
        series_uid=_text(dataset, "SeriesInstanceUID"),
        series_number=_text(dataset, "SeriesNumber"),
        frame_of_reference=_text(dataset, "FrameOfReferenceUID"),
        modality=_text(dataset, "Modality").upper(),
        shape=(int(dataset.get("Rows") or 0), int(dataset.get("Columns") or 0)),
        problem=_problem(dataset, image_type, details.description) if is_image else "not an image",
    )
    if header.problem:
        return [Frame(path, 0, header, details)]
    shared = list(dataset.get("SharedFunctionalGroupsSequence") or [])
    groups = [[own, *shared] for own in per_frame] if per_frame else [[]]
    return [
        _placed(Frame(path, number, header, details), dataset, own)
        for number, own in enumerate(groups)
    ]


def _problem(dataset: Dataset, image_type: str, description: str) -> str:
    if "LOCALIZER" in image_type or _LOCALISER.search(description):
        return "a localiser"
    if "MOSAIC" in image_type:
        return "a mosaic"
    if dataset.get("SamplesPerPixel", 1) != 1:
        return "a colour picture"
    described = len(dataset.get("PerFrameFunctionalGroupsSequence") or [None])
    if int(dataset.get("NumberOfFrames") or 1) != described:
        return "multi-frame, with no position for each frame"
    return ""


def _placed(frame: Frame, dataset: Dataset, groups: list[Dataset]) -> Frame:
    attributes = FrameAttributes(dataset, groups)
    is_mr = frame.header.modality == "MR"
    try:
        position = attributes.get_required_numbers("ImagePositionPatient", "PlanePositionSequence")
        orientation = attributes.get_required_numbers(
            "ImageOrientationPatient", "PlaneOrientationSequence"
        )
        spacing = attributes.get_required_numbers("PixelSpacing", "PixelMeasuresSequence")
        rescale = _read_rescale(attributes, is_mr=is_mr)
    except MalformedAttributeError as error:
        return frame._replace(error=str(error))
    if (len(position), len(orientation), len(spacing)) != (3, 6, 2) or min(spacing) <= 0:
        return frame._replace(header=frame.header._replace(problem="not placed in the patient"))
    rescale_type = attributes.get_text("RescaleType", _RESCALE_MACRO)
    return frame._replace(
        details=frame.details._replace(rescale_type=rescale_type),
        instance_uid=_text(dataset, "SOPInstanceUID"),
        position_mm=position,
        orientation=orientation,
        spacing_mm=spacing,
        rescale=rescale,
        variant=(
            read_echo_time_ms(attributes),
            attributes.get_text("FrameType", "MRImageFrameTypeSequence")
            or attributes.get_text("ImageType"),
            attributes.get_number("TemporalPositionIndex", "FrameContentSequence")
            or attributes.get_number("TemporalPositionIdentifier"),
            attributes.get_number("AcquisitionNumber"),
        ),
        order=(
            attributes.get_number("TriggerTime"),
            attributes.get_number("InstanceNumber"),
            parse_time(attributes.get_text("ContentTime")) or 0,
        ),
        time_seconds=read_acquisition_time(attributes),
        mr_parameters=read_mr_parameters(dataset, attributes) if is_mr else MrParameters(),
    )


def _read_rescale(attributes: FrameAttributes, *, is_mr: bool) -> tuple[float, float]:
    """Return the slope and intercept that map stored values to measured values."""
    slope, *_ = attributes.get_required_numbers("RescaleSlope", _RESCALE_MACRO) or (1,)
    intercept, *_ = attributes.get_required_numbers("RescaleIntercept", _RESCALE_MACRO) or (0,)
    slope = slope or 1
    if is_mr and (scale := attributes.get_private_number(_PHILIPS_SCALE_SLOPE, is_binary=True)) > 0:
        # Philips scales each series for display. Only displayed / (slope * scale) is comparable
        # between series (Chenevert et al. 2014, Transl Oncol 7:65).
        return 1 / scale, intercept / (slope * scale)
    return slope, intercept


def _padding(dataset: Dataset) -> tuple[float, ...]:
    limits = [dataset.get(name) for name in ("PixelPaddingValue", "PixelPaddingRangeLimit")]
    values = [limit for limit in limits if isinstance(limit, int)]
    if dataset.get("PixelRepresentation"):  # scanners write a signed value as unsigned
        values = [v - _UNSIGNED_16 if v >= _UNSIGNED_16 // 2 else v for v in values]
    return (min(values), max(values)) if values else ()


def _text(dataset: Dataset, keyword: str) -> str:
    return str(dataset.get(keyword) or "").strip()
