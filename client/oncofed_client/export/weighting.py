"""The weighting and contrast state of one MR volume, from its tags and then its description."""

import re

from oncofed_client.dicom.acquisition import MrParameters, unwrap_times
from oncofed_client.dicom.series import Series
from oncofed_client.export.descriptions import (
    Description,
    DixonComponent,
    Weighting,
    parse_description,
)

_DIFFUSION_TYPES = {"DIFFUSION", "ADC", "TRACEW", "EADC", "DIFFUSION_ISO"}
_DIFFUSION_SEQUENCE_NAME = re.compile(r"(EP|RE|EZ)_B\d|DWI")
_COMPUTED_TYPE = re.compile(
    r"SUB|SUBTRACT\w*|\w*MIP\w*|MAXIMUM|PROJECTION IMAGE|.*MAP|P|PHASE|R|REAL|I|IMAGINARY"
)
_WEIGHTING_BY_ACQUISITION_CONTRAST: dict[str, Weighting] = {
    "T1": "t1",
    "T2": "t2",
    "FLUID_ATTENUATED": "flair",
    "DIFFUSION": "diffusion",
    "T2_STAR": "other",
    "STIR": "other",
    "TOF": "other",
    "FLOW_ENCODED": "other",
}
_DIXON_COMPONENT_BY_IMAGE_TYPE: dict[str, DixonComponent] = {
    "W": "water",
    "WATER": "water",
    "IP": "in-phase",
    "IN_PHASE": "in-phase",
    "F": "fat or opposed-phase",
    "FAT": "fat or opposed-phase",
    "OP": "fat or opposed-phase",
    "OPP_PHASE": "fat or opposed-phase",
    "OUT_OF_PHASE": "fat or opposed-phase",
}

# Limits at 1.5 and 3 T. Parameters between them decide nothing.
_MIN_T2_ECHO_TIME_MS = 60
_MIN_T2_STAR_ECHO_TIME_MS = 13
_MAX_SHORT_ECHO_TIME_MS = 35
_MAX_T1_REPETITION_TIME_MS = 950
_MIN_LONG_REPETITION_TIME_MS = 1800
_MIN_FLAIR_INVERSION_TIME_MS = 1400  # nulls cerebrospinal fluid
_STIR_INVERSION_TIMES_MS = (100, 320)  # nulls fat


def get_description(series: Series) -> Description:
    return parse_description(series.details.description)


def classify_weighting(series: Series) -> Weighting:
    """Return "other" for computed images and for weightings that no task uses."""
    parameters = series.mr_parameters
    description = get_description(series)
    declared = _WEIGHTING_BY_ACQUISITION_CONTRAST.get(parameters.acquisition_contrast, "unknown")
    if (
        series.has_b_values
        or parameters.image_type & _DIFFUSION_TYPES
        or _DIFFUSION_SEQUENCE_NAME.search(parameters.sequence_name)
        or "diffusion" in (declared, description.weighting)
    ):
        return "diffusion"
    # A subtraction or an angiogram has the timing of a T1-weighted image.
    if (
        description.is_computed
        or any(map(_COMPUTED_TYPE.fullmatch, parameters.image_type))
        or get_dixon_component(series) == "fat or opposed-phase"
        or "other" in (declared, description.weighting)
    ):
        return "other"
    weighting = _classify_timing(parameters)
    if weighting == "unknown":
        weighting = description.weighting if declared == "unknown" else declared
    if weighting == "t2" and description.weighting == "flair" and not parameters.inversion_time_ms:
        return "flair"  # InversionTime is optional
    if weighting == "unknown" and "GR" in parameters.scanning_sequence and parameters.echo_time_ms:
        return "t1"  # a short-TE gradient echo; only its description identifies balanced SSFP
    return weighting


def get_dixon_component(series: Series) -> DixonComponent:
    for term, component in _DIXON_COMPONENT_BY_IMAGE_TYPE.items():
        if term in series.mr_parameters.image_type:
            return component
    return get_description(series).dixon_component


def is_after_injection(series: Series) -> bool | None:
    """Compare the acquisition time with ContrastBolusStartTime; None if either is missing."""
    times = unwrap_times([series.mr_parameters.injection_time_seconds, series.time_seconds])
    return times[1] >= times[0] if times else None


def is_acquired_before(first: Series, second: Series) -> bool:
    """Return False if either acquisition time is missing."""
    times = unwrap_times([first.time_seconds, second.time_seconds])
    return times is not None and times[0] < times[1]


def _classify_timing(parameters: MrParameters) -> Weighting:
    terms = parameters.scanning_sequence
    echo_ms = parameters.echo_time_ms
    repetition_ms = parameters.repetition_time_ms
    inversion_ms = parameters.inversion_time_ms
    is_spin_echo = "GR" not in terms and bool(terms & {"SE", "IR"})
    if "EP" in terms and not 0 < echo_ms < _MIN_T2_STAR_ECHO_TIME_MS:
        return "other"
    if "GR" in terms and "SE" not in terms:
        return "other" if echo_ms >= _MIN_T2_STAR_ECHO_TIME_MS else "unknown"
    if repetition_ms >= _MIN_LONG_REPETITION_TIME_MS:
        if _STIR_INVERSION_TIMES_MS[0] <= inversion_ms <= _STIR_INVERSION_TIMES_MS[1]:
            return "other" if "IR" in terms else "unknown"  # also set for spectral fat suppression
        if echo_ms >= _MIN_T2_ECHO_TIME_MS:
            return "flair" if inversion_ms >= _MIN_FLAIR_INVERSION_TIME_MS else "t2"
    if not is_spin_echo or not repetition_ms or not 0 < echo_ms <= _MAX_SHORT_ECHO_TIME_MS:
        return "unknown"
    if repetition_ms <= _MAX_T1_REPETITION_TIME_MS or inversion_ms > _STIR_INVERSION_TIMES_MS[1]:
        return "t1"
    is_proton_density = repetition_ms >= _MIN_LONG_REPETITION_TIME_MS and "IR" not in terms
    return "other" if is_proton_density else "unknown"
