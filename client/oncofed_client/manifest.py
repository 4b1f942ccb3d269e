"""The manifest: one row per case, with its images, patient and label."""

import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from oncofed_client.source import MPP_RANGE, Location, Source
from oncofed_client.table import Row, read_table, squashed
from oncofed_common.errors import InputError
from oncofed_common.settings import Group
from oncofed_common.tasks import Task

POINT_COLUMNS = ("x_mm", "y_mm", "z_mm")
_SLIDE_COLUMNS = ("annotation", "mpp", "tumour_groups", "normal_groups")
_YES = ("1", "yes", "y", "true")
_NO = ("0", "no", "n", "false")
_LABELS = {
    **dict.fromkeys((*_YES, "malignant", "positive", "pos", "cancer", "tumour", "tumor"), 1),
    **dict.fromkeys((*_NO, "benign", "negative", "neg", "normal"), 0),
}
_SPLITS: dict[str, Group] = {
    "train": "train",
    "training": "train",
    "val": "validation",
    "valid": "validation",
    "validation": "validation",
    "test": "test",
    "testing": "test",
}
# Placeholders that would silently merge many people into one patient, or pass for a path.
_NOTHING = {"", "-", "?", "na", "n/a", "#n/a", "nan", "null", "none", "unknown", "missing"}
# What de-identifiers write in place of every patient's id. With a number, each is a pseudonym.
_ANONYMOUS_ID = re.compile(
    r"(patient)?(anon(ym[a-z]*|im[a-z]*)?|deid(entified)?|removed|redacted|hidden|masked|unknown|unbekannt"
    r"|inconnu|noid|noname|notavailable|empty|blank)(patient)?(id)?|patientid|"
)


@dataclass(frozen=True, slots=True)
class Entry:
    """As much of a row as prediction needs."""

    row: Row
    name: str  # its main image, as the manifest writes it
    source: Source


@dataclass(frozen=True, slots=True)
class Case(Entry):
    patient: str
    label: int
    split: Group | None  # the same for all of a patient's cases
    accepted: bool  # despite what quality control flagged

    @property
    def is_synthetic(self) -> bool:
        return _plain(self.row.cells.get("synthetic", "")) in _YES


def parse_label(cell: str) -> int | None:
    return _LABELS.get(_plain(cell))


def patient_key(cell: str) -> str:
    """Two spellings of one id must not give a patient two budgets. Empty for a placeholder."""
    patient = unicodedata.normalize("NFC", cell).casefold()
    return "" if patient in _NOTHING else patient


def is_placeholder_id(text: str) -> bool:
    """Return whether `text` stands for a missing id, as "N/A" and "Anonymous" do."""
    return not patient_key(text) or bool(_ANONYMOUS_ID.fullmatch(squashed(text)))


def is_empty_cell(cell: str) -> bool:
    return cell.casefold() in _NOTHING


def read_entries(
    path: Path, task: Task, required: Sequence[str] = (), optional: Sequence[str] = ()
) -> list[Entry]:
    images = tuple(dict.fromkeys(("image", *task.anchors)))
    own = _SLIDE_COLUMNS if task.is_pathology else POINT_COLUMNS
    rows = read_table(path, (images, *required), (*task.sequences, "mask", *own, *optional))
    return [_entry(path, task, row) for row in rows]


def read_manifest(
    path: Path, task: Task, required: Sequence[str] = (), optional: Sequence[str] = ()
) -> list[Case]:
    """Refuses the first row that is wrong. `required` and `optional` name further columns."""
    entries = read_entries(
        path, task, ("patient_id", "label", *required), ("split", "accept", "synthetic", *optional)
    )
    cases = [_case(path, entry) for entry in entries]
    labelled: dict[tuple[str, str], Case] = {}
    splits: dict[str, Case] = {}
    for case in cases:
        if (
            twin := labelled.setdefault((case.patient, str(case.source)), case)
        ).label != case.label:
            raise InputError(
                f"{path}, rows {twin.row.number} and {case.row.number} give the image "
                f"'{case.name}' different labels. Remove one."
            )
        if case.split and (first := splits.setdefault(case.patient, case)).split != case.split:
            raise InputError(
                f"{path}: patient '{case.row.cells['patient_id']}' is in two splits, "
                f"{first.split} (row {first.row.number}) and {case.split} (row {case.row.number}). "
                "Put all of a patient's rows in one split."
            )
    return [replace(case, split=splits.get(case.patient, case).split) for case in cases]


def require_files(path: Path, cases: Sequence[Case]) -> None:
    """For a command that trains: each file exists, and belongs to one patient."""
    owners: dict[Location, Case] = {}
    for case in cases:
        where, source = f"{path}, row {case.row.number}", case.source
        if not source.images:
            raise InputError(f"{where} names no image. Give its path, or remove the row.")
        for location in (*source.images.values(), *filter(None, [source.mask, source.annotation])):
            if not location.exists():
                raise InputError(
                    f"{where}: the image '{location.text}' does not exist. "
                    "Correct the path, which is relative to the manifest, or remove the row."
                )
        for location in source.images.values():
            owner = owners.setdefault(replace(location, path=location.path.resolve()), case)
            if owner.patient != case.patient:
                raise InputError(
                    f"{path}, rows {owner.row.number} and {case.row.number} give the image "
                    f"'{location.text}' different patients. Remove one."
                )


def _entry(manifest: Path, task: Task, row: Row) -> Entry:
    cells = {name: cell for name, cell in row.cells.items() if not is_empty_cell(cell)}
    if "image" in cells:
        cells.setdefault(task.main_sequence, cells["image"])
    images = {n: Location.of(cells[n], manifest.parent) for n in task.sequences if n in cells}
    name = next((cells[n] for n in ("image", task.main_sequence, *images) if n in cells), "")
    mask = Location.of(cells["mask"], manifest.parent) if "mask" in cells else None
    if task.is_pathology:
        return Entry(row, name, _with_outlines(manifest, row, cells, Source(images, mask)))
    point = None
    if cells.keys() & set(POINT_COLUMNS):
        point = tuple(_millimetres(manifest, row, column) for column in POINT_COLUMNS)
    return Entry(row, name, Source(images, mask, point))


def _with_outlines(manifest: Path, row: Row, cells: dict[str, str], source: Source) -> Source:
    tumour, normal = (
        tuple(sorted({g.strip().casefold() for g in re.split("[;,|]", cells.get(name, ""))} - {""}))
        for name in ("tumour_groups", "normal_groups")
    )
    where, mpp = f"{manifest}, row {row.number}", None
    if both := set(tumour) & set(normal):
        raise InputError(f"{where} lists '{both.pop()}' as both tumour and normal. Choose one.")
    if "mpp" in cells:
        found = re.fullmatch(
            r"([0-9]*[.,]?[0-9]+(?:e[+-]?[0-9]+)?) *([μu]m(/\w+)?)?", _plain(cells["mpp"])
        )
        mpp = float(found[1].replace(",", ".")) if found else 0
        if not MPP_RANGE[0] <= mpp <= MPP_RANGE[1]:
            raise InputError(
                f"{where}: mpp is '{cells['mpp']}'. Give the µm per pixel, such as 0.25."
            )
    drawn = Location.of(cells["annotation"], manifest.parent) if "annotation" in cells else None
    return replace(source, annotation=drawn, tumour_groups=tumour, normal_groups=normal, mpp=mpp)


def _millimetres(manifest: Path, row: Row, column: str) -> float:
    cell = row.cells.get(column, "")
    text = _plain(cell).replace("\N{MINUS SIGN}", "-").removesuffix("mm").strip()
    text = re.sub(r"(?<=[0-9])([,. ])(?=[0-9]{3}(?!\1)[.,])", "", text)  # 1,115.9 or 1.115,9
    if not re.fullmatch(r"[+-]?([0-9]{1,5}([.,][0-9]*)?|[.,][0-9]+)(e[+-]?[0-9]{1,2})?", text):
        raise InputError(
            f"{manifest}, row {row.number}: {column} is '{cell}'. Give x_mm, y_mm and z_mm each "
            "as a number, or leave all three empty."
        )
    return float(text.replace(",", "."))


def _case(manifest: Path, entry: Entry) -> Case:
    cells, where = entry.row.cells, f"{manifest}, row {entry.row.number}"
    patient = patient_key(cells["patient_id"])
    if is_placeholder_id(patient):
        raise InputError(
            f"{where}: patient_id is '{cells['patient_id']}'. "
            "Privacy is per patient, so give every row its patient's id."
        )
    if re.fullmatch(r"\d([.,]\d+)?e\+\d+", patient):
        raise InputError(
            f"{where}: a spreadsheet has rounded patient_id to '{cells['patient_id']}', which "
            "merges patients. Restore the ids, and format their column as text."
        )
    label = parse_label(cells["label"])
    if label is None:
        raise InputError(
            f"{where}: unknown label '{cells['label']}'. "
            "Use 1 or 0, yes or no, or malignant or benign."
        )
    split = cells.get("split", "").casefold()
    if split and split not in _SPLITS:
        raise InputError(
            f"{where}: unknown split '{cells['split']}'. "
            "Use train, validation or test, or leave it empty."
        )
    if (accept := _plain(cells.get("accept", ""))) not in ("", "x", *_YES, *_NO):
        raise InputError(f"{where}: accept is '{cells['accept']}'. Use yes, or leave it empty.")
    accepted = accept in ("x", *_YES)
    source = replace(entry.source, patient_id=cells["patient_id"], label=label)
    return Case(entry.row, entry.name, source, patient, label, _SPLITS.get(split), accepted)


def _plain(cell: str) -> str:
    """Lower case, with 1.0 and 1,00E+00 as 1."""
    text = unicodedata.normalize("NFKC", cell).casefold()
    return re.sub(r"(?<=^[01])([.,]0*)?(e\+0+)?$", "", text)
