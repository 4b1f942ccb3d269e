"""A simulation's report: the exact results, and then all that its coordinator knows."""

from pathlib import Path

import numpy as np

from oncofed.simulation.summary import PREDICTIONS, SUMMARY, Summary
from oncofed_client.table import read_table
from oncofed_common.evidence.report import Report, Row, Section
from oncofed_common.evidence.scores import Scores
from oncofed_server.report import study_report

_COLUMNS = ("site", "patient", "label", "probability")
_EXACT = (
    "Only a simulation can know these, since it holds every site's data. Each image counts once."
)


def run_report(out: Path) -> Report:
    summary, noised = Summary.load(out / SUMMARY), study_report(out / "server")
    rows = read_table(out / PREDICTIONS, _COLUMNS) if summary.test_cases else []
    sites, patients, labels, probabilities = (
        np.array([row.cells[column] for row in rows], str) for column in _COLUMNS
    )
    scores = Scores.of(labels.astype(int), probabilities.astype(float), patients, summary.threshold)
    everyone = Row.of("All sites", scores)
    exact = (
        Section(title="Test patients, exact", note=_EXACT, rows=(everyone,), is_drawn=True),
        Section.by_group("At each site, exact", {s: scores[sites == s] for s in summary.cohort}),
    )
    curve = {"exact_validation_auc": summary.validation_auc_by_version}
    changes = {
        "title": f"A simulated study of {summary.task}",
        "may_leave_hospital": summary.may_leave_hospital,
        "notes": (*noised.notes, *unit_notes(summary.privacy_unit)),
        "cohort": summary.cohort,
        "sections": (*exact, *noised.sections),
        "course": noised.course and noised.course.model_copy(update=curve),
    }
    return noised.model_copy(update=changes)


def unit_notes(unit: str) -> tuple[str, ...]:
    if unit == "patient":
        return ()
    return (
        f"The data names no patients, so each {unit} counts as one, and ε protects one {unit}.",
    )
