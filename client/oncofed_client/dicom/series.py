"""Sorting frames into series, each of which is one volume or says why it is none."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np

from oncofed_client.dicom.acquisition import MrParameters, unwrap_times
from oncofed_client.dicom.frames import Details, Frame, Header
from oncofed_common.arrays import Doubles
from oncofed_common.hashing import digest

SAME_POSITION_MM = 0.05
SINGLE_SLICE = "a single slice"
_SAME_PLANE = 1e-3  # in direction cosines, and in mm of pixel spacing


@dataclass(frozen=True, eq=False)
class Series:
    frames: tuple[Frame, ...]  # ordered along the slices' normal
    duplicates: tuple[Frame, ...] = ()  # further frames at a position that is taken
    phase: tuple[int, int] = (1, 1)  # this volume's number, of how many in the DICOM series
    is_timed: bool = False  # those volumes differ in time alone, not in echo, image type or b-value
    has_b_values: bool = False  # one of those volumes is diffusion-weighted
    problem: str = ""  # why it is not a volume

    @property
    def header(self) -> Header:
        return self.frames[0].header

    @property
    def details(self) -> Details:
        return self.frames[0].details

    @property
    def mr_parameters(self) -> MrParameters:
        return self.frames[0].mr_parameters

    @cached_property
    def time_seconds(self) -> float | None:
        """When the acquisition started, in seconds since midnight."""
        times = unwrap_times(frame.time_seconds for frame in self.frames)
        return min(times) if times else None

    @cached_property
    def id(self) -> str:
        """Short, and the same wherever the files are put."""
        plane = np.round(self.frames[0].orientation + self.frames[0].spacing_mm, 2) + 0.0
        fields = (*self.header, self.details.description, plane.tolist(), self.phase)
        return digest(*map(str, fields)).hex()[:8]

    @property
    def description(self) -> str:
        kind = "phase" if self.is_timed else "part"
        phase = " [{} {} of {}]".format(kind, *self.phase) if self.phase[1] > 1 else ""
        return f"{self.details.description}{phase}".strip()

    @property
    def slice_gap_mm(self) -> float:
        return float(np.median(np.diff(depths_mm(self.frames))))

    def __str__(self) -> str:
        number, modality = self.header.series_number or "?", self.header.modality
        size = self.problem or f"{len(self.frames)} slices {self.slice_gap_mm:.3g} mm apart"
        return f"#{self.id} ({modality} series {number}, '{self.description}', {size})"


def axes(frame: Frame) -> Doubles:
    """Columns: along a row, down a column and the normal, as the nearest exact rotation."""
    along, down = np.reshape(frame.orientation, (2, 3))
    left, _, right = np.linalg.svd(np.column_stack([along, down, np.cross(along, down)]))
    rotation: Doubles = left @ right
    return rotation


def depths_mm(frames: Iterable[Frame]) -> Doubles:
    first, *_ = frames = list(frames)
    depths: Doubles = np.array([frame.position_mm for frame in frames]) @ axes(first)[:, 2]
    return depths


def sort_into_series(frames: Iterable[Frame]) -> list[Series]:
    groups: defaultdict[tuple[object, ...], list[Frame]] = defaultdict(list)
    for frame in frames:
        # An anonymiser may blank every UID, which leaves the folder and the description.
        blank = not frame.header.series_uid and (Path(frame.path).parent, frame.details.description)
        groups[frame.header._replace(frame_of_reference=""), blank].append(frame)
    return [
        series
        for group in groups.values()
        for subgroup in _split_by_frame_of_reference(group)
        for series in _series_of(subgroup)
    ]


def _split_by_frame_of_reference(frames: list[Frame]) -> list[list[Frame]]:
    """Group by Frame of Reference UID, unless a de-identifier generated one for each slice."""
    groups = _group_frames(frames, lambda frame: frame.header.frame_of_reference)
    if len(groups) == 1 or any(len({f.position_mm for f in group}) > 1 for group in groups):
        return groups
    header = frames[0].header._replace(frame_of_reference="")
    return [[frame._replace(header=header) for frame in frames]]


def _group_frames(frames: list[Frame], get_key: Callable[[Frame], object]) -> list[list[Frame]]:
    """Group by key, preserving the order of first occurrence."""
    groups = defaultdict(list)
    for frame in frames:
        groups[get_key(frame)].append(frame)
    return list(groups.values())


def _series_of(frames: list[Frame]) -> Iterator[Series]:
    if problem := frames[0].header.problem or max(frame.error for frame in frames):
        yield Series(tuple(frames), problem=problem)
        return
    planes = np.array([frame.orientation + frame.spacing_mm for frame in frames])
    left = np.ones(len(frames), bool)
    while left.any():
        parallel = left & (abs(planes - planes[left.argmax()]).max(axis=1) < _SAME_PLANE)
        left &= ~parallel
        volumes = _volumes([frames[i] for i in np.flatnonzero(parallel)])
        has_b_values = any(volume.mr_parameters.b_value for volume in volumes)
        contrast_count = len({_get_contrast_key(volume.frames[0]) for volume in volumes})
        for number, volume in enumerate(volumes, start=1):
            yield replace(
                volume,
                phase=(number, len(volumes)),
                is_timed=contrast_count == 1 and not has_b_values,
                has_b_values=has_b_values,
                problem=volume.problem or _geometry_problem(volume),
            )


def _geometry_problem(series: Series) -> str:
    stated = np.reshape(series.frames[0].orientation, (2, 3))
    if abs(stated @ stated.T - np.eye(2)).max() > 0.01:
        return "stated with an impossible orientation"
    return SINGLE_SLICE if len(series.frames) < 2 else ""


def _volumes(frames: list[Frame]) -> list[Series]:
    """One for each time that the positions repeat, as in a dynamic or multi-echo series."""
    originals: dict[object, Frame] = {}
    copies = []
    for frame in frames:
        identity = frame._replace(path="") if frame.instance_uid else frame
        if originals.setdefault(identity, frame) is not frame:
            copies.append(frame)
    stacks = _by_position(list(originals.values()))
    repeats = Counter(map(len, stacks)).most_common(1)[0][0]
    ordered = [frame for stack in stacks for frame in stack]
    if repeats > 1:
        if volumes := _split_by_attributes(ordered, repeats):
            return _sort_volumes(volumes)
        if any(len(stack) != repeats for stack in stacks):
            problem = "several volumes whose slices cannot be told apart"
            return [Series(tuple(ordered), problem=problem)]
        if all(map(_is_strictly_ordered, stacks)):
            return [Series(part) for part in zip(*stacks, strict=True)]
    # File names never define phases. Quality control compares the duplicates' pixels.
    duplicates = (*copies, *(frame for stack in stacks for frame in stack[1:]))
    return [Series(tuple(stack[0] for stack in stacks), duplicates)]


def _get_contrast_key(frame: Frame) -> tuple[float | str, ...]:
    """Return the parameters that change image contrast, and so are constant in a dynamic series."""
    parameters = frame.mr_parameters
    return (
        *frame.variant[:2],
        parameters.b_value,
        parameters.inversion_time_ms,
        round(parameters.flip_angle_degrees),
    )


def _split_by_attributes(frames: list[Frame], volume_count: int) -> list[Series]:
    """Split by the first key that yields `volume_count` volumes with no repeated position."""
    key_functions: list[Callable[[Frame], object]] = [
        lambda frame: frame.variant[:1],
        lambda frame: frame.variant[:2],
        _get_contrast_key,
        lambda frame: (_get_contrast_key(frame), frame.variant[2]),
        lambda frame: (_get_contrast_key(frame), frame.time_seconds),
        lambda frame: (_get_contrast_key(frame), frame.variant[2:]),
        lambda frame: (_get_contrast_key(frame), frame.order[0]),
    ]
    for get_key in key_functions:
        parts = _group_frames(frames, get_key)
        if len(parts) == volume_count and all(len(_by_position(p)) == len(p) for p in parts):
            return [Series(tuple(part)) for part in parts]
    return []


def _sort_volumes(volumes: list[Series]) -> list[Series]:
    keys = _get_sort_keys([volume.frames[0] for volume in volumes], volumes)
    return [volumes[index] for index in sorted(range(len(volumes)), key=keys.__getitem__)]


def _get_sort_keys(frames: list[Frame], timed: list[Frame] | list[Series]) -> list[tuple[Any, ...]]:
    """Return keys that order by contrast, acquisition time, and then the scanner's counters."""
    times = unwrap_times(item.time_seconds for item in timed) or [0] * len(frames)
    return [
        (_get_contrast_key(frame), time, frame.variant[2:], frame.order, frame.number)
        for frame, time in zip(frames, times, strict=True)
    ]


def _is_strictly_ordered(stack: list[Frame]) -> bool:
    return len(set(_get_sort_keys(stack, stack))) == len(stack)


def _sort_stack(stack: list[Frame]) -> list[Frame]:
    if len(stack) == 1:
        return stack
    keys = _get_sort_keys(stack, stack)
    return [stack[i] for i in sorted(range(len(stack)), key=lambda i: (keys[i], stack[i].path))]


def _by_position(frames: list[Frame]) -> list[list[Frame]]:
    depths = depths_mm(frames)
    order = np.argsort(depths, kind="stable")
    starts = np.flatnonzero(np.diff(depths[order], prepend=-np.inf) > SAME_POSITION_MM)
    return [
        _sort_stack([frames[i] for i in order[start:end]])
        for start, end in pairwise([*starts, len(frames)])
    ]
