"""The text of a --series option."""

import re
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Self

from oncofed_client.dicom.series import Series

_PHASE_SUFFIX = re.compile(r"\s*\[phase ([0-9]{1,6})\]?$")


@dataclass(frozen=True)
class SeriesPattern:
    """TEXT with `*` and `?` wildcards, optional `^` and `$` anchors and an optional `[phase N]`."""

    source: str
    text: str
    phase_number: int | None

    @classmethod
    def from_text(cls, source: str) -> Self:
        phase = _PHASE_SUFFIX.search(source)
        if phase is None:
            return cls(source, source, None)
        return cls(source, source[: phase.start()], int(phase[1]))

    def matches_description(self, series: Series, *, exactly: bool = False) -> bool:
        """Match the description, with or without its "[phase 2 of 3]" suffix."""
        prefix = "" if exactly or self.text.startswith("^") else "*"
        suffix = "" if exactly or self.text.endswith("$") else "*"
        body = self.text.removeprefix("^").removesuffix("$").replace("[", "[[]")  # a literal "["
        return any(
            fnmatchcase(description.casefold(), f"{prefix}{body}{suffix}")
            for description in (series.description, series.details.description)
        )
