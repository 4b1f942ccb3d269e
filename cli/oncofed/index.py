"""`oncofed index`."""

from pathlib import Path

from rich.console import Console

from oncofed.outputs import require_new_file
from oncofed.terminal import plain_console, printable, progress_bar
from oncofed_client.export.draft import Draft, Unmatched
from oncofed_client.export.label_sheet import COPIED_COLUMNS, LabelSheet, read_label_sheet
from oncofed_client.export.rule import Rule
from oncofed_client.export.studies import Export
from oncofed_client.findings import STAYS_IN_HOSPITAL, UnusableImageError
from oncofed_client.radiology.mask_files.dicom_masks import MASK_MODALITIES
from oncofed_common.csv_files import write_table
from oncofed_common.errors import InputError

_MAX_SERIES_SHOWN = 40
_MAX_UNMATCHED_SHOWN = 8


def index_export(
    folder: Path,
    out: Path,
    rule: Rule,
    *,
    sheet: LabelSheet | None,
    overwrite: bool,
) -> None:
    labels = sheet.path if sheet else None
    series_file, unmatched_file = (out.with_suffix(f".{n}.csv") for n in ("series", "unmatched"))
    if out.suffix.lower() != ".csv":
        raise InputError(f"--out {out} is refused. End its name in .csv.")
    require_new_file(out, labels, overwrite=overwrite)
    for listing in (series_file, unmatched_file):
        require_new_file(listing, labels, overwrite=True)
    if not folder.is_dir():
        raise InputError(f"{folder} is not a folder. Give the folder that the PACS exported.")
    if sheet:
        read_label_sheet(sheet, [])  # before an hour of reading headers
    console = plain_console()
    try:
        with progress_bar(console, "Reading headers") as advance:
            export = Export(folder, advance)
    except UnusableImageError as error:
        raise InputError(f"Cannot index {folder}: {error}.") from None
    if not export.studies:
        raise InputError(f"{folder} holds no readable DICOM. Unpack any archives in it first.")

    draft = Draft(export, rule, out.parent)
    if sheet:
        draft.add_labelled(read_label_sheet(sheet, export.studies))
    else:
        draft.add_all_studies()
    draft.unmatched += [Unmatched(path, "the file is damaged") for path in export.listing.damaged]
    out.parent.mkdir(parents=True, exist_ok=True)
    _write_series(series_file, export)
    write_table(
        unmatched_file,
        ("what", "reason"),
        ((u.what, u.reason) for u in draft.unmatched),
        may_leave=False,
    )
    _show(console, draft, series_file, unmatched_file)
    if not draft.rows:
        raise InputError(f"No case could be drafted, the first as {draft.unmatched[0].reason}.")
    _write_manifest(out, draft)
    next_step = "" if labels else " Fill in its labels, or run again with --labels."
    console.print(f"Cases drafted into {out}: {len(draft.rows)}.{next_step}")
    _show_warnings(console, draft)
    console.print(f"{STAYS_IN_HOSPITAL}: these three files.")


def _show(console: Console, draft: Draft, series_file: Path, unmatched_file: Path) -> None:
    export, listing = draft.export, draft.export.listing
    if len(listing.series) <= _MAX_SERIES_SHOWN:
        for study in export.studies:
            console.print(printable("\n  ".join(map(str, (study, *study.series)))))
    console.print(
        f"Studies: {len(export.studies)}; series: {len(listing.series)}, listed in {series_file}; "
        f"damaged files: {len(listing.damaged)}; other files: {listing.stray_files}"
    )
    console.print(printable(f"The rule: {draft.rule}"))
    if draft.unmatched:
        console.print(f"Not in the manifest: {len(draft.unmatched)}, listed in {unmatched_file}")
    for left in sorted(draft.unmatched, key=lambda u: not u.is_question)[:_MAX_UNMATCHED_SHOWN]:
        console.print(printable(f"  {left.what}: {left.reason}"))
    if any(left.is_question for left in draft.unmatched):
        console.print(
            "Which is meant? Answer for the whole cohort with --series TEXT (a part of the "
            "description, '^TEXT$' for all of it, 'TEXT[phase 2]' for a phase; SEQUENCE=TEXT for "
            "MRI) or --prefer thinnest, earliest or latest.",
            style="bold",
        )


def _show_warnings(console: Console, draft: Draft) -> None:
    if draft.incomplete:
        console.print(
            f"Cases with a missing sequence, which is set to zero: {len(draft.incomplete)}. See "
            "the column 'warning', and select a series with --series SEQUENCE=TEXT.",
            style="bold",
        )
    for case in draft.incomplete[:_MAX_UNMATCHED_SHOWN]:
        console.print(printable(f"  {case.what}: {case.reason}"))
    for patient_id in sorted(draft.export.placeholder_ids)[:_MAX_UNMATCHED_SHOWN]:
        text = (
            f"PatientID '{patient_id}' is ignored: it is a placeholder, or several people share it."
        )
        console.print(printable(text))
    patient_ids = [row["patient_id"] for row in draft.rows]
    if unnamed := patient_ids.count(""):
        console.print(f"The headers of {unnamed} give no patient id. Fill that in too.")
    elif len(set(patient_ids)) == 1 and len({row["accession_number"] for row in draft.rows}) > 2:
        text = f"All cases have patient_id '{patient_ids[0]}'. Correct it if it is a placeholder."
        console.print(printable(text), style="bold")


def _write_manifest(path: Path, draft: Draft) -> None:
    sequences = draft.rule.task.sequences
    copied = [column for column in COPIED_COLUMNS if column in draft.rows[0]]
    header = [*sequences, "patient_id", "label", *copied, "accept", "accession_number"]
    header += ["study_date", *(f"{name}_series" for name in sequences)]
    header += ["warning"] if draft.incomplete else []
    rows = ([row.get(column, "") for column in header] for row in draft.rows)
    write_table(path, header, rows, may_leave=False)


def _write_series(path: Path, export: Export) -> None:
    header = ["image", "patient_id", "accession_number", "study_uid", "study_date", "modality"]
    header += ["series_number", "description", "images", "slice_gap_mm", "not_a_volume"]
    rows = (
        [
            export.cell(series, path.parent),
            *(study.patient_id, study.accession, study.uid, study.date),
            *(series.header.modality, series.header.series_number, series.description),
            str(len(series.frames)),
            "" if series.problem else f"{series.slice_gap_mm:.3g}",
            "a segmentation" if series.header.modality in MASK_MODALITIES else series.problem,
        ]
        for study in export.studies
        for series in study.series
    )
    write_table(path, header, rows, may_leave=False)
