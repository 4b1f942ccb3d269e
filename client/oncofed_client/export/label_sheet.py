"""Joining the hospital's sheet of labels to the studies in an export."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import date
from pathlib import Path

from oncofed_client.export.dates import DATE_ORDERS, infer_date_orders, parse_date
from oncofed_client.export.studies import ImagingStudy
from oncofed_client.manifest import (
    POINT_COLUMNS,
    is_empty_cell,
    is_placeholder_id,
    parse_label,
    patient_key,
)
from oncofed_client.table import read_table
from oncofed_common.errors import InputError

COPIED_COLUMNS = ("split", *POINT_COLUMNS, "sex", "age", "vendor")
# The most specific first.
_KEYS: dict[str, tuple[tuple[str, ...], Callable[[ImagingStudy], str]]] = {
    "study UID": (("study_uid", "study_instance_uid"), lambda study: study.uid),
    "accession number": (
        ("accession_number", "accession", "accession_no", "accession_nr", "acc_no"),
        lambda study: study.accession,
    ),
    "patient id": (("patient_id", "mrn"), lambda study: study.patient_id),
}
_EXAMINATIONS = (
    "study",
    "exam",
    "examination",
    "scan",
    "imaging",
    "acquisition",
    "ct",
    "mri",
    "mr",
)
# The most specific first. A header may end in its format, as "Exam date (dd/mm/yyyy)" does.
_DATE_COLUMNS = tuple(
    f"{name}{date_format}"
    for name in (
        *(form.format(word) for word in _EXAMINATIONS for form in ("{}_date", "date_of_{}")),
        *("study_datetime", "exam_datetime", "untersuchungsdatum", "date", "datum", "fecha"),
    )
    for date_format in ("", "_dd_mm_yyyy", "_mm_dd_yyyy", "_yyyy_mm_dd")
)


@dataclass(frozen=True)
class LabelSheet:
    path: Path
    label_column: str | None = None
    date_column: str | None = None  # "none" ignores the sheet's dates
    date_order: str | None = None

    def __post_init__(self) -> None:
        if self.date_order not in (None, *DATE_ORDERS):
            raise InputError(
                f"--date-order {self.date_order} is refused. Use {', '.join(DATE_ORDERS)}."
            )


@dataclass(frozen=True)
class LabelRow:
    number: int
    keys: dict[str, str]
    label: int | None
    copied: dict[str, str]
    studies: list[ImagingStudy]  # that fit every key
    problem: str

    def __str__(self) -> str:
        keys = ", ".join(f"{name} '{value}'" for name, value in self.keys.items())
        return f"label row {self.number} ({keys or 'no key'})"


def read_label_sheet(sheet: LabelSheet, studies: Sequence[ImagingStudy]) -> list[LabelRow]:
    key_columns = tuple(column for columns, _ in _KEYS.values() for column in columns)
    label_columns = (sheet.label_column,) if sheet.label_column else ("label", "diagnosis")
    required = [key_columns, label_columns]
    date_columns = () if sheet.date_column else _DATE_COLUMNS
    if sheet.date_column and sheet.date_column.casefold() != "none":
        date_columns = (sheet.date_column,)
        required.append(date_columns)
    table = read_table(sheet.path, required, (*COPIED_COLUMNS, *date_columns))
    date_column = next((column for column in date_columns if column in table[0].cells), "")
    date_cells = [row.cells.get(date_column, "") for row in table]
    date_orders = [sheet.date_order] if sheet.date_order else infer_date_orders(set(date_cells))

    by_key: defaultdict[tuple[str, str], list[ImagingStudy]] = defaultdict(list)
    for study in studies:
        for name, (_, value_of) in _KEYS.items():
            if key := patient_key(value_of(study)):
                by_key[name, key.lstrip("0")].append(study)
    exported = {name for name, _ in by_key}

    rows = []
    for row, date_cell in zip(table, date_cells, strict=True):
        keys = {
            name: values[0]
            for name, (columns, _) in _KEYS.items()
            if (
                values := [
                    row.cells[c] for c in columns if not is_placeholder_id(row.cells.get(c, ""))
                ]
            )
        }
        cell = next(row.cells[column] for column in label_columns if column in row.cells)
        # The most specific key decides, unless the export has blanked it throughout.
        deciding = next((name for name in keys if name in exported), None)
        near = by_key[deciding, patient_key(keys[deciding]).lstrip("0")] if deciding else []
        fitting, problem = _match(keys, near)
        if keys and studies and deciding is None:
            problem = f"the export's headers have no {' or '.join(keys)}; add another key column"
        if fitting and not is_empty_cell(date_cell):
            dates = set(parse_date(date_cell, date_orders).values())
            fitting, problem = _match_date(
                date_cell, dates, fitting, is_study_identified=deciding != "patient id"
            )
        if (label := parse_label(cell)) is None:
            problem = f"its label '{cell}' is not 1 or 0, yes or no, or malignant or benign"
        copied = {column: row.cells[column] for column in COPIED_COLUMNS if column in row.cells}
        rows.append(LabelRow(row.number, keys, label, copied, fitting, problem))
    return rows


def _match_date(
    cell: str, dates: set[date], studies: list[ImagingStudy], *, is_study_identified: bool
) -> tuple[list[ImagingStudy], str]:
    """Keep the `studies` on one of `dates`, the readings of `cell`, or else the undated ones."""
    if not dates:
        return [], f"its date '{cell}' is not a complete, valid date; write it as YYYY-MM-DD"
    readings = " or ".join(map(str, sorted(dates)))
    dated = [study for study in studies if study.calendar_date in dates]
    if dated and len(dates) > 1 and not is_study_identified:
        return [], f"its date '{cell}' is ambiguous ({readings}); give --date-order dmy or mdy"
    if matching := dated or [study for study in studies if study.calendar_date is None]:
        return matching, ""
    study_dates = ", ".join(sorted({str(study.calendar_date) for study in studies})[:12])
    return [], (
        f"its date ({readings}) differs from the study date ({study_dates}); "
        "correct the sheet, or give --date-column none if that column is not the study date"
    )


def _match(keys: dict[str, str], found: list[ImagingStudy]) -> tuple[list[ImagingStudy], str]:
    """`found` fit the deciding key, but for leading zeros."""

    def stated(study: ImagingStudy, name: str) -> str:
        return _KEYS[name][1](study)

    def differing(study: ImagingStudy) -> list[str]:
        """A key that the export has blanked contradicts nothing."""
        return [n for n in keys if patient_key(stated(study, n)) not in ("", patient_key(keys[n]))]

    if fitting := [study for study in found if not differing(study)]:
        return fitting, ""
    if not found:
        return [], "no study in the export has it"
    name = differing(found[0])[0]
    return [], f"the nearest study has the {name} '{stated(found[0], name)}'; correct the sheet"
