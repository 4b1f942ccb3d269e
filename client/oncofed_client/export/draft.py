"""The draft manifest, and everything that did not get into it."""

from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path

from oncofed_client.dicom.folder import name_series
from oncofed_client.export.label_sheet import LabelRow
from oncofed_client.export.rule import Rule
from oncofed_client.export.selection import Selection
from oncofed_client.export.studies import Export, ImagingStudy


@dataclass(frozen=True)
class Unmatched:
    what: str
    reason: str
    is_question: bool = False  # several could be meant


@dataclass
class Draft:
    export: Export
    rule: Rule
    folder: Path  # that the manifest's paths start from
    rows: list[dict[str, str]] = field(default_factory=list)
    unmatched: list[Unmatched] = field(default_factory=list)
    incomplete: list[Unmatched] = field(default_factory=list)  # drafted, with a sequence missing

    def add_all_studies(self) -> None:
        for study in self.export.studies:
            self._add(study, None)

    def add_labelled(self, labels: list[LabelRow]) -> None:
        claims: defaultdict[tuple[ImagingStudy, str], list[LabelRow]] = defaultdict(list)
        for row in labels:
            usable = [study for study in row.studies if self.rule.candidates(study)]
            meant = self.rule.preferred(usable) if usable else row.studies[:1]
            if row.problem:
                self.unmatched.append(Unmatched(str(row), row.problem))
            elif len(meant) > 1:
                reason = f"{len(meant)} studies could be meant: {'; '.join(map(str, meant[:12]))}"
                self.unmatched.append(Unmatched(str(row), reason, is_question=True))
            else:
                claims[meant[0], str(row.copied)].append(row)
        for (study, _), rows in claims.items():
            if len({row.label for row in rows}) == 1:
                self._add(study, rows[0])
            else:
                reason = f"label rows {', '.join(str(row.number) for row in rows)} disagree"
                self.unmatched.append(Unmatched(str(study), reason))
        claimed = {study for study, _ in claims}
        mentioned = {study for row in labels for study in row.studies}
        for study in (study for study in self.export.studies if study not in claimed):
            reason = (
                "its label row was not used for it" if study in mentioned else "it has no label"
            )
            self.unmatched.append(Unmatched(str(study), reason))

    def _add(self, study: ImagingStudy, labelled: LabelRow | None) -> None:
        selections = self.rule.candidates(study)
        if not selections:
            reason = f"no series fits the rule, of {name_series(study.series)}"
            self.unmatched.append(Unmatched(str(study), reason))
            return
        if questions := [
            _format_question(*item) for item in selections.items() if item[1].is_ambiguous
        ]:
            self.unmatched.append(Unmatched(str(study), "; ".join(questions), is_question=True))
            return
        selected = {name: selection.candidates[0] for name, selection in selections.items()}
        patient = study.patient_id or (labelled.keys.get("patient id", "") if labelled else "")
        row = {"patient_id": patient, "label": str(labelled.label) if labelled else ""}
        for name, series in selected.items():
            row[name] = self.export.cell(series, self.folder)
            row[f"{name}_series"] = series.description
        row |= {"accession_number": study.accession, "study_date": study.date}
        if missing := [name for name in self.rule.task.sequences if name not in selected]:
            row["warning"] = f"no series found for {', '.join(missing)}"
            if unused := [s for s in self.rule.get_volumes(study) if s not in selected.values()]:
                row["warning"] += f"; not selected: {name_series(unused)}"
            self.incomplete.append(Unmatched(str(study), row["warning"]))
        self.rows.append(row | (labelled.copied if labelled else {}))


def _format_question(sequence: str, selection: Selection) -> str:
    doubt = f" ({selection.doubt})" if selection.doubt else ""
    return (
        f"{len(selection.candidates)} series could be meant as {sequence}{doubt}: "
        f"{name_series(selection.candidates)}"
    )
