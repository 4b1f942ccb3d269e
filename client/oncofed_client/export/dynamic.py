"""Selecting the pre-contrast and first post-contrast phases of a dynamic MRI acquisition.

The phases can be volumes of one DICOM series (Philips, Canon), one series each (Siemens), or a
mask series followed by others (GE). A `Protocol` holds them in temporal order in each case.
"""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from oncofed_client.dicom.acquisition import unwrap_times
from oncofed_client.dicom.series import Series
from oncofed_client.export.selection import Selection, prefer
from oncofed_client.export.weighting import (
    classify_weighting,
    get_description,
    get_dixon_component,
    is_acquired_before,
    is_after_injection,
)

DYNAMIC_SEQUENCES = ("pre", "post")
_MAX_PLANE_DIFFERENCE = 0.1  # in direction cosines, and in mm of pixel spacing
_MAX_OFFSET_MM = 30  # separates unilateral scans of the left and right breast
_MAX_ECHO_TIME_DIFFERENCE = 0.2  # relative

type Protocol = list[Series]
type Phases = tuple[Selection, Selection]  # pre, post


def select_dynamic_sequences(volumes: Sequence[Series]) -> dict[str, Selection]:
    protocols = group_protocols(volumes)
    eligible = [series for protocol in protocols for series in protocol]
    protocols = prefer(protocols, _has_injection_evidence)
    protocols = prefer(protocols, _is_dynamic)
    protocols = prefer(protocols, lambda protocol: any(map(_is_described_as_dynamic, protocol)))
    protocols = prefer(protocols, lambda protocol: not protocol[0].details.is_derived)
    protocols = prefer(protocols, lambda protocol: get_dixon_component(protocol[0]) != "in-phase")
    pairs = [_select_phases(p, eligible) for p in protocols if _has_injection_evidence(p)]
    if not pairs:
        pairs = [_select_without_post(eligible)]
    return {
        name: _merge([pair[index] for pair in pairs])
        for index, name in enumerate(DYNAMIC_SEQUENCES)
    }


def group_protocols(volumes: Sequence[Series]) -> list[Protocol]:
    """Group the possibly T1-weighted volumes that repeat one acquisition, in temporal order."""
    protocols: list[Protocol] = []
    for series in volumes:
        if classify_weighting(series) not in ("t1", "unknown"):
            continue
        for protocol in protocols:
            if _is_same_protocol(protocol[0], series):
                protocol.append(series)
                break
        else:
            protocols.append([series])
    return [_sort_phases(protocol) for protocol in protocols]


def get_phase_number(series: Series, volumes: Sequence[Series]) -> int | None:
    """Return the phase within its DICOM series or, with one series per phase, its protocol."""
    if _is_multiphase(series):
        return series.phase[0]
    for protocol in group_protocols(volumes):
        if len(protocol) > 1 and series in protocol and not any(map(_is_multiphase, protocol)):
            return protocol.index(series) + 1
    return None


def _is_multiphase(series: Series) -> bool:
    return series.is_timed and series.phase[1] > 1


def _is_same_protocol(first: Series, second: Series) -> bool:
    return (
        get_description(first).stem == get_description(second).stem
        and first.details.is_derived == second.details.is_derived
        and _is_comparable(first, second)
        # Parts of one series that differ in more than time, such as two echoes.
        and (
            first.header != second.header
            or first.frames[0].variant[:2] == second.frames[0].variant[:2]
        )
    )


def _is_comparable(first: Series, second: Series) -> bool:
    """Return whether geometry and pulse sequence agree, so that a difference is enhancement."""
    planes = [(*s.frames[0].orientation, *s.frames[0].spacing_mm) for s in (first, second)]
    centers = [np.mean([f.position_mm for f in s.frames], axis=0) for s in (first, second)]
    one = first.mr_parameters
    other = second.mr_parameters
    return bool(
        first.header.shape == second.header.shape
        and np.allclose(planes[0], planes[1], rtol=0, atol=_MAX_PLANE_DIFFERENCE)
        and np.linalg.norm(centers[0] - centers[1]) <= _MAX_OFFSET_MM
        and np.isclose(first.slice_gap_mm, second.slice_gap_mm, rtol=0.05)
        and np.isclose(one.echo_time_ms, other.echo_time_ms, rtol=_MAX_ECHO_TIME_DIFFERENCE)
        and np.isclose(one.flip_angle_degrees, other.flip_angle_degrees, atol=1)
        and one.scanning_sequence == other.scanning_sequence
        and get_dixon_component(first) == get_dixon_component(second)
    )


def _get_order_keys(protocol: Protocol) -> list[tuple[float, ...]]:
    """Return keys from times and phase labels. GE can give all phases one AcquisitionTime."""
    times = unwrap_times(series.time_seconds for series in protocol) or [0] * len(protocol)
    return [
        (
            time,
            {False: 0, None: 1, True: 2}[get_description(series).is_enhanced],
            get_description(series).post_number or 0,
            float(series.frames[0].variant[2]),  # temporal position
            series.phase[0],
            series.frames[0].order[0],  # trigger time
        )
        for series, time in zip(protocol, times, strict=True)
    ]


def _sort_phases(protocol: Protocol) -> Protocol:
    keys = _get_order_keys(protocol)
    numbers = [series.header.series_number.zfill(12) for series in protocol]
    return [protocol[i] for i in sorted(range(len(protocol)), key=lambda i: (keys[i], numbers[i]))]


def _get_contrast_states(protocol: Sequence[Series]) -> list[bool | None]:
    """Return whether each phase is enhanced, or None where there is no evidence."""
    agents = [bool(series.mr_parameters.has_contrast_agent) for series in protocol]
    if len(set(agents)) > 1 and agents == sorted(agents):
        return list(agents)
    states = [get_description(series).is_enhanced for series in protocol]
    # Scanners write the agent into all phases of a dynamic acquisition, including the first.
    if states == [None]:
        return [protocol[0].mr_parameters.has_contrast_agent]
    return states


def _is_enhanced(series: Series) -> bool | None:
    return _get_contrast_states([series])[0]


def _is_described_as_dynamic(series: Series) -> bool:
    description = get_description(series)
    return description.is_dynamic or bool(description.post_number) or _is_multiphase(series)


def _has_injection_evidence(protocol: Protocol) -> bool:
    states = _get_contrast_states(protocol)
    return True in states or (len(protocol) > 1 and None in states)


def _is_dynamic(protocol: Protocol) -> bool:
    states = _get_contrast_states(protocol)
    return (
        len(protocol) > 2
        or (True in states and states[0] is not True)
        or any(map(_is_described_as_dynamic, protocol))
    )


def _select_phases(protocol: Protocol, eligible: Sequence[Series]) -> Phases:
    indices = _find_first_post(protocol)
    post = [protocol[index] for index in indices]
    pre = [protocol[index - 1] for index in indices if index > 0]
    pre_doubt = ""
    post_doubt = _find_post_doubt(protocol, indices[0])
    if indices[0] == 0:
        outside = _find_pre_outside(protocol, eligible)
        pre = [*outside.candidates, *pre]
        pre_doubt = outside.doubt
    if len(pre) == len(post) == 1:
        # An earlier post-contrast phase can have an unrelated description.
        post += [
            series
            for series in eligible
            if is_acquired_before(pre[0], series)
            and is_acquired_before(series, post[0])
            and _is_enhanced(series) is not False
            and not series.details.is_derived
            and not _is_described_as_dynamic(post[0])
        ]
    if len(indices) == 1 and not post_doubt and indices[0] == 1 and _may_lack_pre(protocol):
        earlier = [s for s in _find_earlier(protocol, eligible) if _is_labeled_pre(s, protocol)]
        if earlier:
            return Selection([*earlier, protocol[0]]), Selection(protocol[:2])
    return Selection(pre, pre_doubt), Selection(post, post_doubt)


def _find_first_post(protocol: Protocol) -> list[int]:
    """Return the indices of the phases that could be the first after the injection."""
    timed = [is_after_injection(series) for series in protocol]
    if timed[0] is False and True in timed:
        return [timed.index(True)]
    states = _get_contrast_states(protocol)
    start = max((index + 1 for index, state in enumerate(states) if state is False), default=0)
    end = states.index(True) if True in states else len(states)
    if start > end or start == len(states):  # an unenhanced phase is the last, or follows contrast
        return list(range(len(states)))
    if end < len(states) and get_description(protocol[end]).post_number == 1:
        start = end
    if start == end:
        return _include_next_phase(protocol, end)
    if start == 0:
        pre_count, _ = get_description(protocol[0]).phase_counts or (1, 0)
        return _include_next_phase(protocol, min(pre_count, len(protocol) - 1))
    return [start, start + 1] if start + 1 < len(states) else [start]


def _include_next_phase(protocol: Protocol, index: int) -> list[int]:
    """Add the next index if `index` starts a multiphase series, which may begin with a mask."""
    starts_series = _is_multiphase(protocol[index]) and protocol[index].phase[0] == 1
    return [index, index + 1] if starts_series and index + 1 < len(protocol) else [index]


def _find_post_doubt(protocol: Protocol, index: int) -> str:
    keys = _get_order_keys(protocol)
    if any(first == second for first, second in pairwise(keys[max(index - 1, 0) : index + 2])):
        return "the phases have no distinct acquisition times"
    if (get_description(protocol[index]).post_number or 1) > 1 and (
        index == 0 or get_description(protocol[index - 1]).post_number is None
    ):
        return "the first post-contrast phase is missing"
    counts = get_description(protocol[index]).phase_counts
    if counts and len(protocol) > sum(counts):
        return f"{len(protocol)} phases were found, but the description states {sum(counts)}"
    if not _is_dynamic(protocol) and not any(map(_is_enhanced, protocol)):
        return "nothing shows that contrast was injected between these series"
    return ""


def _may_lack_pre(protocol: Protocol) -> bool:
    """Return whether only its position suggests that the first phase is unenhanced."""
    return _get_contrast_states(protocol)[:2] == [None, None] and (
        is_after_injection(protocol[0]) is not False
    )


def _is_labeled_pre(series: Series, protocol: Protocol) -> bool:
    return _is_enhanced(series) is False and _is_comparable(series, protocol[0])


def _find_earlier(protocol: Protocol, eligible: Sequence[Series]) -> list[Series]:
    """Return the volumes outside `protocol` that are not known to be acquired after its start."""
    return [s for s in eligible if s not in protocol and not is_acquired_before(protocol[0], s)]


def _find_pre_outside(protocol: Protocol, eligible: Sequence[Series]) -> Selection:
    earlier = [s for s in _find_earlier(protocol, eligible) if _is_enhanced(s) is not True]
    if labeled := [series for series in earlier if _is_labeled_pre(series, protocol)]:
        return Selection(labeled)
    if comparable := [series for series in earlier if _is_comparable(series, protocol[0])]:
        return Selection(comparable, "nothing shows that it belongs to the dynamic acquisition")
    if earlier:
        return Selection(earlier, "its geometry or pulse sequence differs from post's")
    if len(protocol) > 1 and get_description(protocol[0]).post_number == 1:
        return Selection(protocol[:1], "no series precedes it, so phase 1 may be the mask")
    return Selection()


def _select_without_post(eligible: Sequence[Series]) -> Phases:
    pre = [series for series in eligible if _is_enhanced(series) is False]
    unlabeled = [series for series in eligible if series not in pre]
    if not pre and len(unlabeled) < 2:
        return Selection(), Selection()
    doubt = "neither the tags nor the description show whether it is enhanced"
    post = [s for s in unlabeled if not any(is_acquired_before(s, other) for other in pre)]
    return Selection(pre) if pre else Selection(unlabeled, doubt), Selection(post, doubt)


def _merge(selections: Sequence[Selection]) -> Selection:
    candidates: list[Series] = []
    for selection in selections:
        candidates += [series for series in selection.candidates if series not in candidates]
    return Selection(candidates, max(selection.doubt for selection in selections))
