"""The quality report: qc.csv in the manifest's order, and qc.html with the worst first."""

from base64 import b64encode
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from oncofed_client.findings import STAYS_IN_HOSPITAL
from oncofed_client.preparation.cache import VolumeCache
from oncofed_client.preparation.cases import PreparedCase
from oncofed_client.radiology.reading import IDENTIFYING_HEADERS
from oncofed_common.csv_files import SHARING_COLUMN, write_table
from oncofed_common.pages import render_page
from oncofed_common.storage import write_atomically
from oncofed_common.tasks import find_task

MAX_PICTURES = 5_000  # about 100 MB, which a browser still opens
MAX_EVIDENCE_CASES = 1_000  # whose offending slices are shown: about 50 MB more

_COLUMNS: Mapping[str, Callable[[PreparedCase], object]] = {
    "image": lambda own: own.case.name,
    "status": lambda own: own.status,
    "reason": lambda own: own.reason,
    "used": lambda own: "yes" if own.is_used else "no",
    "row": lambda own: own.case.row.number,
    "patient_id": lambda own: own.case.row.cells["patient_id"],
    SHARING_COLUMN: lambda own: "no",  # optional columns follow it, so that none moves
}


def write_report(
    folder: Path,
    task: str,
    prepared: Sequence[PreparedCase],
    cache: VolumeCache,
    mask_paths: Mapping[str, Path] | None = None,
) -> None:
    """`mask_paths`, by cache key, adds the column `mask_path`."""
    is_pathology = find_task(task).is_pathology
    columns = dict(_COLUMNS)
    if is_pathology:
        columns["tumor_area_mm2"] = _format_tumor_area
    if mask_paths is not None:
        columns["mask_path"] = lambda own: str(mask_paths.get(own.key, ""))
    rows = ([get_cell(own) for get_cell in columns.values()] for own in prepared)
    write_table(folder / "qc.csv", list(columns), rows)
    page = render_page(
        __package__,
        "report.html",
        task=task,
        is_pathology=is_pathology,
        sharing=STAYS_IN_HOSPITAL,
        total=len(prepared),
        tally=tally(prepared),
        kinds=Counter(k for p in prepared for k in {f.kind for f in p.findings}).most_common(),
        shown=sorted(prepared, key=badness, reverse=True)[:MAX_PICTURES],
        max_evidence_cases=MAX_EVIDENCE_CASES,
        ineffective_accept_count=sum(p.case.accepted and not p.needs_acceptance for p in prepared),
        mask_paths=mask_paths or {},
        cache=cache,
        encode_base64=lambda content: b64encode(content).decode(),
        format_tumor_area=_format_tumor_area,
    )
    write_atomically(folder / "qc.html", page, secret=True)


def _format_tumor_area(prepared: PreparedCase) -> str:
    area_mm2 = prepared.tumor_area_mm2
    return "" if area_mm2 is None else f"{area_mm2:.6f}".rstrip("0").rstrip(".")


def tally(prepared: Sequence[PreparedCase]) -> dict[str, int]:
    counts = Counter((p.status, p.is_used) for p in prepared)
    return {
        "rejected": counts["rejected", False],
        "flagged and held back": counts["flagged", False],
        "flagged and used": counts["flagged", True],
        "ok": counts["ok", True],
    }


def badness(prepared: PreparedCase) -> tuple[bool, bool, int, int]:
    findings = prepared.findings
    about_pixels = sum(finding.kind != IDENTIFYING_HEADERS for finding in findings)
    return bool(prepared.rejection), not prepared.is_used, about_pixels, len(findings)
