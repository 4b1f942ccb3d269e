"""The one rule that selects series for the whole cohort. It never breaks a tie by itself."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from oncofed_client.dicom.series import Series
from oncofed_client.export.dynamic import (
    DYNAMIC_SEQUENCES,
    get_phase_number,
    select_dynamic_sequences,
)
from oncofed_client.export.patterns import SeriesPattern
from oncofed_client.export.selection import Selection, prefer
from oncofed_client.export.sequences import select_structural_sequences
from oncofed_client.export.studies import ImagingStudy
from oncofed_client.export.weighting import classify_weighting
from oncofed_common.errors import InputError
from oncofed_common.tasks import Task

_PREFERENCES = ("thinnest", "earliest", "latest")
_ANY_VOLUME = Task(recipe="", modality="CT or MR", defaults={})


@dataclass(frozen=True)
class Rule:
    task: Task
    patterns: dict[str, list[SeriesPattern]]  # by sequence
    preferences: frozenset[str]

    @classmethod
    def of(cls, task: Task | None, patterns: Sequence[str], preferences: Sequence[str]) -> Self:
        task = task or _ANY_VOLUME
        by_sequence: dict[str, list[SeriesPattern]] = {}
        for pattern in patterns:
            sequence, equals, text = (part.strip() for part in pattern.casefold().partition("="))
            if not equals:
                sequence, text = "image", sequence
            if sequence not in task.sequences:
                form = "TEXT" if len(task.sequences) == 1 else f"{'|'.join(task.sequences)}=TEXT"
                raise InputError(f"--series {pattern} is refused. For this task, write {form}.")
            by_sequence.setdefault(sequence, []).append(SeriesPattern.from_text(text))
        preferred = frozenset(map(str.casefold, preferences))
        if preferred - set(_PREFERENCES) or preferred >= {"earliest", "latest"}:
            raise InputError("--prefer takes thinnest, and one of earliest and latest.")
        return cls(task, by_sequence, preferred)

    def candidates(self, study: ImagingStudy) -> dict[str, Selection]:
        """For each sequence that has any. Empty if the study cannot serve the task."""
        volumes = self.get_volumes(study)
        explicit = {name: self._select_by_pattern(name, volumes) for name in self.patterns}
        taken = [s.candidates[0] for s in explicit.values() if len(s.candidates) == 1]
        # A phase is identified by its position among all phases, including those taken.
        is_dynamic = self.task.sequences == DYNAMIC_SEQUENCES
        automatic = self._select_automatically([s for s in volumes if is_dynamic or s not in taken])
        selections = {}
        for name in self.task.sequences:
            if name in explicit:
                selections[name] = explicit[name]
            else:
                remaining = [s for s in automatic[name].candidates if s not in taken]
                selections[name] = Selection(
                    self._apply_preferences(remaining), automatic[name].doubt
                )
        found = {name: selection for name, selection in selections.items() if selection.candidates}
        for name, selection in found.items():
            twins = [n for n in found if n != name and found[n].candidates == selection.candidates]
            if twins and not selection.is_ambiguous:
                found[name] = Selection(selection.candidates, f"it is also selected as {twins[0]}")
        return found if found.keys() & set(self.task.anchors) else {}

    def get_volumes(self, study: ImagingStudy) -> list[Series]:
        modalities = self.task.modality.split(" or ")
        return [s for s in study.series if not s.problem and s.header.modality in modalities]

    def preferred(self, studies: list[ImagingStudy]) -> list[ImagingStudy]:
        dates = [study.date for study in studies]
        if not (self.preferences - {"thinnest"}) or not all(dates):
            return studies
        date = min(dates) if "earliest" in self.preferences else max(dates)
        return [study for study in studies if study.date == date]

    def __str__(self) -> str:
        steps = [f"{self.task.modality} volumes"]
        for name in self.task.sequences:
            if name in self.patterns:
                texts = (repr(pattern.source) for pattern in self.patterns[name])
                steps.append(f"{name} described as {' or '.join(texts)}")
        if usual := [n for n in self.task.sequences if n not in (*self.patterns, "image")]:
            steps.append(f"{', '.join(usual)} by their tags, times and descriptions")
        steps.append("originals before reformats")
        steps += [
            f"the {word} {'slices' if word == 'thinnest' else 'study'}"
            for word in _PREFERENCES
            if word in self.preferences
        ]
        return "; ".join(steps)

    def _select_automatically(self, volumes: Sequence[Series]) -> dict[str, Selection]:
        if self.task.sequences == DYNAMIC_SEQUENCES:
            return select_dynamic_sequences(volumes)
        if len(self.task.sequences) > 1:
            return select_structural_sequences(volumes)
        return {self.task.sequences[0]: Selection(volumes)}

    def _select_by_pattern(self, sequence: str, volumes: Sequence[Series]) -> Selection:
        """Of several matches, prefer the automatic selection and then an exact match."""
        patterns = self.patterns[sequence]
        if sequence in DYNAMIC_SEQUENCES:
            volumes = [series for series in volumes if classify_weighting(series) != "diffusion"]
        matches = self._apply_preferences(
            [
                series
                for series in volumes
                if any(
                    pattern.matches_description(series)
                    and (
                        pattern.phase_number is None
                        or pattern.phase_number == get_phase_number(series, volumes)
                    )
                    for pattern in patterns
                )
            ]
        )
        for scope in (volumes, matches):
            automatic = self._select_automatically(scope)[sequence]
            narrowed = [series for series in matches if series in automatic.candidates]
            if len(narrowed) == 1 and not automatic.doubt:
                return Selection(narrowed)
        return Selection(
            prefer(matches, lambda s: any(p.matches_description(s, exactly=True) for p in patterns))
        )

    def _apply_preferences(self, volumes: Sequence[Series]) -> list[Series]:
        fitting = prefer(volumes, lambda series: not series.details.is_derived)
        if fitting and "thinnest" in self.preferences:
            thinnest = min(series.slice_gap_mm for series in fitting)
            fitting = [series for series in fitting if series.slice_gap_mm < 1.05 * thinnest]
        return fitting
