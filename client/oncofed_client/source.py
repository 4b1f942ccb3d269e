"""Where a case's images are, as its manifest row says."""

import os
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Self

MPP_RANGE = (0.05, 100)


@dataclass(frozen=True)
class Location:
    path: Path
    series: str = ""  # which one, of a folder that has several
    text: str = field(default="", compare=False, repr=False)  # as the user wrote it

    @classmethod
    def of(cls, text: str, folder: Path) -> Self:
        """Parse PATH or PATH#SERIES, relative to `folder`.

        A backslash is a Windows separator, unless the path exists with a literal backslash.
        """
        literal = cls._parse(text, folder)
        if "\\" not in text or literal.exists():
            return literal
        return replace(cls._parse(text.replace("\\", "/"), folder), text=text)

    @classmethod
    def _parse(cls, text: str, directory: Path) -> Self:
        whole = cls(directory.absolute() / text, text=text)
        path, mark, series = text.rpartition("#")
        if whole.exists() or not mark or "/" in series or "\\" in series:
            return whole
        return cls(directory.absolute() / path, series.strip(), text)

    def exists(self) -> bool:
        return os.path.exists(self.path)  # noqa: PTH110  (Path raises on long names)


@dataclass(frozen=True)
class Source:
    images: dict[str, Location]  # by the task's sequence
    mask: Location | None = None
    point_mm: tuple[float, ...] | None = None  # LPS
    patient_id: str = field(default="", repr=False)

    # For slides and patches.
    annotation: Location | None = None
    tumour_groups: tuple[str, ...] = ()
    normal_groups: tuple[str, ...] = ()
    mpp: float | None = None  # micrometres per pixel
    label: int | None = None  # which its outlines must agree with
    jpeg_quality: int | None = None  # to which a simulation degrades it
