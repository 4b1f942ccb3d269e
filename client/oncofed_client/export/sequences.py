"""Selecting a study's structural MRI sequences: t1, t1ce, t2 and flair."""

from collections.abc import Sequence

from oncofed_client.dicom.series import Series
from oncofed_client.export.selection import Selection, prefer
from oncofed_client.export.weighting import (
    classify_weighting,
    get_description,
    get_dixon_component,
    is_acquired_before,
    is_after_injection,
)


def select_structural_sequences(volumes: Sequence[Series]) -> dict[str, Selection]:
    by_weighting = {
        weighting: [series for series in volumes if classify_weighting(series) == weighting]
        for weighting in ("t1", "t2", "flair")
    }
    t1_volumes = by_weighting.pop("t1")
    selections = {name: Selection(_rank(found)) for name, found in by_weighting.items()}
    states = [(series, *_classify_contrast(series, t1_volumes)) for series in t1_volumes]
    for name, expected in (("t1", False), ("t1ce", True)):
        candidates = _rank(
            [series for series, state, doubt in states if state == expected or doubt]
        )
        doubts = (doubt for series, _, doubt in states if doubt and series in candidates)
        selections[name] = Selection(candidates, next(doubts, ""))
    return selections


def _rank(volumes: list[Series]) -> list[Series]:
    """Drop perfusion phases, unnamed auxiliary scans and in-phase images, if others remain."""
    volumes = prefer(volumes, lambda series: not series.is_timed or series.phase[1] == 1)
    volumes = prefer(volumes, lambda series: not series.details.is_derived)
    volumes = prefer(volumes, lambda series: get_description(series).weighting != "unknown")
    return prefer(volumes, lambda series: get_dixon_component(series) != "in-phase")


def _classify_contrast(series: Series, t1_volumes: Sequence[Series]) -> tuple[bool, str]:
    """Return whether `series` is enhanced, and the conflicting evidence if there is any."""
    tagged = series.mr_parameters.has_contrast_agent
    described = get_description(series).is_enhanced
    timed = is_after_injection(series)
    if timed is not None:
        return timed, "" if described in (None, timed) else _format_conflict("StartTime")
    enhanced = [other for other in t1_volumes if get_description(other).is_enhanced]
    if tagged and described is False and any(is_acquired_before(series, e) for e in enhanced):
        return False, ""  # the scanner copied the agent into each series of the study
    if tagged is not None:
        return tagged, "" if described in (None, tagged) else _format_conflict("Agent")
    if described is not None:
        return described, ""
    enhanced += [other for other in t1_volumes if other.mr_parameters.has_contrast_agent]
    if any(is_acquired_before(other, series) for other in enhanced if _is_enhanced(other)):
        return True, "it states no contrast agent, but was acquired after an enhanced series"
    return False, ""


def _is_enhanced(series: Series) -> bool:
    return is_after_injection(series) is not False


def _format_conflict(attribute: str) -> str:
    return f"ContrastBolus{attribute} contradicts the description"
