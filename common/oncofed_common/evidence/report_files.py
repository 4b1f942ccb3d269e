"""Writing a report as report.html, report.json and report.csv."""

from collections.abc import Iterator
from pathlib import Path

from oncofed_common.csv_files import write_table
from oncofed_common.evidence.course_charts import course_charts
from oncofed_common.evidence.estimates import Difference
from oncofed_common.evidence.evaluation import FIGURES
from oncofed_common.evidence.intervals import Figure, Interval
from oncofed_common.evidence.report import Report, Row
from oncofed_common.evidence.result_charts import epsilon_chart, section_charts
from oncofed_common.pages import render_page
from oncofed_common.storage import write_atomically

PAGE, NUMBERS = "report.html", "report.json"
_COLUMNS = ("table", "row", "figure", "value", "low", "high", "note")

Cells = tuple[object, ...]


def write_report(report: Report, folder: Path) -> Path:
    """Returns the page, which is written last."""
    may_leave = report.may_leave_hospital
    report.save(folder / NUMBERS, secret=not may_leave)
    rows = ((*line, *[None] * (len(_COLUMNS) - len(line))) for line in _lines(report))
    write_table(folder / "report.csv", _COLUMNS, rows, may_leave=may_leave)
    page = render_page(
        __package__,
        PAGE,
        report=report,
        figures=FIGURES,
        section_charts=section_charts,
        epsilon_chart=epsilon_chart,
        course_charts=course_charts,
    )
    write_atomically(folder / PAGE, page, secret=not may_leave)
    return folder / PAGE


def _lines(report: Report) -> Iterator[Cells]:
    for site, groups in report.cohort.items():
        for group, count in groups.items():
            yield from (("Cohort", site, f"{group} {name}", value) for name, value in count)
    for section in report.sections:
        for row in section.rows:
            yield from ((section.title, row.name, *cells) for cells in _results(row))
            if section.is_drawn:
                yield from ((section.title, row.name, *cells) for cells in _curves(row))
    for model, by_site in report.auc_at_each_site.items():
        yield from (
            ("AUC at each site", model, site, *_cells(auc)) for site, auc in by_site.items()
        )
    if costs := report.costs:
        yield from (("Costs", site, "epsilon", spent) for site, spent in costs.epsilon.items())
        yield from (("Costs", "study", name, value) for name, value in costs if name != "epsilon")
    if course := report.course:
        for number, version in enumerate(course.versions, start=1):
            figures = {name: value for name, value in version if not isinstance(value, dict)}
            figures |= {f"weight of {site}": weight for site, weight in version.weights.items()}
            figures |= {f"seconds to {phase}": time for phase, time in version.seconds.items()}
            yield from (("Versions", number, name, value) for name, value in figures.items())
        for number, auc in course.exact_validation_auc.items():
            yield "Versions", number, "exact validation auc", auc
        for number, noised in course.noised_validation_auc.items():
            yield from (
                ("Versions", number, f"noised validation auc {n}", v) for n, v in noised or ()
            )


def _results(row: Row) -> Iterator[Cells]:
    evaluation = row.evaluation
    if row.privacy:
        yield "training", None, None, None, "; ".join(filter(None, (row.privacy, row.note)))
    yield from (("patients", evaluation.patients), *evaluation.confusion)
    yield from ((name, *_cells(figure)) for name, figure in evaluation.figures.items())
    for name, test in row.tests.items():
        if isinstance(test, Difference):
            yield from ((f"{name} difference", test.value), (f"{name} p", test.p_value))
        else:
            yield f"{name} p", *_cells(test)


def _curves(row: Row) -> Iterator[Cells]:
    for false_alarms, sensitivity in row.evaluation.roc:
        yield f"sensitivity at specificity {1 - false_alarms:.4f}", sensitivity
    for found in row.evaluation.reliability:
        yield f"observed at predicted {found.predicted:.4f}", *_cells(found.observed)


def _cells(figure: Figure) -> Cells:
    if isinstance(figure, Interval):
        return figure.value, figure.low, figure.high
    return None, None, None, str(figure)
