"""When and how a frame was acquired: times, MR pulse sequence parameters and contrast agent."""

import re
from collections.abc import Iterable
from typing import NamedTuple

from pydicom import Dataset

from oncofed_client.dicom.attributes import FrameAttributes, PrivateTag

_SECONDS_PER_DAY = 86_400
_MAX_B_VALUE = 50_000  # s/mm²; Philips writes 1.7e38 for "not applicable"
_GE_B_VALUE_OFFSET = 10**9  # some GE software versions add it
_SIEMENS_B_VALUE = PrivateTag("SIEMENS", "SIEMENS MR HEADER", 0x0019, 0x100C)
_PHILIPS_B_VALUE = PrivateTag("PHILIPS", "Philips Imaging DD 001", 0x2001, 0x1003)
_GE_B_VALUE = PrivateTag("GE", "GEMS_PARM_01", 0x0043, 0x1039)
_NO_AGENT = re.compile(
    r"N|NONE?|NEIN|NATIVE?|NON.?CONTRAST|(NO|WITHOUT|W/O|KEINE?S?|OHNE|SANS|SIN)\b.*"
)
_UNSPECIFIED_AGENT = re.compile(r"[\W0]*|N/?A|NULL|UNKNOWN|ANON.*|REMOVED")


class MrParameters(NamedTuple):
    """A number that the header omits is 0."""

    image_type: frozenset[str] = frozenset()
    scanning_sequence: frozenset[str] = frozenset()  # SE, IR, GR, EP
    sequence_name: str = ""
    acquisition_contrast: str = ""
    repetition_time_ms: float = 0
    echo_time_ms: float = 0
    inversion_time_ms: float = 0
    flip_angle_degrees: float = 0
    b_value: float = 0
    has_contrast_agent: bool | None = None
    injection_time_seconds: float | None = None  # since midnight


def read_mr_parameters(dataset: Dataset, attributes: FrameAttributes) -> MrParameters:
    frame_type = "MRImageFrameTypeSequence"
    timing = "MRTimingAndRelatedParametersSequence"
    image_type = attributes.get_text("FrameType", frame_type) or attributes.get_text("ImageType")
    component = attributes.get_text("ComplexImageComponent", frame_type)
    scanning_sequence = _read_scanning_sequence(attributes)
    return MrParameters(
        image_type=frozenset([*image_type.split("\\"), component]) - {""},
        scanning_sequence=scanning_sequence,
        sequence_name=attributes.get_text("SequenceName")
        or attributes.get_text("PulseSequenceName"),
        acquisition_contrast=attributes.get_text("AcquisitionContrast", frame_type),
        repetition_time_ms=attributes.get_number("RepetitionTime", timing),
        echo_time_ms=read_echo_time_ms(attributes),
        inversion_time_ms=attributes.get_number("InversionTimes", "MRModifierSequence")
        or attributes.get_number("InversionTime"),
        flip_angle_degrees=attributes.get_number("FlipAngle", timing),
        b_value=_read_b_value(attributes, is_echo_planar="EP" in scanning_sequence),
        has_contrast_agent=_read_contrast_agent(dataset, attributes),
        # De-identifiers write 000000.
        injection_time_seconds=parse_time(attributes.get_text("ContrastBolusStartTime")) or None,
    )


def read_echo_time_ms(attributes: FrameAttributes) -> float:
    effective = attributes.get_number("EffectiveEchoTime", "MREchoSequence")
    return effective or attributes.get_number("EchoTime")


def read_acquisition_time(attributes: FrameAttributes) -> float | None:
    """Return seconds since midnight. Dates are ignored, since de-identifiers overwrite them."""
    date_length = len("YYYYMMDD")
    text = (
        attributes.get_text("FrameAcquisitionDateTime", "FrameContentSequence")[date_length:]
        or attributes.get_text("AcquisitionTime")
        or attributes.get_text("AcquisitionDateTime")[date_length:]
    )
    return parse_time(text)


def parse_time(text: str) -> float | None:
    """Return the seconds since midnight of a TM value, or None if it is malformed."""
    match = re.fullmatch(r"(\d\d):?(\d\d)(?::?(\d\d(?:\.\d*)?))?(?:[+-]\d{4})?", text, re.ASCII)
    if match is None:
        return None
    return 3600 * int(match[1]) + 60 * int(match[2]) + float(match[3] or 0)


def unwrap_times(times_seconds: Iterable[float | None]) -> list[float] | None:
    """Return times of day that increase across midnight, or None if one is missing.

    Assumes that an examination lasts less than 12 hours.
    """
    times = list(times_seconds)
    known = [time for time in times if time is not None]
    if len(known) < len(times):
        return None
    cutoff = max(known, default=0) - _SECONDS_PER_DAY / 2
    return [time + _SECONDS_PER_DAY if time < cutoff else time for time in known]


def _read_scanning_sequence(attributes: FrameAttributes) -> frozenset[str]:
    """Return ScanningSequence's terms, translating those of an enhanced file."""
    terms = set(re.findall(r"\w+", attributes.get_text("ScanningSequence")))
    if not terms:
        terms.add(
            {"SPIN": "SE", "GRADIENT": "GR"}.get(attributes.get_text("EchoPulseSequence"), "")
        )
        if attributes.get_text("EchoPlanarPulseSequence") == "YES":
            terms.add("EP")
    return frozenset(terms - {""})


def _read_b_value(attributes: FrameAttributes, *, is_echo_planar: bool) -> float:
    b_value = (
        attributes.get_number("DiffusionBValue", "MRDiffusionSequence")
        or attributes.get_private_number(_SIEMENS_B_VALUE, is_binary=False)
        or attributes.get_private_number(_PHILIPS_B_VALUE, is_binary=True)
    )
    if not b_value and is_echo_planar:  # GE's element is a general-purpose one
        b_value = attributes.get_private_number(_GE_B_VALUE, is_binary=False) % _GE_B_VALUE_OFFSET
    return b_value if 0 < b_value <= _MAX_B_VALUE else 0


def _read_contrast_agent(dataset: Dataset, attributes: FrameAttributes) -> bool | None:
    """Return None if unspecified: ContrastBolusAgent is often empty after an injection."""
    usage = attributes.get_text("ContrastBolusAgentAdministered", "ContrastBolusUsageSequence")
    if usage:
        return usage == "YES"
    agent = attributes.get_text("ContrastBolusAgent")
    if _NO_AGENT.fullmatch(agent):
        return False
    if not _UNSPECIFIED_AGENT.fullmatch(agent) or attributes.get_number("ContrastBolusVolume") > 0:
        return True
    return True if dataset.get("ContrastBolusAgentSequence") else None
