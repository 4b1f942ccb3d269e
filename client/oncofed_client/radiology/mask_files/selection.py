"""Which of a file's named segments or structures make up the mask."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from oncofed_client.findings import Finding, UnusableImageError

_MAX_LISTED = 12
_SURROUNDING_NAME = re.compile(
    r"(whole ?)?body( contour| outline)?|external( contour)?|skin|outer contour|patient( outline)?"
    r"|background|(treatment )?table|.*couch.*"
)
_SIDE_WORDS = frozenset({"l", "r", "lt", "rt", "left", "right"})


@dataclass(frozen=True)
class Segment:
    number: int
    name: str
    is_non_target: bool = False  # the header types it as the body's outline, equipment or a dose

    @property
    def words(self) -> list[str]:
        return re.findall(r"[^\W\d_]+", self.name.casefold())


def select_segments(
    segments: Sequence[Segment], selector: str
) -> tuple[list[Segment], list[Finding]]:
    """Return the segments that `selector` names: names or numbers, joined by "+".

    An empty selector gives all except the body's outline and the equipment, whose union with an
    organ or a lesion would be the whole scan.
    """
    if not segments:
        raise UnusableImageError("it has no segment or closed contour")
    if selector:
        if selected := match_segments(segments, selector):
            return selected, []
        raise UnusableImageError(f"it has no segment #{selector}, only {_list_names(segments)}")
    omitted = [
        own
        for own in segments
        if own.is_non_target or _SURROUNDING_NAME.fullmatch(" ".join(own.words))
    ]
    selected = [own for own in segments if own not in omitted]
    if not selected:
        raise UnusableImageError(
            f"it outlines no organ or lesion, only {_list_names(omitted)}. {_advise(omitted)}"
        )
    text = f"{_list_names(omitted)} not included in the mask"
    return selected, [Finding("omitted segments", text, holds=False)] if omitted else []


def match_segments(segments: Sequence[Segment], selector: str) -> list[Segment]:
    """Return an empty list unless every part of `selector` matches."""

    def match_one(text: str) -> list[Segment]:
        by_name = [own for own in segments if own.name.casefold() == text.strip().casefold()]
        return by_name or [own for own in segments if str(own.number) == text.strip()]

    if whole := match_one(selector):  # a name such as "PTV+5"
        return whole
    parts = [match_one(part) for part in selector.split("+")]
    return [own for part in parts for own in part] if all(parts) else []


def check_one_kind(segments: Sequence[Segment]) -> list[Finding]:
    """Hold back a union whose names differ in more than a side or a number.

    A treatment plan outlines the tumor, its margins and the organs at risk in one file.
    """
    kinds = {tuple(word for word in own.words if word not in _SIDE_WORDS) for own in segments}
    if len(kinds) == 1:
        return []
    text = f"the union of {_list_names(segments)} was used. {_advise(segments)}"
    return [Finding("several structures", text)]


def _advise(segments: Sequence[Segment]) -> str:
    example = segments[0].name or segments[0].number
    return f"Add a name to the path to select it, as in PATH#{example}, or several joined by +"


def _list_names(segments: Sequence[Segment]) -> str:
    names = ", ".join(f"'{own.name}' ({own.number})" for own in segments[:_MAX_LISTED])
    more = len(segments) - _MAX_LISTED
    return f"{names} and {more} more" if more > 0 else names
