"""A report's numbers. Its page and its CSV follow from these alone."""

import platform
from collections.abc import Iterable, Mapping
from datetime import UTC, datetime
from importlib.metadata import version
from typing import Self

from pydantic import Field

from oncofed_common.documents import Document, Record
from oncofed_common.evidence.course import Course
from oncofed_common.evidence.estimates import Difference, delong, mcnemar
from oncofed_common.evidence.evaluation import Evaluation
from oncofed_common.evidence.intervals import Figure, NotEstimable
from oncofed_common.evidence.scores import Scores
from oncofed_common.models.folder import ModelDescription
from oncofed_common.settings import Settings

_LIBRARIES = ("oncofed", "torch", "monai", "timm", "opacus", "flwr", "tenseal", "numpy")


class Headcount(Record):
    patients: int
    images: int | None  # None where only noised counts of patients are known
    positive_share: float | None

    @classmethod
    def of(cls, patients: Iterable[Iterable[int]]) -> Self:
        """From the labels of each patient's images."""
        own = [list(labels) for labels in patients]
        images, positives = sum(map(len, own)), sum(map(sum, own))
        share = positives / images if images else None
        return cls(patients=len(own), images=images, positive_share=share)


class Row(Record):
    name: str
    privacy: str = ""
    note: str = ""
    evaluation: Evaluation
    tests: dict[str, Difference | NotEstimable] = Field(default={})  # the reference less this row

    @classmethod
    def of(cls, name: str, scores: Scores, reference: Scores | None = None, **words: str) -> Self:
        tests = {}
        if reference is not None and reference is not scores:
            tests = {"delong": delong(reference, scores), "mcnemar": mcnemar(reference, scores)}
        return cls(name=name, evaluation=Evaluation.of(scores), tests=tests, **words)


class Section(Record):
    title: str
    note: str = ""
    rows: tuple[Row, ...]
    is_drawn: bool = False  # with ROC curves, a reliability diagram and confusion matrices

    @classmethod
    def by_group(cls, title: str, groups: Mapping[str, Scores]) -> Self:
        return cls(title=title, rows=tuple(Row.of(name, own) for name, own in groups.items()))


class Costs(Record):
    epsilon: dict[str, float | None]  # spent, by site
    delta: float | None
    upload_bytes: int  # per site and round, like the next two
    download_bytes: int
    uncompressed_bytes: int  # the trained values as float32


class Report(Document):
    format_version = 2

    title: str
    task: str
    positive_label: str
    synthetic: bool
    may_leave_hospital: bool
    notes: tuple[str, ...] = ()
    cohort: dict[str, dict[str, Headcount]]  # by site, then group
    sections: tuple[Section, ...]
    auc_at_each_site: dict[str, dict[str, Figure]] = Field(default={})  # by model, then site
    auc_by_epsilon: dict[str, Figure] = Field(default={})
    course: Course | None = None
    costs: Costs | None = None
    epsilon: float | None = None  # spent, the most at any site that the report covers
    model: ModelDescription | None = None
    settings: Settings | None = None
    made: datetime = Field(default_factory=lambda: datetime.now(UTC))
    versions: dict[str, str] = Field(
        default_factory=lambda: (
            {name: version(name) for name in _LIBRARIES} | {"python": platform.python_version()}
        )
    )
