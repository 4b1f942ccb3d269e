"""The series in a folder tree, and the one that a manifest's cell means."""

import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Self

from oncofed_client.dicom.frames import Frame, read_frames
from oncofed_client.dicom.series import SINGLE_SLICE, Series, sort_into_series
from oncofed_client.findings import UnusableImageError

MAX_FILES = 2_000_000
_MAX_NAMED = 12
_KEPT_LISTINGS = 4
_HEADER_BYTES = 2**16
_KEYWORD_BY_HEADER_FIELD = {
    "patient_id": "PatientID",
    "study_uid": "StudyInstanceUID",
    "series_uid": "SeriesInstanceUID",
    "series_number": "SeriesNumber",
    "frame_of_reference": "FrameOfReferenceUID",
    "shape": "Rows or Columns",
}


@dataclass(frozen=True)
class Damage:
    """The files of one folder that cannot be read."""

    files: list[Path]

    @cached_property
    def uids(self) -> set[bytes]:
        """All that looks like one in what is left of their headers."""
        found: set[bytes] = set()
        for path in self.files:
            with suppress(OSError), path.open("rb") as file:
                found.update(re.findall(rb"[0-9.]+", file.read(_HEADER_BYTES)))
        return found


@dataclass(frozen=True)
class Listing:
    series: list[Series]
    damaged: list[str]
    stray_files: int

    @classmethod
    def of(cls, files: Iterable[tuple[str, list[Frame] | None]]) -> Self:
        """From each path with what `read_frames` made of it."""
        frames: list[Frame] = []
        damaged, stray_files = [], 0
        seen: dict[object, object] = {}

        def shared[T](value: T) -> T:
            """One copy of what repeats in every file, or a large export would fill the memory."""
            return seen.setdefault(value, value)  # type: ignore[return-value]

        for path, found in files:
            if found is None:
                damaged.append(path)
            stray_files += found == []
            frames += [
                frame._replace(
                    header=shared(frame.header),
                    details=shared(frame.details),
                    orientation=shared(frame.orientation),
                    variant=shared(frame.variant),
                    mr_parameters=shared(frame.mr_parameters),
                )
                for frame in found or ()
            ]
        return cls(sort_into_series(frames), damaged, stray_files)

    @cached_property
    def by_selector(self) -> dict[str, list[Series]]:
        """By id, UID and number. The empty selector has them all."""
        named = defaultdict(list)
        for series in self.series:
            for selector in {"", series.id, series.header.series_uid, series.header.series_number}:
                named[selector].append(series)
        return named

    @cached_property
    def by_file(self) -> dict[str, Series]:
        """The first series that has a frame in each."""
        return {frame.path: series for series in reversed(self.series) for frame in series.frames}

    @cached_property
    def damage_by_folder(self) -> dict[Path, Damage]:
        files = defaultdict(list)
        for path in map(Path, self.damaged):
            files[path.parent].append(path)
        return {folder: Damage(own) for folder, own in files.items()}


class Listings:
    """Lists a folder once for all the cases that share it. It keeps the largest few, which cost
    most to list again."""

    def __init__(self) -> None:
        self._kept: dict[Path, Listing] = {}

    def __call__(self, path: Path) -> Listing:
        if path not in self._kept:
            if len(self._kept) >= _KEPT_LISTINGS:
                del self._kept[min(self._kept, key=lambda kept: len(self._kept[kept].series))]
            self._kept[path] = list_series(path)
        return self._kept[path]

    def clear(self) -> None:
        self._kept.clear()


def files_under(folder: Path) -> list[str]:
    files = []
    for path in _walk(folder):
        files.append(path)
        if len(files) > MAX_FILES:
            raise UnusableImageError(f"the folder holds over {MAX_FILES:,} files; take it in parts")
    return sorted(files)


def list_series(path: Path) -> Listing:
    files = files_under(path) if path.is_dir() else [str(path)]
    return Listing.of((file, read_frames(file)) for file in files)


def choose_series(listing: Listing, selector: str, modality: str | None) -> Series:
    """The only volume that fits. `selector` is a series' id, UID or number, or nothing."""
    named = listing.by_selector.get(selector.lower(), [])
    volumes = [series for series in named if not series.problem]
    fitting = [series for series in volumes if modality in (None, series.header.modality)]
    if len(fitting) == 1:
        return fitting[0]
    if fitting:
        raise UnusableImageError(
            f"{len(fitting)} series could be meant: {name_series(fitting)}. "
            f"Which one? Add its id to the path, as in PATH#{fitting[0].id}"
        )
    if volumes:
        raise UnusableImageError(
            f"wrong modality: the task takes {modality}, and this is {name_series(volumes)}"
        )
    if keywords := _find_differing_keywords(named):
        raise UnusableImageError(
            f"its {len(named)} slices form no volume, because they differ in "
            f"{' and '.join(keywords)}. Export the series again with consistent values"
        )
    if listing.series:
        what = "volume" if named else f"series #{selector}"
        raise UnusableImageError(f"it has no {what}, only {name_series(named or listing.series)}")
    if listing.damaged:
        raise UnusableImageError("the file is damaged or unreadable")
    raise UnusableImageError("it holds no DICOM")


def name_series(series: Sequence[Series]) -> str:
    more = f", and {len(series) - _MAX_NAMED} more" if len(series) > _MAX_NAMED else ""
    return ", ".join(map(str, series[:_MAX_NAMED])) + more


def _find_differing_keywords(series: list[Series]) -> list[str]:
    """Return the attributes that separate `series`, if all of them are single slices."""
    if any(one.problem != SINGLE_SLICE for one in series):
        return []
    keywords = [
        keyword
        for field, keyword in _KEYWORD_BY_HEADER_FIELD.items()
        if len({getattr(one.header, field) for one in series}) > 1
    ]
    if len(series) > 1 and not keywords:
        return ["ImageOrientationPatient, PixelSpacing or directory"]
    return keywords


def _walk(folder: Path) -> Iterator[str]:
    """Follows links to folders, each once. Pipes and devices are left out, as they would block."""
    visited = set()
    unreadable: list[OSError] = []
    for parent, folders, names in os.walk(folder, onerror=unreadable.append, followlinks=True):
        folders.sort()
        if (real := os.path.realpath(parent)) in visited:
            folders.clear()
            continue
        visited.add(real)
        yield from filter(os.path.isfile, (f"{parent}{os.sep}{name}" for name in names))
    yield from (error.filename for error in unreadable)  # which then count as damaged
