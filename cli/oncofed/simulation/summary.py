"""What summary.json holds."""

from collections.abc import Sequence

from oncofed.simulation.options import Options
from oncofed_client.preparation.cases import PreparedCase
from oncofed_common.evidence.report import Headcount
from oncofed_common.tasks import find_task
from oncofed_server.outcome import Outcome

SUMMARY, PREDICTIONS = "summary.json", "test_predictions.csv"


class Summary(Outcome):
    task: str
    synthetic: bool
    seed: int
    test_auc: float | None  # exact; None if the test split lacks a class
    test_cases: int
    left_out_cases: int
    privacy_unit: str
    may_leave_hospital: bool  # its exact figures are not private
    seconds: float
    cohort: dict[str, dict[str, Headcount]]  # by site, then group
    validation_auc_by_version: dict[int, float | None]


def privacy_unit(cases: Sequence[PreparedCase], options: Options) -> str:
    """What ε protects. Data with no patient ids has one made up for each image."""
    if options.data.is_medmnist:
        return "image"
    is_one_each = len({own.case.patient for own in cases}) == len(
        {own.case.row.number for own in cases}
    )
    has_slides = any(own.patch_labels for own in cases)
    is_patches = find_task(options.task).is_pathology and not has_slides
    return "patch" if is_patches and is_one_each else "patient"
